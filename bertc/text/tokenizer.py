"""Encoding text as token ids, with offsets into the source text.

tokenizer.json defines the encoding. For the native layout, a lookup table encodes single characters, and only
Latin words and unknown characters go through the BPE model. For BERT's layout, the table encodes Han
characters, and the tokenizers library the runs between them. That library encodes any other layout.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from bertc.errors import UserError
from bertc.files import read_json, write_atomically, write_json
from bertc.text.han import CODE_POINT_COUNT, compute_text_bounds, is_han, ragged_arange, to_code_points
from bertc.text.tokenizer_backend import (
    FULL_TO_HALF_WIDTH,
    HALF_WIDTH_TRANSLATION,
    find_latin_words,
    has_native_layout,
    isolates_characters,
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_OPTIONS_FILE = "tokenizer_options.json"
_UNKNOWN = -1


@dataclass(frozen=True)
class EncodedTexts:
    """The concatenated tokens of several texts. Those of text i are `bounds[i]:bounds[i + 1]`."""

    ids: NDArray[np.int64]
    starts: NDArray[np.int64]
    """Code point offsets into the token's text. A Latin token may include the preceding space."""
    ends: NDArray[np.int64]
    bounds: NDArray[np.int64]


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, *, by_character: bool = False) -> None:
        """With `by_character`, each character is encoded separately as its first id, or 0 if it has none."""
        backend.encode_special_tokens = True
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.by_character = by_character
        ids = backend.get_vocab()
        self.size: int = max(ids.values()) + 1
        self.id_to_token = [""] * self.size
        for token, index in ids.items():
            self.id_to_token[index] = token
        self.pad_id = _find_token_id(ids, "[PAD]", "<pad>")
        self.mask_id = _find_token_id(ids, "[MASK]", "<mask>")
        added_tokens = backend.get_added_tokens_decoder()
        self.special_ids = sorted(
            {self.pad_id, self.mask_id, *(i for i in added_tokens if added_tokens[i].special)}
        )
        self.han_ids = np.flatnonzero([is_han(token) for token in self.id_to_token])

        self._has_native_layout = has_native_layout(backend)
        self._character_ids = np.full(CODE_POINT_COUNT, _UNKNOWN, dtype=np.int32)
        if self._has_native_layout:
            for character in chain((token for token in ids if len(token) == 1), FULL_TO_HALF_WIDTH):
                self._character_ids[ord(character)] = ids[character.translate(HALF_WIDTH_TRANSLATION)]
        common_han = [token for token in ids if len(token) == 1 and "\u4e00" <= token <= "\u9fff"]
        self._has_bert_layout = not by_character and isolates_characters(backend, common_han)
        if self._has_bert_layout:
            self._character_ids[to_code_points("".join(common_han))] = [ids[item] for item in common_han]
        self._uses_table = self._has_native_layout or self._has_bert_layout or by_character
        self._tokenize_unit = lru_cache(maxsize=1 << 17)(self._tokenize_unit_uncached)

    @cached_property
    def cls_id(self) -> int:
        return _find_token_id(self.backend.get_vocab(), "[CLS]", "<s>")

    @cached_property
    def sep_id(self) -> int:
        """The id of the separator between the two texts of a pair."""
        return _find_token_id(self.backend.get_vocab(), "[SEP]", "</s>")

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Return the tokenizer that is saved in `directory`."""
        path, options_path = Path(directory, "tokenizer.json"), Path(directory, _OPTIONS_FILE)
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises no more specific exception type.
            raise UserError(f"{path} is not a readable tokenizer: {error}") from error
        return cls(backend, by_character=options_path.exists() and read_json(options_path)["by_character"])

    def save(self, directory: str | Path) -> None:
        """Write tokenizer.json, and the options file if needed, to `directory`."""
        with write_atomically(Path(directory, "tokenizer.json")) as temporary_path:
            self.backend.save(str(temporary_path))
        if self.by_character:
            write_json(Path(directory, _OPTIONS_FILE), {"by_character": True})
        else:
            Path(directory, _OPTIONS_FILE).unlink(missing_ok=True)

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild_tokenizer, (self.backend, self.by_character)

    def encode(self, texts: Sequence[str]) -> EncodedTexts:
        """Return the tokens of `texts`, without special tokens. A literal `[MASK]` is encoded as text."""
        if not self._uses_table:
            return self._encode_with_backend(texts)
        character_bounds = compute_text_bounds(texts)
        joined = self.encode_joined("".join(texts), character_bounds)
        if len(texts) < 2:
            return joined
        shift = np.repeat(character_bounds[:-1], np.diff(joined.bounds))
        return EncodedTexts(joined.ids, joined.starts - shift, joined.ends - shift, joined.bounds)

    def encode_joined(self, text: str, bounds: NDArray[np.int64]) -> EncodedTexts:
        """Return the tokens of the segments of `text` between `bounds`, with offsets into `text`."""
        if not self._uses_table:
            encoded = self._encode_with_backend([text[a:b] for a, b in pairwise(bounds)])
            shift = np.repeat(bounds[:-1], np.diff(encoded.bounds))
            return EncodedTexts(encoded.ids, encoded.starts + shift, encoded.ends + shift, encoded.bounds)
        points = to_code_points(text)
        ids = self._character_ids.take(points).astype(np.int64)
        if self._has_bert_layout:
            return self._encode_runs(text, ids, bounds)
        offsets = np.arange(len(points) + 1)
        if self.by_character:
            for point in np.unique(points[ids == _UNKNOWN]).tolist():
                character_ids = self.backend.encode(
                    _replace_surrogates(chr(point)), add_special_tokens=False
                ).ids
                # Some external tokenizers emit a word-start marker before a single character.
                character_ids = [
                    index for index in character_ids if self.id_to_token[index] != "▁"
                ] or character_ids
                self._character_ids[point] = character_ids[0] if character_ids else 0
            return EncodedTexts(
                self._character_ids.take(points).astype(np.int64), offsets[:-1], offsets[1:], bounds
            )

        word_starts, word_ends = find_latin_words(points, bounds)
        unknown_offsets = np.flatnonzero(ids == _UNKNOWN)
        if not len(word_starts) and not len(unknown_offsets):
            return EncodedTexts(ids, offsets[:-1], offsets[1:], bounds)

        # Each token of a word is stored at its first character. The other characters get no token.
        token_counts = np.ones(len(points), dtype=np.int64)
        if len(word_starts):
            spans = zip(word_starts.tolist(), word_ends.tolist(), strict=True)
            word_token_ids = np.frombuffer(
                b"".join([self._tokenize_unit(text[a:b]) for a, b in spans]), dtype=np.int32
            )
            word_offsets = ragged_arange(word_starts, word_ends - word_starts)
            ids[word_offsets] = word_token_ids
            token_counts[word_offsets] = word_token_ids != _UNKNOWN
        fallback_ids = [self._tokenize_unit(text[offset]) for offset in unknown_offsets.tolist()]
        token_counts[unknown_offsets] = [len(byte_ids) // 4 for byte_ids in fallback_ids]

        starts = np.repeat(offsets[:-1], token_counts)
        ids = ids.take(starts)
        ends = np.append(starts[1:], len(points))
        byte_tokens = ragged_arange(np.searchsorted(starts, unknown_offsets), token_counts[unknown_offsets])
        ids[byte_tokens] = np.frombuffer(b"".join(fallback_ids), dtype=np.int32)
        ends[byte_tokens] = starts[byte_tokens] + 1
        return EncodedTexts(ids, starts, ends, np.searchsorted(starts, bounds))

    def _encode_runs(self, text: str, ids: NDArray[np.int64], bounds: NDArray[np.int64]) -> EncodedTexts:
        """Return the tokens of `text`, encoding each distinct run of characters without `ids` once."""
        is_split = np.append(ids != _UNKNOWN, True) | np.append(True, ids != _UNKNOWN)
        is_split[bounds] = True
        splits = np.flatnonzero(is_split)
        is_run = ids[splits[:-1]] == _UNKNOWN
        spans = zip(splits[:-1][is_run].tolist(), splits[1:][is_run].tolist(), strict=True)
        index_by_run: dict[str, int] = {}
        run_indices = [index_by_run.setdefault(text[start:end], len(index_by_run)) for start, end in spans]
        runs = self._encode_with_backend(list(index_by_run))
        token_counts = np.ones(len(is_run), np.int64)
        token_counts[is_run] = np.diff(runs.bounds)[run_indices]
        rows, is_in_run = (
            ragged_arange(runs.bounds[run_indices], token_counts[is_run]),
            is_run.repeat(token_counts),
        )
        starts = splits[:-1].repeat(token_counts)
        ids, ends = ids[starts], starts + 1
        ids[is_in_run], ends[is_in_run] = runs.ids[rows], starts[is_in_run] + runs.ends[rows]
        starts[is_in_run] += runs.starts[rows]
        return EncodedTexts(
            ids, starts, ends, np.append(0, token_counts.cumsum())[splits.searchsorted(bounds)]
        )

    def _tokenize_unit_uncached(self, unit: str) -> bytes:
        """Return int32 data: an unknown character's byte ids, or the id starting at each letter."""
        tokens = self.backend.model.tokenize(_replace_surrogates(unit).translate(HALF_WIDTH_TRANSLATION))
        if len(unit) == 1:
            return np.array([token.id for token in tokens], dtype=np.int32).tobytes()
        ids = [_UNKNOWN] * len(unit)
        for token in tokens:
            ids[token.offsets[0]] = token.id
        return np.array(ids, dtype=np.int32).tobytes()

    def _encode_with_backend(self, texts: Sequence[str]) -> EncodedTexts:
        encodings = self.backend.encode_batch(
            [_replace_surrogates(text) for text in texts], add_special_tokens=False
        )
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)
        spans = np.array(
            [span for encoding in encodings for span in encoding.offsets], dtype=np.int64
        ).reshape(-1, 2)
        return EncodedTexts(ids, spans[:, 0].copy(), spans[:, 1].copy(), compute_text_bounds(encodings))


def _rebuild_tokenizer(backend: tokenizers.Tokenizer, by_character: bool) -> Tokenizer:
    return Tokenizer(backend, by_character=by_character)


def _find_token_id(ids: dict[str, int], *names: str) -> int:
    for name in names:
        if name in ids:
            return ids[name]
    raise UserError(f"The tokenizer has no {' or '.join(names)} token.")


def _replace_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)
