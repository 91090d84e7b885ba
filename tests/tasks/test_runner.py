import numpy as np
import pytest
import torch
from predict_bundles import wild_bundle

from bertc.settings import Run
from bertc.tasks import predict as runner_module
from bertc.tasks.predict import Runner
from bertc.text.windows import compute_token_windows

FP32 = Run(device="cpu", precision="fp32")


def make_sequences(lengths):
    return np.random.default_rng(0).integers(500, size=sum(lengths)), np.cumsum([0, *lengths])


@pytest.mark.parametrize("positions", ["rotary", "sinusoidal"])
@pytest.mark.parametrize("use_gpu_batching", [False, True])
def test_hidden_states_match_encoder_on_each_window(positions, use_gpu_batching, monkeypatch):
    if use_gpu_batching:
        monkeypatch.setattr(runner_module, "_batch_equal_lengths", runner_module._batch_packed)
        monkeypatch.setattr(runner_module, "GPU_BATCH_TOKENS", 300)
        monkeypatch.setattr(torch.ops, "mkldnn", None)
    bundle = wild_bundle(positions=positions)
    ids, bounds = make_sequences([5, 0, 64, 1, 65, 5, 700, 30, 0])
    expected = [
        bundle.encoder(torch.tensor(ids[None, start:end]), torch.arange(end - start)[None])[
            0, low - start : high - start
        ]
        for start, end, low, high in compute_token_windows(bounds, 64)
    ]
    hidden = Runner(bundle, FP32).apply(ids, bounds)
    torch.testing.assert_close(hidden, torch.cat(expected), atol=1e-4, rtol=0)


def test_work_grows_linearly_and_batches_stay_small():
    runner, shapes = Runner(wild_bundle(), FP32), []
    runner.encoder.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].numel()))
    ids, bounds = make_sequences([20_000])
    assert sorted(token for tokens, _ in runner.iter_hidden_states(ids, bounds) for token in tokens) == [
        *range(len(ids))
    ]
    assert sum(shapes) < 1.4 * len(ids) and max(shapes) <= runner_module.CPU_BATCH_TOKENS


def test_runner_and_bundle_encoder_are_independent():
    bundle = wild_bundle()
    before = {name: tensor.clone() for name, tensor in bundle.encoder.state_dict().items()}
    runner, (ids, bounds) = Runner(bundle, Run(device="cpu", precision="bf16")), make_sequences([9])
    first = runner.apply(ids, bounds)
    torch.testing.assert_close(bundle.encoder.state_dict(), before, atol=0, rtol=0)
    assert bundle.encoder.activation_dtype == torch.float32
    for weight in bundle.encoder.parameters():
        weight.zero_()
    assert torch.equal(runner.apply(ids, bounds), first)
