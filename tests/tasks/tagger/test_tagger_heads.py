"""Taggers whose heads have separate files and tag sets, or are absent."""

import logging
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hf_samples import save_tiny_bert
from seqeval import metrics
from seqeval.scheme import IOBES

from bertc import Tagger
from bertc.bundles.bundle import Bundle, load_bundle, save_bundle
from bertc.corpus.vocab import learn_tokenizer
from bertc.errors import UserError
from bertc.model import viterbi
from bertc.model.encoder import Encoder, EncoderShape
from bertc.settings import Run
from bertc.settings.load import load_settings
from bertc.tasks.tagger.data import check, read_data
from bertc.tasks.tagger.gold import POS_TAGS, read_gold, split_gold_sentences
from bertc.tasks.tagger.score import evaluate
from bertc.tasks.tagger.settings import TaggedSource, TaggerTask
from bertc.tasks.tagger.tags import TagSet
from bertc.tasks.tagger.train import encode_character_tags, train

RUN = Run(device="cpu", compile=False, precision="fp32")
TRAINING_CONFIG = {
    "epochs": 12,
    "length": 32,
    "rows": 4,
    "optimizer": "adamw",
    "rate": 0.01,
    "head_rate": 0.03,
}
WORDS = {"我们": "r", "明天": "t", "去": "v", "参观": "v", "北京": "ns", "公路": "n", "的": "u", "医生": "n"}
UNIVERSAL = {"r": "PRON", "t": "NOUN", "v": "VERB", "ns": "PROPN", "n": "NOUN", "u": "PART"}
TYPE_BY_WORD = {"医生": "JOB", "学": "JOB", "博物馆": "SITE"}


def sample_lines(vocabulary, count, seed):
    rng = random.Random(seed)
    return [rng.choices(list(vocabulary), k=4) for _ in range(count)]


def make_bioes_tags(size, kind):
    roles = "S" if size == 1 else "B" + "I" * (size - 2) + "E"
    return [f"{role}-{kind}" if kind else "O" for role in roles]


def make_entity_rows(words, kinds=TYPE_BY_WORD):
    return [
        row for word in words for row in zip(word, make_bioes_tags(len(word), kinds.get(word)), strict=True)
    ]


def write_source(directory, name, text, **fields):
    (directory / name).write_text(text, encoding="utf-8")
    return TaggedSource(path=str(directory / name), **fields)


def format_columns(sentences):
    return "\n".join("".join(f"{character} {tag}\n" for character, tag in rows) for rows in sentences)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory, lines = tmp_path_factory.mktemp("labels"), sample_lines(WORDS, 60, 0)
    rows = (enumerate(line, 1) for line in lines)
    texts = {
        "a.pfr": "\n".join(" ".join(f"{word}/{WORDS[word]}" for word in line) for line in lines),
        "words.txt": "\n".join(map(" ".join, lines)),
        "a.conllu": "".join(
            f"{index}\t{word}\t_\t{UNIVERSAL[WORDS[word]]}" + "\t_" * 6 + "\n"
            for row in rows
            for index, word in row
        ),
        "a.bioes": format_columns(map(make_entity_rows, sample_lines(WORDS | TYPE_BY_WORD, 60, 1))),
    }
    return {
        name.removeprefix("a.").removesuffix(".txt"): write_source(directory, name, texts[name])
        for name in texts
    }


@pytest.fixture(scope="module")
def train_tagger(tmp_path_factory):
    backbone = tmp_path_factory.mktemp("backbone") / "model"
    tokenizer = learn_tokenizer(["".join(WORDS | TYPE_BY_WORD)] * 5, 400)
    torch.manual_seed(0)
    encoder = Encoder(EncoderShape(tokenizer.size, 1, 32, 2, 64, "rotary"))
    save_bundle(Bundle("backbone", encoder, tokenizer, {}, {"window": 32}), backbone)

    def train_model(*sources, backbone_path=backbone):
        directory, task = (
            tmp_path_factory.mktemp("tagger"),
            TaggerTask(train=list(sources), **TRAINING_CONFIG),
        )
        config = load_settings().model_copy(update={"tasks": {"mine": task}, "run": RUN})
        train(config, "mine", backbone_path, directory)
        return directory / "model"

    return train_model


@pytest.fixture(scope="module")
def joint_model(train_tagger, files):
    return train_tagger(files["pfr"], files["bioes"])


def test_words_only_tagger(train_tagger, files):
    model = train_tagger(files["words"])
    tagger = Tagger.from_pretrained(model, "cpu")
    analysis = tagger.predict("我们明天去北京", {"北京": "ns"})
    assert (tagger.heads, analysis.words) == (("words",), ["我们", "明天", "去", "北京"])
    assert analysis.pos == analysis.entities == []
    scores = evaluate(model, files["pfr"], RUN).scores
    assert (scores["cws_f1"] > 0.95, scores["ner_f1"], scores["word_pos_f1"]) == (True, None, None)
    assert "Entities are not scored: the tagger wasn't trained on them" in scores["note"]


def test_parts_of_speech_come_from_the_data(train_tagger, files):
    model = train_tagger(files["conllu"])
    tagger = Tagger.from_pretrained(model, "cpu")
    assert (tagger.heads, tagger.pos_tags) == (("words", "pos"), sorted(set(UNIVERSAL.values())))
    assert tagger.predict("我们去北京").pos == ["PRON", "VERB", "PROPN"]
    scores = evaluate(model, files["pfr"], RUN).scores
    assert scores["word_pos_f1"] is None
    assert "another set of tags" in scores["note"]


def test_entities_only_tagger_on_external_backbone_keeps_exact_offsets(train_tagger, files, tmp_path):
    model = train_tagger(files["bioes"], backbone_path=save_tiny_bert(tmp_path))
    analysis = Tagger.from_pretrained(model, "cpu").predict("“𠮷” Hello\u200b👩‍💻\n我们 去博物馆")
    assert analysis.words == analysis.spans == analysis.pos == []
    assert analysis.entities[-1] == ("SITE", 18, 21, "博物馆")
    summary = load_bundle(model).info["training"]
    assert summary["dev_ner_f1"] > 0.9
    assert "dev_cws_f1" not in summary


def test_custom_entities_with_default_words_and_pos(joint_model, files):
    tagger = Tagger.from_pretrained(joint_model, "cpu")
    assert (tagger.pos_tags, tagger.entity_types) == (POS_TAGS, ["JOB", "SITE"])
    analysis = tagger.predict("北京的医生去博物馆")
    assert (analysis.words[:4], analysis.pos[:4]) == (["北京", "的", "医生", "去"], ["ns", "u", "n", "v"])
    assert [(item.type, item.text) for item in analysis.entities] == [("JOB", "医生"), ("SITE", "博物馆")]
    assert {"dev_cws_f1", "dev_word_pos_f1", "dev_ner_f1"} <= load_bundle(joint_model).info["training"].keys()
    assert evaluate(joint_model, files["pfr"], RUN).scores["ner_f1"] is None


def test_entities_from_separate_file_constrain_words(joint_model):
    bundle = load_bundle(joint_model)
    bundle.head["cws.bias"] = torch.tensor([0.0, 1000, 0, -1000])  # Favours one word per sentence.
    assert Tagger(bundle, RUN).predict("我们去博物馆参观。明天").words == [
        "我们去",
        "博物馆",
        "参观",
        "。",
        "明天",
    ]


def test_entity_scores_equal_seqeval(joint_model, tmp_path):
    other = {"医生": "JOB", "学": "SITE", "博物馆": "SITE", "公路": "ROAD"}
    gold = [make_entity_rows(line, other) for line in sample_lines(WORDS | TYPE_BY_WORD, 40, 2)]
    evaluation = evaluate(joint_model, write_source(tmp_path, "test.bioes", format_columns(gold)), RUN)
    expected, actual = [[tag for _, tag in rows] for rows in gold], [["O"] * len(rows) for rows in gold]
    for tags, row in zip(actual, evaluation.predictions, strict=True):
        for item in row["output"]["entities"]:
            tags[item["start"] : item["end"]] = make_bioes_tags(len(item["text"]), item["type"])
    report = metrics.classification_report(
        expected, actual, output_dict=True, mode="strict", scheme=IOBES, zero_division=0
    )
    scores, fields = evaluation.scores, {"f1": "f1-score", "precision": "precision", "recall": "recall"}
    assert 0.2 < scores["ner_f1"] < 0.9
    for our_key, seqeval_key in fields.items():
        assert scores[f"ner_{our_key}"] == pytest.approx(report["micro avg"][seqeval_key])
        for kind in ("JOB", "ROAD", "SITE"):
            assert scores["ner_by_type"][kind][our_key] == pytest.approx(report[kind][seqeval_key])
    assert [row["correct"] for row in evaluation.predictions] == list(map(list.__eq__, expected, actual))


def test_bundle_terms_are_merged_with_caller_dictionary(joint_model, tmp_path):
    save_bundle(
        replace(load_bundle(joint_model), terms={"明天去": "mine", "京的": "mine"}), tmp_path / "model"
    )
    tagger = Tagger.from_pretrained(tmp_path / "model", "cpu")

    def get_tagged_words(dictionary):
        analysis = tagger.predict("我们明天去北京的公路", dictionary)
        return set(zip(analysis.words, analysis.pos, strict=True))

    assert get_tagged_words({"明天去": "v", "京的公": "x"}) >= {("明天去", "v"), ("京的公", "x")}
    assert get_tagged_words(["明天去"]) == get_tagged_words(None) >= {("明天去", "mine"), ("京的", "mine")}


def test_heads_setting_selects_a_files_labels(files):
    def read_tag_set(**heads):
        sources = [files[name].model_copy(update={"heads": selected}) for name, selected in heads.items()]
        return read_data(TaggerTask(train=sources)).tags

    assert read_tag_set(pfr=["words", "pos"]).heads == ("words", "pos")
    assert read_tag_set(pfr=["entities"], bioes=None).entity_types == ["Nh", "Ns", "Ni", "JOB", "SITE"]
    assert "NOUN" in read_tag_set(pfr=["words", "entities"], conllu=None).pos_tags
    with pytest.raises(UserError, match="different sets of parts of speech"):
        read_tag_set(pfr=None, conllu=None)
    with pytest.raises(UserError, match="no labels for `words`"):
        read_tag_set(bioes=["words"])
    with pytest.raises(UserError, match="requires `words`"):
        read_tag_set(pfr=["pos"])


@pytest.mark.parametrize(
    ("line", "own_tags", "pos"),
    [
        ("王/NR 今天/NT 看/VV 书/NN", None, "NR NT VV NN"),
        ("王/nh 今天/nt 看/v 书/n", None, "nh nt v n"),
        ("王/nr 今天/t 吃/v 阿司匹林/drug", None, "nh nt v drug"),
        ("王/nr 今天/t 看/v 书/n", True, "nr t v n"),
    ],
)
def test_only_pfr_tags_are_mapped(tmp_path, line, own_tags, pos):
    (gold,) = read_gold(write_source(tmp_path, "a.txt", line, own_tags=own_tags))
    assert (gold.analysis.pos, bool(gold.analysis.entities)) == (pos.split(), gold.is_pfr)


def test_invalid_label_sets_are_rejected(tmp_path):
    for content, message in {
        "王 B-PER\n说 O\n\n李 B-Per\n说 O\n": "line 1 has the entity type PER.*line 4 has Per",
        "王 O\n说 O\n": "every tag is O",
        "".join(f"王 B-T{index}\n" for index in range(201)): "201 tags for one head",
    }.items():
        with pytest.raises(UserError, match=message):
            check(TaggerTask(train=[write_source(tmp_path, "a.bio", content)]))


def test_renamed_entity_files_train_multiword_names_with_unbracketed_pfr(train_tagger, files, tmp_path):
    renamed = files["bioes"].model_copy(update={"rename": {"SITE": "Ni", "JOB": "Nh"}})
    model = train_tagger(files["pfr"], renamed)
    analysis = Tagger.from_pretrained(model, "cpu").predict("我们去博物馆")
    assert [(item.type, item.text) for item in analysis.entities] == [("Ni", "博物馆")]
    assert evaluate(model, renamed, RUN).scores["ner_f1"] > 0.9
    scores = evaluate(model, files["pfr"], RUN).scores
    assert scores["ner_f1"] is None and "no brackets" in scores["note"]
    assert (
        evaluate(model, write_source(tmp_path, "a.txt", "我们/r 去/v [博物/n 馆/n]nt"), RUN).scores["ner_f1"]
        == 1
    )
    with pytest.raises(UserError, match=r"none of the entity types in its `rename`. It has JOB, SITE"):
        read_gold(renamed.model_copy(update={"rename": {"site": "Ni"}}))


def test_entity_type_with_punctuation_in_training_allows_punctuation(tmp_path):
    kinds = {"《山水》": "BOOK", "a@b.cn": "MAIL", "北京": "CITY"}
    source = write_source(tmp_path, "a.bioes", format_columns([make_entity_rows(kinds, kinds)]))
    assert TagSet.from_lines(read_gold(source)).unmarked_types == ["CITY"]


def test_unscorable_test_set_logs_warning(files, caplog):
    with caplog.at_level(logging.WARNING):
        check(TaggerTask(train=[files["bioes"]], tests={"news": files["pfr"]}))
    assert "The test news has none of the tags" in caplog.text


def test_dev_lines_are_split_off_for_heads_without_dev_data(files, tmp_path):
    dev = write_source(tmp_path, "dev.pfr", "我们/r 去/v")
    data = read_data(TaggerTask(train=[files["pfr"], files["bioes"]], dev=[dev]))
    dev_lines = [item.line for item in data.dev if "entities" in item.line.heads]
    assert len(data.dev) == len(dev_lines) + 1 > 3
    training_texts = {sentence.text for sentence in data.train if "entities" in sentence.line.heads}
    assert training_texts.isdisjoint(line.text for line in dev_lines)


def test_non_han_test_line_is_excluded_from_training(tmp_path):
    line = "in O\nNew B-LOC\nYork I-LOC\n"
    source, test = (
        write_source(tmp_path, "a.bio", f"{line}\nto O\nRome B-LOC\n"),
        write_source(tmp_path, "b.bio", line),
    )
    data = read_data(TaggerTask(train=[source], tests={"test": test}))
    assert [sentence.text for sentence in data.train] == ["to Rome"]


def test_small_entity_file_is_repeated_to_its_share(files):
    def measure_entity_fraction(configured_share):
        small = files["bioes"].model_copy(update={"lines": (0, 3), "share": configured_share})
        data = read_data(TaggerTask(train=[files["pfr"], small]))
        sizes = [(len(item.text), "entities" in item.line.heads) for item in data.epoch_sentences]
        return sum(size for size, has_entities in sizes if has_entities) / sum(size for size, _ in sizes)

    assert (measure_entity_fraction(None), measure_entity_fraction(0.6)) == pytest.approx(
        (0.2, 0.6), abs=0.02
    )


def test_spaces_are_removed_from_training_input(tmp_path):
    lines = read_gold(write_source(tmp_path, "a.bio", "to O\nNY B-LOC\nC I-LOC\n"))
    tags = encode_character_tags(split_gold_sentences(lines), [], ["LOC"])
    assert lines[0].analysis.entities == [("LOC", 3, 7, "NY C")]
    assert (tags["cws"].tolist(), tags["ner"].tolist()) == ([0, 2, 0, 2, 3], [0, 0, 1, 2, 3])


def test_chunked_viterbi_matches_unchunked(monkeypatch):
    torch.manual_seed(0)
    scores, transitions, bounds = *np.split(torch.randn(35, 5).numpy(), [30]), np.array([0, 4, 5, 17, 20, 30])
    expected = viterbi.decode_best_tags(scores, transitions, bounds)
    monkeypatch.setattr(viterbi, "MAX_BATCH_SCORES", 50)
    assert viterbi.decode_best_tags(scores, transitions, bounds).tolist() == expected.tolist()
