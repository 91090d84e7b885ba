"""Code point arrays, Han character detection and text normalization."""

import re
import unicodedata
from collections.abc import Sequence, Sized
from functools import cache

import numpy as np
import regex
from numpy.typing import NDArray

# 〇, extension A, the unified block, the compatibility block, and the two ideographic planes.
_HAN_RANGES = ((0x3007, 0x3007), (0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFD))
CODE_POINT_COUNT = 0x110000
HAN_PATTERN = "[" + "".join(f"{chr(first)}-{chr(last)}" for first, last in _HAN_RANGES) + "]"

_IS_HAN = np.zeros(CODE_POINT_COUNT, dtype=np.bool_)
for _first, _last in _HAN_RANGES:
    _IS_HAN[_first : _last + 1] = True

_NOT_CONTENT = regex.compile(r"[\p{P}\p{Z}\p{C}]+")

_HOMOGLYPHS = re.compile("[\u2e80-\u2fd5\uf900-\ufaff\U0002f800-\U0002fa1f]")
# Radicals that NFKC does not map, and two that it maps to rare variants.
_RADICAL_TO_IDEOGRAPH = str.maketrans(
    "⺁⺎⺒⺓⺝⺠⻁⻄⻅⻆⻉⻊⻋⻑⻓⻔⻗⻘⻙⻚⻛⻜⻝⻡⻢⻣⻤⻥⻦⻧⻨⻩⻪⻬⻮⻰⻱⼾⾭",
    "厂兀巳幺月民虎西见角贝足车長长门雨青韦页风飞食首马骨鬼鱼鸟卤麦黄黾齐齿龙龜户青",
)


def normalize_homoglyphs(text: str) -> str:
    """Return `text` with radicals and compatibility ideographs replaced by unified ideographs.

    Offsets are preserved. These homoglyphs are common in text extracted from PDFs, because fonts render both
    forms with one glyph.
    """
    return _HOMOGLYPHS.sub(
        lambda match: unicodedata.normalize("NFKC", match[0].translate(_RADICAL_TO_IDEOGRAPH)), text
    )


def is_han(character: str) -> bool:
    return len(character) == 1 and bool(_IS_HAN[ord(character)])


def compute_han_mask(points: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Return a boolean mask of the code points that are Han characters."""
    return _IS_HAN.take(points)


def to_code_points(text: str) -> NDArray[np.uint32]:
    """Return a read-only array of the code points of `text`, including lone surrogates."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")


def from_code_points(points: NDArray[np.uint32]) -> str:
    """Return the string that consists of the code points in `points`."""
    return str(points.data, "utf-32-le", "surrogatepass")


def compute_text_bounds(texts: Sequence[Sized]) -> NDArray[np.int64]:
    """Return the start offset of each text in the concatenation of `texts`, followed by the total length."""
    bounds = np.zeros(len(texts) + 1, dtype=np.int64)
    np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)), out=bounds[1:])
    return bounds


def normalize_code_points(points: NDArray[np.integer]) -> NDArray[np.uint32]:
    """Return lower-case, half-width code points for letters, digits and Han characters, and 0 for others."""
    return _build_normalization_table().take(points)


@cache
def _build_normalization_table() -> NDArray[np.uint32]:
    table = np.where(_IS_HAN, np.arange(CODE_POINT_COUNT), 0).astype(np.uint32)
    for point in np.flatnonzero(~_IS_HAN[:0x10000]).tolist():
        if chr(point).isalnum():
            table[point] = ord(unicodedata.normalize("NFKC", chr(point)).lower()[0])
    return table


def ragged_arange(starts: NDArray[np.integer] | int, lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Return the concatenation of `arange(start, start + length)` over `starts` and `lengths`."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def normalize_for_matching(text: str) -> str:
    """Return `text` normalized for duplicate detection: NFKC, case-folded, without spaces or punctuation."""
    return _NOT_CONTENT.sub("", unicodedata.normalize("NFKC", text).casefold()) or text.strip()
