"""Evaluating a corrector on the corpus's held-out sentences, both clean and with synthetic errors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bertc.bundles.bundle import load_bundle
from bertc.metrics import Evaluation, compute_bootstrap_interval, compute_ratio
from bertc.settings import Settings
from bertc.tasks.corrector.batches import CorrectorBatches
from bertc.tasks.corrector.data import load_uncontaminated_halves, read_data
from bertc.tasks.corrector.edits import compute_edits
from bertc.tasks.corrector.predict import Corrector
from bertc.tasks.corrector.score import classify_outcome, predict_in_batches
from bertc.tasks.corrector.settings import CorrectorTask

NOTE = (
    "Held-out text, taken as clean, and a copy with errors from the generator that training used. "
    "Recall of real errors is lower."
)


def evaluate(
    settings: Settings,
    name: str,
    model: Path,
    corpus: Path,
    tokens: Path,
    seen: frozenset[str] = frozenset(),
    splits: Path | None = None,
) -> Evaluation:
    """Return the scores on the half of the held-out text that calibration did not use."""
    corrector = Corrector(load_bundle(model, Corrector.kind, run=settings.run), settings.run)
    task = settings.tasks[name]
    assert isinstance(task, CorrectorTask)
    data = read_data(task, splits)
    _, sentences = load_uncontaminated_halves(data, corpus, seen, settings.corpus.shares)
    clean_texts = [text for texts in sentences.values() for text in texts]
    noisy_texts = CorrectorBatches(
        settings, task, corrector.tokenizer, tokens, data.sources
    ).add_synthetic_errors(clean_texts)
    error_pairs = [pair for pair in zip(noisy_texts, clean_texts, strict=True) if pair[0] != pair[1]]
    pairs = [(text, text) for text in clean_texts] + error_pairs
    predictions = [
        {
            "written": source_text,
            "right": target_text,
            "output": output,
            "outcome": classify_outcome(source_text, target_text, output),
        }
        for (source_text, target_text), output in zip(
            pairs, predict_in_batches(corrector.correct, [pair[0] for pair in pairs], "Scoring"), strict=True
        )
    ]
    false_positive_counts = [(row["outcome"] == "false_alarm", 1) for row in predictions[: len(clean_texts)]]
    correction_counts = [
        _count_corrected_errors(row["written"], row["right"], row["output"])
        for row in predictions[len(clean_texts) :]
    ]
    scores = _compute_ratio_scores("held_out_false_alarm_rate", false_positive_counts)
    scores |= _compute_ratio_scores("synthetic_error_recall", correction_counts)
    counts = {
        "sentences": len(clean_texts),
        "synthetic_errors": sum(error_count for _, error_count in correction_counts),
    }
    return Evaluation(scores | counts | {"threshold": corrector.threshold, "note": NOTE}, predictions)


def _count_corrected_errors(source_text: str, target_text: str, output: str) -> tuple[int, int]:
    """Return the number of corrected errors and the number of errors."""
    expected_edits, actual_edits = (set(compute_edits(source_text, side)) for side in (target_text, output))
    return len(expected_edits & actual_edits), len(expected_edits)


def _compute_ratio_scores(name: str, counts: Sequence[tuple[int, int]]) -> dict[str, object]:
    """Return a ratio and its interval from per-sentence (numerator, denominator), or None if empty."""
    if not counts:
        return {name: None}
    interval = compute_bootstrap_interval(counts, lambda totals: compute_ratio(*totals.T))
    return {name: float(compute_ratio(*np.sum(counts, 0))), f"{name}_ci95": interval}
