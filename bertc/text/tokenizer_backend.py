"""The native tokenizer.json layout: single characters, BPE within Latin words, and byte fallback."""

import json
import string
from collections.abc import Sequence

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bertc.text.han import CODE_POINT_COUNT, to_code_points

SPECIAL_TOKENS = ("[PAD]", "[MASK]", "[CLS]", "[SEP]")
ASCII_TOKENS = ("\n", *map(chr, range(0x20, 0x7F)))
# Bytes that UTF-8 never uses, or that are ASCII tokens, are omitted to leave more ids for Han characters.
BYTE_TOKENS = tuple(
    f"<0x{byte:02X}>" for byte in range(0xF5) if byte not in (0xC0, 0xC1) and chr(byte) not in ASCII_TOKENS
)
FIXED_TOKENS = (*SPECIAL_TOKENS, *BYTE_TOKENS, *ASCII_TOKENS)

FULL_TO_HALF_WIDTH = {
    chr(ord(character) + 0xFEE0): character for character in string.digits + string.ascii_letters
}
HALF_WIDTH_TRANSLATION = str.maketrans(FULL_TO_HALF_WIDTH)

_IS_LETTER = np.zeros(CODE_POINT_COUNT, dtype=np.bool_)
_IS_LETTER[to_code_points(string.ascii_letters)] = True
_IS_LETTER[to_code_points(string.ascii_letters) + 0xFEE0] = True


def build_backend(tokens: Sequence[str]) -> tokenizers.Tokenizer:
    """Return a tokenizer with the vocabulary `tokens`, which must start with FIXED_TOKENS.

    An earlier Latin token has a higher merge priority.
    """
    ids = {token: index for index, token in enumerate(tokens)}
    merges = [
        (token[:split_index], token[split_index:])
        for token in tokens
        if token.isascii() and token.lstrip(" ").isalpha()
        for split_index in range(1, len(token))
        if token[:split_index] in ids and token[split_index:] in ids
    ]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Replace(*pair) for pair in FULL_TO_HALF_WIDTH.items()]
    )
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r" ?[A-Za-z]+|[\s\S]"), "isolated")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    return backend


def has_native_layout(backend: tokenizers.Tokenizer) -> bool:
    """Return whether `backend` has the pipeline of `build_backend`, and no added tokens but special ones."""

    def serialize_steps(tokenizer: tokenizers.Tokenizer) -> list[object]:
        return [
            step and json.loads(step.__getstate__())
            for step in (tokenizer.normalizer, tokenizer.pre_tokenizer)
        ]

    expected_steps = serialize_steps(build_backend(FIXED_TOKENS))
    return not _has_added_words(backend) and serialize_steps(backend) == expected_steps


def isolates_characters(backend: tokenizers.Tokenizer, characters: Sequence[str]) -> bool:
    """Return whether `backend` is a WordPiece tokenizer that puts spaces around each of `characters`."""
    normalizer, pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    return (
        isinstance(backend.model, models.WordPiece)
        and not (normalizer is None or pre_tokenizer is None or _has_added_words(backend))
        and normalizer.normalize_str("".join(characters)) == f" {'  '.join(characters)} "
        and pre_tokenizer.pre_tokenize_str(" a  b") == [("a", (1, 2)), ("b", (4, 5))]
    )


def _has_added_words(backend: tokenizers.Tokenizer) -> bool:
    return not all(token.special for token in backend.get_added_tokens_decoder().values())


def find_latin_words(
    points: NDArray[np.uint32], bounds: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the start and end offsets of the pre-tokenizer's Latin words, in texts joined at `bounds`."""
    is_letter = _IS_LETTER.take(points)
    joins_previous = np.zeros(len(points) + 1, dtype=np.bool_)
    joins_previous[1:-1] = is_letter[1:] & (is_letter[:-1] | (points[:-1] == ord(" ")))
    joins_previous[bounds] = False
    edges = np.flatnonzero(joins_previous[1:] != joins_previous[:-1])
    return edges[::2], edges[1::2] + 1
