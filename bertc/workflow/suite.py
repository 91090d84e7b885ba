"""The same fine-tuning of several backbones, scored with intervals over seeds and test examples."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bertc.bundles.bundle import load_bundle, save_bundle
from bertc.metrics import (
    RESAMPLE_COUNT,
    Evaluation,
    compute_bootstrap_interval,
    compute_confidence_interval,
    compute_mean_scores,
    compute_ratio,
)
from bertc.model.encoder import Encoder
from bertc.model.hf_encoder import HFEncoder
from bertc.settings import Run
from bertc.settings.load import load_settings, preset_path
from bertc.tasks.classification.score import score_labels
from bertc.workflow.direct import run_stages

SUITE = preset_path("suite")
METRIC_BY_KIND = {
    "classification": "accuracy", "sentence_pairs": "macro_f1", "tagger": "ner_f1",
    "questions": "character_f1",
}  # fmt: skip


def list_suite_metrics() -> dict[str, str]:
    """Return a title for each task's score, by task name."""
    return {name: f"{name}: {METRIC_BY_KIND[task.kind]}" for name, task in load_settings(SUITE).tasks.items()}


def run_suite(model: str, seed_count: int, run: Run, results: Path) -> Evaluation:
    """Fine-tune `model` on each task with each seed, and return its mean scores by task name.

    Finished jobs in `results` are reused. The `inputs` are those of the first task's test.
    """
    hardware = {"device": run.device, "precision": run.precision}
    suite = load_settings(SUITE, {"backbone": {"start_from": model}, "run": hardware})
    tasks = {
        f"{name}_{seed}": task.model_copy(update={"seed": seed, "tests": {f"{name}_{seed}": test}})
        for name, task in suite.tasks.items()
        for test in task.tests.values()
        for seed in range(seed_count)
    }
    run_stages(suite.model_copy(update={"tasks": tasks}), [f"results/{name}.json" for name in tasks], results)
    scores: dict[str, Any] = {}
    inputs: list[list[str]] = []
    for name, task in suite.tasks.items():
        paths = (results / f"{name}_{seed}.predictions.jsonl" for seed in range(seed_count))
        runs = [list(map(json.loads, path.read_bytes().splitlines())) for path in paths]
        scores |= average_over_seeds(name, METRIC_BY_KIND[task.kind], runs)
        inputs = inputs or [[row["text"]] for row in runs[0]]
    return Evaluation(scores, [], inputs)


def average_over_seeds(name: str, metric: str, runs: Sequence[list[dict[str, Any]]]) -> dict[str, Any]:
    """Return the mean `metric` of the predictions in `runs` as `name`, with its interval and each value.

    The bootstrap resamples both examples and seeds, identically for every backbone, so intervals are paired.
    """
    scores = [_score_predictions(metric, predictions) for predictions in runs]
    samples = np.array([score[f"{metric}_ci95"].bootstrap_samples for score in scores])
    seed_indices = np.random.default_rng(1).integers(len(runs), size=samples.shape)
    interval = compute_confidence_interval(samples[seed_indices, np.arange(RESAMPLE_COUNT)].mean(0))
    values = [score[metric] for score in scores]
    return {name: float(np.mean(values)), f"{name}_ci95": interval, f"{name}_{metric}_by_seed": values}


def _score_predictions(metric: str, predictions: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `metric` with its bootstrap samples, which a score file does not store."""
    if metric == "character_f1":
        return compute_mean_scores([{metric: row[metric]} for row in predictions])
    expected, actual = ([row[side] for row in predictions] for side in ("right", "output"))
    if metric != "ner_f1":
        return score_labels(expected, actual)
    counts = [
        (2 * sum(entity in gold for entity in predicted), len(gold) + len(predicted))
        for gold, predicted in ((a["entities"], b["entities"]) for a, b in zip(expected, actual, strict=True))
    ]
    interval = compute_bootstrap_interval(counts, lambda sums: compute_ratio(*sums.T))
    return {metric: float(compute_ratio(*np.sum(counts, 0))), f"{metric}_ci95": interval}


def save_random_backbone(model: str, output_directory: Path) -> None:
    """Save a backbone with the architecture and vocabulary of `model`, and seeded random weights."""
    bundle = load_bundle(model, trainable=True)
    trained: Any = bundle.encoder
    torch.manual_seed(1)
    encoder = (
        Encoder(trained.shape)
        if isinstance(trained, Encoder)
        else HFEncoder(type(trained.model)(trained.model.config), bundle.tokenizer)
    )
    save_bundle(replace(bundle, encoder=encoder, info={"window": bundle.info["window"]}), output_directory)
