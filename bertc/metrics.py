"""Helpers shared by all metrics: ratios, and 95% bootstrap confidence intervals."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]
    predictions: list[dict[str, Any]]
    """One prediction per example, in test set order."""
    inputs: Sequence[Sequence[str]] = ()
    """The input texts of `predict` for each example. Empty if the input is the prediction's `text`."""


class ConfidenceInterval(list[float]):
    """The lower and upper bound of a score's 95% confidence interval."""

    bootstrap_samples: NDArray[np.float64]
    """The score on each resample. All models use the same resamples, which allows paired comparisons."""


def compute_ratio(numerator: ArrayLike, denominator: ArrayLike) -> NDArray[np.float64]:
    """Return `numerator / denominator` elementwise. A zero denominator is replaced by 1, so 0 / 0 is 0."""
    return np.asarray(numerator) / np.where(np.asarray(denominator) == 0, 1, denominator)


def compute_bootstrap_interval(counts: ArrayLike, compute_score: Callable[[NDArray], NDArray]) -> list[float]:
    """Return the 95% bootstrap confidence interval of a score. The result is deterministic.

    `counts` is [sentences, columns]. `compute_score` maps [resamples, columns] sums to [resamples] scores.
    """
    return compute_confidence_interval(compute_score(compute_resample_sums(counts)))


def compute_resample_sums(counts: ArrayLike) -> NDArray[np.float64]:
    """Return the [resamples, columns] sums of each bootstrap resample of the [rows, columns] `counts`."""
    rows = np.asarray(counts, np.float64)
    return np.stack(
        [np.bincount(indices, minlength=len(rows)) @ rows for indices in generate_resample_indices(len(rows))]
    )


def compute_mean_scores(example_scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Return the mean of each score over the examples as `NAME`, and its interval as `NAME_ci95`."""
    scores: dict[str, Any] = {}
    for name in example_scores[0]:
        values = np.array([example[name] for example in example_scores], np.float64)
        samples = [values[indices].mean() for indices in generate_resample_indices(len(values))]
        scores |= {name: float(values.mean()), f"{name}_ci95": compute_confidence_interval(samples)}
    return scores


def generate_resample_indices(example_count: int) -> Iterator[NDArray[np.int64]]:
    """Yield the [example_count] indices of each bootstrap resample, from a fixed seed."""
    rng = np.random.default_rng(0)
    return (rng.integers(example_count, size=example_count) for _ in range(RESAMPLE_COUNT))


def compute_confidence_interval(samples: ArrayLike) -> ConfidenceInterval:
    """Return the 2.5th and 97.5th percentiles of the bootstrap `samples`."""
    bounds = ConfidenceInterval(np.percentile(np.asarray(samples), [2.5, 97.5]).tolist())
    bounds.bootstrap_samples = np.asarray(samples, np.float64)
    return bounds
