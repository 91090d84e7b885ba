import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from corpus_samples import generate_sentences
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.corpus.vocab import learn_tokenizer
from bertc.errors import UserError
from bertc.text.han import compute_han_mask, compute_text_bounds, is_han, to_code_points
from bertc.text.tokenizer import Tokenizer
from bertc.text.tokenizer_backend import FIXED_TOKENS, HALF_WIDTH_TRANSLATION

ENGLISH = "the quick brown fox jumps over the lazy dog, and then the other foxes follow them in 1998"
CORPUS = [*generate_sentences(200), ENGLISH, ENGLISH, "今天下雨了，“好”。"]
TOKENIZER = learn_tokenizer(CORPUS, 4096)
PARTS = st.sampled_from(
    ["the", " fox", "ｔｈｅ", "  ", "\r\n", "今天", "𠮷", "[MASK]", "<0xE4>", "１9", "é", "▁"]
)
TEXTS = st.lists(st.lists(st.one_of(PARTS, st.characters())).map("".join), max_size=4)
PROPERTY_SETTINGS = settings(derandomize=True, max_examples=100, deadline=None)


def tokenize_text(text, tokenizer=TOKENIZER):
    return [tokenizer.id_to_token[index] for index in tokenizer.encode([text]).ids]


def group_tokens_by_text(encoded):
    tokens = list(zip(encoded.ids.tolist(), encoded.starts.tolist(), encoded.ends.tolist(), strict=True))
    return [tokens[start:end] for start, end in zip(encoded.bounds, encoded.bounds[1:], strict=False)]


@PROPERTY_SETTINGS
@given(TEXTS)
def test_ids_and_offsets_match_tokenizers_library(texts):
    texts = [text.encode("utf-8", "replace").decode() for text in texts]
    expected = [TOKENIZER.backend.encode(text) for text in texts]
    assert group_tokens_by_text(TOKENIZER.encode(texts)) == [
        [(index, *span) for index, span in zip(encoding.ids, encoding.offsets, strict=True)]
        for encoding in expected
    ]
    assert [TOKENIZER.backend.decode(encoding.ids) for encoding in expected] == [
        t.translate(HALF_WIDTH_TRANSLATION) for t in texts
    ]


@PROPERTY_SETTINGS
@given(TEXTS)
def test_offsets_cover_any_text(texts):
    texts = [*texts, "a\ud800"]
    encoded = TOKENIZER.encode(texts)
    assert not np.isin(encoded.ids, TOKENIZER.special_ids).any()
    for text, tokens in zip(texts, group_tokens_by_text(encoded), strict=True):
        spans = dict.fromkeys((start, end) for _, start, end in tokens)
        assert [offset for start, end in spans for offset in range(start, end)] == list(range(len(text)))


def test_tokens_are_characters_latin_subwords_or_bytes():
    assert tokenize_text("今天 the fox１9") == ["今", "天", " the", " fox", "1", "9"]
    assert tokenize_text("𠮷") == ["<0xF0>", "<0xA0>", "<0xAE>", "<0xB7>"]
    assert tokenize_text("，,") == ["，", ","]
    assert "[MASK]" not in tokenize_text("[MASK]")


def test_han_character_detection():
    text = "一〇𠮷㐀a，の😀\ud800"
    assert (
        compute_han_mask(to_code_points(text)).tolist() == list(map(is_han, text)) == [True] * 4 + [False] * 5
    )
    assert {TOKENIZER.id_to_token[index] for index in TOKENIZER.han_ids} == set(
        filter(is_han, "".join(CORPUS))
    )


def test_han_characters_take_priority_over_latin_tokens():
    size = len(FIXED_TOKENS) + len({character for character in "".join(CORPUS) if not character.isascii()})
    full = learn_tokenizer([*CORPUS, *[ENGLISH] * 500], size + 3)
    assert len(full.han_ids) == len(TOKENIZER.han_ids)
    assert (
        full.size == size + 3 and sum(len(token) > 1 for token in full.id_to_token[len(FIXED_TOKENS) :]) == 3
    )


def test_unfilled_vocabulary_size_is_multiple_of_64():
    assert TOKENIZER.size < 4096 and TOKENIZER.size % 64 == 0
    with pytest.raises(UserError, match=r"vocab\.size"):
        learn_tokenizer(CORPUS, 40_000)


@pytest.mark.parametrize("by_character", [False, True])
def test_saving_and_copying_preserve_encoding(tmp_path, by_character):
    Tokenizer(TOKENIZER.backend, by_character=True).save(tmp_path)
    tokenizer = Tokenizer(TOKENIZER.backend, by_character=by_character)
    tokenizer.save(tmp_path)
    text = "the 今𠮷[MASK]"
    assert (
        tokenize_text(text, Tokenizer.load(tmp_path))
        == tokenize_text(text, copy.deepcopy(tokenizer))
        == tokenize_text(text, tokenizer)
    )
    assert (
        tokenize_text(text, tokenizer) == [tokenize_text(character)[0] for character in text]
    ) == by_character


def test_external_layout_is_encoded_by_its_backend():
    model = tokenizers.models.WordLevel({"?": 0, "今天": 1, "<pad>": 2, "[MASK]": 3, "好": 4}, "?")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    texts = ["今天 好", "", " 好"]
    tokenizer = Tokenizer(backend)
    assert group_tokens_by_text(tokenizer.encode(texts)) == [[(1, 0, 2), (4, 3, 4)], [], [(4, 1, 2)]]
    assert tokenizer.encode_joined("".join(texts), compute_text_bounds(texts)).starts.tolist() == [0, 3, 5]
    assert Tokenizer(backend, by_character=True).encode(["好 好"]).ids.tolist() == [4, 0, 4]


@pytest.mark.parametrize("handles_chinese", [True, False])
@PROPERTY_SETTINGS
@given(TEXTS)
def test_bert_layout_matches_tokenizers_library(handles_chinese, texts):
    tokens = ["[UNK]", "[PAD]", "[MASK]", "今", "天", "##天", "the", "fo", "##x", "9", "e", "[", "𠮷"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(dict(zip(tokens, range(99), strict=False))))
    backend.normalizer = tokenizers.normalizers.BertNormalizer(handle_chinese_chars=handles_chinese)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer, texts = Tokenizer(backend), [text.encode("utf-8", "replace").decode() for text in texts]
    assert tokenizer._has_bert_layout == handles_chinese
    assert group_tokens_by_text(tokenizer.encode(texts)) == [
        [(index, *span) for index, span in zip(encoding.ids, encoding.offsets, strict=True)]
        for encoding in backend.encode_batch(texts)
    ]


def test_tokenizer_is_thread_safe():
    uncached_tokenizer = Tokenizer(TOKENIZER.backend)
    texts = [f"{ENGLISH[start:]}𠮷" for start in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: tokenize_text(text, uncached_tokenizer), texts)) == list(
            map(tokenize_text, texts)
        )
