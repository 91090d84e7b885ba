"""Sampling in reshuffled epochs, with random access so that resuming needs no replay of earlier steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bertc.training.objective import Batch

FEISTEL_ROUNDS = 4
MIXTURE_PERIOD = 2**17


def hash_with_key(values: NDArray[np.integer], key: NDArray[np.integer] | int) -> NDArray[np.uint64]:
    """Return the SplitMix64 hash of each value with its `key`."""
    mixed = (np.atleast_1d(key).astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    mixed = mixed + values.astype(np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint64(multiplier)
    return mixed ^ (mixed >> 31)


def shuffle_indices(
    sample_indices: NDArray[np.integer], size: NDArray[np.integer] | int, seed: int
) -> NDArray[np.int64]:
    """Return the item index, less than `size`, for each of `sample_indices`.

    Every `size` consecutive samples form an epoch, and each epoch has a different permutation.
    """
    sizes = np.broadcast_to(size, sample_indices.shape).astype(np.uint64)
    epochs, items = np.divmod(sample_indices.astype(np.uint64), sizes)
    keys = hash_with_key(epochs, seed)
    half_bit_counts = (np.frexp(sizes)[1].astype(np.uint64) + 1) // 2
    # A Feistel network permutes a range whose size is a power of four. Cycle walking restricts it to `size`.
    pending = np.arange(len(items))
    while len(pending):
        half_bits, key = half_bit_counts[pending], keys[pending]
        left, right = np.divmod(items[pending], np.uint64(1) << half_bits)
        for round_index in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (hash_with_key(right, key + round_index) >> (64 - half_bits))
        items[pending] = (left << half_bits) | right
        pending = pending[items[pending] >= sizes[pending]]
    return items.astype(np.int64)


class Mixture:
    """Interleaves epochs over several sources, in proportion to their sampling weights."""

    def __init__(self, sizes: Sequence[int], sampling_weights: Sequence[float], seed: int) -> None:
        self.sizes, self.seed = np.array(sizes), seed
        self.sample_counts = np.maximum(
            1, np.round(np.array(sampling_weights) / sum(sampling_weights) * MIXTURE_PERIOD)
        ).astype(np.int64)
        source_indices = np.repeat(np.arange(len(sizes)), self.sample_counts)
        ranks = np.concatenate([np.arange(count) for count in self.sample_counts])
        order = np.argsort((ranks + 0.5) / self.sample_counts[source_indices], kind="stable")
        self.source_indices, self.ranks = source_indices[order], ranks[order]

    def sample_indices(
        self, step: int, count: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """Return the [count] source indices, item indices and epoch numbers of the samples for `step`."""
        periods, offsets = np.divmod(np.arange(step * count, (step + 1) * count), len(self.source_indices))
        source_indices = self.source_indices[offsets]
        sample_indices = periods * self.sample_counts[source_indices] + self.ranks[offsets]
        sizes = self.sizes[source_indices]
        return source_indices, shuffle_indices(sample_indices, sizes, self.seed), sample_indices // sizes


def sample_packed_rows(packed: Batch, step: int, batch_size: int, seed: int) -> Batch:
    """Return the batch for `step`, sampled from the rows of the in-memory data set `packed`."""
    row_indices = shuffle_indices(
        np.arange(step * batch_size, (step + 1) * batch_size), len(packed["ids"]), seed
    )
    return {name: values[row_indices] for name, values in packed.items()}


def estimate_packed_row_count(sentence_count: int, total_sentences: int, total_rows: int) -> int:
    """Return the mean number of packed rows that contain `sentence_count` sentences, and at least 1."""
    return max(1, round(sentence_count * total_rows / total_sentences))
