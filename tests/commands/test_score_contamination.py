"""`bertc score` and `bertc compare` exclude the rows that a model of a results directory was trained on."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from bertc.cli import app
from bertc.corpus.shards import read_clean_sources, read_shard
from bertc.errors import UserError
from bertc.files import read_json
from bertc.settings.load import load_settings, preset_path
from bertc.tasks.corrector.data import read_data

DATA = Path(__file__).parents[1] / "data"
NEW_PAIR = "企鹅在冰山旁边排对等候捕鱼的时机。\t企鹅在冰山旁边排队等候捕鱼的时机。"


def run_json(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def pairs_file(results, monkeypatch):
    """Line 1 is in the corpus, line 2 is a training pair, and line 3 is new."""
    monkeypatch.chdir(results.parent)
    (corpus,) = results.glob("corpus/*/data")
    document = next(iter(read_shard(read_clean_sources(corpus)[0].shards[0])))
    training_pair = "\t".join(read_data(load_settings(preset_path("smoke")).tasks["corrector"]).train[0][:2])
    Path("pairs.tsv").write_text(f"{document}\t{document}\n{training_pair}\n{NEW_PAIR}\n", "utf-8")


@pytest.mark.parametrize("model", ["results/bundles/corrector", "corrector"])
def test_rows_of_the_corpus_and_of_training_files_are_excluded_and_counted(model):
    scores = run_json(f"score {model} pairs.tsv --predictions out.jsonl")
    assert (scores["sentences"], scores["rows_left_out_as_seen"]) == (1, 2)
    assert read_json(Path("out.jsonl"))["line"] == 3 and "overlap_not_checked" not in scores


def test_a_copy_is_scored_on_every_row_unless_it_is_compared_with_the_original():
    shutil.copytree("results/bundles/corrector", "copy")
    assert run_json("score copy pairs.tsv")["sentences"] == 3
    comparison = run_json("compare copy results/bundles/corrector pairs.tsv --json --no-speed")
    assert (comparison["examples"], comparison["rows_left_out_as_seen"]) == (1, 2)


@pytest.mark.parametrize(("task", "test"), [("corrector", "sighan15"), ("tagger", "pd1998")])
def test_a_test_of_the_config_keeps_the_workflow_s_rows(task, test):
    scores = run_json(f"score results/bundles/{task} {test} --preset smoke")
    assert scores["sentences"] == read_json(Path(f"results/{test}.json"))["sentences"]


def test_a_file_of_training_rows_alone_is_rejected():
    Path("tagged.txt").write_text((DATA / "tagged.txt").read_text("utf-8").splitlines()[0], "utf-8")
    with pytest.raises(UserError, match="All 1 rows overlap the model's training data"):
        run_json("score results/bundles/tagger tagged.txt")


def test_missing_training_data_is_reported(results):
    shutil.rmtree(*results.glob("corpus/*/data"))
    scores = run_json("score results/bundles/corrector pairs.tsv")
    assert scores["rows_left_out_as_seen"] == 1 and "the corpus" in scores["overlap_not_checked"][0]
