"""Two models on one labelled file: their scores and speeds, and the examples on which they differ."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertc.errors import UserError
from bertc.metrics import ConfidenceInterval, Evaluation, compute_confidence_interval
from bertc.status.mispredictions import is_correct

SAMPLE_CHARACTERS = 16_384
SAMPLE_SECONDS = 5
"""The sample for both models is limited to what the slower one processes in this time."""
SINGLE_CALL_COUNT = 15
ROUND_COUNT = 3
CHANGES = {(False, True): "better", (True, False): "worse", (False, False): "both_wrong"}

_OTHER_MODELS = ("baseline", "own_head")

Predict = Callable[..., Any]
Texts = Sequence[str]
"""The input texts of one example."""


def compute_paired_scores(a: Evaluation, b: Evaluation) -> dict[str, dict[str, Any]]:
    """Return each score that has an interval for both models, with `b` minus `a` and its interval."""
    if len(a.predictions) != len(b.predictions):
        raise UserError(
            f"One model can be scored on {len(a.predictions):,} of the examples and the other on "
            f"{len(b.predictions):,}. Take out those that only one of them can read."
        )
    scores_b = {name: entry for name, *entry in _iterate_scores_with_intervals(b.scores)}
    scores = {}
    for name, first, first_interval in _iterate_scores_with_intervals(a.scores):
        if name in scores_b:
            second, second_interval = scores_b[name]
            scores[name] = {"a": first, "b": second, "difference": second - first}
            scores[name] |= {
                "difference_ci95": compute_confidence_interval(
                    second_interval.bootstrap_samples - first_interval.bootstrap_samples
                )
            }
    if not scores:
        raise UserError(
            "The two models have no score in common on this file. `bertc score` shows each one's."
        )
    return scores


def _iterate_scores_with_intervals(
    scores: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, ConfidenceInterval]]:
    """Yield each score's name, value and interval. Nested scores follow, named as `strict.f1`."""
    for name, value in scores.items():
        if isinstance(confidence_interval := scores.get(f"{name}_ci95"), ConfidenceInterval):
            yield prefix + name, value, confidence_interval
    for name, block in scores.items():
        if isinstance(block, dict) and name not in _OTHER_MODELS:
            yield from _iterate_scores_with_intervals(block, f"{prefix}{name}.")


def find_changed_examples(a: Evaluation, b: Evaluation) -> list[dict[str, Any]]:
    """Return the examples whose outputs differ, unless both are correct. `change` compares `b` with `a`."""
    return [
        {"example": example_number, "change": change}
        | {name: first[name] for name in ("line", "text", "written", "right") if name in first}
        | {"a": first["output"], "b": second["output"]}
        for example_number, (first, second) in enumerate(zip(a.predictions, b.predictions, strict=True), 1)
        if first["output"] != second["output"]
        and (change := CHANGES.get((is_correct(first), is_correct(second))))
    ]


def measure_speeds(predict_functions: Sequence[Predict], inputs: Sequence[Texts]) -> list[dict[str, float]]:
    """Return each function's batch throughput and single-input latency on one random sample of `inputs`."""
    shuffled_inputs = [inputs[index] for index in np.random.default_rng(0).permutation(len(inputs)).tolist()]
    cumulative_characters = np.cumsum([sum(map(len, texts)) for texts in shuffled_inputs])
    single_seconds = _measure_min_seconds(
        predict_functions, [[texts] for texts in shuffled_inputs[:SINGLE_CALL_COUNT]]
    )
    min_throughput = cumulative_characters[single_seconds.shape[1] - 1] / single_seconds.sum(1).max()
    last_index = min(
        int(cumulative_characters.searchsorted(min(SAMPLE_CHARACTERS, SAMPLE_SECONDS * min_throughput))),
        len(shuffled_inputs) - 1,
    )
    batch_seconds = _measure_min_seconds(predict_functions, [shuffled_inputs[: last_index + 1]])[:, 0]
    return [
        {
            "characters_per_second": float(cumulative_characters[last_index] / batch_time),
            "milliseconds_for_one": float(1000 * single_time),
        }
        for batch_time, single_time in zip(batch_seconds, np.median(single_seconds, 1), strict=True)
    ]


def _measure_min_seconds(
    predict_functions: Sequence[Predict], calls: Sequence[Sequence[Texts]]
) -> NDArray[np.float64]:
    """Return [models, calls] seconds.

    The models are interleaved, and the minimum over the rounds excludes warm-up and background load.
    """
    seconds = np.full((len(predict_functions), len(calls)), np.inf)
    for _, (model_index, predict), (call_index, examples) in product(
        range(ROUND_COUNT), enumerate(predict_functions), enumerate(calls)
    ):
        columns, start = list(map(list, zip(*examples, strict=True))), time.perf_counter()
        predict(*columns)
        seconds[model_index, call_index] = min(seconds[model_index, call_index], time.perf_counter() - start)
    return seconds
