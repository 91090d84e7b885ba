import re
import textwrap

import pytest
from corpus_samples import ALPHABET, generate_sentences
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.corpus.overlap import Fingerprints, OverlapIndex, find_contaminated_texts
from bertc.text.han import normalize_for_matching

LONG_TEXT = "".join(ALPHABET[:30])
# Slices of one string, so that shared n-grams of every length are common.
SUBSTRINGS = st.builds(
    lambda start, size: LONG_TEXT[start : start + size], st.integers(0, 3), st.integers(0, 15)
)
TEXTS = st.lists(
    st.lists(st.one_of(SUBSTRINGS, st.sampled_from("。，a ")), max_size=4).map("".join), max_size=4
)


def extract_han(text):
    return re.sub("[。，a ]", "", text)


def extract_ngrams(text):
    return {extract_han(text)[start : start + 13] for start in range(len(extract_han(text)) - 12)}


def split_sentences(text):
    return re.findall("[^。]+。{0,3}|。{1,3}", text)


def compute_reference_keys(text):
    return extract_ngrams(text) | {
        extract_han(part) for part in (text, *split_sentences(text)) if len(extract_han(part)) >= 8
    }


def has_reference_overlap(evaluation_text, texts):
    """Return whether `evaluation_text` overlaps `texts`, by a pure Python implementation of the rule."""
    segments = [segment for text in texts for segment in split_sentences(text)]
    series = texts + [
        "".join(segments[index : index + count]) for index in range(len(segments)) for count in range(1, 5)
    ]
    training_keys = extract_ngrams("".join(texts)) | set(map(extract_han, series))
    return bool(compute_reference_keys(evaluation_text) & training_keys) or normalize_for_matching(
        evaluation_text
    ) in map(normalize_for_matching, filter(None, series))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(TEXTS, TEXTS)
def test_overlap_matches_reference_implementation(tests, texts):
    tests = [test for test in tests if normalize_for_matching(test).isalpha()]
    assert find_contaminated_texts(tests, iter(texts)).tolist() == [
        has_reference_overlap(test, texts) for test in tests
    ]


def test_overlap_boundary_cases():
    overlap = OverlapIndex([LONG_TEXT, "甲乙丙丁戊己庚辛！好的。", "子丑寅。", "iPhone 壳", "New York"])
    cases = {
        f"前{LONG_TEXT[2:15]}后": True,
        f"前{LONG_TEXT[2:14]}后": False,
        f"{LONG_TEXT[2:8]}, {LONG_TEXT[8:15]}": True,
        "你好。甲乙丙丁，戊己庚辛?再见": True,
        "甲乙丙丁戊己庚辛壬": False,
        "好的。": False,
        "子丑寅": True,
        "你好。子丑，寅！再见": True,
        "子丑寅卯": False,
        "ＩＰｈｏｎｅ壳": True,
        "iPad 壳": False,
        "new york.": True,
        "New Haven": False,
    }
    assert {text: overlap.find_overlapping_texts([text])[0] for text in cases} == cases


@pytest.mark.parametrize("width", [5, 11, 30])
@pytest.mark.parametrize("in_one_text", [False, True])
def test_overlap_is_detected_across_line_breaks(width, in_one_text):
    """The text fills more than one batch."""
    test_sentences = [
        sentence for length in (6, 10, 14) for sentence in generate_sentences(5_000, length, length)
    ]
    lines = textwrap.wrap("".join(test_sentences), width)
    assert find_contaminated_texts(test_sentences, ["\n".join(lines)] if in_one_text else lines).all()
    assert not find_contaminated_texts(generate_sentences(500, 99, 10), lines).any()


def test_only_the_overlapping_sentences_are_removed():
    first, test, last = generate_sentences(3)
    fingerprints = Fingerprints(
        [f"{first}他说：“{test}”{last}", first, test, first + test[:9], test[9:] + last]
    )
    assert fingerprints.remove_matched_sentences(OverlapIndex([test]).find_matches(fingerprints)) == (
        [first + last, first, "", first, last],
        4,
    )


def test_overlap_is_detected_in_every_batch():
    texts = generate_sentences(20_000)
    assert OverlapIndex(texts[::1000]).find_overlapping_texts(texts).nonzero()[0].tolist() == list(
        range(0, 20_000, 1000)
    )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(TEXTS, TEXTS, st.sampled_from([" ", "\t ", "  "]))
def test_numbers_in_anonymised_text_overlap_as_their_characters_would(tests, texts, separator):
    tests, texts = ([re.sub("[。，a ]", "", text) for text in originals] for originals in (tests, texts))

    def anonymise_texts(originals, separator):
        return [
            separator.join(str(LONG_TEXT.index(character) * 7) for character in text) for text in originals
        ]

    expected = OverlapIndex(tests).find_overlapping_texts(texts).tolist()
    overlap = OverlapIndex(anonymise_texts(tests, " "))
    assert overlap.find_overlapping_texts(
        [*anonymise_texts(texts, separator), *texts]
    ).tolist() == expected + [False] * len(texts)
