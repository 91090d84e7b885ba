import logging
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.bundles.bundle import Bundle, load_bundle, save_bundle
from bertc.corpus.vocab import learn_tokenizer
from bertc.errors import UserError
from bertc.model.encoder import Encoder, EncoderShape
from bertc.readers.tagged import TaggedLine
from bertc.settings import Run, Source
from bertc.settings.load import load_settings
from bertc.tasks.tagger.data import check, read_data
from bertc.tasks.tagger.decode import Scheme
from bertc.tasks.tagger.gold import (
    ENTITY_TYPES,
    POS_TAGS,
    build_gold,
    map_pfr_tags,
    read_gold,
    split_gold_sentences,
)
from bertc.tasks.tagger.score import apply_published_protocol, evaluate, score_lines
from bertc.tasks.tagger.settings import TaggedTest, TaggerTask
from bertc.tasks.tagger.train import TaggerBatches, TaggingObjective, train
from bertc.text.tokenizer import Tokenizer
from bertc.training.step import split_micro_batches

TAGGED = Source(path=str(Path(__file__).parents[2] / "data" / "tagged.txt"), format="pfr")
RUN = Run(device="cpu", compile=False, precision="fp32")
TRAINING_CONFIG = {"epochs": 30, "length": 32, "rows": 8, "optimizer": "adamw", "rate": 0.01}

tagged_words = st.tuples(st.text("山水。，！", min_size=1, max_size=11), st.sampled_from(["n", "nr", "ns"]))


def parse_gold(items, brackets=()):
    words, tags = zip(*(item.split("/") for item in items.split()), strict=True)
    return build_gold(
        TaggedLine(list(words), list(tags), list(brackets), "lines.txt", 1), map_pfr_tags(Counter(tags))
    )


def write_source(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8")
    return Source(path=str(directory / name), format="pfr" if "/" in text else "words")


@pytest.fixture(scope="module")
def tokenizer():
    return learn_tokenizer([line.text for line in read_gold(TAGGED)] * 5, 1000)


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    directory = tmp_path_factory.mktemp("tagger")
    torch.manual_seed(0)
    encoder = Encoder(EncoderShape(tokenizer.size, 2, 32, 2, 64, "rotary"))
    save_bundle(Bundle("backbone", encoder, tokenizer, {}, {"window": 32}), directory / "backbone")
    dev = [TAGGED.model_copy(update={"lines": (-3, None)})]
    task = TaggerTask(train=[TAGGED], dev=dev, fgm=0.05, pos_weight=20, **TRAINING_CONFIG)
    config = load_settings().model_copy(update={"tasks": {"mine": task}, "run": RUN})
    train(config, "mine", directory / "backbone", directory)
    return directory / "model"


@pytest.mark.parametrize(
    ("items", "brackets", "entities"),
    [
        ("王/nr 小明/nr 李/nr 红/nr 欧阳/nr 山/nr", [], ["Nh 王小明", "Nh 李红", "Nh 欧阳山"]),
        ("玛丽/nr 彼得/nr 王/nr 克里斯/nr", [], ["Nh 玛丽", "Nh 彼得", "Nh 王", "Nh 克里斯"]),
        ("林/nr 郑/nr 小红/nr 说/v", [], ["Nh 林郑小红"]),
        ("浙江/ns 杭州/NS 红会/nt", [], ["Ns 浙江", "Ns 杭州", "Ni 红会"]),
        ("青山/ns 学院/n 北京/ns", [(0, 2, "nt")], ["Ni 青山学院", "Ns 北京"]),
        ("青山/ns 镇/n 小学/n", [(0, 3, "nt"), (0, 2, "ns")], ["Ni 青山镇小学"]),
        ("青山/ns 杯/n", [(0, 2, "nz")], ["Ns 青山"]),
        ("王/nr 李/nr 学院/n", [(1, 3, "nt")], ["Nh 王", "Ni 李学院"]),
    ],
)
def test_gold_entities(items, brackets, entities):
    assert [f"{item.type} {item.text}" for item in parse_gold(items, brackets).analysis.entities] == entities


def test_pfr_tags_become_ltp_tags():
    line = parse_gold("今天/t 红会/nt 上/f 海外/s 摄/Vg 了/y 王/nr ，/w 山/n 甚/Dg 啊/new")
    assert line.analysis.pos == ["nt", "ni", "nd", "nl", "v", "u", "nh", "wp", "n", "x", "new"]
    assert map_pfr_tags(Counter(n=100_000, vvn=1, drug=50)) == {"n": "n", "vvn": "x", "drug": "drug"}


def test_scores_match_worked_example():
    references = [parse_gold("王/nr 红/nr 去/v 北京/ns"), parse_gold("下雨/v 了/u 上海/ns")]
    predictions = [parse_gold("王/nr 红/nr 去/p 北京/ns"), parse_gold("下/v 雨/n 了/u 上海/nt")]
    scores = score_lines(references, [line.analysis for line in predictions])
    expected = {
        "cws_f1": 12 / 15,
        "pos_accuracy": 3 / 4,
        "word_pos_f1": 8 / 15,
        "ner_f1": 4 / 6,
        "sentences": 2,
    }
    expected["joint"] = 12 / 15 + 0.3 * 3 / 4 + 0.2 * 4 / 6
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["cws_f1_ci95"] == pytest.approx([4 / 7, 1])


def test_published_protocol_merges_adjacent_entities_and_truncates_lines():
    analysis = apply_published_protocol(
        parse_gold("浙江/ns 杭州/ns 王/nr " + "山水/n " * 124 + "北京/ns 了/u").analysis
    )
    assert [item.text for item in analysis.entities] == ["浙江杭州", "王"]
    assert (analysis.words[-1], analysis.spans[-1], analysis.pos[-1]) == ("北", (253, 254), "ns")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(tagged_words, min_size=1), min_size=1, max_size=3))
def test_lines_of_any_length_are_fully_labelled_with_valid_tags(tokenizer, lines):
    lines = [parse_gold(" ".join(map("/".join, line))) for line in lines]
    task = TaggerTask(train=[TAGGED], **TRAINING_CONFIG | {"length": 8, "rows": 1, "epochs": 1})
    by_character = Tokenizer(tokenizer.backend, by_character=True)
    examples = TaggerBatches(split_gold_sentences(lines), by_character, POS_TAGS, ENTITY_TYPES, task, 0)
    batches = [examples(step) for step in range(examples.step_count)]
    rows = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    is_token = rows["cws_weights"] > 0
    assert sorted(rows["ids"][is_token]) == sorted(by_character.encode([line.text for line in lines]).ids)
    for name, scheme in (("cws", Scheme.for_words()), ("ner", Scheme.for_entities(3))):
        tags = rows[name][is_token]
        assert (
            scheme.encode(len(tags), *scheme.decode(tags, rows["positions"][is_token] == 0)) == tags
        ).all()


def test_long_sentence_is_split_outside_entities(tokenizer):
    line = parse_gold("山水/n 山水/n 山水/n 青山/ns 学院/n 山/n", [(3, 5, "nt")])
    task = TaggerTask(train=[TAGGED], **TRAINING_CONFIG | {"length": 8, "rows": 2})
    batch = TaggerBatches(
        split_gold_sentences([line]),
        Tokenizer(tokenizer.backend, by_character=True),
        POS_TAGS,
        ENTITY_TYPES,
        task,
        0,
    )(0)
    assert batch["ner"][batch["ner"] > 0].tolist() == [9, 10, 10, 11]


def test_micro_batch_losses_sum_and_word_only_lines_train_only_words(tokenizer):
    lines = [
        build_gold(TaggedLine(line.analysis.words, None, [], "words.txt", 1)) for line in read_gold(TAGGED)
    ]
    by_character, task = (
        Tokenizer(tokenizer.backend, by_character=True),
        TaggerTask(train=[TAGGED], **TRAINING_CONFIG),
    )
    batch = TaggerBatches(split_gold_sentences(lines), by_character, POS_TAGS, ENTITY_TYPES, task, 0)(0)
    objective = TaggingObjective(
        Encoder(EncoderShape(tokenizer.size, 1, 32, 2, 64, "rotary")), len(POS_TAGS), 3, 0.1
    )
    batch_loss, summed_loss = (
        sum(map(objective, split_micro_batches(batch, rows, torch.device("cpu")))) for rows in (8, 3)
    )
    torch.testing.assert_close(batch_loss, summed_loss)
    batch_loss.backward()
    assert objective.cws.weight.grad.any()
    assert not any(
        item.grad.any() for item in (objective.pos.weight, objective.ner.weight, objective.ner_crf.end)
    )


def test_only_overlapping_sentence_is_excluded(tmp_path, caplog):
    shared = "青山/ns 师范/n 学院/n 今年/t 招收/v 八百/m 名/q 学生/n 。/w"
    source = write_source(tmp_path, "train.txt", f"下雨/v 了/zz\n{shared} 天晴/v 了/u\n")
    task = TaggerTask(
        train=[source],
        tests={"test": write_source(tmp_path, "test.txt", f"据说/v {shared}")},
        **TRAINING_CONFIG,
    )
    assert [sentence.text for sentence in read_data(task).train] == ["下雨了", "天晴了"]
    with caplog.at_level(logging.WARNING):
        check(task)
    assert "train.txt, line 2" in caplog.messages[0]
    assert "(zz)" in caplog.messages[1]


def test_training_file_fully_overlapping_dev_is_rejected(tmp_path):
    source = write_source(tmp_path, "one.txt", "我们/r 明天/t 去/v 杭州/ns 参观/v")
    with pytest.raises(UserError, match="also in `dev`"):
        check(TaggerTask(train=[source], dev=[source], **TRAINING_CONFIG))


def test_tagger_fits_its_training_lines(model):
    test = TaggedTest(**TAGGED.model_dump(exclude_unset=True), lines=(0, -3), published_protocol=True)
    scores = evaluate(model, test, RUN).scores
    assert min(scores[name] for name in ("cws_f1", "pos_accuracy", "word_pos_f1", "ner_f1")) > 0.9
    assert scores["brackets"]
    assert "note" not in scores
    assert scores["published_protocol"]["cws_f1"] == scores["cws_f1"]


def test_the_summary_has_the_dev_scores_of_the_saved_model(model):
    summary = load_bundle(model).info["training"]
    scores = evaluate(model, TAGGED.model_copy(update={"lines": (-3, None)}), RUN).scores
    assert scores["split"] == "the last 3 non-empty lines"
    assert summary["dev_cws_f1"] == pytest.approx(scores["cws_f1"], abs=1e-4)
    assert summary["sentences_overlapping_dev_or_tests"] >= 1


def test_scores_report_missing_labels(model, tmp_path):
    unbracketed = evaluate(model, write_source(tmp_path, "plain.txt", "李/nr 红/nr 是/v 医生/n"), RUN).scores
    assert not unbracketed["brackets"]
    assert "no brackets" in unbracketed["note"]
    words = evaluate(model, write_source(tmp_path, "words.txt", "李 红 是 一 位 认真 的 医生 。"), RUN)
    assert (words.scores["cws_f1"], words.scores["ner_f1"], words.scores["joint"]) == (1, None, None)
    assert words.predictions[0]["output"]["entities"] == [
        {"type": "Nh", "start": 0, "end": 2, "text": "李红"}
    ]


def test_a_substitute_is_a_whole_word_with_the_same_labels(tokenizer):
    lines, by_character = read_gold(TAGGED), Tokenizer(tokenizer.backend, by_character=True)

    def get_labelled_words(fraction, step):
        task = TaggerTask(train=[TAGGED], substitution=fraction, length=32, rows=200)
        batch = TaggerBatches(split_gold_sentences(lines), by_character, POS_TAGS, ENTITY_TYPES, task, 0)(
            step
        )
        tokens = np.stack([batch[name][batch["cws_weights"] > 0] for name in ("ids", "cws", "pos", "ner")], 1)
        return [
            word.tobytes() for word in np.split(tokens, np.flatnonzero(np.isin(tokens[:, 1], (0, 3)))[1:])
        ]

    original, noisy = get_labelled_words(0, 0), get_labelled_words(0.5, 0)
    assert noisy == get_labelled_words(0.5, 0) and {*noisy} <= {*original}
    changed = [
        old != new for old, new in zip(original, noisy, strict=True) if len(old) > min(map(len, original))
    ]
    assert 0.35 < np.mean(changed) < 0.52
