import numpy as np
import pytest
import torch
from bundle_samples import compute_hidden_states, make_random_encoder
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import ModernBertConfig, ModernBertForMaskedLM

from bertc.bundles.modernbert import build_modernbert_config, build_modernbert_state
from bertc.model.encoder import Encoder, EncoderShape
from bertc.model.packing import Packing


def convert_to_modernbert(encoder):
    model = ModernBertForMaskedLM(ModernBertConfig(**build_modernbert_config(encoder.shape))).eval()
    missing, unexpected = model.load_state_dict(build_modernbert_state(encoder), strict=False)
    assert (missing, unexpected) == (["decoder.weight"], [])
    return model


@pytest.mark.parametrize("length", [1, 7, 1024])
def test_rotary_encoder_matches_modernbert(length):
    encoder: Encoder = make_random_encoder("rotary")
    ids = torch.randint(50, (length,))
    expected = convert_to_modernbert(encoder)(ids[None], output_hidden_states=True)
    actual = compute_hidden_states(encoder, ids)
    torch.testing.assert_close(expected.hidden_states[-1][0], actual, atol=1e-4, rtol=0)
    torch.testing.assert_close(expected.logits[0], encoder.compute_logits(actual), atol=1e-4, rtol=0)


def test_gradients_match_modernbert():
    encoder, ids = make_random_encoder("rotary").requires_grad_(), torch.randint(1, 50, (3, 9))
    model, direction = convert_to_modernbert(encoder), torch.randn(3, 9, 32)
    (encoder(ids, torch.arange(9).repeat(3, 1)) * direction).sum().backward()
    (model.model(ids).last_hidden_state * direction).sum().backward()
    expected = model.model.layers[0].attn.Wqkv.weight.grad
    torch.testing.assert_close(encoder.blocks[0].qkv.grad, expected, atol=1e-4, rtol=1e-4)


def test_near_zero_norm_weights_preserve_exported_logits():
    encoder: Encoder = make_random_encoder("rotary")
    ids = torch.randint(50, (12,))
    encoder.blocks[-1].output_norm.weight[:6] = torch.tensor([0.0, -0.0, 1e-42, -1e-9, 1e-4, -0.7])
    expected = encoder.compute_logits(compute_hidden_states(encoder, ids))
    torch.testing.assert_close(
        convert_to_modernbert(encoder)(ids[None]).logits[0], expected, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        convert_to_modernbert(encoder).half()(ids[None]).logits[0].float(), expected, atol=0.05, rtol=0
    )


@pytest.mark.parametrize("positions", ["rotary", "sinusoidal"])
@settings(derandomize=True, deadline=None, max_examples=20)
@given(lengths=st.lists(st.integers(1, 24), min_size=2, max_size=8))
def test_packed_documents_are_independent(positions, lengths):
    encoder, ids = make_random_encoder(positions), torch.randint(50, (sum(lengths),))
    packing = Packing.from_lengths(np.array(lengths), 48)
    rows = encoder(torch.from_numpy(packing.scatter_values(ids.numpy())), torch.from_numpy(packing.positions))
    expected = torch.cat([compute_hidden_states(encoder, document) for document in ids.split(lengths)])
    torch.testing.assert_close(rows.flatten(0, 1)[packing.slots], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("positions", ["rotary", "sinusoidal"])
def test_attention_is_bidirectional_and_order_sensitive(positions):
    encoder = make_random_encoder(positions)
    first, swapped = (
        compute_hidden_states(encoder, [1, 2, 3, 4]),
        compute_hidden_states(encoder, [1, 2, 4, 3]),
    )
    assert (first[0] - swapped[0]).abs().max() > 0.01


@pytest.mark.parametrize(("layers", "expected_count"), [(12, 164_643_841), (24, 316_449_793)])
def test_published_shapes_have_published_parameter_counts(layers, expected_count):
    with torch.device("meta"):
        encoder = Encoder(EncoderShape(12_536, layers, 1024, 16, 2752, "sinusoidal"))
    assert sum(weight.numel() for weight in encoder.parameters()) == expected_count
