"""Sampling rows from random offsets in the token shards, and pairs for next-sentence prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bertc.corpus.tokens import TokenShard, TokenSource, token_ids
from bertc.text.tokenizer import Tokenizer
from bertc.text.windows import CLOSING_PUNCTUATION, SENTENCE_TERMINATORS
from bertc.training.sampling import Mixture, hash_with_key


@dataclass(frozen=True)
class TokenRows:
    """Sampled text. The arrays are [rows, length] unless stated otherwise."""

    ids: NDArray[np.int64]
    continues_word: NDArray[np.bool_]
    starts_document: NDArray[np.bool_]
    is_swapped: NDArray[np.bool_] | None = None
    """For pairs only, [rows]: whether the second segment was replaced with that of another row."""


def count_source_tokens(sources: Sequence[TokenSource], *, held_out: bool = False) -> int:
    """Return the number of training tokens in `sources`, or of held-out tokens if `held_out` is true."""
    return sum(
        len(shard.tokens) for source in sources for shard in (source.held_out if held_out else source.train)
    )


class SentenceDetector:
    """Detects sentence starts in rows of token ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        terminators, closing_punctuation = set(SENTENCE_TERMINATORS), set(CLOSING_PUNCTUATION)
        self.is_line_break = np.array([token == "\n" for token in tokenizer.id_to_token])
        self.is_terminator = np.array([token in terminators for token in tokenizer.id_to_token])
        self.is_trailing = self.is_terminator | np.array(
            [token in closing_punctuation for token in tokenizer.id_to_token]
        )

    def find_starts(self, ids: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Return a boolean mask of the sentence starts in the [rows, length] `ids`.

        A line break is a separate sentence, because inference splits at line breaks and never encodes them.
        """
        is_end = self.is_terminator[ids]
        is_trailing = self.is_trailing[ids]
        is_line_break = self.is_line_break[ids]
        is_end[:, 1:] |= is_end[:, :-1] & is_trailing[:, 1:]
        starts = np.zeros_like(is_end)
        starts[:, 1:] = is_end[:, :-1] & ~is_trailing[:, 1:] | is_line_break[:, :-1] | is_line_break[:, 1:]
        return starts


class CorpusRowSampler:
    """Samples rows from each source in proportion to its sampling weight.

    With `sentence_detector`, a row is shifted to start at a nearby sentence start, if there is one.
    """

    def __init__(
        self,
        sources: Sequence[TokenSource],
        length: int,
        seed: int,
        sentence_detector: SentenceDetector | None = None,
        *,
        stride: int | None = None,
        held_out: bool = False,
    ) -> None:
        self.length, self.seed, self.sentence_detector = length, seed, sentence_detector
        self.stride = stride or length
        self.shards: list[TokenShard] = []
        sampling_weights = []
        for source in sources:
            shards = [shard for shard in (source.held_out if held_out else source.train) if len(shard.tokens)]
            token_count = sum(len(shard.tokens) for shard in shards)
            self.shards += shards
            sampling_weights += [source.share * len(shard.tokens) / token_count for shard in shards]
        self.mixture = Mixture(
            [-(-len(shard.tokens) // self.stride) for shard in self.shards], sampling_weights, seed
        )

    def sample_rows(self, step: int, batch_size: int) -> TokenRows:
        """Return the `batch_size` rows for `step`."""
        shard_indices, windows, epochs = self.mixture.sample_indices(step, batch_size)
        # Each epoch uses a different window offset.
        start_offsets = windows * self.stride + (hash_with_key(epochs, self.seed) % self.stride).astype(
            np.int64
        )
        max_shift = self.length // 2 if self.sentence_detector else 0
        offsets = start_offsets[:, None] + np.arange(self.length + max_shift)
        tokens, starts = np.empty(offsets.shape, self.shards[0].tokens.dtype), np.empty(offsets.shape, bool)
        for shard_index in np.unique(shard_indices):
            shard, in_shard = self.shards[shard_index], shard_indices == shard_index
            document_starts = np.asarray(shard.document_starts)
            wrapped = (offsets[in_shard] % len(shard.tokens)).astype(document_starts.dtype)
            tokens[in_shard] = np.asarray(shard.tokens)[wrapped]
            starts[in_shard] = (
                document_starts.take(document_starts.searchsorted(wrapped), mode="clip") == wrapped
            )
        if self.sentence_detector:
            is_start_candidate = starts[:, :max_shift] | self.sentence_detector.find_starts(
                token_ids(tokens[:, :max_shift])
            )
            columns = is_start_candidate.argmax(1)[:, None] + np.arange(self.length)
            tokens, starts = np.take_along_axis(tokens, columns, 1), np.take_along_axis(starts, columns, 1)
        return TokenRows(token_ids(tokens).astype(np.int64), tokens < 0, starts)


class SentencePairSampler:
    """Samples rows of `A [SEP] B` and padding. Each segment is up to half a row from a single document.

    The B segments are permuted among half of the rows, so a segment's length and form do not reveal the
    label.
    """

    def __init__(
        self,
        sources: Sequence[TokenSource],
        tokenizer: Tokenizer,
        length: int,
        seed: int,
        *,
        stride: int | None = None,
        held_out: bool = False,
    ) -> None:
        self.tokenizer, self.length, self.segment_length = tokenizer, length, (length - 1) // 2
        self.sentence_detector = SentenceDetector(tokenizer)
        # The split point is near the middle, with enough tokens for a segment on each side.
        self.row_sampler = CorpusRowSampler(
            sources, 2 * length, seed, stride=stride or length, held_out=held_out
        )

    def sample_rows(self, step: int, batch_size: int) -> TokenRows:
        """Return the `batch_size` pairs for `step`."""
        rows, row_indices = self.row_sampler.sample_rows(step, batch_size), np.arange(batch_size)
        # The noise uses the seed [seed, step].
        rng = np.random.default_rng([self.row_sampler.seed, step, 1])
        split_points, boundary_types = self._choose_split_points(rows, rng)
        document_indices = rows.starts_document.cumsum(1)
        in_document = document_indices == document_indices[row_indices, split_points, None]
        columns = np.arange(2 * self.length)
        first_lengths, second_lengths = (
            np.minimum((in_document & in_segment).sum(1), self.segment_length)
            for in_segment in (columns < split_points[:, None], columns >= split_points[:, None])
        )
        swapped, source_rows = rng.permutation(batch_size)[: batch_size // 2], row_indices.copy()
        # Swap segments with the same boundary type.
        swapped = swapped[np.argsort(boundary_types[swapped], kind="stable")]
        source_rows[swapped] = np.roll(swapped, 1)

        sep_offsets = np.arange(self.length) - first_lengths[:, None]
        second_lengths = second_lengths[source_rows, None]
        in_a, in_b = sep_offsets < 0, (sep_offsets > 0) & (sep_offsets <= second_lengths)
        row = np.where(in_b, source_rows[:, None], row_indices[:, None])
        column = split_points[row] + np.where(in_a | in_b, sep_offsets - in_b, 0)
        filler = np.where(sep_offsets == 0, self.tokenizer.sep_id, self.tokenizer.pad_id)
        return TokenRows(
            np.where(in_a | in_b, rows.ids[row, column], filler),
            (in_a | in_b) & rows.continues_word[row, column],
            sep_offsets == second_lengths + 1,
            is_swapped=source_rows != row_indices,
        )

    def _choose_split_points(
        self, rows: TokenRows, rng: np.random.Generator
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each B segment's start offset and boundary type: a sentence if possible, or a word."""
        boundary_types = (
            np.where(self.sentence_detector.find_starts(rows.ids), 2, ~rows.continues_word)
            - 3 * rows.starts_document
        )
        middle = boundary_types[:, self.segment_length : self.segment_length + self.length]
        return self.segment_length + (middle + rng.random(middle.shape)).argmax(1), middle.max(1)
