from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.text.terms import TermMatcher

LETTERS = st.sampled_from("山水a \0𠮷\ud800")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.lists(LETTERS, max_size=3).map("".join)), st.lists(LETTERS, max_size=20).map("".join))
def test_all_matches_are_sorted_by_start_then_longest_first(words, text):
    spans = [(start, end) for start in range(len(text)) for end in range(len(text), start, -1)]
    assert TermMatcher(words).find_spans(text) == [(a, b) for a, b in spans if text[a:b] in words]
