"""Helpers that inspect and interrupt a workflow run."""

import os
import shutil
import signal

import pytest

from bertc.pretraining.pretrain import pretrain
from bertc.settings.load import load_settings, preset_path
from bertc.training.step import Trainer
from bertc.workflow.run import WorkflowRun
from bertc.workflow.trainings import find_training_directories


def load_smoke_settings(*layers):
    return load_settings(preset_path("smoke"), *layers)


def get_stage_output(settings, results, stage, name=None):
    """Return the output directory of a keyed stage."""
    run = WorkflowRun.from_settings(settings, results)
    key = getattr(run.keys, stage)[name] if name else getattr(run.keys, stage)
    return next(
        path for path in run.find_key_directories([key])[key].iterdir() if path.name in ("data", "model")
    )


def copy_data_stages(smoke_results, results):
    """Copy the smoke preset's data stages, without any training, to `results`, and return it."""
    for stage in ("fetch", "corpus", "vocab", "tokens"):
        shutil.copytree(smoke_results / stage, results / stage)
    return results


def stop_pretraining(settings, results, steps):
    """Interrupt a pretraining with SIGTERM after `steps`, and return its directory. Its shards must exist."""
    original_step, run = Trainer.step, WorkflowRun.from_settings(settings, results)

    def step_with_signal(trainer, index, batch):
        if index == steps - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_step(trainer, index, batch)

    (results / "trainings" / "pretrain").mkdir(parents=True, exist_ok=True)
    (directory,) = find_training_directories(run, [run.keys.pretrain]).values()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "step", step_with_signal)
        pretrain(
            settings,
            get_stage_output(settings, results, "vocab"),
            get_stage_output(settings, results, "tokens"),
            directory,
        )
    return directory
