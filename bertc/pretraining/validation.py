"""Validation for pretraining: masked-LM loss and accuracy on held-out text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bertc.corpus.tokens import TokenSource
from bertc.metrics import compute_bootstrap_interval, compute_ratio
from bertc.model.hardware import Hardware
from bertc.pretraining.noise import Noiser
from bertc.pretraining.objective import DenoisingObjective, NextSentenceObjective
from bertc.pretraining.rows import CorpusRowSampler, SentencePairSampler, count_source_tokens
from bertc.settings import Noise, Run
from bertc.text.tokenizer import Tokenizer
from bertc.training.step import choose_micro_batch_size, split_micro_batches

# Every training config is validated with the same masks, so that held-out losses are comparable.
VALIDATION_NOISE = Noise(mask_rate=0.15, error_rate=0, scored=0)
MAX_VALIDATION_TOKENS = {"cpu": 32_768, "cuda": 262_144}
MICRO_BATCH_TOKENS = 8_192

MetricSums = dict[str, NDArray[np.float64]]
"""For each metric, a [rows, 2] array of each row's sum and item count."""


class Validator:
    """A callable that returns the loss and the accuracy on masked tokens of the held-out text."""

    def __init__(
        self,
        objective: DenoisingObjective,
        sources: Sequence[TokenSource],
        tokenizer: Tokenizer,
        length: int,
        run: Run,
        max_tokens: float = np.inf,
    ) -> None:
        self.objective, self.hardware = objective, Hardware.choose(run, training=True)
        available_tokens = count_source_tokens(sources, held_out=True)
        token_count = int(min(available_tokens, max_tokens, MAX_VALIDATION_TOKENS[self.hardware.device.type]))
        self.row_count = -(-token_count // length)
        if isinstance(objective, NextSentenceObjective):
            # At least two rows must swap their second segments.
            self.row_count = max(self.row_count, 4)
            rows = SentencePairSampler(sources, tokenizer, length, seed=0, held_out=True).sample_rows(
                0, self.row_count
            )
        else:
            rows = CorpusRowSampler(sources, length, seed=0, held_out=True).sample_rows(0, self.row_count)
        self.batch = Noiser(VALIDATION_NOISE, tokenizer, None, whole_words=True).build_batch(
            rows, np.random.default_rng(0)
        )
        self.micro_batch_size = choose_micro_batch_size(self.row_count, MICRO_BATCH_TOKENS // length)

    def __call__(self) -> dict[str, float]:
        return {
            name: float(_compute_mean(row_sums.sum(0)))
            for name, row_sums in self.compute_metric_sums().items()
        }

    def compute_metric_sums(self) -> MetricSums:
        """Return the per-row metric sums. This uses the training device and dtype, even before training."""
        self.objective.to(self.hardware.device).encoder.activation_dtype = self.hardware.dtype
        device_batches = split_micro_batches(self.batch, self.micro_batch_size, self.hardware.device)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            batch_sums = [self.objective.compute_metric_sums(micro_batch) for micro_batch in device_batches]
        return {
            name: torch.cat([sums[name] for sums in batch_sums])[: self.row_count].cpu().double().numpy()
            for name in batch_sums[0]
        }


def summarize_metrics(metric_sums: MetricSums, suffix: str = "") -> dict[str, Any]:
    """Return each metric's mean and its 95% bootstrap interval over rows, with `suffix` in the names."""
    scores: dict[str, Any] = {}
    for name, row_sums in metric_sums.items():
        scores[f"{name}{suffix}"] = float(_compute_mean(row_sums.sum(0)))
        scores[f"{name}{suffix}_ci95"] = compute_bootstrap_interval(row_sums, _compute_mean)
    return scores


def compare_metrics(before: MetricSums, after: MetricSums) -> dict[str, Any]:
    """Return the metrics before and after training, and their change.

    The change is paired by row, so its interval is much narrower than the other two.
    """
    change = {name: after[name] - before[name] * [1, 0] for name in after}
    return (
        summarize_metrics(after) | summarize_metrics(before, "_before") | summarize_metrics(change, "_change")
    )


def _compute_mean(totals: NDArray) -> NDArray[np.float64]:
    return compute_ratio(totals[..., 0], totals[..., 1])
