import copy
import json
import math
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from training_samples import (
    EAGER_RUN,
    LENGTH,
    ROWS,
    VOCABULARY,
    create_objective,
    create_training_config,
    flatten_parameters,
    generate_batch,
    to_tensors,
)

from bertc.errors import UserError
from bertc.model.encoder import Encoder, EncoderShape
from bertc.model.hardware import Hardware
from bertc.model.packing import Packing
from bertc.pretraining.objective import DenoisingObjective
from bertc.settings import Run
from bertc.training.loop import train
from bertc.training.optimizers import compute_batch_size, compute_learning_rate_factor, make_optimizers
from bertc.training.sampling import Mixture, shuffle_indices
from bertc.training.step import Trainer

property_settings = settings(derandomize=True, max_examples=40, deadline=None)


def test_training_reduces_loss_and_logs_speed_and_remaining_time(tmp_path):
    summary = train(create_objective(), generate_batch, 150, create_training_config(), EAGER_RUN, tmp_path)
    curve = [json.loads(line) for line in (tmp_path / "curve.jsonl").read_text().splitlines()]
    assert curve[0]["loss"] == pytest.approx(math.log(VOCABULARY), abs=0.2)
    assert summary["loss"] < curve[0]["loss"] / 2
    assert summary["tokens"] == 150 * ROWS * LENGTH
    assert "tokens/s, 00:00 left" in (tmp_path / "train.log").read_text()


def test_stderr_shows_name_and_only_last_validation(tmp_path, capsys):
    train(
        create_objective(),
        generate_batch,
        8,
        create_training_config(),
        EAGER_RUN,
        tmp_path,
        lambda: {"dev_f1": 0.5},
        name="contracts",
    )
    first, *_, last = lines = capsys.readouterr().err.splitlines()
    assert first.startswith("contracts: starting") and last == "contracts: step 8, dev_f1 0.5000"
    assert ("".join(lines).count("dev_f1"), (tmp_path / "train.log").read_text().count("dev_f1")) == (1, 4)


@pytest.mark.parametrize(
    ("optimizer", "run"),
    [("muon", EAGER_RUN), ("stable_adamw", EAGER_RUN), ("adamw", EAGER_RUN), ("muon", Run(device="cpu"))],
    ids=["muon", "stable_adamw", "adamw", "compiled"],
)
def test_resumed_run_matches_uninterrupted_weights(tmp_path, optimizer, run):
    training_config = create_training_config(optimizer=optimizer, batch_ramp=0.3)
    uninterrupted = create_objective()
    resumed = create_objective()
    train(uninterrupted, generate_batch, 12, training_config, run, tmp_path / "uninterrupted")

    def get_batch_and_interrupt(step):
        if step == 7:
            os.kill(os.getpid(), signal.SIGINT)
        return generate_batch(step)

    with pytest.raises(SystemExit):
        train(create_objective(), get_batch_and_interrupt, 12, training_config, run, tmp_path / "interrupted")
    requested_steps = []
    train(
        resumed,
        lambda step: requested_steps.append(step) or generate_batch(step),
        12,
        training_config,
        run,
        tmp_path / "interrupted",
    )
    assert 0 < requested_steps[0] < 12
    assert torch.equal(flatten_parameters(resumed), flatten_parameters(uninterrupted))


@pytest.mark.parametrize("fgm", [0, 1])
def test_micro_batch_size_changes_neither_loss_nor_weights(fgm):
    results = []
    for micro_batch_size in (6, 4, 1):
        run = EAGER_RUN.model_copy(update={"micro_rows": micro_batch_size})
        trainer = Trainer(
            create_objective(), create_training_config(optimizer="adamw", eps=1e-3, fgm=fgm), run, 10
        )
        for step in range(3):
            trainer.step(step, generate_batch(step))
        results.append((trainer.loss_sum, flatten_parameters(trainer.objective)))
    torch.testing.assert_close(results[1], results[0], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(results[2], results[0], atol=1e-5, rtol=1e-5)


def test_fgm_adds_gradient_at_perturbed_embedding():
    reference_model, batch = create_objective(), to_tensors(generate_batch(0))
    reference_model(batch).backward()
    perturbed = copy.deepcopy(reference_model)
    perturbed.encoder.embedding.data += (
        0.5 * reference_model.encoder.embedding.grad / reference_model.encoder.embedding.grad.norm()
    )
    perturbed(batch).backward()
    trainer = Trainer(
        create_objective(), create_training_config(optimizer="adamw", fgm=0.5, clip=1e9), EAGER_RUN, 10
    )
    recorded = []
    weights = list(trainer.objective.parameters())
    trainer.optimizers[0].register_step_pre_hook(
        lambda *_: recorded.extend((weight.detach().clone(), weight.grad.clone()) for weight in weights)
    )
    trainer.step(0, generate_batch(0))
    pairs = zip(reference_model.parameters(), perturbed.parameters(), strict=True)
    torch.testing.assert_close(
        recorded, [(weight.detach(), weight.grad + other_weight.grad) for weight, other_weight in pairs]
    )


def test_diverged_run_stops_and_keeps_last_finite_checkpoint(tmp_path):
    def get_batch_with_infinity(step):
        return generate_batch(step) | (
            {"weights": np.full((ROWS, 8), np.inf, np.float32)} if step == 5 else {}
        )

    run = EAGER_RUN.model_copy(update={"save_every_seconds": 1e-9})
    with pytest.raises(UserError, match="lower `rate`"):
        train(create_objective(), get_batch_with_infinity, 8, create_training_config(), run, tmp_path)
    assert math.isfinite(
        train(create_objective(), generate_batch, 8, create_training_config(), run, tmp_path)["loss"]
    )
    assert "resuming at step 5" in (tmp_path / "train.log").read_text()


def test_second_trainer_in_same_directory_is_rejected(tmp_path):
    with FileLock(tmp_path / "train.lock"), pytest.raises(UserError, match="Another process"):
        train(create_objective(), generate_batch, 1, create_training_config(), EAGER_RUN, tmp_path)


def test_muon_matches_torch():
    objective, reference_model = create_objective(), create_objective()
    training_config = create_training_config(optimizer="muon", weight_decay=0.5)
    optimizer = make_optimizers(
        dict(objective.named_parameters()), training_config, Hardware.choose(EAGER_RUN)
    )[-1]
    matrices = [weight for weight in reference_model.encoder.blocks.parameters() if weight.ndim == 2]
    reference = torch.optim.Muon(
        matrices, lr=training_config.rate, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"
    )
    initial_weights = flatten_parameters(objective)
    for scale in (1, 0.1, 30, 1):
        for weight, other_weight in zip(objective.parameters(), reference_model.parameters(), strict=True):
            weight.grad = scale * torch.randn_like(weight)
            other_weight.grad = weight.grad.clone()
        optimizer.step()
        reference.step()
    assert (flatten_parameters(objective) - flatten_parameters(reference_model)).norm() < 0.03 * (
        flatten_parameters(reference_model) - initial_weights
    ).norm()


def test_stable_adamw_checkpoint_from_0_2_0_resumes_to_same_weights(tmp_path):
    """bertc 0.2.0 wrote the fixtures with this config: step 5's checkpoint and step 12's weights."""
    fixture_directory = Path(__file__).with_name("stable_adamw_0.2.0")
    shutil.copy(fixture_directory / "state.safetensors", tmp_path)
    objective = DenoisingObjective(Encoder(EncoderShape(VOCABULARY, 1, 8, 2, 8, "rotary")))
    train(
        objective,
        generate_batch,
        12,
        create_training_config(optimizer="stable_adamw", weight_decay=0.5),
        EAGER_RUN,
        tmp_path,
    )
    assert "resuming at step 5" in (tmp_path / "train.log").read_text()
    torch.testing.assert_close(
        objective.state_dict(), load_file(fixture_directory / "end.safetensors"), atol=1e-5, rtol=0
    )


def test_denoising_loss_is_cross_entropy_at_target_indices():
    objective, reference_model, batch = create_objective(), create_objective(), to_tensors(generate_batch(0))
    logits = reference_model.encoder.compute_logits(
        reference_model.encoder(batch["ids"], batch["positions"])
    )[:, :8]
    losses = (
        objective(batch),
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten()),
    )
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(
        *([weight.grad for weight in module.parameters()] for module in (objective, reference_model))
    )


def test_damped_cosine_schedule_matches_published_values():
    training_config = create_training_config(
        schedule="damped_cosine", warmup=0.06, final_rate_share=0.1, batch_ramp=0.05
    )
    factors = [
        compute_learning_rate_factor(training_config, step, 8500) for step in (254, 509, 510, 4505, 8499)
    ]
    assert factors == pytest.approx([0.5, 1, 1, 0.4, 0.1], abs=1e-3)
    assert [compute_batch_size(training_config, 4096, step, 8500) for step in (0, 424, 8000)] == [
        10,
        4096,
        4096,
    ]


def test_linear_schedule_is_constant_until_cooldown():
    factors = [
        compute_learning_rate_factor(create_training_config(warmup=0, cooldown=0.5), step, 100)
        for step in (0, 50, 75, 99)
    ]
    assert factors == pytest.approx([1, 1, 0.5, 0.02])


@property_settings
@given(st.integers(1, 3000), st.integers(0, 99), st.integers(0, 10**9))
def test_every_epoch_samples_every_item_once(size, seed, epoch):
    first, second = shuffle_indices(epoch * size + np.arange(2 * size), size, seed).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 20 or first != second


def test_mixture_follows_sampling_weights_without_repeats_in_epoch():
    mixture = Mixture([100_000, 70], [0.7, 0.3], seed=0)
    source_indices, items, epochs = np.concatenate(
        [mixture.sample_indices(step, 100) for step in range(50)], 1
    )
    assert (source_indices[:100] == 1).sum() == pytest.approx(30, abs=1)
    assert len(set(zip(source_indices, items, epochs, strict=True))) == 5000


@property_settings
@given(st.lists(st.integers(1, 32), min_size=1, max_size=60))
def test_packing_keeps_sequences_contiguous_and_separate(lengths):
    packing = Packing.from_lengths(np.array(lengths), 32)
    sequence_indices = packing.scatter_values(np.repeat(np.arange(len(lengths)), lengths), -1)
    assert packing.positions.ravel()[packing.slots].tolist() == [i for size in lengths for i in range(size)]
    assert np.array_equal(packing.positions[:, 1:] == 0, sequence_indices[:, 1:] != sequence_indices[:, :-1])
    assert len(sequence_indices) <= 2 * math.ceil(sum(lengths) / 32)
