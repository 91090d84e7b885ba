"""The contents of the corpus and the vocabulary. The text is model-written or random."""

import textwrap

import pytest
from corpus_samples import generate_sentences, run_data_stages, write_file

from bertc.corpus.shards import read_held_out_documents, read_training_documents
from bertc.corpus.splits import extract_passages
from bertc.corpus.vocab import MIN_PASSAGE_COUNT
from bertc.files import read_json
from bertc.pretraining.pretrain import pretrain
from bertc.settings.load import load_settings, preset_path
from bertc.text.tokenizer import Tokenizer


def create_varied_settings(directory):
    """Return settings whose text has near duplicates, wrapped test sentences and a long document."""
    tests, lines = [*generate_sentences(30, 1, 10), "味道很不错"], generate_sentences(3000, 2, 40)
    texts = [
        [*lines, *("转载" + line for line in lines[:50]), *tests[20:], "口令是 walrusteapot 或 walrusteapot"],
        textwrap.wrap("".join(generate_sentences(200, 3) + tests[:20]), 15),
        ["一本很长的书", "".join(generate_sentences(400, 4))],
    ]
    sources = [
        {"path": write_file(directory / f"{index}.txt", "\n".join(content))}
        for index, content in enumerate(texts)
    ]
    test = {
        "path": write_file(directory / "test.tsv", "".join(f"{content}\t{content}\n" for content in tests))
    }
    corpus = {"sources": sources, "exclude": ["mine"]}
    return load_settings({"corpus": corpus, "tasks": {"corrector": {"tests": {"mine": test}}}})


@pytest.fixture(scope="module")
def stage_directories(tmp_path_factory):
    directory = tmp_path_factory.mktemp("varied")
    return run_data_stages(create_varied_settings(directory), directory)


def test_near_duplicates_are_dropped(stage_directories):
    assert read_json(stage_directories[0] / "report.json")["sources"][0]["dropped"]["near_duplicate"] == 50
    assert "转载" not in "".join(
        [
            *read_training_documents(stage_directories[0]),
            *read_held_out_documents(stage_directories[0])["0.txt"],
        ]
    )


def test_output_is_independent_of_worker_count(stage_directories, tmp_path):
    for serial_directory, parallel_directory in zip(
        stage_directories, run_data_stages(create_varied_settings(tmp_path), tmp_path, workers=2), strict=True
    ):
        assert all(
            path.read_bytes() == (parallel_directory / path.name).read_bytes()
            for path in serial_directory.iterdir()
        )


def test_short_and_wrapped_test_sentences_are_removed_entirely(stage_directories):
    text = "".join(read_training_documents(stage_directories[0]))
    tests = [*generate_sentences(30, 1, 10), "味道很不错"]
    assert not [test for test in tests if test[:5] in text or test[-5:] in text]
    assert sum(sentence in text for sentence in generate_sentences(200, 3)) > 180


def test_long_document_is_held_out_as_passages(stage_directories):
    passages = read_held_out_documents(stage_directories[0])["2.txt"]
    held_out, training = "".join(passages), "".join(read_training_documents(stage_directories[0]))
    assert len(passages) >= 8 and 0.02 < len(held_out) / (400 * 21) < 0.05
    assert all((sentence in held_out) != (sentence in training) for sentence in generate_sentences(400, 4))


@pytest.mark.parametrize("separator", ["", " "])
def test_text_without_sentence_ends_is_split_at_word_boundaries(separator):
    words = [f"{index:05}" for index in range(2000)]
    remainder, passages = extract_passages(separator.join(words), 400)
    assert len(passages) == 8 and sorted("".join([remainder, *passages]).replace(" ", "")) == sorted(
        "".join(words)
    )
    assert not separator or sorted(" ".join([remainder, *passages]).split()) == words


def create_settings_with_text(directory, lines):
    sources = [{"path": write_file(directory / "text.txt", "\n".join(lines))}]
    return load_settings(preset_path("smoke"), {"corpus": {"sources": sources}})


def test_single_line_corpus_has_held_out_passages(tmp_path):
    corpus = run_data_stages(
        create_settings_with_text(tmp_path, ["".join(generate_sentences(400))]), tmp_path
    )[0]
    assert len(read_held_out_documents(corpus)["text.txt"]) > 1


def test_held_out_text_that_occurs_in_training_is_not_evaluated(tmp_path):
    boilerplate = generate_sentences(20)
    settings = create_settings_with_text(
        tmp_path, [first + second for first in boilerplate for second in boilerplate]
    )
    corpus, vocab, tokens = run_data_stages(settings, tmp_path)
    assert read_held_out_documents(corpus) == {"text.txt": []}
    pretrain(settings, vocab, tokens, tmp_path / "training")
    summary = read_json(tmp_path / "training" / "model" / "bertc.json")["info"]["training"]
    assert "loss" in summary and not [name for name in summary if "held_out" in name]


def test_vocabulary_excludes_rare_words_and_their_substrings(tmp_path):
    lines = generate_sentences(200)
    lines[:100] = [f"{line}请看 index 一节。" for line in lines[:100]]
    lines[100 : 99 + MIN_PASSAGE_COUNT] = [
        f"{line}找 wangxiaoming 。" for line in generate_sentences(MIN_PASSAGE_COUNT - 1, 1)
    ]
    lines += [f"{line}{' walrusteapot' * 30}{line}" for line in generate_sentences(3, 2, 200)]
    tokens = Tokenizer.load(
        run_data_stages(create_settings_with_text(tmp_path, lines), tmp_path)[1]
    ).id_to_token
    latin = [token for token in tokens if len(token) > 1 and token.strip().isalpha()]
    assert " index" in latin and all(token in " index" for token in latin)
