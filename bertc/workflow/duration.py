"""Estimates of training time: the operation count divided by the measured throughput.

The constants were fitted to measured trainings on AVX2, AVX-512 BF16 and an H100.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertc.files import read_json
from bertc.settings import Run, Settings, Training
from bertc.settings.continuation import read_continuation_record
from bertc.settings.task import get_teacher
from bertc.settings.training import LARGE_WIDTH
from bertc.sources.pins import MODELS
from bertc.workflow.inputs import find_model_directory
from bertc.workflow.keys import Key
from bertc.workflow.run import WorkflowRun
from bertc.workflow.trainings import find_training_directories

# The fraction of peak matmul throughput that training reaches, on one thread or at width 1,024.
_EFFICIENCY = {"bf16": 0.58, "fp32": 0.83, "gpu": 0.6}
_THREAD_EXPONENT, _WIDTH_EXPONENT = 0.15, 0.7
"""The exponents by which efficiency falls with the thread count, and rises with the width on a GPU."""
# Matrix units exceed this throughput, but the other operations of a step then become the bottleneck.
_MAX_FLOPS_PER_THREAD = 700e9
_MUON_OPERATIONS = 280
"""The operation count per block and step, in units of width³."""
_START_SECONDS, _COMPILE_SECONDS = 3, 15
_MIN_OPERATIONS_TO_MEASURE = 1e12
"""Below this operation count, the work takes less time than measuring the throughput would."""
_SHAPE_FIELDS = {
    "config.json": ("num_hidden_layers", "hidden_size", "vocab_size"),
    "bertc.json": ("layers", "hidden", "vocabulary"),
}


@dataclass(frozen=True)
class Speed:
    name: str = ""
    kind: str = "fp32"
    rate: float = 50e9
    """Operations per second in a large matrix multiplication."""


@dataclass(frozen=True)
class Size:
    """A model's dimensions. The defaults are BERT-base's, and apply to a hub model that is not cached."""

    layers: int = 12
    width: int = 768
    vocabulary: int = 21_128

    def count_forward_operations(self, length: int) -> int:
        """Return the forward operations per token. Each block has about 12 width² weights."""
        return self.layers * self.width * (24 * self.width + 4 * length)


@dataclass(frozen=True)
class Work:
    operations: float
    width: int

    def estimate_seconds(self, speed: Speed, run: Run) -> float:
        """Return the estimated duration at `speed`, including startup and compilation."""
        rate = speed.rate * _EFFICIENCY[speed.kind]
        if speed.kind == "gpu":
            rate *= min(1, self.width / 1024) ** _WIDTH_EXPONENT * run.processes
        else:
            threads = run.threads or 1
            rate *= min(1, _MAX_FLOPS_PER_THREAD * threads / speed.rate) * threads**-_THREAD_EXPONENT
        startup_seconds = _START_SECONDS + _COMPILE_SECONDS * run.compile
        return startup_seconds + self.operations / rate / run.machines


def describe_duration(run: WorkflowRun, keys: Sequence[Key], cores: int) -> str:
    """Return a line with the estimated duration of the jobs of `keys`, or "" if none has a token budget."""
    pending = {key: fraction for key, fraction in compute_remaining_fractions(run, keys).items() if fraction}
    work_by_key = {
        key: replace(work, operations=fraction * work.operations)
        for key, fraction in pending.items()
        if (work := estimate_work(run.settings, key))
    }
    if not work_by_key:
        return ""
    training_keys = [run.keys.pretrain, *run.keys.further_on_task.values(), *run.keys.task.values()]
    omitted = [
        key.title
        for key in training_keys
        if key in pending.keys() - work_by_key and key.stage != "start_from"
    ]
    run_settings = run.settings.run.model_copy(update={"threads": run.settings.run.threads or cores})
    speed = (
        measure_speed(run_settings)
        if sum(work.operations for work in work_by_key.values()) > _MIN_OPERATIONS_TO_MEASURE
        else Speed()
    )
    if not speed:
        return ""
    seconds = {key: work.estimate_seconds(speed, run_settings) for key, work in work_by_key.items()}
    parts = [
        f"{key.title} {_format_duration(duration)}" for key, duration in seconds.items() if duration >= 60
    ]
    line = f"Training will take about {_format_duration(sum(seconds.values()))} on this machine"
    line += f" ({speed.name})" * bool(speed.name) + f": {', '.join(parts)}" * (len(parts) > 1)
    return f"{line}." + f" That excludes training by epochs: {', '.join(omitted)}." * bool(omitted)


def measure_speed(run: Run) -> Speed | None:
    """Return the measured throughput, or None if the hardware that `run` requests is unavailable."""
    command = [sys.executable, "-P", "-m", "bertc.model.speed", run.model_dump_json()]
    measured = subprocess.run(command, capture_output=True, text=True)
    return None if measured.returncode else Speed(**json.loads(measured.stdout))


def compute_remaining_fractions(run: WorkflowRun, keys: Sequence[Key]) -> dict[Key, float]:
    """Return each job's remaining fraction. A training resumes from its last checkpoint, unless forced."""
    fractions, pretrain = dict.fromkeys(keys, 1.0), run.settings.pretrain
    if pretrain.continue_from and run.keys.pretrain in fractions:
        inherited_tokens = read_continuation_record(pretrain.continue_from)["tokens"]
        fractions[run.keys.pretrain] = max(0, 1 - inherited_tokens / pretrain.tokens)
    for key, directory in find_training_directories(run, list(keys)).items():
        if (directory / "model").exists():
            fractions[key] = float(key.name in run.forced or key.stage in run.forced)
        elif (directory / "progress.json").exists():
            progress = read_json(directory / "progress.json")
            fractions[key] = 1 - progress["step"] / progress["steps"]
    return fractions


def estimate_work(settings: Settings, key: Key) -> Work | None:
    """Return a job's operation count, or None unless it trains on a token budget."""
    if key.stage == "pretrain" and not (pretrain := settings.pretrain).epochs:
        return estimate_pretraining_work(settings, pretrain.tokens)
    if key.stage == "further":
        return _estimate_training_work(
            settings, settings.further, _get_model_size(settings), settings.further.tokens or 0
        )
    task = settings.tasks.get(key.name)
    tokens = getattr(task, "tokens", None)
    if not task or key.stage != task.kind or not tokens or getattr(task, "epochs", None):
        return None
    work = _estimate_training_work(settings, task, _get_model_size(settings, key.name), tokens)
    if teacher := get_teacher(task):
        size = _get_model_size(settings, teacher) if teacher in settings.tasks else _read_model_size(teacher)
        return replace(work, operations=work.operations + tokens * size.count_forward_operations(task.length))
    return work


def estimate_pretraining_work(settings: Settings, tokens: float) -> Work:
    """Return the operation count of pretraining the backbone on `tokens`."""
    return _estimate_training_work(settings, settings.pretrain, _get_backbone_size(settings), tokens)


def _estimate_training_work(settings: Settings, training_config: Training, size: Size, tokens: float) -> Work:
    trainable_layer_count = (
        0 if training_config.freeze is True else max(0, size.layers - (training_config.freeze or 0))
    )
    # The backward pass costs twice the forward pass, and stops at the frozen blocks.
    operations_per_token: float = size.count_forward_operations(training_config.length) * (
        1 + 2 * trainable_layer_count / size.layers
    )
    loss_fraction = max(getattr(training_config, "scored", 0), getattr(training_config, "mask_rate", 0))
    candidate_count = min(size.vocabulary, getattr(training_config, "candidates", None) or size.vocabulary)
    operations_per_token = (operations_per_token + 6 * size.width * candidate_count * loss_fraction) * (
        2 if training_config.fgm else 1
    )
    is_small = not settings.backbone.start_from or size.width < LARGE_WIDTH
    if training_config.optimizer == "muon" or (training_config.optimizer == "auto" and is_small):
        operations_per_token += (
            _MUON_OPERATIONS
            * trainable_layer_count
            * size.width**3
            / (training_config.rows * training_config.length)
        )
    return Work(operations_per_token * tokens, size.width)


def _get_model_size(settings: Settings, task: str = "") -> Size:
    """Return the size of the model of `task`, or by default that of the backbone after layer pruning."""
    keep_layers = getattr(settings.tasks.get(task), "keep_layers", None) or settings.backbone.keep_layers
    size = _get_backbone_size(settings)
    return replace(
        size, layers=len(keep_layers) if isinstance(keep_layers, list) else keep_layers or size.layers
    )


def _get_backbone_size(settings: Settings) -> Size:
    if settings.backbone.start_from:
        return _read_model_size(settings.backbone.start_from)
    return Size(settings.backbone.layers, settings.backbone.hidden, settings.vocab.size)


def _read_model_size(name: str) -> Size:
    if not (directory := find_model_directory(name)):
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # `name` is not a valid hub id, which the import job reports.
            cached = try_to_load_from_cache(name, "config.json", revision=MODELS.get(name))
            directory = Path(cached).parent if isinstance(cached, str) else None
    for file, names in _SHAPE_FIELDS.items():
        model_config: dict[str, Any] = (
            read_json(directory / file) if directory and (directory / file).exists() else {}
        )
        if (shape := model_config.get("shape", model_config)).keys() >= set(names):
            return Size(*map(shape.get, names))
    return Size()


def _format_duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.{unit != 'minutes' and seconds < 10 * size:d}f} {unit}"
    return "a minute"
