"""Results directories of released versions (tests/released/make.py), used with the current code."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bertc import Corrector, Tagger
from bertc.bundles.bundle import load_bundle
from bertc.errors import UserError
from bertc.files import read_json
from bertc.settings import Run
from bertc.settings.load import load_settings
from bertc.workflow.direct import run_stages

RELEASES = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
OFFLINE = {"tasks": {"tagger": {"tests": {"msra": None}}}}  # As the changelog says.
FP32 = Run(device="cpu", precision="fp32")


def extract_release(release, directory):
    with tarfile.open(Path(__file__).parents[1] / "released" / f"{release}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return load_settings(directory / "config.yaml", OFFLINE), directory / "results"


def get_suggested_layers(settings, results, expected_state):
    """Run until the older pretraining stops the workflow, and return the layers that the message suggests."""
    with pytest.raises(UserError, match=f"holds {expected_state} pretraining") as error:
        run_stages(settings, ["pretrain"], results, cores=1)
    assert "pretrain.candidates: null (now 1536)" in str(error.value)
    return [
        results.parent / "config.yaml",
        OFFLINE,
        Path(re.search("--configfile (.*)", str(error.value))[1]),
    ]


def get_pretraining_directory(results):
    (directory,) = results.glob("trainings/pretrain/*")
    return directory


def read_predictions(results, test):
    return list(map(json.loads, (results / f"{test}.predictions.jsonl").read_text("utf-8").splitlines()))


@RELEASES
def test_upgrade_reuses_pretraining_and_preserves_old_bundle_files(release, tmp_path):
    settings, results = extract_release(release, tmp_path)
    settings = load_settings(*get_suggested_layers(settings, results, "a finished"))
    old_contents = {path.read_bytes() for path in results.glob("bundles/tagger/*")}
    jobs = run_stages(settings, ["results/bundles/tagger"], results, cores=1)
    assert "tagger" in jobs and not {"corpus", "vocab", "tokens", "pretrain"} & set(jobs)
    retained_paths = [*results.glob("bundles/tagger/*"), *results.glob("replaced/*/*")]
    assert old_contents <= {path.read_bytes() for path in retained_paths}
    (replaced,) = results.glob("replaced/*")
    assert load_bundle(replaced).kind == "tagger"


@RELEASES
def test_interrupted_pretraining_resumes_to_the_released_weights(release, tmp_path):
    settings, results = extract_release(release, tmp_path)
    directory = get_pretraining_directory(results)
    expected = {
        name: tensor.clone() for name, tensor in load_file(directory / "model" / "model.safetensors").items()
    }
    for model in (directory / "model", *results.glob("pretrain/*/model")):
        shutil.rmtree(model)
    settings = load_settings(*get_suggested_layers(settings, results, "an unfinished"))
    run_stages(settings, ["pretrain"], results, cores=1)
    assert "resuming at step 5 " in (directory / "train.log").read_text()
    # Another processor rounds differently.
    torch.testing.assert_close(
        load_file(directory / "model" / "model.safetensors"), expected, atol=1e-3, rtol=0
    )


def test_rebuilding_an_older_corpus_stops_before_its_shards_are_replaced(tmp_path):
    settings, results = extract_release("0.2.0", tmp_path)
    settings = load_settings(*get_suggested_layers(settings, results, "a finished"))
    shards = {path: path.read_bytes() for path in results.glob("tokens/*/data/*")}
    shutil.rmtree(results / "corpus")
    with pytest.raises(UserError, match="would rebuild its `corpus` data") as error:
        run_stages(settings, ["corpus", "pretrain"], results, cores=1)
    assert f"set backbone.start_from to {get_pretraining_directory(results).resolve() / 'model'}." in str(
        error.value
    )
    assert shards and all(path.read_bytes() == content for path, content in shards.items())


@RELEASES
def test_old_bundles_load_and_reproduce_their_predictions(release, tmp_path):
    results = extract_release(release, tmp_path)[1]
    assert load_bundle(results / "bundles" / "backbone").kind == "backbone"
    rows = read_predictions(results, "sighan15")
    corrector = Corrector(load_bundle(results / "bundles" / "corrector"), FP32)
    assert corrector.correct([row["written"] for row in rows]) == [row["output"] for row in rows]
    tagger = Tagger(load_bundle(results / "bundles" / "tagger"), FP32)
    for row in read_predictions(results, "pd1998"):
        assert tagger.predict(row["text"]).words == row["output"]["words"]


def test_old_corrector_reproduces_its_edits(tmp_path):
    results, expected = extract_release("0.2.0", tmp_path)[1], read_json(tmp_path / "edits.json")
    corrector = Corrector(load_bundle(results / "bundles" / "corrector"), FP32)
    assert sum(map(bool, expected.values())) >= 8
    for text, edits in expected.items():
        assert [tuple(edit) for edit in corrector.check(text)] == [
            (*edit[:4], pytest.approx(edit[4], abs=1e-3)) for edit in edits
        ]
