"""An exported backbone in a new process that has transformers and can't import bertc."""

import json
import re

import pyarrow
import pytest
import torch
from bundle_samples import TEXTS, compute_hidden_states, make_random_bundle, run_python
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

from bertc.bundles.bundle import save_bundle
from bertc.bundles.export import export_bundle
from bertc.corpus.vocab import learn_tokenizer
from bertc.settings.load import load_settings

TRANSFORMERS_SCRIPT = """
import json, sys
sys.modules["bertc"] = None
import torch, transformers

texts, example = json.loads(sys.argv[1]), sys.argv[2]
tokenizer = transformers.AutoTokenizer.from_pretrained(".")
batch = tokenizer(texts, padding=True, return_tensors="pt")
outputs = {"ids": tokenizer(texts)["input_ids"]}
for task in ["", "ForMaskedLM", "ForTokenClassification", "ForSequenceClassification"]:
    model, report = getattr(transformers, f"AutoModel{task}").from_pretrained(".", output_loading_info=True)
    outputs[task] = {
        "class": type(model).__name__,
        "missing": sorted(report["missing_keys"]),
        "padded": model(**batch)[0].tolist(),
        "alone": [model(**tokenizer(text, return_tensors="pt"))[0][0].tolist() for text in texts],
    }
optimizer, labels = torch.optim.AdamW(model.train().parameters(), 3e-3), torch.arange(len(texts)) % 2
for _ in range(20):
    optimizer.zero_grad()
    loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
outputs["loss"] = loss.item()
exec(example)
outputs["filled"] = fill("the 天[MASK]很好。")
print(json.dumps(outputs))
"""


@pytest.fixture(scope="module")
def bundle():
    return make_random_bundle()


@pytest.fixture(scope="module")
def hf_outputs(bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("native")
    save_bundle(bundle, root / "model")
    export_bundle(root / "model", {}, load_settings(), root / "backbone")
    card = (root / "backbone" / "README.md").read_text(encoding="utf-8")
    example = re.findall(r"```python\n(.*?)```", card, re.DOTALL)[0]
    return run_python(TRANSFORMERS_SCRIPT, json.dumps(TEXTS), example, cwd=root / "backbone")


def assert_close(hf_values, bertc_values):
    torch.testing.assert_close(torch.tensor(hf_values), torch.as_tensor(bertc_values), atol=1e-4, rtol=0)


def test_token_ids_match_bertc(bundle, hf_outputs):
    assert hf_outputs["ids"] == [bundle.tokenizer.encode([text]).ids.tolist() for text in TEXTS]


def test_hidden_states_and_logits_of_a_padded_batch_match_bertc(bundle, hf_outputs):
    for row, ids in enumerate(hf_outputs["ids"]):
        hidden = compute_hidden_states(bundle.encoder, ids)
        assert_close(hf_outputs[""]["padded"][row][: len(ids)], hidden)
        assert_close(
            hf_outputs["ForMaskedLM"]["padded"][row][: len(ids)], bundle.encoder.compute_logits(hidden)
        )
    assert (hf_outputs[""]["class"], hf_outputs[""]["missing"], hf_outputs["ForMaskedLM"]["missing"]) == (
        "ModernBertModel",
        [],
        [],
    )


@pytest.mark.parametrize("task", ["ForTokenClassification", "ForSequenceClassification"])
def test_a_classifier_needs_only_its_last_layer_and_ignores_padding(hf_outputs, task):
    assert hf_outputs[task]["missing"] == ["classifier.bias", "classifier.weight"]
    for padded, unbatched in zip(hf_outputs[task]["padded"], hf_outputs[task]["alone"], strict=True):
        assert_close(padded[: len(unbatched)], unbatched)


def test_a_classifier_learns(hf_outputs):
    assert hf_outputs["loss"] < 0.2


def test_fill_mask_pipeline_matches_bertc(bundle, hf_outputs):
    before, after = (bundle.tokenizer.encode([part]).ids.tolist() for part in ("the 天", "很好。"))
    hidden = compute_hidden_states(bundle.encoder, [*before, bundle.tokenizer.mask_id, *after])[len(before)]
    probabilities, ids = bundle.encoder.compute_logits(hidden).softmax(0).topk(5)
    assert [prediction["token"] for prediction in hf_outputs["filled"]] == ids.tolist()
    assert_close([prediction["score"] for prediction in hf_outputs["filled"]], probabilities)


@pytest.mark.parametrize("loader", [AutoModel, AutoModelForMaskedLM])
def test_transformers_rejects_sinusoidal_positions(tmp_path, loader):
    save_bundle(make_random_bundle(positions="sinusoidal"), tmp_path / "model")
    with pytest.raises(ValueError, match="model type `bertc`"):
        loader.from_pretrained(tmp_path / "model")


def test_a_literal_mask_is_text_on_request(bundle, tmp_path):
    save_bundle(bundle, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model", split_special_tokens=True)
    assert tokenizer("天[MASK]")["input_ids"] == bundle.tokenizer.encode(["天[MASK]"]).ids.tolist()


def test_token_ids_match_bertc_on_real_text(shared_data, tmp_path):
    texts = []
    for name in ("textbook_d2l", "en_wikipedia", "reviews_shopping", "news_thucnews"):
        with pyarrow.input_stream(shared_data / "corpus" / f"{name}.jsonl.zst") as stream:
            texts += [json.loads(line)["text"] for line in stream.read(100_000).split(b"\n")[:-1]]
    bundle = make_random_bundle()
    bundle.tokenizer = learn_tokenizer(texts[::2], 2000)
    save_bundle(bundle, tmp_path / "model")
    hf_values = AutoTokenizer.from_pretrained(tmp_path / "model")(texts)["input_ids"]
    assert [index for ids in hf_values for index in ids] == bundle.tokenizer.encode(texts).ids.tolist()
