"""Task bundles in transformers, and models that transformers saved in bertc."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers
from bundle_samples import TEXTS, compute_hidden_states, edit_json, make_random_bundle, make_task_bundle
from hf_samples import save_tiny_bert
from seqeval.metrics.sequence_labeling import get_entities

from bertc import Answerer, Classifier, PairClassifier, Tagger
from bertc.bundles import hf_layout
from bertc.bundles.bundle import load_bundle, save_bundle
from bertc.bundles.export import export_bundle
from bertc.errors import UserError
from bertc.model import encoder as encoder_module
from bertc.settings.load import load_settings
from bertc.text.tokenizer import Tokenizer

SETTINGS = load_settings()


def export_task(directory, kind, model_type=None, scores=None):
    """Export a random model to `directory`/bundle. With `model_type`, the encoder is from transformers."""
    bundle = make_task_bundle(kind)
    if model_type:
        backbone = load_bundle(save_tiny_bert(directory / "base", model_type, initializer_range=0.3))
        tokenizer = Tokenizer(backbone.tokenizer.backend, by_character=kind == "tagger")
        bundle = replace(bundle, encoder=backbone.encoder, tokenizer=tokenizer)
        if model_type == "bert" and kind in ("classification", "sentence_pairs"):
            bundle.encoder.repeats_cls = bundle.info["pools_cls"] = True
    save_bundle(bundle, directory / "model")
    export_bundle(directory / "model", scores or {}, SETTINGS, directory / "bundle", "tagger")
    loaded = load_bundle(directory / "bundle")
    torch.testing.assert_close(loaded.encoder.state_dict(), bundle.encoder.state_dict(), atol=0, rtol=0)
    if kind == "tagger":
        assert loaded.tokenizer.backend.pre_tokenizer.pre_tokenize_str("a bc 天") == (
            bundle.tokenizer.backend.pre_tokenizer.pre_tokenize_str("a bc 天")
        )
    return directory / "bundle"


def run_card_example(directory, monkeypatch):
    """Return the variables of the card's first example, which must use only transformers."""
    example = re.findall(r"```python\n(.*?)```", (directory / "README.md").read_text("utf-8"), re.DOTALL)[0]
    assert "bertc" not in example
    monkeypatch.chdir(directory)
    exec(example, variables := {})
    return variables


@pytest.mark.parametrize("model_type", [None, "bert"])
@pytest.mark.parametrize("predictor_class", [Classifier, PairClassifier])
def test_classification_pipeline_matches_bertc(tmp_path, monkeypatch, predictor_class, model_type):
    directory = export_task(tmp_path, predictor_class.kind, model_type)
    classify = run_card_example(directory, monkeypatch)["classify"]
    sides = [TEXTS[:4], TEXTS[3::-1]][: 1 + (predictor_class is PairClassifier)]
    inputs = [dict(zip(["text", "text_pair"], texts, strict=False)) for texts in zip(*sides, strict=True)]
    expected = predictor_class.from_pretrained(directory, "cpu", "fp32").predict(*sides)
    for actual, prediction in zip(classify(inputs, top_k=None, batch_size=4), expected, strict=True):
        probabilities = {item["label"]: item["score"] for item in actual}
        assert probabilities == pytest.approx(prediction.probabilities, abs=1e-4)
    assert classify.tokenizer.sep_token == "[SEP]"
    assert model_type or classify.tokenizer.model_max_length == 64


@pytest.mark.parametrize("model_type", [None, "bert", "roberta"])
def test_question_example_matches_bertc(tmp_path, monkeypatch, capsys, model_type):
    directory = export_task(tmp_path, "questions", model_type)
    variables = run_card_example(directory, monkeypatch)
    answerer = Answerer.from_pretrained(directory, "cpu", "fp32")
    assert (
        capsys.readouterr().out == answerer.predict(variables["question"], variables["passage"]).text + "\n"
    )


@pytest.mark.parametrize("model_type", [None, "bert"])
def test_entity_pipeline_uses_the_emissions_and_the_card_has_both_scores(tmp_path, monkeypatch, model_type):
    tagger = Tagger.from_pretrained(export_task(tmp_path, "tagger", model_type), "cpu", "fp32")
    text = "今天的天气很好，the北京"
    emissions = tagger.compute_emissions(tagger.tokenizer.encode([text]).ids, torch.tensor([0, 13]).numpy())
    tags = [["O", "B-Ns", "I-Ns", "I-Ns", "B-Ns"][index] for index in emissions[2].argmax(1)]
    expected = [{"type": name, "start": start, "end": last + 1} for name, start, last in get_entities(tags)]
    assert len(expected) > 1
    record = {"text": text, "right": {"entities": expected}, "output": {"entities": []}}
    (tmp_path / "test.predictions.jsonl").write_text(json.dumps(record))
    (tmp_path / "test.json").write_text('{"ner_f1": 0}')
    directory = export_task(tmp_path, "tagger", model_type, {"test": tmp_path / "test.json"})
    card = (directory / "README.md").read_text("utf-8")
    assert "in bertc) | 0.0000" in card and "in transformers) | 1.0000" in card
    assert run_card_example(directory, monkeypatch)["tag"](TEXTS[0] * 20)[-1]["end"] > 100


@pytest.mark.parametrize(
    ("kind", "model_type", "task"),
    [("classification", "roberta", "text-classification"), ("cloze", None, "fill-mask")],
)
def test_transformers_rejects_a_head_that_it_cannot_run(tmp_path, kind, model_type, task):
    directory = export_task(tmp_path, kind, model_type)
    assert "through bertc only" in (directory / "README.md").read_text("utf-8")
    with pytest.raises(ValueError, match="model type `bertc`"):
        transformers.pipeline(task, str(directory))


def test_export_fails_if_the_activation_differs(tmp_path, monkeypatch):
    def forward_with_silu(block, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "gelu", torch.nn.functional.silu)
            return forward(block, *arguments)

    forward = encoder_module.Block.forward
    monkeypatch.setattr(encoder_module.Block, "forward", forward_with_silu)
    with pytest.raises(UserError, match="logits of transformers' ModernBertForMaskedLM"):
        export_task(tmp_path, "backbone")
    assert not (tmp_path / "bundle").exists()


def test_export_fails_if_a_pair_is_encoded_differently(tmp_path, monkeypatch):
    template = hf_layout.processors.TemplateProcessing
    monkeypatch.setattr(hf_layout.processors, "TemplateProcessing", lambda *_: template("$A", "$A $B"))
    with pytest.raises(UserError, match="other token ids"):
        export_task(tmp_path, "sentence_pairs")


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForMaskedLM"])
def test_backbone_that_transformers_trained_and_saved_is_imported(tmp_path, auto_class):
    save_bundle(bundle := make_random_bundle(), tmp_path / "model")
    model = getattr(transformers, auto_class).from_pretrained(tmp_path / "model").requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) / 10)
    model.save_pretrained(tmp_path / "saved")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "saved")
    loaded, ids = load_bundle(tmp_path / "saved", trainable=True), bundle.tokenizer.encode(TEXTS).ids
    assert loaded.tokenizer.encode(TEXTS).ids.tolist() == ids.tolist() and loaded.info == {"window": 64}
    expected = model.base_model(torch.from_numpy(ids)[None])[0][0]
    torch.testing.assert_close(compute_hidden_states(loaded.encoder, ids), expected, atol=1e-4, rtol=0)
    assert all(weight.requires_grad for weight in loaded.encoder.parameters())

    edit_json(tmp_path / "saved" / "config.json", layer_types=["full_attention", "sliding_attention"])
    with pytest.raises(UserError, match="sets layer_types to"):
        load_bundle(tmp_path / "saved")


def test_classifier_that_transformers_overwrote_is_rejected(tmp_path):
    directory = export_task(tmp_path, "classification")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory).requires_grad_(False)
    model.classifier.bias[0] += 1
    model.save_pretrained(directory)
    with pytest.raises(UserError, match=r"changed after export.*delete bertc\.json"):
        load_bundle(directory)
    (directory / "bertc.json").unlink()
    (directory / "head.safetensors").unlink()
    assert load_bundle(directory).kind == "backbone"
