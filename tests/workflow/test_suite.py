"""`bertc evaluate --suite`, on generated data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hf_samples import DATA
from task_samples import backbone, questions, reviews, write_json, write_table
from typer.testing import CliRunner

from bertc.bundles.bundle import load_bundle
from bertc.cli import app
from bertc.files import read_json
from bertc.metrics import Evaluation
from bertc.status.comparison import compute_paired_scores
from bertc.workflow import suite


def use_tiny_suite(monkeypatch, task_names):
    """Make the suite the preset's tasks in `task_names`, with local data."""

    def build_sources(name, seed):
        rows = reviews(20, seed)
        pairs = [(text[:3], text[3:], label) for text, label in rows]
        return {
            "sentiment": {"path": write_table(Path(f"{name}.csv"), ["text", "label"], rows)},
            "pairs": {"path": write_table(Path(f"{name}2.csv"), ["text_a", "text_b", "label"], pairs)},
            "entities": {"path": str(DATA / "tagged.txt"), "format": "pfr", "lines": [seed, 40, 2]},
            "questions": {"path": write_json(Path(f"{name}.json"), questions(10, seed))},
        }

    train, tests = build_sources("train", 0), build_sources("test", 1)
    tasks = {
        name: {"train": [train[name]], "tests": dict.fromkeys(task.tests, tests[name]), "length": 32}
        if name in task_names
        else None
        for name, task in suite.load_settings(suite.SUITE).tasks.items()
    }
    monkeypatch.setattr(suite, "SUITE", Path(write_json(Path("s.yaml"), {"preset": "suite", "tasks": tasks})))


def run_evaluate(options):
    result = CliRunner().invoke(app, ["evaluate", "mine", *options.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout, read_json(Path("evaluation/backbones.json"))["backbones"]


def test_suite_reports_the_workflow_scores_and_reuses_trainings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone(tmp_path / "mine")
    use_tiny_suite(monkeypatch, ["sentiment", "pairs", "entities", "questions"])
    table, (row,) = run_evaluate("--suite --seeds 1")
    metrics = {
        "sentiment": "accuracy",
        "pairs": "macro_f1",
        "entities": "ner_f1",
        "questions": "character_f1",
    }
    for name, metric in metrics.items():
        expected = read_json(Path(f"evaluation/results/{name}_0.json"))
        assert row[name] == pytest.approx(expected[metric]) and f"{row[name]:.3f}" in table
        assert row[f"{name}_ci95"] == pytest.approx(expected[f"{metric}_ci95"])
    assert Path("evaluation/backbones.png").read_bytes().startswith(b"\x89PNG")

    (weights,) = Path("evaluation/results/trainings/classification").glob("*/model/model.safetensors")
    modification_time = weights.stat().st_mtime_ns
    use_tiny_suite(monkeypatch, ["sentiment"])
    _, (mine, random) = run_evaluate(f"--suite --seeds 2 --random --text {DATA / 'everyday.txt'}")
    assert weights.stat().st_mtime_ns == modification_time
    assert mine["sentiment_accuracy_by_seed"][0] == row["sentiment"]
    assert len({path.read_bytes() for path in weights.parents[2].glob("*/model/model.safetensors")}) == 4
    assert random["versus_first"].keys() == {"loss", "accuracy", "sentiment"}


def test_interval_covers_seed_variation_and_is_paired():
    def evaluate_runs(*runs):
        predictions = [[{"character_f1": value} for value in run] for run in runs]
        return Evaluation(suite.average_over_seeds("task", "character_f1", predictions), [])

    assert evaluate_runs([0.2] * 9, [0.6] * 9).scores["task_ci95"] == pytest.approx([0.2, 0.6])
    runs = np.random.default_rng(0).random((3, 50))
    (paired,) = compute_paired_scores(evaluate_runs(*runs), evaluate_runs(*runs + 0.01)).values()
    assert paired["difference_ci95"] == pytest.approx([0.01, 0.01])


@pytest.mark.parametrize("is_transformers_model", [False, True])
def test_random_backbone_is_reproducible_and_shares_no_matrix(is_transformers_model, tmp_path):
    model = str(backbone(tmp_path / "mine", is_transformers_model))
    for name in "ab":
        suite.save_random_backbone(model, tmp_path / name)
    original, first, second = (
        load_bundle(tmp_path / name).encoder.state_dict() for name in ("mine", "a", "b")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    matrices = [name for name, value in original.items() if value.ndim == 2 and value.any()]
    assert matrices and not any(torch.equal(original[name], first[name]) for name in matrices)
