"""The training loop with corrupt checkpoints, a full disk or a diverging loss, and its TensorBoard log."""

import errno
import json
import os
import signal
import time
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as LiveAccumulator
from training_samples import (
    EAGER_RUN,
    create_objective,
    create_training_config,
    flatten_parameters,
    generate_batch,
)

from bertc.errors import UserError
from bertc.files import DiskFullError, read_json, write_atomically
from bertc.training import checkpoint, loop
from bertc.training.checkpoint import LATEST_CHECKPOINT, PREVIOUS_CHECKPOINT, load_latest_checkpoint
from bertc.training.loop import train
from bertc.training.monitor import DivergenceDetector
from bertc.training.step import Trainer

CHECKPOINT_EVERY_STEP = EAGER_RUN.model_copy(update={"save_every_seconds": 1e-9})
STEP_COUNT = 12
needs_dev_full = pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs Linux's /dev/full")


class SimulatedCrash(BaseException):
    pass


def create_crashing_batches(crash_step):
    """Return a batch function that simulates a crash at `crash_step`, before a checkpoint can be written."""

    def get_batch(step):
        if step == crash_step:
            raise SimulatedCrash
        return generate_batch(step)

    return get_batch


def train_until_crash(directory, step, run=CHECKPOINT_EVERY_STEP):
    with pytest.raises(SimulatedCrash):
        train(
            create_objective(),
            create_crashing_batches(step),
            STEP_COUNT,
            create_training_config(),
            run,
            directory,
        )


def train_to_completion(directory, run=EAGER_RUN):
    objective = create_objective()
    train(objective, generate_batch, STEP_COUNT, create_training_config(), run, directory)
    return flatten_parameters(objective)


def read_checkpoint_step(directory):
    return load_latest_checkpoint(
        directory, Trainer(create_objective(), create_training_config(), EAGER_RUN, STEP_COUNT)
    )[0].step


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    return train_to_completion(tmp_path_factory.mktemp("uninterrupted"))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    train_until_crash(directory, 6)
    return {name: (directory / name).read_bytes() for name in (LATEST_CHECKPOINT, PREVIOUS_CHECKPOINT)}


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.one_of(st.integers(0, 6000), st.integers(0, 10**6)), st.sampled_from(["truncate", "zero", "flip"]))
def test_corrupt_latest_checkpoint_falls_back_to_previous(checkpoints, tmp_path_factory, offset, corruption):
    directory, content = tmp_path_factory.mktemp("corrupt"), checkpoints[LATEST_CHECKPOINT]
    offset %= len(content) - 64
    replacement = {
        "truncate": b"",
        "zero": bytes(len(content) - offset),
        "flip": bytes([content[offset] ^ 0x80]),
    }[corruption]
    (directory / LATEST_CHECKPOINT).write_bytes(
        content[:offset] + replacement + (content[offset + 1 :] if corruption == "flip" else b"")
    )
    (directory / PREVIOUS_CHECKPOINT).write_bytes(checkpoints[PREVIOUS_CHECKPOINT])
    assert read_checkpoint_step(directory) == 5


@pytest.mark.parametrize("is_missing", [False, True], ids=["corrupt", "killed between the renames"])
def test_resuming_from_previous_checkpoint_matches_uninterrupted_run(
    checkpoints, expected_weights, tmp_path, is_missing
):
    (tmp_path / PREVIOUS_CHECKPOINT).write_bytes(checkpoints[PREVIOUS_CHECKPOINT])
    (tmp_path / ".tmpAb12Cd").write_bytes(checkpoints[LATEST_CHECKPOINT][:99])
    if not is_missing:
        (tmp_path / LATEST_CHECKPOINT).write_bytes(checkpoints[LATEST_CHECKPOINT][:-1])
    assert torch.equal(train_to_completion(tmp_path), expected_weights)
    log = (tmp_path / "train.log").read_text()
    assert "resuming at step 5" in log and ("is corrupt" in log) != is_missing
    assert (tmp_path / PREVIOUS_CHECKPOINT).read_bytes() == checkpoints[PREVIOUS_CHECKPOINT] and not list(
        tmp_path.glob(".*")
    )


def test_all_checkpoints_corrupt_raises_and_deletes_nothing(checkpoints, tmp_path):
    for name, content in checkpoints.items():
        (tmp_path / name).write_bytes(content[:-1])
    with pytest.raises(UserError, match=r"state\.previous\.safetensors is corrupt.*Delete"):
        train_to_completion(tmp_path)
    assert all((tmp_path / name).read_bytes() == content[:-1] for name, content in checkpoints.items())


def test_checkpoint_interval_is_at_most_ten_minutes(tmp_path, monkeypatch):
    """With a mock clock, a step takes 100 s and a checkpoint 1,000 s, so the maximum interval applies."""
    now, checkpoint_steps, step = [0], [], Trainer.step
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(Trainer, "step", lambda *arguments: now.append(now.pop() + 100) or step(*arguments))
    monkeypatch.setattr(
        loop,
        "save_checkpoint",
        lambda *arguments: checkpoint_steps.append(arguments[2].step) or now.append(now.pop() + 1000),
    )
    train_to_completion(tmp_path)
    assert checkpoint_steps == [1, 7, 12]


def test_sigterm_writes_checkpoint_that_resumes_with_other_micro_batch_size(expected_weights, tmp_path):
    def get_batch_and_signal(step):
        if step == 7:
            os.kill(os.getpid(), signal.SIGTERM)
        return generate_batch(step)

    with pytest.raises(SystemExit, match="143"):
        train(
            create_objective(),
            get_batch_and_signal,
            STEP_COUNT,
            create_training_config(),
            EAGER_RUN,
            tmp_path,
        )
    progress = read_json(tmp_path / "progress.json")
    assert (
        0 < progress["step"] == read_checkpoint_step(tmp_path) < progress["steps"]
        and progress["seconds_left"] > 0
    )
    resumed_weights = train_to_completion(tmp_path, EAGER_RUN.model_copy(update={"micro_rows": 2}))
    torch.testing.assert_close(resumed_weights, expected_weights, atol=1e-3, rtol=0)


def test_signal_during_last_checkpoint_stops_run(tmp_path, monkeypatch):
    monkeypatch.setattr(
        loop,
        "save_checkpoint",
        lambda *arguments: os.kill(os.getpid(), signal.SIGINT) or checkpoint.save_checkpoint(*arguments),
    )
    with pytest.raises(SystemExit, match="130"):
        train_to_completion(tmp_path)
    assert read_checkpoint_step(tmp_path) == STEP_COUNT


def test_checkpoint_omits_frozen_weights_and_restores_tied_weights(tmp_path):
    def create_tied_model():
        objective = create_objective()
        objective.alias = objective.encoder.embedding
        objective.encoder.blocks[0].requires_grad_(False)
        return objective

    first, second = create_tied_model(), create_tied_model()
    for objective in (first, second):
        train(objective, generate_batch, 3, create_training_config(optimizer="adamw"), EAGER_RUN, tmp_path)
    assert torch.equal(flatten_parameters(first), flatten_parameters(second)) and not torch.equal(
        flatten_parameters(first), flatten_parameters(create_tied_model())
    )
    assert b"blocks.0." not in (tmp_path / LATEST_CHECKPOINT).read_bytes()


@pytest.mark.parametrize("capacity", [1, 2], ids=["one checkpoint", "two checkpoints"])
def test_full_disk_preserves_checkpoint(expected_weights, tmp_path, monkeypatch, capacity):
    train_until_crash(tmp_path, 6)
    save_file = checkpoint.save_file

    def save_within_capacity(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if len(list(tmp_path.glob("state.*"))) >= capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", save_within_capacity)
        if capacity == 1:
            with pytest.raises(DiskFullError, match=r"disk is full.*state\.safetensors"):
                train_to_completion(tmp_path, CHECKPOINT_EVERY_STEP)
        else:
            train_to_completion(tmp_path, CHECKPOINT_EVERY_STEP)
    assert read_checkpoint_step(tmp_path) == (6 if capacity == 1 else STEP_COUNT) and not list(
        tmp_path.glob(".*")
    )
    assert torch.equal(train_to_completion(tmp_path), expected_weights)


@needs_dev_full
@pytest.mark.parametrize("library", ["python", "numpy", "pyarrow", "tokenizers"])
def test_disk_full_error_is_detected_for_each_library(tmp_path, library):
    from tokenizers import Tokenizer, models

    from bertc.corpus.shards import write_shard

    write = {
        "python": lambda path: path.write_text("new"),
        "numpy": lambda path: np.zeros(10**5).tofile(path),
        "pyarrow": lambda path: write_shard(path, ["文字"]),
        "tokenizers": lambda path: Tokenizer(models.BPE()).save(str(path)),
    }[library]
    (tmp_path / "file").write_text("old")
    with (
        pytest.raises(DiskFullError, match="Free some space"),
        write_atomically(tmp_path / "file") as temporary_path,
    ):
        temporary_path.symlink_to("/dev/full")
        write(temporary_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_crash_during_directory_replacement_leaves_no_partial_directory(tmp_path, monkeypatch):
    def write_directory(text):
        with write_atomically(tmp_path / "directory") as temporary_path:
            temporary_path.mkdir()
            for name in "ab":
                (temporary_path / name).write_text(text)

    def remove_partially(path):
        (path / "a").unlink()
        raise SimulatedCrash

    write_directory("old")
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr("shutil.rmtree", remove_partially)
        write_directory("new")
    assert not (tmp_path / "directory").exists()
    write_directory("new")
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]


def create_scaled_batches(get_factor):
    return lambda step: (batch := generate_batch(step)) | {"weights": batch["weights"] * get_factor(step)}


def test_divergence_preserves_checkpoint_and_max_loss_rise_overrides_it(tmp_path):
    diverging_batches = create_scaled_batches(lambda step: 1 if step < 25 else 100)
    with pytest.raises(UserError, match=r"exploded.*step 25 is unchanged.*lower `rate`.*max_loss_rise"):
        train(
            create_objective(),
            diverging_batches,
            40,
            create_training_config(),
            CHECKPOINT_EVERY_STEP,
            tmp_path,
        )
    assert read_checkpoint_step(tmp_path) == 25
    train(
        create_objective(),
        diverging_batches,
        40,
        create_training_config(),
        EAGER_RUN.model_copy(update={"max_loss_rise": 1000}),
        tmp_path,
    )
    assert "resuming at step 25" in (tmp_path / "train.log").read_text()


def test_excessive_learning_rate_is_detected_while_loss_is_finite(tmp_path):
    with pytest.raises(UserError, match="exploded"):
        train(
            create_objective(),
            generate_batch,
            30,
            create_training_config(optimizer="adamw", rate=30),
            EAGER_RUN,
            tmp_path,
        )


def test_transient_spike_only_delays_checkpoints(tmp_path):
    train(
        create_objective(),
        create_scaled_batches(lambda step: 30 if step == 25 else 1),
        60,
        create_training_config(),
        CHECKPOINT_EVERY_STEP,
        tmp_path,
    )
    log = (tmp_path / "train.log").read_text()
    assert log.index("step 26, the loss has spiked") < log.index("has recovered")
    assert read_checkpoint_step(tmp_path) == 60


def find_divergence_step(losses):
    detector = DivergenceDetector(EAGER_RUN.max_loss_rise)
    for step, loss in zip(count(1), losses):
        detector.add_point(point := {"step": step, "seconds": step, "loss": loss})
        if detector.has_timed_out(point, len(losses)):
            return step
    return None


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 999), st.floats(0.05, 100), st.floats(0.001, 0.3))
def test_noisy_decreasing_loss_is_not_divergence(seed, initial_loss, final_fraction):
    """Each loss is between 0.1 and 3 times the trend, as with a batch of a few sentences."""
    noise = np.random.default_rng(seed).gamma(4, 1 / 4, 1000)
    assert (
        find_divergence_step(np.geomspace(initial_loss, initial_loss * final_fraction, 1000) * noise) is None
    )


def test_collapse_to_unigram_loss_stops_run_after_timeout():
    assert 3200 < find_divergence_step([*np.geomspace(9, 2.5, 3000), *[6.5] * 3000]) < 3250


def test_tensorboard_logs_each_step_once_after_crash(tmp_path):
    def validate():
        return {"held_out_loss": 1.5}

    train_until_crash(tmp_path, 4)
    time.sleep(1)  # TensorBoard orders event files by creation time, in whole seconds.
    with pytest.raises(SimulatedCrash):  # Steps 5 to 9 are logged, but not checkpointed.
        train(
            create_objective(),
            create_crashing_batches(9),
            STEP_COUNT,
            create_training_config(),
            EAGER_RUN,
            tmp_path,
            validate,
        )
    live_reader = LiveAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in live_reader.Tensors("training/loss")] == list(range(1, 10))
    time.sleep(1)
    train(
        create_objective(),
        generate_batch,
        STEP_COUNT,
        create_training_config(),
        EAGER_RUN,
        tmp_path,
        validate,
    )

    curve = list(map(json.loads, (tmp_path / "curve.jsonl").read_text().splitlines()))
    new_reader = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    loss_events = new_reader.Scalars("training/loss")
    assert [event.value for event in loss_events] == pytest.approx([p["loss"] for p in curve if "loss" in p])
    assert [event.step for event in new_reader.Scalars("validation/held_out_loss")] == [6, 9, 12]
    for events in (loss_events, live_reader.Reload().Tensors("training/loss")):
        assert [event.step for event in events] == list(range(1, STEP_COUNT + 1))


@needs_dev_full
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_full_disk_in_tensorboard_writer_raises_disk_full_error(tmp_path):
    def get_batch_and_fill_disk(step):
        if step == 7:
            (events,) = (tmp_path / "tensorboard").iterdir()
            (tmp_path / "full").symlink_to("/dev/full")
            (tmp_path / "full").replace(events)
        return generate_batch(step)

    with pytest.raises(DiskFullError, match=r"disk is full.*tensorboard"):
        train(
            create_objective(),
            get_batch_and_fill_disk,
            STEP_COUNT,
            create_training_config(),
            EAGER_RUN,
            tmp_path,
        )
