import random
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics
from task_samples import RUN, backbone, filler, reviews, settings_with, trained, write_table

import bertc
from bertc.bundles.bundle import Bundle, load_bundle
from bertc.bundles.derived import convert_to_backbone
from bertc.errors import UserError
from bertc.files import read_json
from bertc.kinds import import_kind_module
from bertc.readers.labelled import LabelledRow
from bertc.settings import Source
from bertc.tasks.classification.score import evaluate, score_labels
from bertc.tasks.classification.train import ClassificationObjective, build_labelled_batches
from bertc.training.step import split_micro_batches
from bertc.workflow.direct import run_stages


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The results of a config that sets only the files and their columns."""
    directory = tmp_path_factory.mktemp("sentiment")
    train, test = (
        {"path": write_table(directory / name, ("review", "stars"), rows), "text": "review", "label": "stars"}
        for name, rows in (("train.csv", reviews(1000, 0)), ("test.csv", reviews(50, 1) + reviews(1, 0)))
    )
    task = {"kind": "classification", "train": [train], "tests": {"reviews": test}}
    settings = settings_with(backbone(directory / "backbone"), sentiment=task)
    exports = ["results/bundles/sentiment.int8"] if find_spec("onnxruntime") else []
    run_stages(settings, ["all", *exports], directory / "results")
    return directory / "results"


def test_workflow_writes_scores_and_bundle(results):
    scores = read_json(results / "reviews.json")
    assert scores["accuracy_ci95"][0] > 0.9 > scores["baseline"]["accuracy_ci95"][1]
    praise = sum(label == "praise" for _, label in reviews(50, 1) + reviews(1, 0))
    assert scores["baseline"]["accuracy"] == pytest.approx(praise / 51)
    assert (scores["examples"], scores["labels"]["praise"]["rows"]) == (51, praise)
    assert read_json(results / "sentiment.held_out.json")["training"]["dev"]["examples"] == 100
    assert "Macro F1" in (results / "bundles/sentiment/README.md").read_text("utf-8")


def test_int8_export_is_scored_separately(results):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    scores, original = read_json(results / "reviews.int8.json"), read_json(results / "reviews.json")
    assert scores["accuracy"] == pytest.approx(original["accuracy"], abs=0.03)
    int8_predictions, fp32_predictions = (
        (results / f"reviews{part}.predictions.jsonl").read_text("utf-8") for part in (".int8", "")
    )
    assert int8_predictions != fp32_predictions and len(int8_predictions.splitlines()) == 51
    card = (results / "bundles/sentiment.int8/README.md").read_text("utf-8")
    assert "the export's own scores" in card and f"{scores['macro_f1']:.4f}" in card
    assert load_bundle(results / "bundles/sentiment.int8").info["onnx"] == "int8"


def test_single_and_batched_predictions_match(results):
    classifier = bertc.Classifier.from_pretrained(results / "bundles/sentiment", "cpu", "fp32")
    texts = ["", reviews(1, 5)[0][0], " ", "晚" * 500, "好" * 500 + "😀"]
    predictions = classifier.predict(texts)
    assert [prediction.label for prediction in predictions] == [
        "praise",
        reviews(1, 5)[0][1],
        "praise",
        "blame",
        "praise",
    ]
    assert predictions[0].probability == pytest.approx(
        classifier.label_counts[1] / sum(classifier.label_counts)
    )
    for text, prediction in zip(texts, predictions, strict=True):
        assert classifier.predict(text).probabilities == pytest.approx(prediction.probabilities)
        assert sum(prediction.probabilities.values()) == pytest.approx(1)
    assert classifier.predict([]) == []


def test_labels_match_case_insensitively_and_unknown_label_counts_as_error(results, tmp_path):
    rows = [(text, label.upper()) for text, label in reviews(9, 2)] + [("天气", "neither")]
    test = Source(path=write_table(tmp_path / "a.csv", ("text", "label"), rows))
    scores = evaluate(results / "bundles/sentiment", test, RUN).scores
    assert (scores["accuracy"], scores["unknown_labels"]) == (0.9, 1)


def test_pair_classifier_learns_word_side_on_external_backbone(tmp_path):
    def write_pairs(name, count, seed):
        rng, rows = random.Random(seed), []
        for side in rng.choices([1, -1], k=count):
            rows.append((*(filler(rng, 2, 4) + "好", filler(rng, 3, 5))[::side], str(side)))
        return write_table(tmp_path / name, ("text_a", "text_b", "label"), rows)

    model = trained(tmp_path, "sentence_pairs", outside=True, train=[{"path": write_pairs("a.csv", 400, 0)}])
    assert evaluate(model, Source(path=write_pairs("b.csv", 50, 1)), RUN).scores["accuracy"] > 0.9
    classifier = bertc.PairClassifier.from_pretrained(model)
    assert classifier.predict("天好", ["气", "湖"]) == classifier.predict(["天好"] * 2, ["气", "湖"])
    assert classifier.predict("天好", "气") == classifier.predict(["天好"], "气")[0]
    with pytest.raises(UserError, match="same length"):
        classifier.predict(["天"], ["气", "湖"])


def test_bert_classifier_pools_cls_and_its_backbone_does_not(tmp_path):
    path = write_table(tmp_path / "a.csv", ("text", "label"), reviews(40, 0))
    model = trained(tmp_path, "classification", outside=True, train=[{"path": path}], epochs=2)
    expected = transformers.pipeline("text-classification", str(model), device="cpu")("天好")[0]
    actual = bertc.Classifier.from_pretrained(model, "cpu", "fp32").predict("天好")
    assert actual[:2] == (expected["label"], pytest.approx(expected["score"], abs=1e-4))
    first, second = convert_to_backbone(load_bundle(model)).encoder(torch.tensor([[10, 11]]), None)[0]
    assert not torch.allclose(first, second)


@pytest.mark.parametrize(("outside", "repeats_cls"), [(False, False), (True, False), (True, True)])
def test_packed_loss_matches_predicted_probabilities(tmp_path, outside, repeats_cls):
    bundle, labels = load_bundle(backbone(tmp_path / "backbone", outside)), ["blame", "praise"]
    bundle.encoder.repeats_cls = repeats_cls
    task = settings_with(tmp_path, classification={"train": [{"path": "a"}], "length": 32, "rows": 99})
    rows = [LabelledRow((text,), label, tmp_path, 1) for text, label in reviews(20, 0)]
    batch = build_labelled_batches(rows, labels, bundle.tokenizer, task.tasks["classification"], 0)(0)
    objective = ClassificationObjective(bundle.encoder, 2)
    torch.nn.init.normal_(objective.labels.weight)
    loss = sum(
        objective(micro_batch).item() for micro_batch in split_micro_batches(batch, 3, torch.device("cpu"))
    )
    head = {f"labels.{name}": value for name, value in objective.labels.state_dict().items()}
    info = {"labels": labels, "label_counts": [1, 1], "window": 32}
    classifier = bertc.Classifier(Bundle("classification", bundle.encoder, bundle.tokenizer, head, info), RUN)
    expected = np.mean([-np.log(classifier.predict(row.texts[0]).probabilities[row.label]) for row in rows])
    assert loss == pytest.approx(expected, rel=1e-4)


def test_frozen_backbone_is_unchanged_with_fgm(tmp_path):
    train = [{"path": write_table(tmp_path / "a.csv", ("text", "label"), reviews(19, 0))}]
    model = load_bundle(trained(tmp_path, "classification", train=train, freeze=True, fgm=1, epochs=3))
    before = load_bundle(tmp_path / "backbone").encoder.state_dict()
    assert all(torch.equal(value, before[name]) for name, value in model.encoder.state_dict().items())
    assert model.head["labels.weight"].abs().sum() > 0


@pytest.mark.parametrize("seed", range(3))
def test_scores_match_scikit_learn(seed):
    rng = random.Random(seed)
    expected, actual = rng.choices("abcd", [8, 4, 2, 1], k=60), rng.choices("abce", k=60)
    scores = score_labels(expected, actual)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(expected, actual))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(expected, actual, average="macro"))
    low, high = scores["accuracy_ci95"]
    error = (scores["accuracy"] * (1 - scores["accuracy"]) / 60) ** 0.5
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.2)


def test_task_seed_replaces_top_level_seed(tmp_path):
    start = backbone(tmp_path / "backbone")
    sources = [{"path": write_table(tmp_path / "train.csv", ["text", "label"], reviews(60, 0))}]

    def train_weights(seed, task_seed):
        task = {"kind": "classification", "train": sources, "length": 32, "epochs": 1, "seed": task_seed}
        settings = settings_with(start, mine=task).model_copy(update={"seed": seed})
        directory = tmp_path / f"{seed}-{task_seed}"
        import_kind_module("classification", "train").train(settings, "mine", start, directory)
        return (directory / "model" / "model.safetensors").read_bytes()

    assert train_weights(0, None) == train_weights(1, 0) != train_weights(0, 1)
