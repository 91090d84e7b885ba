from itertools import pairwise

import numpy as np
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.text.windows import batch_sentences, compute_token_windows, split_sentences

EDGE_CASE_CHARACTERS = st.sampled_from("好。！？!?”』) \n\r\t\u3000\x1c\x85\u2028a=\u0301\u200d\ufe0f👩🏽")
TEXTS = st.text(st.characters() | EDGE_CASE_CHARACTERS | EDGE_CASE_CHARACTERS, max_size=40)


@pytest.mark.parametrize(
    "sentences",
    [
        ["下雨了。", "他说：“走吧！”", "真的？！", "没有句号"],
        ["店名叫“𠮷家”……味道很不措"],
        ["见 a.cn/b?c=1，涨了2.5%!", "好?"],
    ],
)
def test_sentences_end_at_terminal_punctuation(sentences):
    for separator in ("", " ", "\r\n"):
        text = separator + separator.join(sentences) + separator
        assert [text[start:end] for start, end in split_sentences(text)] == sentences


def test_line_break_ends_sentence():
    assert split_sentences("标题 \r\n\u3000正文") == [(0, 2), (6, 8)]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(TEXTS)
def test_splitting_omits_only_white_space_and_is_idempotent(text):
    spans = split_sentences(text)
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    assert edges == sorted(edges)
    assert not "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)).strip()
    for start, end in spans:
        assert text[start:end] == text[start:end].strip() != ""
        assert split_sentences(text[start:end]) == [(0, end - start)]
    graphemes = {match.start() for match in regex.finditer(r"\X", text)}
    assert all(end in graphemes for (_, end), (start, _) in pairwise(spans) if end == start)


@settings(derandomize=True, deadline=None)
@given(st.lists(TEXTS, max_size=5), st.integers(1, 30))
def test_batches_contain_every_sentence_in_order(texts, character_budget):
    batches = list(batch_sentences(texts, character_budget))
    actual = [row for b in batches for row in zip(b.text_indices, b.offsets, b.sentences, strict=True)]
    assert actual == [(n, a, text[a:b]) for n, text in enumerate(texts) for a, b in split_sentences(text)]
    assert all(sum(map(len, batch.sentences[:-1])) < character_budget for batch in batches)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 300), max_size=6), st.sampled_from([8, 13, 64, 128]))
def test_each_token_is_in_one_output_range_with_context(lengths, size):
    bounds = np.cumsum([0, *lengths])
    windows = compute_token_windows(bounds, size).tolist()
    assert [token for *_, low, high in windows for token in range(low, high)] == list(range(bounds[-1]))
    for start, end, output_start, output_end in windows:
        sequence = bounds.searchsorted(start, "right")
        first, last = bounds[sequence - 1 : sequence + 1]
        assert end <= last and end - start == min(size, last - first)
        assert start == output_start == first or output_start - start >= size // 8
        assert end == output_end == last or end - output_end >= size // 8
