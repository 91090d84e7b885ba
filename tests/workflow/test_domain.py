"""Domain adaptation as in docs/training.md, on the smoke preset's backbone. The text is model-written."""

import json
import shutil

import pytest
from workflow_samples import get_stage_output

from bertc import Corrector, Tagger
from bertc.corpus.shards import read_training_documents
from bertc.files import read_json
from bertc.settings.load import HOME, load_settings, preset_path
from bertc.workflow.direct import run_stages

TERM = "今天天气很好"


def build_settings(domain_directory):
    layer = {
        "backbone": {"start_from": str(domain_directory / "bert")},
        "further": {"tokens": 512, "length": 32, "rows": 4},
        "terms": [{"path": str(domain_directory / "terms.txt")}],
        "tasks": {
            "corrector": {"train": [], "threshold": 0, "tokens": 512},
            "tagger": {"epochs": 1, "freeze": 1},
        },
    }
    return load_settings(preset_path("smoke"), layer)


@pytest.fixture(scope="module")
def domain_directory(tmp_path_factory, smoke_results):
    domain_directory = tmp_path_factory.mktemp("domain")
    shutil.copytree(smoke_results / "bundles" / "backbone", domain_directory / "bert")
    (domain_directory / "terms.txt").write_text(f"{TERM} nz\n", encoding="utf-8")
    run_stages(
        build_settings(domain_directory),
        ["results/bundles/corrector", "results/bundles/tagger"],
        domain_directory / "results",
        1,
    )
    return domain_directory


def test_terms_are_included_in_both_bundles(domain_directory):
    bundles = domain_directory / "results" / "bundles"
    edits = Corrector.from_pretrained(bundles / "corrector").check(f"我们{TERM}")
    assert [edit.start for edit in edits] == [0, 1]
    analysis = Tagger.from_pretrained(bundles / "tagger").predict(f"我们{TERM}")
    assert (analysis.words[-1], analysis.pos[-1]) == (TERM, "nz")
    assert str(domain_directory) not in "".join(
        path.read_text("utf-8") for path in bundles.glob("*/*.[jm][sd]*")
    )


def test_held_out_score_matches_its_predictions(domain_directory):
    report = read_json(domain_directory / "results" / "corrector.held_out.json")
    lines = (
        (domain_directory / "results" / "corrector.held_out.predictions.jsonl")
        .read_text("utf-8")
        .splitlines()
    )
    rows = list(map(json.loads, lines))
    false_positives = [row["output"] != row["written"] for row in rows if row["written"] == row["right"]]
    assert (report["sentences"], report["held_out_false_alarm_rate"]) == (
        len(false_positives),
        sum(false_positives) / len(false_positives),
    )
    positions = [
        position for row in rows for position in zip(row["written"], row["right"], row["output"], strict=True)
    ]
    assert report["synthetic_errors"] == sum(source != target for source, target, _ in positions)
    assert "f1" not in report


def test_corrector_test_is_excluded_from_the_corpus_by_default_with_start_from(domain_directory, tmp_path):
    sentence = (HOME / "tests" / "data" / "everyday.txt").read_text("utf-8").splitlines()[3]
    (tmp_path / "own.tsv").write_text(f"错{sentence[1:]}\t{sentence}\n", encoding="utf-8")
    layer = {"tasks": {"corrector": {"tests": {"own": {"path": str(tmp_path / "own.tsv")}}}}}
    settings = load_settings(
        preset_path("smoke"), layer, {"backbone": {"start_from": str(domain_directory / "bert")}}
    )
    run_stages(settings, ["corpus"], tmp_path, cores=1)
    assert sentence not in list(read_training_documents(get_stage_output(settings, tmp_path, "corpus")))
