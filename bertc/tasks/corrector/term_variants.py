"""Variants of the user's terms that are written mostly in homophones, or lack or double one character."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from rapidfuzz.distance import Prefix

from bertc.tasks.corrector.decode import UNKNOWN_LOG_PROBABILITY, MaskedPrediction
from bertc.tasks.corrector.edits import Edit, split_edit
from bertc.tasks.corrector.terms import WORD_CONTEXT, Span, is_inside_word, segment_context
from bertc.text.han import is_han
from bertc.text.pinyin import get_fuzzy_pinyin

MIN_TERM_LENGTH = 3
MIN_LIST_SIZE = 10
# Log-probabilities are clipped to twice this, and centred on it.
NEUTRAL_LOG_PROBABILITY = -6

VariantKind = Literal["homophones", "missing", "missing_at_edge", "doubled", "doubled_at_edge"]

# The first three are logistic regressions, fitted to synthetic variants of 47,000 terms among clean text.
# The others are priors, because clean text had too few doubled variants. So is the `log_list_size` weight,
# since accidental matches grow in proportion to the list, and true ones more slowly.
VARIANT_WEIGHTS: dict[VariantKind, dict[str, float]] = {
    "homophones": {
        "constant": -2.62, "log_list_size": -0.5, "log_length": 3.19, "splits_word": -2.9, "in_word": 1.53,
        "single_characters": 0.48, "words_saved": 1.76, "masked_wrong": -0.65,
    },
    "missing": {
        "constant": -4.05, "log_list_size": -0.35, "log_length": 3.29, "splits_word": -1.0, "in_word": -0.19,
        "single_characters": 0.91, "words_saved": 1.85, "masked_right": 0.27,
    },
    "missing_at_edge": {
        "constant": -1.23, "log_list_size": -0.35, "log_length": 0.79, "splits_word": -0.16, "in_word": -2.34,
        "single_characters": 0.75, "words_saved": 1.25, "masked_right": 0.37,
    },
    "doubled": {"constant": -3.2, "log_length": 2.6, "single_characters": 2.5},
    "doubled_at_edge": {"constant": 1.2, "masked_wrong": -0.3},
}  # fmt: skip


class Variant(NamedTuple):
    kind: VariantKind
    edit: Edit
    """The edit that replaces the variant with the term. At a doubled edge, it only deletes the outer copy."""
    term_length: int


class VariantIndex:
    """An index of terms by the first characters and syllables of their variants."""

    def __init__(self, terms: Iterable[str]) -> None:
        self._terms = frozenset(terms)
        self._by_prefix: dict[str, list[str]] = defaultdict(list)
        self._by_syllables: dict[tuple[str, ...], list[tuple[str, list[str]]]] = defaultdict(list)
        for term in sorted(term for term in self._terms if len(term) >= MIN_TERM_LENGTH):
            forms = [term, term[1:], term[0] + term[2:], term[:2] + term[3:], term[:2] + term[1]]
            for prefix in {form[:MIN_TERM_LENGTH] for form in forms}:
                self._by_prefix[prefix].append(term)
            for syllables in _list_pronunciations(term):
                self._by_syllables[*syllables[:MIN_TERM_LENGTH]].append((term, syllables))

    def find_variants(self, text: str) -> Iterator[Variant]:
        """Yield the variants in `text` that are neither terms nor words of the dictionary."""
        syllables = list(map(get_fuzzy_pinyin, text))
        for start in range(len(text) - 1):
            variants = {
                variant
                for term in self._by_prefix.get(text[start : start + MIN_TERM_LENGTH], ())
                for variant in _match_length_variants(text, start, term)
            }
            for term, expected in self._by_syllables.get((*syllables[start : start + MIN_TERM_LENGTH],), ()):
                end = start + len(term)
                if syllables[start:end] == expected:
                    edit = Edit(start, end, text[start:end], term, 0.0)
                    changes = split_edit(edit)
                    # With fewer changes, it is an ordinary fuzzy match.
                    if len(changes) > len(term) // 2 and all(is_han(change.wrong) for change in changes):
                        variants.add(Variant("homophones", edit, len(term)))
            for variant in sorted(variants):
                edit = variant.edit
                if not edit.right or not (
                    edit.wrong in self._terms or edit[:2] in segment_context(text, edit.start, edit.end)
                ):
                    yield variant


def _list_pronunciations(term: str) -> Iterator[list[str]]:
    """Yield the syllables of `term` by first readings, then with one second reading, such as 重 in 重庆."""
    syllables = list(map(get_fuzzy_pinyin, term))
    if all(syllables):
        yield syllables
        for index, character in enumerate(term):
            if (second := get_fuzzy_pinyin(character, 1)) not in ("", syllables[index]):
                yield [*syllables[:index], second, *syllables[index + 1 :]]


def _match_length_variants(text: str, start: int, term: str) -> Iterator[Variant]:
    """Yield the variants of `term` at `start` that lack or double a Han character."""
    length, end = len(term), start + len(term)
    if text.startswith(term, start):
        # The outer copy may belong to the adjacent word, as in 医院院长.
        before, after = text[max(0, start - WORD_CONTEXT) : start], text[end : end + WORD_CONTEXT]
        if before.endswith(term[0]) and _is_single_word(before, len(before) - 1):
            yield Variant("doubled_at_edge", Edit(start - 1, start, term[0], "", 0.0), length)
        if after.startswith(term[-1]) and _is_single_word(after, 0):
            yield Variant("doubled_at_edge", Edit(end, end + 1, term[-1], "", 0.0), length)
        return
    index = Prefix.similarity(text[start:end], term)
    if index > 1 and is_han(term[index - 1]) and text.startswith(term[index - 1 :], start + index):
        yield Variant("doubled", Edit(start, end + 1, text[start : end + 1], term, 0.0), length)
    # The two characters that remain of a shorter term are often another name, as 北市 is in 新北市.
    elif (
        length > MIN_TERM_LENGTH and is_han(term[index]) and text.startswith(term[index + 1 :], start + index)
    ):
        edit = Edit(start, end - 1, text[start : end - 1], term, 0.0)
        if 0 < index < length - 1:
            yield Variant("missing", edit, length)
        # A term that is shortened by a whole word is an abbreviation, so a word must be broken.
        elif _is_single_word(text, end - 2 if index else start):
            # A neighbour that sounds like the character is that character, misspelt or not.
            neighbour = text[end - 1 : end] if index else text[max(start - 1, 0) : start]
            if not neighbour or get_fuzzy_pinyin(neighbour) != get_fuzzy_pinyin(term[index]):
                yield Variant("missing_at_edge", edit, length)


def _is_single_word(text: str, index: int) -> bool:
    """Return whether `text[index]` is a Han character that is part of no longer dictionary word."""
    return is_han(text[index]) and (index, index + 1) in segment_context(text, index, index + 1)


def extract_variant_features(
    text: str, variant: Variant, predictions: Sequence[MaskedPrediction], term_count: int
) -> dict[str, float]:
    """Return the features of `variant`. `predictions` has the masked prediction for each of its changes."""
    start, end, _, term, _ = variant.edit
    changes = split_edit(variant.edit)
    words = segment_context(text, start, end)
    corrected_words = segment_context(text[:start] + term + text[end:], start, start + len(term))
    return {
        "constant": 1,
        "log_list_size": math.log(max(term_count, MIN_LIST_SIZE)),
        "log_length": math.log(variant.term_length),
        "splits_word": is_inside_word(words, start, end),
        "in_word": sum(is_inside_word(words, *change[:2]) for change in changes) / len(changes),
        "single_characters": min(_count_single_characters(text, words, changes[0].start, changes[-1].end), 3),
        "words_saved": max(-2, min(2, len(words) - len(corrected_words))),
        "masked_wrong": _average_log_probability([prediction.wrong for prediction in predictions]),
        "masked_right": _average_log_probability([prediction.right for prediction in predictions]),
    }


def _count_single_characters(text: str, words: list[Span], start: int, end: int) -> int:
    """Return the number of words of one Han character in or next to `start:end`."""
    return sum(is_han(text[first:last]) for first, last in words if start <= last and first <= end)


def _average_log_probability(values: list[float]) -> float:
    """Return the mean, centred so that 0 is no evidence, as for an empty side or an unknown character."""
    return sum(
        max(value, 2 * NEUTRAL_LOG_PROBABILITY) - NEUTRAL_LOG_PROBABILITY
        for value in values
        if value not in (0, UNKNOWN_LOG_PROBABILITY)
    ) / len(values)
