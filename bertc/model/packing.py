"""Packing variable-length sequences into fixed-length rows with little padding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bertc.text.han import ragged_arange


def compute_positions(is_start: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return [rows, length] positions that restart from 0 in each row and wherever `is_start` is true."""
    column = np.arange(is_start.shape[1])
    return column - np.maximum.accumulate(np.where(is_start, column, 0), axis=1)


@dataclass(frozen=True)
class Packing:
    """The layout of sequences in a [rows, length] array. Padding forms a separate document."""

    positions: NDArray[np.int64]
    slots: NDArray[np.int64]
    """For each token of the concatenated sequences, its index in the flattened rows."""

    @classmethod
    def from_lengths(cls, lengths: NDArray[np.integer], row_length: int) -> "Packing":
        """Return a greedy packing: each row takes the longest remaining sequences that fit.

        `lengths` must be between 1 and `row_length`.
        """
        indices_by_length: list[list[int]] = [[] for _ in range(row_length + 1)]
        for index, size in enumerate(lengths.tolist()):
            indices_by_length[size].append(index)
        length_bitset = sum(1 << size for size, indices in enumerate(indices_by_length) if size and indices)
        first_slots = np.zeros(len(lengths), np.int64)
        row_count, capacity = 0, 0
        while length_bitset:
            size = (length_bitset & ((2 << capacity) - 1)).bit_length() - 1
            if size < 0:
                row_count, capacity = row_count + 1, row_length
                continue
            first_slots[indices_by_length[size].pop()] = row_count * row_length - capacity
            capacity -= size
            if not indices_by_length[size]:
                length_bitset ^= 1 << size
        is_start = np.zeros(row_count * row_length + 1, bool)
        is_start[first_slots] = is_start[first_slots + lengths] = True
        slots = ragged_arange(first_slots, lengths)
        return cls(compute_positions(is_start[:-1].reshape(row_count, row_length)), slots)

    def scatter_values(self, values: NDArray, padding: float = 0) -> NDArray:
        """Return the [tokens] `values` in the [rows, length] layout, with `padding` elsewhere."""
        rows = np.full(self.positions.size, padding, values.dtype)
        rows[self.slots] = values
        return rows.reshape(self.positions.shape)
