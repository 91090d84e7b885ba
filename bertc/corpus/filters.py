"""Per-document filters: control characters, whitespace, low-quality text and test text."""

import unicodedata
from collections import Counter
from functools import cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from bertc.corpus.overlap import Fingerprints, OverlapIndex
from bertc.settings.data import Corpus
from bertc.text.han import (
    CODE_POINT_COUNT,
    compute_han_mask,
    compute_text_bounds,
    from_code_points,
    to_code_points,
)

# Consecutive characters of the first four kinds collapse to one of the maximum kind.
_CONTROL, _SPACE, _NEWLINE, _END, _OTHER, _GARBLED, _LETTER = range(7)
_REPLACEMENTS = np.array([0, ord(" "), ord("\n"), 0], dtype=np.uint32)
_JOINERS = "\u200c\u200d"  # They change how emoji and some scripts are drawn.

MIN_LETTER_FRACTION = 0.3
MAX_GARBLED_FRACTION = 0.02
MAX_REPEAT_FRACTION = 0.6


def filter_documents(
    documents: list[str], corpus: Corpus, dropped: Counter[str], anonymised: bool = False
) -> list[str]:
    """Return the normalized `documents` that pass the filters, and count the others in `dropped` by
    reason.
    """
    if corpus.max_characters:
        documents = [document[: corpus.max_characters] for document in documents]
    codepoints, kinds = _collapse_whitespace(documents)
    ends = np.flatnonzero(kinds == _END)
    starts, lengths = ends[:-1] + 1, np.diff(ends) - 1
    dropped["empty"] += len(documents) - len(starts)
    if not len(starts):
        return []

    def compute_fractions(mask: NDArray[np.bool_]) -> NDArray[np.float64]:
        return np.diff(np.searchsorted(np.flatnonzero(mask), ends)) / lengths

    if anonymised:
        kinds[(codepoints >= ord("0")) & (codepoints <= ord("9"))] = _LETTER
    keep = np.ones(len(starts), dtype=np.bool_)
    for reason, is_rejected in (
        ("too_short", lengths < corpus.min_characters),
        ("garbled", compute_fractions(kinds == _GARBLED) > MAX_GARBLED_FRACTION),
        ("few_letters", compute_fractions((kinds != _LETTER) & (kinds != _END)) > 1 - MIN_LETTER_FRACTION),
        ("repetitive", compute_fractions(codepoints[1:] == codepoints[:-1]) > MAX_REPEAT_FRACTION),
    ):
        dropped[reason] += int((keep & is_rejected).sum())
        keep &= ~is_rejected
    return list(compress(from_code_points(codepoints[1:-1]).split("\0"), keep.tolist()))


def remove_test_overlap(
    fingerprints: Fingerprints,
    test_index: OverlapIndex,
    corpus: Corpus,
    dropped: Counter[str],
    counts: Counter[str],
) -> list[str]:
    """Return the documents without the sentences that overlap `test_index`.

    A document that this shortens below `corpus.min_characters` is dropped.
    """
    texts, removed_sentence_count = fingerprints.remove_matched_sentences(
        test_index.find_matches(fingerprints)
    )
    pairs = zip(texts, fingerprints.texts, strict=True)
    kept = [text for text, original in pairs if text is original or len(text) >= corpus.min_characters]
    counts["test_sentences_removed"] += removed_sentence_count
    dropped["test_overlap"] += len(texts) - len(kept)
    return kept


def _collapse_whitespace(documents: list[str]) -> tuple[NDArray[np.uint32], NDArray[np.uint8]]:
    """Return the code points and kinds of the non-empty documents, each delimited by a 0 on both sides."""
    codepoints = to_code_points("\0".join(["", *documents, ""])).copy()
    kinds = _build_kind_table().take(codepoints)
    kinds[compute_text_bounds(documents) + np.arange(len(documents) + 1)] = _END
    separator_indices = np.flatnonzero(kinds <= _END)
    run_starts = np.flatnonzero(np.diff(separator_indices, prepend=-2) > 1)
    max_kinds = np.maximum.reduceat(kinds[separator_indices], run_starts)
    first_indices = separator_indices[run_starts]
    codepoints[first_indices], kinds[first_indices] = _REPLACEMENTS[max_kinds], max_kinds
    if len(run_starts) == len(separator_indices) and max_kinds.min() > _CONTROL:
        return codepoints, kinds
    keep = kinds > _END
    keep[first_indices] = max_kinds > _CONTROL
    return codepoints[keep], kinds[keep]


@cache
def _build_kind_table() -> NDArray[np.uint8]:
    kinds = np.where(compute_han_mask(np.arange(CODE_POINT_COUNT)), _LETTER, _OTHER).astype(np.uint8)
    by_category = {"Cc": _CONTROL, "Cf": _CONTROL, "Co": _GARBLED, "Zs": _SPACE}
    for codepoint in np.flatnonzero(kinds[:0x10000] == _OTHER).tolist():
        category = unicodedata.category(chr(codepoint))
        kinds[codepoint] = _LETTER if category[0] in "LM" else by_category.get(category, _OTHER)
    kinds[0xD800:0xE000] = _CONTROL  # A lone surrogate cannot be encoded as UTF-8.
    for characters, kind in (
        ("\t", _SPACE),
        ("\n\r\v\f\x85\u2028\u2029", _NEWLINE),
        (_JOINERS, _OTHER),
        ("\ufffd", _GARBLED),
    ):
        kinds[to_code_points(characters)] = kind
    return kinds
