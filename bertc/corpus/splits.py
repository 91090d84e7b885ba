"""Splitting data by hash: held-out documents, development examples, and even shards."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bertc.text.windows import split_sentences

HELD_OUT_FRACTION = 0.01
TARGET_CHARACTERS = 80_000
"""About 2,000 sentences. A small source holds out up to MAX_HELD_OUT_FRACTION to reach this."""
MAX_HELD_OUT_FRACTION = 0.03
MAX_HELD_OUT_CHARACTERS = 200_000

MAX_PASSAGES = 8
"""The passage limit for a long document, which is one that exceeds half of the held-out size."""
LONG_CHARACTERS = 500
MAX_LONG_DOCUMENTS = 25
MIN_PASSAGE_CHARACTERS = 30
_BOUNDARY_SEARCH_CHARACTERS = 120

DEV_FRACTION = 0.1
MAX_DEV_KEYS = 1000
MIN_KEYS_TO_SPLIT = 20


def compute_held_out_size(total_characters: int) -> float:
    """Return the number of characters to hold out of a source with `total_characters`."""
    return min(
        max(
            HELD_OUT_FRACTION * total_characters,
            min(TARGET_CHARACTERS, MAX_HELD_OUT_FRACTION * total_characters),
        ),
        MAX_HELD_OUT_CHARACTERS,
    )


def select_held_out(
    hashes: NDArray[np.uint64], lengths: NDArray[np.int32]
) -> tuple[NDArray[np.bool_], dict[int, int]]:
    """Return a mask of the documents to hold out whole, and passage sizes by index of long document."""
    total_characters = int(lengths.sum())
    target_characters = compute_held_out_size(total_characters)
    is_long = lengths > max(target_characters / 2, LONG_CHARACTERS)
    if not is_long.any():
        return select_held_out_documents(hashes, lengths), {}
    long_indices = np.flatnonzero(is_long)
    passage_characters = target_characters * lengths[long_indices].sum() / total_characters
    is_selected = np.zeros(len(hashes), dtype=np.bool_)
    is_selected[~is_long] = _select_lowest_hashes(
        hashes[~is_long], lengths[~is_long], np.inf, target_characters - passage_characters
    )
    long_indices = np.sort(long_indices[np.argsort(hashes[long_indices])[:MAX_LONG_DOCUMENTS]])
    sizes = np.ceil(passage_characters * lengths[long_indices] / lengths[long_indices].sum()).astype(np.int64)
    return is_selected, dict(zip(long_indices.tolist(), sizes.tolist(), strict=True))


def extract_passages(text: str, target_characters: int) -> tuple[str, list[str]]:
    """Return the remainder of `text`, and evenly spaced passages that total about `target_characters`."""
    passage_count = max(min(MAX_PASSAGES, target_characters // MIN_PASSAGE_CHARACTERS), 1)
    boundaries = [0]
    for index in range(passage_count):
        boundaries.append(
            _find_next_boundary(text, max(boundaries[-1], (2 * index + 1) * len(text) // (2 * passage_count)))
        )
        boundaries.append(_find_next_boundary(text, boundaries[-1] + target_characters // passage_count))
    segments = [text[start:end] for start, end in pairwise([*boundaries, len(text)])]
    return "".join(segments[::2]).strip(), [passage.strip() for passage in segments[1::2] if passage.strip()]


def _find_next_boundary(text: str, offset: int) -> int:
    """Return the start of the next sentence after `offset` or, if none is in the window, of the next word."""
    window = text[offset : offset + _BOUNDARY_SEARCH_CHARACTERS]
    sentences = split_sentences(window)
    return min(offset + (sentences[1][0] if len(sentences) > 1 else window.find(" ") + 1), len(text))


def select_held_out_documents(hashes: NDArray[np.uint64], lengths: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Return a mask of the documents with the lowest hashes. Of two or more, at least one is selected."""
    target_characters = compute_held_out_size(int(lengths.sum()))
    is_selected = _select_lowest_hashes(hashes, lengths, target_characters, target_characters)
    if len(hashes) > 1 and not is_selected.any():
        is_selected[lengths.argmin()] = True
    return is_selected


def _select_lowest_hashes(
    hashes: NDArray[np.uint64], lengths: NDArray[np.int32], max_length: float, target_characters: float
) -> NDArray[np.bool_]:
    candidates = np.flatnonzero(lengths <= max_length)
    if len(candidates) > MAX_HELD_OUT_CHARACTERS:
        candidates = candidates[
            np.argpartition(hashes[candidates], MAX_HELD_OUT_CHARACTERS)[:MAX_HELD_OUT_CHARACTERS]
        ]
    candidates = candidates[np.argsort(hashes[candidates])]
    is_selected = np.zeros(len(hashes), dtype=np.bool_)
    is_selected[candidates[np.cumsum(lengths[candidates]) - lengths[candidates] < target_characters]] = True
    return is_selected


def split_balanced_shards(
    indices: NDArray[np.int64], lengths: NDArray[np.int32], shard_count: int
) -> list[NDArray[np.int64]]:
    """Return `indices` split into `shard_count` contiguous groups of about equal character count."""
    ends = np.cumsum(lengths[indices], dtype=np.int64)
    return np.split(
        indices, np.searchsorted(ends, ends[-1:].sum() * np.arange(1, shard_count) // shard_count, "right")
    )


def split_train_dev[Item](items: Sequence[Item], key: Callable[[Item], str]) -> tuple[list[Item], list[Item]]:
    """Return the training and development items, each in input order.

    Items with equal keys are in the same split. The split depends on the keys' hashes, not on the seed or
    the file order. With fewer than MIN_KEYS_TO_SPLIT keys, the development split is empty.
    """
    keys = [key(item) for item in items]
    ranked = sorted(
        set(keys), key=lambda text: hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()
    )
    dev_key_count = (
        min(round(DEV_FRACTION * len(ranked)), MAX_DEV_KEYS) if len(ranked) >= MIN_KEYS_TO_SPLIT else 0
    )
    dev_keys = set(ranked[:dev_key_count])
    return (
        [item for item, text in zip(items, keys, strict=True) if text not in dev_keys],
        [item for item, text in zip(items, keys, strict=True) if text in dev_keys],
    )
