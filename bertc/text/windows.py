"""Splitting text of any length into batches, sentences and windows that fit a model's context."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from bertc.text.han import compute_text_bounds, normalize_homoglyphs, ragged_arange
from bertc.text.tokenizer import EncodedTexts, Tokenizer

BATCH_CHARACTERS = 1 << 17

SENTENCE_TERMINATORS, CLOSING_PUNCTUATION = "。！？!?", "”’」』）)"
"""Stored corpora and pretraining rows depend on these, so add other punctuation only to `_SENTENCE`."""

_SENTENCE = regex.compile(
    rf"""
    (?=[^\s\x1c-\x1f])
    (?: [^{SENTENCE_TERMINATORS}｡\n\r\v\f\x85\u2028\u2029]++ | [!?](?=[A-Za-z0-9=]) )*+  # Not the ? of a URL.
    (?: [{SENTENCE_TERMINATORS}｡]
        [{SENTENCE_TERMINATORS}｡{CLOSING_PUNCTUATION}》】\p{{GCB=Extend}}\p{{GCB=ZWJ}}\p{{GCB=SpacingMark}}]*+
    )?
    """,
    regex.VERBOSE,
)

SEPARATOR = -1
INPUT_CHARACTERS = 1 << 15

Texts = Sequence[str]
"""One text, or the two of a pair."""


def batch_by_characters[Item](
    items: Iterable[Item], character_budget: int = BATCH_CHARACTERS, get_size: Callable[[Any], int] = len
) -> Iterator[list[Item]]:
    """Yield lists of `items` with about `character_budget` characters each, as measured by `get_size`."""
    batch: list[Item] = []
    character_count = 0
    for item in items:
        batch.append(item)
        character_count += get_size(item) + 1
        if character_count >= character_budget:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def _find_sentences(text: str) -> Iterator[tuple[int, str]]:
    return ((match.start(), match[0].rstrip()) for match in _SENTENCE.finditer(text))


def split_sentences(text: str) -> list[tuple[int, int]]:
    """Return (start, end) of each sentence, without surrounding white space. No other text is omitted."""
    return [(start, start + len(sentence)) for start, sentence in _find_sentences(text)]


@dataclass
class SentenceBatch:
    sentences: list[str]
    text_indices: list[int]
    """For each sentence, the index of its text."""
    offsets: list[int]
    """For each sentence, its start offset in its text."""


def batch_sentences(
    texts: Iterable[str], character_budget: int = BATCH_CHARACTERS
) -> Iterator[SentenceBatch]:
    """Yield the sentences of `texts` in order, in batches of about `character_budget` characters."""
    sentences = (
        (sentence, text_index, offset)
        for text_index, text in enumerate(texts)
        for offset, sentence in _find_sentences(text)
    )
    for batch in batch_by_characters(sentences, character_budget, lambda row: len(row[0])):
        yield SentenceBatch(*map(list, zip(*batch, strict=True)))


def compute_token_windows(bounds: NDArray[np.integer], window_size: int) -> NDArray[np.int64]:
    """Return [windows, 4] windows of at most `window_size` tokens over the sequences between `bounds`.

    Each row is (start, end, output start, output end). Every token is in the output range of exactly one
    window, with at least `window_size // 8` tokens of context on each side, or up to the end of its sequence.
    """
    starts, ends = bounds[:-1].astype(np.int64), bounds[1:].astype(np.int64)
    lengths = ends - starts
    if lengths.max(initial=0) <= window_size:
        return np.stack([starts, ends, starts, ends], 1)[lengths > 0]
    stride = window_size - 2 * (window_size // 8)
    excess = np.maximum(lengths - window_size, 0)
    window_counts = np.where(lengths > 0, 1 - (-excess // stride), 0)
    sequence_indices = np.repeat(np.arange(len(window_counts)), window_counts)
    window_indices = ragged_arange(0, window_counts)
    start = (
        starts[sequence_indices]
        + window_indices * excess[sequence_indices] // np.maximum(window_counts - 1, 1)[sequence_indices]
    )
    end = np.minimum(start + window_size, ends[sequence_indices])
    # Adjacent output ranges meet in the middle of the overlap, which is empty between two sequences.
    output_bounds = np.concatenate([start[:1], (start[1:] + end[:-1]) // 2, end[-1:]])
    return np.stack([start, end, output_bounds[:-1], output_bounds[1:]], 1)


@dataclass(frozen=True)
class Windows:
    """Concatenated sequences. Each is a window of one text, or of both texts of a pair joined by [SEP]."""

    ids: NDArray[np.int64]
    bounds: NDArray[np.int64]
    input_indices: NDArray[np.int64]
    """For each sequence, the index of its text or pair. An input without tokens has no sequence."""
    tokens: NDArray[np.int64]
    """For each id, its index in `encoded`, or `SEPARATOR`."""
    encoded: EncodedTexts

    @classmethod
    def from_inputs(
        cls, tokenizer: Tokenizer, inputs: Sequence[Texts], window_size: int, overlap: float = 0
    ) -> "Windows":
        """Return `inputs` encoded and split into windows of at most `window_size` tokens.

        Adjacent windows of a single text, or of a pair's second text, overlap by the fraction `overlap` of
        their capacity.
        """
        encoded = tokenizer.encode([normalize_homoglyphs(text) for texts in inputs for text in texts])
        spans = (range(start, end) for start, end in pairwise(encoded.bounds.tolist()))
        sequences_by_input = [
            _build_sequences([next(spans) for _ in texts], window_size, overlap) for texts in inputs
        ]
        sequences = list(chain.from_iterable(sequences_by_input))
        token_indices = np.fromiter(chain.from_iterable(sequences), np.int64)
        ids = encoded.ids[token_indices[token_indices != SEPARATOR]]
        if len(ids) < len(token_indices):
            ids = np.append(encoded.ids, tokenizer.sep_id)[token_indices]
        input_indices = np.repeat(np.arange(len(inputs)), list(map(len, sequences_by_input)))
        return cls(ids, compute_text_bounds(sequences), input_indices, token_indices, encoded)

    def iter_slices(self) -> Iterator[tuple[int, slice]]:
        """Yield each sequence's input index, and its slice of `ids`."""
        for input_index, (start, end) in zip(
            self.input_indices.tolist(), pairwise(self.bounds.tolist()), strict=True
        ):
            yield input_index, slice(start, end)


def batch_inputs(inputs: Sequence[Texts]) -> Iterator[Sequence[Texts]]:
    """Yield consecutive batches of `inputs`, to bound the memory that per-token outputs use."""
    return batch_by_characters(inputs, INPUT_CHARACTERS, lambda texts: sum(map(len, texts)))


def _build_sequences(texts: list[range], window_size: int, overlap: float) -> list[Sequence[int]]:
    if not any(texts):
        return []
    if len(texts) == 1:
        return list(split_evenly(texts[0], window_size, overlap))
    first, second = texts
    capacity = window_size - 1
    first_capacity = min(len(first), max(capacity // 2, capacity - len(second)))
    first_windows = split_evenly(first, first_capacity)
    second_windows = split_evenly(second, capacity - first_capacity, overlap)
    # The windows of two long texts are paired in order. All combinations would take quadratic time.
    window_count = max(len(first_windows), len(second_windows))
    return [
        [
            *first_windows[index * len(first_windows) // window_count],
            SEPARATOR,
            *second_windows[index * len(second_windows) // window_count],
        ]
        for index in range(window_count)
    ]


def split_evenly(tokens: range, window_size: int, overlap: float = 0) -> list[range]:
    """Return the minimum number of windows that cover `tokens`, with nearly equal, minimal lengths."""
    if len(tokens) <= window_size:
        return [tokens]
    overlap_length = int(window_size * overlap)
    remaining_length = len(tokens) - overlap_length
    window_count = -(-remaining_length // (window_size - overlap_length))
    return [
        tokens[
            index * remaining_length // window_count : (index + 1) * remaining_length // window_count
            + overlap_length
        ]
        for index in range(window_count)
    ]
