import json
import pickle
import re
from itertools import pairwise

import pytest
import torch
from bundle_samples import HEADS, HIDDEN, LAYERS, TEXTS, compute_hidden_states, edit_json, write_release
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.nn import functional

from bertc.bundles.bundle import load_bundle, save_bundle
from bertc.errors import UserError


def assert_close(actual, expected):
    torch.testing.assert_close(actual.detach(), torch.as_tensor(expected), atol=5e-5, rtol=0)


def iterate_cases(shared_data, kind):
    """Yield the bundle, the recorded case and bertc's hidden states for each case."""
    directory = shared_data / "released_layout" / kind
    bundle = load_bundle(directory, kind)
    for case in json.loads((directory / "expected.json").read_text(encoding="utf-8")):
        ids = bundle.tokenizer.encode([case["text"]]).ids
        assert ids.tolist() == case["ids"]
        yield bundle, case, compute_hidden_states(bundle.encoder, ids)


def test_backbone_matches_the_published_output(shared_data):
    for bundle, case, hidden in iterate_cases(shared_data, "backbone"):
        assert_close(hidden, case["hidden"])
        assert bundle.encoder.compute_logits(hidden).argmax(1).tolist() == case["top_ids"]
        assert (bundle.tokenizer.pad_id, bundle.tokenizer.mask_id) == (12531, 12535)


def test_corrector_matches_the_published_output(shared_data):
    for bundle, case, hidden in iterate_cases(shared_data, "corrector"):
        probabilities, ids = bundle.encoder.compute_logits(hidden).softmax(1).max(1)
        assert ids.tolist() == case["top_ids"]
        assert_close(probabilities, case["top_probabilities"])
        detection = functional.linear(hidden, bundle.head["detection.weight"], bundle.head["detection.bias"])
        assert_close(detection[:, 0], case["detection_logits"])


def test_tagger_matches_the_published_output(shared_data):
    for bundle, case, hidden in iterate_cases(shared_data, "tagger"):
        head = bundle.head
        assert_close(functional.linear(hidden, head["cws.weight"], head["cws.bias"]), case["cws_emissions"])
        assert (
            functional.linear(hidden, head["pos.weight"], head["pos.bias"]).argmax(1).tolist()
            == case["pos_ids"]
        )


@pytest.mark.parametrize(("kind", "field"), [("backbone", "ids"), ("corrector", "ids_by_character")])
def test_token_ids_match_the_published_tokenizer(shared_data, tmp_path, kind, field):
    released = load_bundle(shared_data / "released_layout" / kind)
    save_bundle(released, tmp_path / "saved")
    recorded = json.loads((shared_data / "released_layout" / "token_ids.json").read_text(encoding="utf-8"))
    for tokenizer in (released.tokenizer, load_bundle(tmp_path / "saved").tokenizer):
        assert [tokenizer.encode([case["text"]]).ids.tolist() for case in recorded] == [
            case[field] for case in recorded
        ]


def compute_reference_hidden_states(tensors, ids):
    """A reference implementation of the published architecture, with the released tensor names."""

    def get_weight(name):
        return tensors[f"bert.{name}.weight"]

    def apply_norm(x, name):
        return functional.layer_norm(x, [HIDDEN], get_weight(name))

    channel = torch.arange(HIDDEN)
    angles = torch.arange(len(ids))[:, None] / 10_000 ** (channel // 2 * 2 / HIDDEN)
    sinusoid = torch.where(channel % 2 == 0, angles.sin(), angles.cos())
    x = apply_norm(get_weight("embed")[ids] + tensors["bert.pos_emb.scale_factor"] * sinusoid, "embed_norm")
    for index in range(LAYERS):
        layer = f"layers.{index}"
        projected = (apply_norm(x, f"{layer}.norm1") if index else x) @ get_weight(f"{layer}.attn.qkv").T
        query, key, value = projected.view(len(ids), 3, HEADS, -1).permute(1, 2, 0, 3)
        mixed = (query @ key.mT / (HIDDEN / HEADS) ** 0.5).softmax(-1) @ value
        x = x + mixed.transpose(0, 1).flatten(1) @ get_weight(f"{layer}.attn.o").T
        gate, content = (apply_norm(x, f"{layer}.norm2") @ get_weight(f"{layer}.mlp.w_in").T).chunk(2, -1)
        x = x + (functional.gelu(gate) * content) @ get_weight(f"{layer}.mlp.w_out").T
    return apply_norm(x, "final_norm")


def tokenize_reference(text, ids):
    """A reference implementation of the published BPE: the adjacent pair with the lowest id merges first."""
    text = re.sub(" +", "▁", text.strip(" "))
    tokens = []
    for part in re.split("((?<![a-z])'|'(?![a-z]))", text):
        units = list(part)
        while merges := [(ids[a + b], index) for index, (a, b) in enumerate(pairwise(units)) if a + b in ids]:
            index = min(merges)[1]
            units[index : index + 2] = [units[index] + units[index + 1]]
        for unit in units:
            tokens += [unit] if unit in ids else [f"<0x{byte:02X}>" for byte in unit.encode()]
    return tokens


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release") / "backbone"
    write_release(directory)
    return load_bundle(directory).tokenizer


@pytest.mark.parametrize("kind", ["backbone", "corrector", "tagger"])
def test_released_model_matches_the_reference_implementation(tmp_path, kind):
    tensors = write_release(tmp_path / kind, kind)
    bundle = load_bundle(tmp_path / kind, kind)
    ids = bundle.tokenizer.encode(TEXTS).ids
    assert_close(compute_hidden_states(bundle.encoder, ids), compute_reference_hidden_states(tensors, ids))
    assert (len(ids) == len("".join(TEXTS))) == (kind != "backbone")
    if kind == "tagger":
        assert torch.equal(bundle.head["ner_crf.start"], tensors["ner_crf.start_transitions"])
        assert torch.equal(bundle.head["cws_crf.transitions"], tensors["cws_crf.transitions"])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    parts=st.lists(st.sampled_from([*"ab' 天\t\n\\𠮷", "don't", "n't", "  ", "[MASK]", "<pad>"]), max_size=12)
)
def test_released_tokenizer_matches_the_reference_implementation(tokenizer, parts):
    text = "".join(parts)
    ids = {token: index for index, token in enumerate(tokenizer.id_to_token)}
    assert [tokenizer.id_to_token[index] for index in tokenizer.encode([text]).ids] == tokenize_reference(
        text, ids
    )


@pytest.mark.parametrize(
    ("name", "replacement", "problem"),
    [
        ("bert.layers.1.norm1.weight", None, "is missing"),
        ("ner_crf.transitions", None, "is missing"),
        ("bert.layers.0.norm1.weight", torch.ones(HIDDEN), "is not part of this model"),
        ("det_head.bias", torch.ones(1), "is not part of this model"),
        ("pos_classifier.bias", torch.ones(26), "is [26] and should be [27]"),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(tmp_path, name, replacement, problem):
    tensors = write_release(tmp_path / "tagger", "tagger") | {name: replacement}
    save_file({k: t for k, t in tensors.items() if t is not None}, tmp_path / "tagger" / "model.safetensors")
    with pytest.raises(UserError, match=re.escape(f"{name} {problem}")):
        load_bundle(tmp_path / "tagger")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pe_theta": 500.0}, "pe_theta to 500"),
        ({"skip_first_prenorm": False}, "skip_first_prenorm"),
        ({"num_hidden_layers": 10**7}, "impossible encoder"),
        ({"num_attention_heads": 3}, "impossible encoder"),
        ({"hidden_size": "16"}, "impossible encoder"),
    ],
)
def test_config_of_another_architecture_is_rejected(tmp_path, changes, message):
    write_release(tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        load_bundle(tmp_path / "model")


def test_token_table_accepts_bom_and_crlf_and_rejects_corruption(tmp_path, tokenizer):
    write_release(tmp_path / "model")
    table = tmp_path / "model" / "BERTc-Tokenizer.pt"
    original = table.read_bytes()
    table.write_bytes(b"\xef\xbb\xbf" + original.replace(b"\n", b"\r\n"))
    assert load_bundle(tmp_path / "model").tokenizer.id_to_token == tokenizer.id_to_token
    for damaged, message in [
        (original.replace(b"\n7\t", b"\n8\t"), "line 13: expected id 7"),
        (original[: original.index(b"\n100\t")], "has 100 tokens"),
        (b"version https://git-lfs.github.com/spec/v1\n", r"no \[Pieces\]"),
        (pickle.dumps({"pieces": []}), "can't be read as a table"),
    ]:
        table.write_bytes(damaged)
        with pytest.raises(UserError, match=message):
            load_bundle(tmp_path / "model")
