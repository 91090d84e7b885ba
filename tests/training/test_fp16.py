"""fp16 loss scaling, which runs the same code on a CPU as on a GPU without bf16."""

import pytest
import torch
from training_samples import (
    EAGER_RUN,
    create_objective,
    create_training_config,
    flatten_parameters,
    generate_batch,
)

from bertc.training.checkpoint import TrainerState, load_latest_checkpoint, save_checkpoint
from bertc.training.step import Trainer

FP16 = EAGER_RUN.model_copy(update={"precision": "fp16"})


def run_steps(trainer, steps, weight=1.0):
    for step in steps:
        batch = generate_batch(step)
        trainer.step(step, batch | {"weights": weight * batch["weights"]})
    return flatten_parameters(trainer.objective)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "stable_adamw"])
def test_loss_scaling_prevents_fp16_gradient_underflow(optimizer):
    training_config = create_training_config(optimizer=optimizer, rate=1e-3, fgm=0.1, eps=1e-12)
    trainers = [Trainer(create_objective(), training_config, run, 6) for run in (EAGER_RUN, FP16, FP16)]
    trainers[2].scaler = torch.GradScaler("cpu", enabled=False)
    exact, scaled, unscaled = (run_steps(trainer, range(6), 1e-3) for trainer in trainers)
    assert (
        (scaled - exact).norm()
        < 0.1 * (exact - flatten_parameters(create_objective())).norm()
        < (unscaled - exact).norm()
    )


def test_overflow_skips_step_and_reduced_scale_is_checkpointed(tmp_path):
    uninterrupted, resumed = (
        Trainer(create_objective(), create_training_config(fgm=0.1), FP16, 12) for _ in range(2)
    )
    uninterrupted.scaler = torch.GradScaler("cpu", init_scale=2.0**22)
    assert torch.equal(run_steps(uninterrupted, [0]), flatten_parameters(create_objective()))
    assert uninterrupted.scaler.get_scale() == 2.0**21
    assert not torch.equal(run_steps(uninterrupted, range(1, 9)), flatten_parameters(create_objective()))
    save_checkpoint(tmp_path, uninterrupted, TrainerState(step=9))
    load_latest_checkpoint(tmp_path, resumed)
    assert torch.equal(run_steps(resumed, range(9, 12)), run_steps(uninterrupted, range(9, 12)))
    assert resumed.scaler.state_dict() == uninterrupted.scaler.state_dict()

    fp32_trainer = Trainer(create_objective(), create_training_config(), EAGER_RUN, 12)
    assert load_latest_checkpoint(tmp_path, fp32_trainer)[0].step == 9
