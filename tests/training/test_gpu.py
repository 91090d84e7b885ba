import copy

import numpy as np
import pytest
import torch
from training_samples import (
    EAGER_RUN,
    create_objective,
    create_training_config,
    flatten_parameters,
    generate_batch,
)

from bertc.model.encoder import Encoder, EncoderShape
from bertc.model.packing import Packing
from bertc.settings import Run
from bertc.training.loop import train
from bertc.training.step import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

GPU = Run(device="cuda", compile=False)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.005), (torch.float32, 1e-4)]
)
def test_fused_attention_isolates_documents_as_on_cpu(dtype, tolerance):
    torch.manual_seed(0)
    cpu_encoder = Encoder(EncoderShape(100, 2, 128, 2, 256, "rotary"))
    # Amplify attention, so that leakage between documents is detectable.
    for block in cpu_encoder.blocks:
        block.qkv.data *= 4
        block.attention_out.data *= 10
    gpu_encoder = copy.deepcopy(cpu_encoder).cuda()
    gpu_encoder.activation_dtype = dtype
    positions = torch.from_numpy(Packing.from_lengths(np.array([5, 64, 17, 1, 30, 41]), 64).positions)
    ids = torch.randint(100, positions.shape)
    expected, actual = cpu_encoder(ids, positions), gpu_encoder(ids.cuda(), positions.cuda()).float().cpu()
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_cuda_graph_step_matches_eager_step_without_host_sync(optimizer):
    initial_weights, weight_deltas = flatten_parameters(create_objective()), []
    # Micro-batching disables CUDA graphs.
    for run in (GPU, GPU.model_copy(update={"micro_rows": 3})):
        trainer = Trainer(
            create_objective(),
            create_training_config(optimizer=optimizer, fgm=0.1, rate=1e-3, warmup=0.5),
            run,
            10,
        )
        for step in range(10):
            torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
            trainer.step(step, generate_batch(step))
        torch.cuda.set_sync_debug_mode("default")
        weight_deltas.append(flatten_parameters(trainer.objective).cpu() - initial_weights)
    assert (weight_deltas[0] - weight_deltas[1]).norm() < 0.1 * weight_deltas[1].norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_fp16_training_matches_fp32(tmp_path, compiled):
    training_config, fp32_model, fp16_model = (
        create_training_config(rate=1e-3),
        create_objective(),
        create_objective(),
    )
    train(fp32_model, generate_batch, 12, training_config, EAGER_RUN, tmp_path / "exact")
    train(
        fp16_model,
        generate_batch,
        12,
        training_config,
        Run(device="cuda", precision="fp16", compile=compiled),
        tmp_path / "half",
    )
    assert (flatten_parameters(fp16_model).cpu() - flatten_parameters(fp32_model)).norm() < 0.1 * (
        flatten_parameters(fp32_model) - flatten_parameters(create_objective())
    ).norm()


@pytest.mark.parametrize("optimizer", ["muon", "stable_adamw"])
def test_training_resumes_across_cpu_and_gpu(tmp_path, optimizer):
    training_config = create_training_config(optimizer=optimizer, rate=1e-3, warmup=0, cooldown=0)
    uninterrupted = create_objective()
    resumed = create_objective()
    train(uninterrupted, generate_batch, 12, training_config, EAGER_RUN, tmp_path / "uninterrupted")
    fp32_run = GPU.model_copy(update={"precision": "fp32"})
    for steps, run in ((3, EAGER_RUN), (9, fp32_run), (12, EAGER_RUN)):
        train(resumed, generate_batch, steps, training_config, run, tmp_path / "moved")
    assert (flatten_parameters(resumed) - flatten_parameters(uninterrupted)).norm() < 0.02 * (
        flatten_parameters(uninterrupted) - flatten_parameters(create_objective())
    ).norm()
