import re
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import rjieba
from corpus_samples import generate_sentences, run_data_stages, write_file
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.corpus.dedup import find_first_occurrences
from bertc.corpus.filters import filter_documents
from bertc.corpus.shards import read_held_out_documents, read_training_documents
from bertc.corpus.splits import select_held_out_documents
from bertc.corpus.tokens import (
    TokenShard,
    compute_sampling_weights,
    load_token_counts,
    open_tokens,
    write_token_shard,
)
from bertc.corpus.vocab import learn_tokenizer
from bertc.errors import UserError
from bertc.files import read_json
from bertc.pretraining.continued import write_backbone_vocab
from bertc.settings import Corpus, Source
from bertc.settings.load import load_settings
from bertc.text.tokenizer import Tokenizer

NEWS, (TEST, DEV, OTHER, BOILERPLATE) = generate_sentences(9000, 1), generate_sentences(4, 3)
# Each has a distinct ending, so that no repeated n-gram spans a review and the boilerplate.
REVIEWS = [f"{text[:-1]}{chr(0x6000 + index)}。" for index, text in enumerate(generate_sentences(400, 2))]
LOW_QUALITY_TEXTS = ["好", "\x00\x07\u200b", "1234 5678 90", "哈哈哈哈哈哈哈哈", "乱码\ufffd\ufffd乱码"]
CORPUS_SETTINGS = Corpus(sources=[Source(path="unread")], exclude=[], min_characters=1)


def create_settings(directory, *texts, **corpus):
    pairs = {
        "path": write_file(directory / "pairs.tsv", "".join(f"{text}\t{text}\n" for text in (DEV, TEST)))
    }
    sources = [
        {"path": write_file(directory / f"{index}.txt", "\n".join(text))} for index, text in enumerate(texts)
    ]
    task = {"dev": [pairs | {"lines": [0, 1]}], "tests": {"mine": pairs | {"lines": [1, 2]}}}
    return load_settings(
        {"corpus": {"sources": sources, "exclude": ["mine"]} | corpus, "tasks": {"corrector": task}}
    )


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared")
    news = [*NEWS, *LOW_QUALITY_TEXTS, NEWS[0], DEV, OTHER + TEST]
    reviews = [NEWS[1], f" {NEWS[2]}\x01", *(review + BOILERPLATE for review in REVIEWS)]
    config = create_settings(directory, news, reviews, shards=3)
    return config, *run_data_stages(config, directory / "results", workers=1)


def test_drops_are_counted_by_reason(prepared):
    news, reviews = read_json(prepared[1] / "report.json")["sources"]
    reasons = ("too_short", "empty", "few_letters", "repetitive", "garbled", "duplicate", "test_overlap")
    assert news["dropped"] == dict.fromkeys(reasons, 1) and news["test_sentences_removed"] == 2
    assert reviews["dropped"] == {"duplicate": 2}
    for source in (news, reviews):
        kept = source["documents"] + source["held_out_documents"]
        assert source["documents_read"] == kept + sum(source["dropped"].values())


def test_every_valid_sentence_is_in_exactly_one_split(prepared):
    training, held_out = list(read_training_documents(prepared[1])), read_held_out_documents(prepared[1])
    assert sorted(text.removesuffix(BOILERPLATE) for text in sum(held_out.values(), training)) == sorted(
        [*NEWS, *REVIEWS, OTHER]
    )
    assert 0.01 <= len(held_out["0.txt"]) / len(NEWS) <= 0.031
    assert held_out["1.txt"] and BOILERPLATE not in "".join(held_out["1.txt"])
    assert "".join(training).count(BOILERPLATE) == len(REVIEWS) - len(held_out["1.txt"])


def test_output_is_independent_of_worker_count(prepared, tmp_path):
    config, *directories = prepared
    for serial_directory, parallel_directory in zip(
        directories, run_data_stages(config, tmp_path, workers=2), strict=True
    ):
        assert {path.name: path.read_bytes() for path in serial_directory.iterdir()} == {
            path.name: path.read_bytes() for path in parallel_directory.iterdir()
        }


def test_token_shards_decode_to_training_documents(prepared):
    _, corpus, vocab, tokens = prepared
    token_strings, sources = np.array(Tokenizer.load(vocab).id_to_token), open_tokens(tokens)
    shards = [shard for source in sources for shard in source.train]
    decoded = [
        "".join(part)
        for shard in shards
        for part in np.split(token_strings[shard.tokens & 0x7FFF], shard.document_starts[1:])
    ]
    assert len(shards) == 6 and decoded == list(read_training_documents(corpus))
    ids = np.concatenate([shard.tokens & 0x7FFF for shard in shards])
    assert np.array_equal(load_token_counts(tokens), np.bincount(ids, minlength=len(token_strings)))
    assert sources[0].share == pytest.approx(sum(len(shard.tokens) for shard in sources[0].train) / len(ids))
    assert sum(path.stat().st_size for path in tokens.glob("*-train-*")) <= 2.1 * len(ids)
    assert not shards[0].tokens.flags.writeable


def test_word_boundaries_are_preserved_with_byte_tokens_and_latin_text(tmp_path):
    text = "𠮷祥的图书馆 unlikely words 开门了"
    tokenizer = learn_tokenizer([text[1:], "like like"], 512)
    write_token_shard(tmp_path / "a.bin", tokenizer, [text])
    tokens = TokenShard(tmp_path / "a.bin").tokens
    words = [
        tokenizer.backend.decode(part.tolist())
        for part in np.split(tokens & 0x7FFF, np.flatnonzero(tokens >= 0)[1:])
    ]
    assert "图书馆" in words and "".join(words) == text
    assert [word.strip() for word in words if word.strip()] == [
        word for word in rjieba.cut(text) if word.strip()
    ]


def test_token_with_leading_space_starts_a_latin_word(tmp_path):
    tokenizer = learn_tokenizer(["a like a like"], 512)
    write_token_shard(tmp_path / "a.bin", tokenizer, ["a likely b"])
    decoded = [
        (tokenizer.id_to_token[token & 0x7FFF], token < 0) for token in TokenShard(tmp_path / "a.bin").tokens
    ]
    assert decoded[:4] == [("a", False), (" like", False), ("l", True), ("y", True)]


def test_truncated_shard_is_rejected(tmp_path):
    tokens = run_data_stages(create_settings(tmp_path, REVIEWS), tmp_path, workers=1)[2]
    shard = open_tokens(tokens)[0].train[0].path
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(UserError, match="missing or truncated"):
        open_tokens(tokens)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([REVIEWS, []], r"1\.txt is empty: it has no documents"),
        ([REVIEWS, REVIEWS], r"1\.txt is empty.*duplicate: 400"),
        ([REVIEWS, [TEST]], r"1\.txt is empty.*test_overlap: 1"),
        ([[OTHER]], "too small to hold any document out"),
    ],
)
def test_empty_source_is_rejected(tmp_path, texts, message):
    with pytest.raises(UserError, match=message):
        run_data_stages(create_settings(tmp_path, *texts), tmp_path / "results", workers=2)
    assert not list((tmp_path / "results").iterdir())


def test_start_from_uses_backbone_vocabulary(shared_data, tmp_path):
    write_backbone_vocab(shared_data / "released_layout/backbone", tmp_path / "vocab")
    assert Tokenizer.load(tmp_path / "vocab").size == 12_536


def test_sampling_weights_are_normalized():
    assert compute_sampling_weights([0.4, None, None], [1, 10, 20]) == pytest.approx([0.4, 0.2, 0.4])
    assert compute_sampling_weights([1, 3], [50, 1]) == [0.25, 0.75]
    with pytest.raises(ValueError, match="leave nothing"):
        Corpus(sources=[Source(path="a", share=1), Source(path="b")], exclude=[])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("甲乙 \t\n\r\u3000\x00\u200b\ud800", max_size=8)))
def test_normalization_matches_regex_reference(texts):
    def normalize_with_regex(text):
        text = re.sub("[\x00\u200b\ud800]", "", text).strip()
        return re.sub(r"\s+", lambda run: "\n" if set(run[0]) & set("\r\n") else " ", text)

    dropped = Counter()
    kept = filter_documents(texts, CORPUS_SETTINGS, dropped)
    expected = [text for text in map(normalize_with_regex, texts) if text]
    assert kept == [text for text in expected if sum(a == b for a, b in pairwise(text)) / len(text) <= 0.6]
    assert len(kept) + dropped.total() == len(texts)


def test_long_documents_are_truncated():
    assert filter_documents([OTHER], CORPUS_SETTINGS.model_copy(update={"max_characters": 5}), Counter()) == [
        OTHER[:5]
    ]


def test_deduplication_peak_memory_is_bounded():
    hashes = np.random.default_rng(0).integers(1 << 19, size=500_000).astype(np.uint64)
    lengths = np.full(len(hashes), 100, dtype=np.int32)
    tracemalloc.start()
    is_first, is_held_out = find_first_occurrences(hashes), select_held_out_documents(hashes, lengths)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(np.flatnonzero(is_first), np.sort(np.unique(hashes, return_index=True)[1]))
    assert is_held_out.sum() == 2000 and peak / len(hashes) < 40
