"""Anonymised corpora of space-separated ids, generated from the smoke preset's text."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from corpus_samples import run_data_stages
from hf_samples import DATA, save_tiny_bert
from transformers import AutoModelForMaskedLM, AutoTokenizer

from bertc.bundles.bundle import load_bundle
from bertc.bundles.export import export_bundle
from bertc.corpus.shards import read_held_out_documents, read_training_documents
from bertc.corpus.vocab import count_ids, create_anonymised_tokenizer
from bertc.errors import UserError
from bertc.pretraining.continued import build_mapped_tokenizer, pretrain_on_corpus
from bertc.pretraining.pretrain import pretrain
from bertc.settings.load import load_settings, preset_path

LINES = (DATA / "everyday.txt").read_text("utf-8").splitlines()
CHARACTERS = sorted(set("".join(LINES)))
CHARACTER_IDS = dict(zip(CHARACTERS, random.Random(0).sample(range(10_000), len(CHARACTERS)), strict=True))
ANONYMISED_LINES = [" ".join(str(CHARACTER_IDS[character]) for character in line) for line in LINES]


def create_anonymised_settings(directory, *layers):
    (directory / "ids.txt").write_text("\ufeff" + "\r\n".join(ANONYMISED_LINES), "utf-8")
    overrides = {
        "corpus": {"sources": [{"path": str(directory / "ids.txt")}], "exclude": []},
        "vocab": {"anonymised": True},
        "tasks": {"corrector": None, "tagger": None},
        "run": {"device": "cpu", "precision": "fp32"},
    }
    return load_settings(preset_path("smoke"), overrides, *layers)


def train_backbone(settings, directory):
    _, vocab, tokens = run_data_stages(settings, directory)
    if settings.backbone.start_from:
        pretrain_on_corpus(settings, Path(settings.backbone.start_from), vocab, tokens, directory)
    else:
        pretrain(settings, vocab, tokens, directory)
    return directory / "model"


def test_ids_are_tokens_and_rarest_become_unknown():
    tokenizer = create_anonymised_tokenizer(count_ids(["7 12 7 345", "12  7\t6 345 12 7"]), size=8)
    encoded = tokenizer.encode([" 345 6 12\n7 99"])
    assert [tokenizer.id_to_token[id_] for id_ in encoded.ids] == ["345", "[UNK]", "12", "7", "[UNK]"]
    assert encoded.starts.tolist() == [1, 5, 7, 10, 12]


@pytest.mark.parametrize("text", ["12,7,345", "1 2 今天", "3 w17"])
def test_non_numeric_text_is_rejected(text):
    with pytest.raises(UserError, match="whole numbers between spaces"):
        count_ids([text])


def test_frequent_ids_map_to_most_probable_backbone_characters(tmp_path):
    """The vocabulary is in Unicode order, so only the head's bias indicates frequency."""
    model = AutoModelForMaskedLM.from_pretrained(save_tiny_bert(tmp_path))
    reference_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    frequent_ids = reference_tokenizer.convert_tokens_to_ids(list("的，我一"))
    with torch.no_grad():
        model.cls.predictions.bias[frequent_ids] = torch.tensor([5.0, 4, 3, 2])
        model.cls.predictions.bias[reference_tokenizer.convert_tokens_to_ids("##ing")] = 9
    model.save_pretrained(tmp_path)
    tokenizer = build_mapped_tokenizer(Counter({"5": 3, "80": 9, "7": 1, "31": 4}), tmp_path)
    assert tokenizer.encode(["80 31 5 7 6"]).ids.tolist() == [*frequent_ids, reference_tokenizer.unk_token_id]
    assert (tokenizer.size, tokenizer.mask_id) == (
        len(reference_tokenizer),
        reference_tokenizer.mask_token_id,
    )


@pytest.mark.parametrize("start", ["scratch", "ours", "transformers"])
def test_backbone_trains_on_ids_and_bundle_encodes_them(start, tmp_path):
    layer = {}
    if start != "scratch":
        first = tmp_path / "first"
        backbone = (
            train_backbone(load_settings(preset_path("smoke")), first)
            if start == "ours"
            else save_tiny_bert(first)
        )
        further = {"tokens": 8192, "length": 32, "rows": 8, "rate": 5e-3, "masking": "ngram"}
        layer = {"backbone": {"start_from": str(backbone)}, "further": further}
    settings, directory = create_anonymised_settings(tmp_path, layer), tmp_path / "bundle"
    export_bundle(train_backbone(settings, tmp_path / "results"), {}, settings, directory)
    assert "Its text was anonymised" in (directory / "README.md").read_text("utf-8")
    bundle, comma = load_bundle(directory), str(CHARACTER_IDS["，"])
    ids = bundle.tokenizer.encode([f"{comma} {comma}"]).ids.tolist()
    assert [bundle.tokenizer.id_to_token[id_] for id_ in ids] == [comma, comma]
    assert (
        AutoTokenizer.from_pretrained(directory)(f"{comma} {comma}", add_special_tokens=False).input_ids
        == ids
    )
    text = torch.from_numpy(bundle.tokenizer.encode([ANONYMISED_LINES[0]]).ids[None, :24])
    hidden = bundle.encoder(
        text.index_fill(1, torch.tensor([5]), bundle.tokenizer.mask_id), torch.arange(text.shape[1])[None]
    )
    assert bundle.encoder.compute_logits(hidden)[0, 5].softmax(0)[ids[0]] > 5 / bundle.tokenizer.size


def test_anonymised_test_set_is_excluded_from_corpus(tmp_path):
    def write_table(name, lines):
        rows = "".join(f"{line},{index % 2}\n" for index, line in enumerate(lines))
        (tmp_path / name).write_text("text,label\n" + rows, "utf-8")
        return {"path": str(tmp_path / name)}

    task = {"kind": "classification", "train": [write_table("train.csv", ANONYMISED_LINES[4:])]}
    task["tests"] = {"unseen": write_table("test.csv", ANONYMISED_LINES[:4])}
    settings = create_anonymised_settings(
        tmp_path, {"corpus": {"exclude": ["unseen"]}, "tasks": {"topic": task}}
    )
    corpus = run_data_stages(settings, tmp_path / "results")[0]
    retained = {
        *read_training_documents(corpus),
        *np.concatenate(list(read_held_out_documents(corpus).values())),
    }
    assert retained == set(ANONYMISED_LINES[4:])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"backbone": {"start_from": "some/model"}}, "set further.tokens"),
        ({"pretrain": {"mask_rate": 0}}, "has no spelling errors"),
        ({"tasks": {"tagger": {"kind": "tagger", "train": [{"path": "a.txt"}]}}}, "tasks.tagger to null"),
    ],
)
def test_settings_incompatible_with_ids_are_rejected(layer, message, tmp_path):
    with pytest.raises(UserError, match=message):
        create_anonymised_settings(tmp_path, layer)
