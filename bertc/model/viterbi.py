"""Viterbi decoding for a linear-chain CRF."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

ChainParameters = tuple[NDArray, NDArray, NDArray]
"""The [tags] start values, [tags] end values and [tags, tags] values for a transition from tag i to j."""

MAX_BATCH_SCORES = 1 << 25
MAX_SINGLE_SENTENCE_SCORES = 1 << 17


def decode_best_tags(scores: NDArray, transitions: NDArray, bounds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the [tokens] tags of the highest-scoring path through each sentence between `bounds`.

    `scores` is [tokens, tags], and includes the start and end scores. `transitions` is [tags, tags]. A score
    of -inf forbids a tag or a transition.
    """
    if len(bounds) == 2 and len(scores) * transitions.size <= MAX_SINGLE_SENTENCE_SCORES:
        return _decode_sentence(scores, transitions)
    # Each step of batch decoding holds tags² scores per sentence.
    batch_size = max(1, MAX_BATCH_SCORES // transitions.size)
    batch_bounds = (bounds[first : first + batch_size + 1] for first in range(0, len(bounds) - 1, batch_size))
    return np.concatenate(
        [_decode_batch(scores[part[0] : part[-1]], transitions, part - part[0]) for part in batch_bounds]
    )


def _decode_sentence(scores: NDArray, transitions: NDArray) -> NDArray[np.int64]:
    """Decode one short sentence. Call overhead dominates, so this makes half the calls of `_decode_batch`."""
    best_scores, incoming = scores.copy(), np.ascontiguousarray(transitions.T, scores.dtype)
    for previous, current in pairwise(best_scores):
        current += np.maximum.reduce(previous + incoming, 1)
    tags = [int(best_scores[-1].argmax())]
    for backpointers in (best_scores[-2::-1, None] + incoming).argmax(2).tolist():
        tags.append(backpointers[tags[-1]])
    return np.array(tags[::-1])


def _decode_batch(scores: NDArray, transitions: NDArray, bounds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Decode all sentences together, one position at a time."""
    lengths, tag_count = np.diff(bounds), len(transitions)
    longest_first = np.argsort(-lengths, kind="stable")
    active_counts = np.searchsorted(-lengths[longest_first], -np.arange(lengths.max()))
    offsets = np.cumsum(active_counts) - active_counts
    positions = np.repeat(np.arange(len(active_counts)), active_counts)
    token_indices = bounds[longest_first][np.arange(len(positions)) - offsets[positions]] + positions
    best_scores = np.ascontiguousarray(scores.take(token_indices, 0).T)
    steps = list(zip(offsets.tolist(), active_counts.tolist(), strict=True))
    # The last column is the transition out of a sentence.
    padded_transitions = np.zeros((tag_count, tag_count + 1), best_scores.dtype)
    padded_transitions[:, :tag_count] = transitions

    step_transitions, previous = padded_transitions[:, :tag_count, None], best_scores[:, None]
    for offset, active_count in steps[1:]:
        current = best_scores[:, offset : offset + active_count]
        current += np.maximum.reduce(previous[..., :active_count] + step_transitions)
        previous = current[:, None]

    next_tags, sorted_tags = np.full(len(lengths), tag_count), np.empty(len(token_indices), np.int64)
    for offset, active_count in reversed(steps):
        path_scores = best_scores[:, offset : offset + active_count] + padded_transitions.take(
            next_tags[:active_count], 1
        )
        sorted_tags[offset : offset + active_count] = next_tags[:active_count] = path_scores.argmax(0)
    tags = np.empty_like(sorted_tags)
    tags[token_indices] = sorted_tags
    return tags
