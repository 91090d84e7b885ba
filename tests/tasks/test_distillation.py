"""Teachers, layer pruning, head reuse and best checkpoints. The text is model-written."""

import json
import logging
import os
import random
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from bundle_samples import compute_hidden_states
from corpus_samples import run_data_stages
from hf_samples import DATA, save_tiny_bert
from predict_bundles import rigged_corrector, tokenizer, wild_bundle
from safetensors.torch import load_file
from task_samples import RUN, backbone, filler, reviews, settings_with, trained, write_table
from torch.nn import functional
from training_samples import EAGER_RUN, create_objective, flatten_parameters, generate_batch
from workflow_samples import load_smoke_settings

from bertc import Classifier, Corrector, Tagger
from bertc.bundles.bundle import load_bundle, save_bundle
from bertc.bundles.derived import prune_layers, select_block_indices
from bertc.errors import UserError
from bertc.kinds import import_kind_module
from bertc.model.encoder import Encoder
from bertc.settings import Task
from bertc.tasks.classification import train as classification_training
from bertc.tasks.distillation import compute_kl_divergence, load_teacher, map_to_teacher_ids
from bertc.tasks.tagger.distillation import (
    parse_pseudo_label,
    predict_teacher_analyses,
    select_compatible_heads,
)
from bertc.tasks.tagger.tags import TagSet
from bertc.tasks.unlabelled import read_unlabelled
from bertc.training import loop
from bertc.training.step import Trainer

TAGGED = {"path": str(DATA / "tagged.txt"), "format": "pfr"}


def write_table_source(path, rows):
    return {"path": write_table(path, ["text", "label"], rows)}


def write_text_source(path, texts):
    path.write_text("\n".join(texts), "utf-8")
    return {"path": str(path)}


def train_task(directory, start, kind, **task):
    settings = settings_with(start, mine={"kind": kind, "length": 32, "rate": 5e-3, "head_rate": 2e-2} | task)
    import_kind_module(kind, "train").train(settings, "mine", start, directory)
    return directory / "model"


def compute_accuracy(bundle, rows):
    actual = Classifier.from_pretrained(bundle).predict([text for text, _ in rows])
    return np.mean([item.label == label for item, (_, label) in zip(actual, rows, strict=True)])


def terminate_at_step(monkeypatch, stop_step):
    step = Trainer.step

    def step_and_terminate(stepper, index, batch):
        if index == stop_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(stepper, index, batch)

    monkeypatch.setattr(Trainer, "step", step_and_terminate)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A transformers model, with a different vocabulary from the students'."""
    directory = tmp_path_factory.mktemp("teacher")
    return trained(
        directory,
        "classification",
        True,
        train=[write_table_source(directory / "a.csv", reviews(300, 0))],
        epochs=8,
    )


def test_student_learns_from_unlabelled_text(classifier, tmp_path):
    start, test = backbone(tmp_path / "backbone"), reviews(200, 1)
    task = {
        "train": [write_table_source(tmp_path / "few.csv", [("天天", "praise"), ("人人", "blame")])],
        "epochs": 100,
    }
    text = [write_text_source(tmp_path / "text.txt", [text for text, _ in reviews(300, 2)])]
    teacher_settings = {
        "teacher": str(classifier),
        "unlabelled": text,
        "unlabelled_share": 0.9,
    }
    assert compute_accuracy(train_task(tmp_path / "alone", start, "classification", **task), test) < 0.7
    student = train_task(tmp_path / "taught", start, "classification", **task, **teacher_settings)
    assert compute_accuracy(student, test) > 0.9
    assert load_bundle(student).head.keys() == {"labels.weight", "labels.bias"}
    lines = student.with_name("pseudo_labels.jsonl").read_text("utf-8").splitlines()
    records = [(*record["texts"], record["output"]) for record in map(json.loads, lines)]
    assert len(records) == 300 and compute_accuracy(classifier, records) == 1


def test_teacher_labels_training_texts_without_unlabelled_sources(classifier, tmp_path):
    rows = reviews(20, 0)
    sources = {"train": rows, "dev": reviews(5, 1)}
    task = {name: [write_table_source(tmp_path / f"{name}.csv", value)] for name, value in sources.items()}
    # The student's `length` exceeds the teacher's window.
    task |= {"teacher": str(classifier), "unlabelled": [], "length": 64, "epochs": 2}
    student = train_task(tmp_path, backbone(tmp_path / "backbone"), "classification", **task)
    assert load_bundle(student).info["training"]["pseudo_labels"] == len(rows)


def test_resumed_student_matches_uninterrupted_without_labelling_again(classifier, tmp_path, monkeypatch):
    start = backbone(tmp_path / "backbone")
    task = {"train": [write_table_source(tmp_path / "a.csv", reviews(40, 0))], "epochs": 4, "rows": 4}
    without_teacher = train_task(tmp_path / "alone", start, "classification", **task)
    task |= {"teacher": str(classifier), "unlabelled": [{"path": str(DATA / "everyday.txt")}]}
    uninterrupted = train_task(tmp_path / "whole", start, "classification", **task)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        terminate_at_step(patch, 5)
        train_task(tmp_path / "stopped", start, "classification", **task)
    monkeypatch.setattr(classification_training, "predict_teacher_labels", lambda *_: pytest.fail("repeated"))
    resumed = train_task(tmp_path / "stopped", start, "classification", **task)
    weights = [
        (item / "model.safetensors").read_bytes() for item in (uninterrupted, resumed, without_teacher)
    ]
    assert weights[0] == weights[1] != weights[2]


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("classification", {}, r"its labels \(bad, good\).*\(blame, praise\)"),
        ("tagger", {"train": [TAGGED]}, "is a classification, and a tagger is needed"),
    ],
)
def test_incompatible_teacher_is_rejected(classifier, tmp_path, kind, change, message):
    task = {
        "train": [write_table_source(tmp_path / "a.csv", [("天天", "good"), ("人人", "bad")])],
        "unlabelled": [],
    } | change
    with pytest.raises(UserError, match=message):
        train_task(tmp_path, backbone(tmp_path / "backbone"), kind, teacher=str(classifier), **task)


def test_unlabelled_text_excludes_evaluation_texts(tmp_path):
    rng = random.Random(0)
    rows, test = ([(filler(rng, 14, 20), rng.choice("ab")) for _ in range(count)] for count in (100, 10))
    unseen_texts = [filler(rng, 14, 20) for _ in range(5)]
    quoted = [f"他说：“{text[:7]}，{text[7:]}”" for text, _ in test]
    text = write_text_source(tmp_path / "text.txt", [*quoted, *(text for text, _ in rows), *unseen_texts])
    files = {
        "train": [write_table_source(tmp_path / "a.csv", rows)],
        "tests": {"t": write_table_source(tmp_path / "t.csv", test)},
    }
    distillation = {"kind": "classification", "teacher": "a/b", "unlabelled": [text]}
    task = settings_with("a/b", mine=distillation | files).tasks["mine"]
    data = import_kind_module("classification", "data").read_data(task)
    retained, excluded_count = read_unlabelled(task, data)
    assert {text for (text,) in retained} == {*unseen_texts, *(row.texts[0] for row in data.train)}
    assert excluded_count == len(test) + len(data.dev) == 20


def test_unlabelled_pairs_exclude_evaluation_pair_in_either_order(tmp_path):
    def write_pairs(name, *rows):
        return {"path": write_table(tmp_path / name, ["text_a", "text_b", "label"][: len(rows[0])], rows)}

    task = {"kind": "sentence_pairs", "teacher": "a/b", "train": [write_pairs("a.csv", ("天", "地", "0"))]}
    task["tests"] = {"t": write_pairs("t.csv", ("怎么还款", "如何还钱", "1"))}
    task["unlabelled"] = [write_pairs("u.csv", ("如何还钱？", "怎么还款"), ("怎么还款", "额度多少"))]
    task = settings_with("a/b", mine=task).tasks["mine"]
    data = import_kind_module("sentence_pairs", "data").read_data(task)
    assert read_unlabelled(task, data) == ([("怎么还款", "额度多少")], 1)


def test_kl_divergence_matches_torch():
    student, teacher = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    expected = functional.kl_div(
        (student / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="none"
    ).sum(1)
    torch.testing.assert_close(compute_kl_divergence(student, teacher, 2), 4 * expected)


def test_teacher_with_other_vocabulary_receives_same_characters(tmp_path):
    teacher, student = load_bundle(save_tiny_bert(tmp_path)).tokenizer, tokenizer()
    ids = map_to_teacher_ids(student, teacher)
    assert ids[student.encode(["今天很好，髮"]).ids].tolist() == teacher.encode(["今天很好，髮"]).ids.tolist()
    assert [teacher.id_to_token[ids[id_]] for id_ in (student.pad_id, student.mask_id, student.sep_id)] == [
        "[PAD]",
        "[MASK]",
        "[SEP]",
    ]
    assert student.id_to_token[map_to_teacher_ids(teacher, student)[teacher.id_to_token.index("##a")]] == "a"


@pytest.fixture(scope="module")
def corrector_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corrector")
    start = save_tiny_bert(directory / "bert")

    def settings(**task):
        return load_smoke_settings({"backbone": {"start_from": str(start)}, "tasks": {"corrector": task}})

    return settings, start, run_data_stages(settings(), directory)[2]


def test_corrector_learns_edits_of_teacher_with_other_vocabulary(corrector_data, tmp_path):
    settings, start, tokens = corrector_data
    teacher = rigged_corrector()
    wrong, right = map(teacher.tokenizer.id_to_token.index, "的地")
    teacher.encoder.embedding[right] = 1.5 * teacher.encoder.embedding[wrong]
    save_bundle(teacher, tmp_path / "teacher")
    task = {"teacher": str(tmp_path / "teacher"), "tokens": 15_000, "rate": 1e-2, "temperature": 1.5}
    import_kind_module("corrector", "train").train(settings(**task), "corrector", start, tmp_path, tokens)
    student = load_bundle(tmp_path / "model")
    student.info |= {"threshold": 0.3, "unrelated_penalty": 0}
    assert Corrector(student, RUN).correct("我的书") == "我地书"
    assert not any("teacher" in name for name in load_file(tmp_path / "state.safetensors"))
    with pytest.raises(UserError, match="teacher's window is"):
        load_teacher(settings(**task, length=1024).tasks["corrector"], "corrector", None)


def test_corrector_reuses_head_of_its_backbone(corrector_data, tmp_path, caplog):
    settings, start, tokens = corrector_data
    train_corrector, options = (
        import_kind_module("corrector", "train").train,
        {"confusion_prior": True, "missing_rate": 0.05},
    )
    train_corrector(
        settings(
            tokens=1500,
            keep_best=True,
            dev=[write_text_source(tmp_path / "d.tsv", ["味道很不措\t味道很不错"])],
            **options,
        ),
        "corrector",
        start,
        tmp_path / "first",
        tokens,
    )
    first = load_bundle(base_model := tmp_path / "first" / "model")
    assert {"best_step", "dev_strict_f1"} <= first.info["training"].keys()
    negligible_training = {"tokens": 256, "rate": 1e-9, "head_rate": 1e-9, "train": []}
    train_corrector(
        settings(**negligible_training, **options, teacher=str(base_model)),
        "corrector",
        base_model,
        tmp_path / "second",
        tokens,
    )
    head = load_bundle(tmp_path / "second" / "model").head
    torch.testing.assert_close(
        *({name: tensor for name, tensor in item.items() if "edits" in name} for item in (head, first.head))
    )
    assert {*map(tuple, first.head["confusions"].tolist())} <= {*map(tuple, head["confusions"].tolist())}
    with caplog.at_level(logging.WARNING):
        train_corrector(settings(**negligible_training), "corrector", base_model, tmp_path / "third", tokens)
    assert "trained with missing_rate, extra_rate, confusion_prior" in caplog.text


def test_classifier_reuses_head_when_labels_match(classifier, tmp_path, caplog):
    negligible_training, rows = {"rate": 1e-9, "head_rate": 1e-9, "epochs": 1}, reviews(40, 3)
    # In capitals, `praise` sorts first, so the head's rows must move.
    renamed = [(text, label.replace("praise", "PRAISE")) for text, label in rows]
    reused = train_task(
        tmp_path / "a",
        classifier,
        "classification",
        train=[write_table_source(tmp_path / "a.csv", renamed)],
        **negligible_training,
    )
    assert compute_accuracy(reused, renamed) == compute_accuracy(classifier, rows) > 0.9
    others = [write_table_source(tmp_path / "b.csv", [(text, label[:2]) for text, label in rows])]
    with caplog.at_level(logging.WARNING):
        new = train_task(tmp_path / "b", classifier, "classification", train=others, **negligible_training)
    assert load_bundle(new).head["labels.weight"].abs().max() < 1e-6 and "its head is new" in caplog.text


def test_tagger_learns_from_teacher_and_reuses_heads(tmp_path):
    start = backbone(tmp_path / "backbone")
    teacher = train_task(tmp_path / "teacher", start, "tagger", train=[TAGGED], epochs=8, rows=8)
    texts = (DATA / "everyday.txt").read_text("utf-8").split()[:20]

    def measure_agreement(name, start, **task):
        student = train_task(
            tmp_path / name, start, "tagger", train=[TAGGED | {"lines": [0, 1]}], rows=1, **task
        )
        actual = (Tagger.from_pretrained(item).predict(texts) for item in (teacher, student))
        teacher_words, student_words = (
            {
                (index, *word)
                for index, analysis in enumerate(item)
                for word in zip(analysis.spans, analysis.pos, strict=True)
            }
            for item in actual
        )
        return len(teacher_words & student_words) / len(teacher_words)

    teacher_settings = {
        "teacher": str(teacher),
        "unlabelled": [write_text_source(tmp_path / "text.txt", [*texts, "Ａ b\u3000👨‍👩‍👧é\u200b𠀀ﬁ。"])],
        "unlabelled_share": 0.9,
    }
    assert (
        measure_agreement("taught", start, epochs=40, **teacher_settings)
        > 0.8
        > 0.5
        > measure_agreement("alone", start, epochs=40)
    )
    assert measure_agreement("kept", teacher, epochs=1, rate=1e-9, head_rate=1e-9) == 1


def test_pseudo_labels_supervise_only_the_heads_whose_tags_the_student_has(smoke_results, caplog):
    teacher, texts = load_bundle(smoke_results / "bundles" / "tagger"), ["王小明昨天从北京回到了上海。", "。"]
    inputs, tags = [[text] for text in texts], TagSet(["wp"], ["other"])
    outputs = json.loads(json.dumps(list(predict_teacher_analyses(teacher, RUN, tags, "mine", inputs))))
    lines = [
        parse_pseudo_label({"texts": item, "output": output}).line
        for item, output in zip(inputs, outputs, strict=True)
    ]
    assert [line.heads for line in lines] == [{"words"}, {"words", "pos"}]
    assert lines[0].analysis.words == Tagger(teacher, RUN).predict(texts[0]).words
    assert "other tags for `entities`" in caplog.text
    with pytest.raises(UserError, match="no head to distil"):
        list(predict_teacher_analyses(teacher, RUN, TagSet([], ["other"], words=False), "mine", inputs))


def test_tagger_heads_are_matched_by_tag_names():
    head = {"cws.bias": torch.arange(4), "pos.bias": torch.arange(3), "ner.bias": torch.arange(9)}
    model = replace(wild_bundle(), head=head | {"ner_crf.transitions": torch.arange(81).view(9, 9)})
    info = {"pos_tags": ["a", "n", "v"], "entity_types": ["X", "Y"]}
    actual = select_compatible_heads(TagSet(["v", "a"], ["Y", "X"]), model, info)
    assert actual["pos.bias"].tolist() == [2, 0] and actual["ner.bias"].tolist() == [
        0,
        5,
        6,
        7,
        8,
        1,
        2,
        3,
        4,
    ]
    assert actual["ner_crf.transitions"][1, 5] == 5 * 9 + 1
    assert select_compatible_heads(TagSet(["v", "z"], ["X"]), model, info).keys() == {"cws.bias"}


def test_layer_count_selects_evenly_spaced_blocks():
    assert [select_block_indices(count, 12) for count in (1, 2, 4, 12)] == [
        [0],
        [0, 11],
        [0, 4, 7, 11],
        list(range(12)),
    ]


@pytest.mark.parametrize("family", ["ours", "bert", "modernbert", "distilbert"])
def test_pruned_backbone_equals_original_with_blocks_skipped(family, tmp_path):
    """In a pre-norm model, a block with zero output weights is an identity. Other models get a hook."""
    if family == "ours":
        bundle = wild_bundle("backbone")
        bundle.encoder = Encoder(replace(bundle.encoder.shape, layers=4))
        for weight in bundle.encoder.parameters():
            weight.data.normal_(std=0.3)
        save_bundle(bundle, tmp_path / "whole")
    else:
        local = {"local_attention": 4} if family == "modernbert" else {}
        save_tiny_bert(tmp_path / "whole", family, num_hidden_layers=4, initializer_range=0.3, **local)
    original, ids = load_bundle(tmp_path / "whole"), np.arange(20, 40)
    before, skipped = compute_hidden_states(original.encoder, ids), original.encoder.blocks[1]
    if family == "ours":
        skipped.attention_out.data.zero_(), skipped.geglu_out.data.zero_()
    else:
        skipped.register_forward_hook(lambda _, inputs, output: inputs[0])
    pruned = prune_layers(load_bundle(tmp_path / "whole"), [0, 2, 3], "keep_layers")
    save_bundle(pruned, tmp_path / "cut")
    for encoder in (pruned.encoder, load_bundle(tmp_path / "cut").encoder):
        assert len(encoder.blocks) == 3 and not torch.allclose(compute_hidden_states(encoder, ids), before)
        torch.testing.assert_close(
            compute_hidden_states(encoder, ids), compute_hidden_states(original.encoder, ids)
        )
    with pytest.raises(UserError, match="keep_layers is 5, and the backbone has 4 blocks"):
        prune_layers(original, 5, "keep_layers")


@pytest.mark.parametrize("stop", [None, 2, 9, 15])
def test_best_weights_survive_interruption(stop, tmp_path, monkeypatch):
    training_config = Task(
        kind="any", length=16, optimizer="adamw", rate=1e-2, head_rate=None, keep_best=True
    )
    scores, snapshots = iter([0.1, 0.2, 0.9, 0.3, 0.9, 0.4, 0.8, 0.5]), []

    def run_training(objective):
        def validate():
            snapshots.append(flatten_parameters(objective))
            return {"dev_accuracy": next(scores)}

        return loop.train(
            objective, generate_batch, 16, training_config, EAGER_RUN, tmp_path, validate
        ), flatten_parameters(objective)

    if stop:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            terminate_at_step(patch, stop)
            run_training(create_objective())
    summary, weights = run_training(create_objective())
    assert (summary["best_step"], summary["dev_accuracy"]) == (10, 0.9)
    assert torch.equal(weights, snapshots[4]) and not torch.equal(weights, snapshots[-1])
