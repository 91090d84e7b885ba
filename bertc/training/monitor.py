"""Training progress: the progress bar, the log, the loss curve and divergence detection."""

import json
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from bertc.errors import UserError
from bertc.files import translate_disk_errors, write_atomically, write_json
from bertc.training.checkpoint import TrainerState
from bertc.training.step import Trainer

CURVE_POINT_COUNT = 200
LOG_INTERVAL_SECONDS = 30
SMOOTHING_STEPS = 20
# A loss spike is often transient. Training stops if it lasts this many steps or seconds.
DIVERGENCE_TIMEOUT_STEPS, DIVERGENCE_TIMEOUT_SECONDS = 200, 600

_TRAINING_METRICS = ("loss", "tokens_per_second")
_AXES = ("step", "tokens", "seconds")

CurvePoint = dict[str, float]
"""A point of the training curve: the axes, and either a training loss or validation metrics."""


class Monitor:
    """Displays and logs training progress, and raises `UserError` if the loss diverges."""

    def __init__(
        self,
        name: str,
        output_directory: Path,
        trainer: Trainer,
        progress: TrainerState,
        max_loss_rise: float,
        log_point: Callable[[CurvePoint], None],
    ) -> None:
        self.name = name
        self.output_directory = output_directory
        self.trainer = trainer
        self.progress = progress
        self.bar = tqdm(
            desc=self.name,
            total=trainer.step_count,
            initial=progress.step,
            unit="step",
            disable=None,
            smoothing=0.05,
        )
        self.log_point, self.divergence = log_point, DivergenceDetector(max_loss_rise)
        for point in progress.curve:
            if "loss" in point:
                self.divergence.add_point(point)
        self._interval_start = self._last_print_time = time.monotonic()
        self._step, self._tokens = progress.step, progress.tokens
        # The step and elapsed seconds from which this process measures its speed.
        self._speed_baseline: tuple[int, float] | None = None
        self.write_progress()
        parameters = trainer.objective.named_parameters()
        parameter_count = sum(
            weight.numel()
            for parameter_name, weight in parameters
            if not parameter_name.startswith("teacher.")
        )
        start = f"resuming at step {progress.step:,} of" if progress.step else "starting"
        mode = "compiled" if trainer.is_compiled else "not compiled"
        self.log_message(
            f"{start} {trainer.step_count:,} steps, {parameter_count:,} parameters, "
            f"{trainer.describe()}, {mode}"
        )

    def log_message(self, line: str, *, show: bool = True) -> None:
        """Append `line` to train.log and, if `show` is true, print it to stderr."""
        if show:
            self.bar.write(f"{self.name}: {line}", sys.stderr)
        path = self.output_directory / "train.log"
        with translate_disk_errors(path), path.open("a", encoding="utf-8") as log:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), line, file=log)

    def record_step(self) -> None:
        """Advance the progress bar, and log the current interval if it is due."""
        if not self._speed_baseline:
            # The first step includes compilation, so it is excluded from the speed and the remaining time.
            self._add_loss({"loss": self._close_interval()[0]})
            self._speed_baseline = self.progress.step, self.progress.seconds
            self.bar.unpause()
        self.bar.update()
        is_due = self.progress.step - self._step >= self.trainer.step_count / CURVE_POINT_COUNT
        if is_due or time.monotonic() - self._interval_start > LOG_INTERVAL_SECONDS:
            self.log_interval()

    def log_interval(self) -> None:
        """Add a curve point and a log line for the steps since the last point."""
        step = self.progress.step
        step_count = self.trainer.step_count
        token_count = self.progress.tokens - self._tokens
        if step == self._step:
            return
        remaining_intervals = (step_count - step) / (step - self._step)
        loss, seconds = self._close_interval()
        self._add_loss({"loss": loss, "tokens_per_second": token_count / seconds})
        status = f"loss {loss:.3f}, {token_count / seconds:,.0f} tokens/s"
        self.bar.set_postfix_str(status, refresh=False)
        # Without a terminal there is no progress bar, so some log lines are printed instead.
        show = self.bar.disable and self._interval_start - self._last_print_time > LOG_INTERVAL_SECONDS
        self._last_print_time = self._interval_start if show else self._last_print_time
        self.log_message(
            f"step {step:,} of {step_count:,}, {status}, "
            f"{tqdm.format_interval(remaining_intervals * seconds)} left",
            show=show,
        )

    def record_validation(self, scores: dict[str, float]) -> None:
        """Record validation `scores`. The time since the last `log_interval` is not counted as training."""
        self._add_point(scores)
        formatted_scores = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
        self.log_message(
            f"step {self.progress.step:,}, {formatted_scores}",
            show=self.progress.step == self.trainer.step_count,
        )
        self._interval_start = time.monotonic()

    def write_progress(self) -> None:
        """Write progress.json and curve.jsonl, which describe the checkpoint and need no torch to read."""
        progress, step_count = self.progress, self.trainer.step_count
        self.saved_step, remaining_seconds = progress.step, None
        if self._speed_baseline and (timed_steps := progress.step - self._speed_baseline[0]):
            remaining_seconds = (
                (step_count - progress.step) * (progress.seconds - self._speed_baseline[1]) / timed_steps
            )
        if progress.curve:
            with write_atomically(self.output_directory / "curve.jsonl") as temporary_path:
                temporary_path.write_text(
                    "".join(json.dumps(point) + "\n" for point in progress.curve), "utf-8"
                )
        record = {
            "step": progress.step,
            "steps": step_count,
            "seconds": progress.seconds,
            "seconds_left": remaining_seconds,
        }
        write_json(self.output_directory / "progress.json", record)

    def _close_interval(self) -> tuple[float, float]:
        """Synchronize with the device, and return the mean loss and the seconds since the last call."""
        loss = self.trainer.loss_sum.item() / (self.progress.step - self._step)
        self.trainer.loss_sum.zero_()
        if not math.isfinite(loss):
            raise create_divergence_error(self.progress.step, self.saved_step)
        seconds = time.monotonic() - self._interval_start
        self.progress.seconds += seconds
        self._interval_start = self._interval_start + seconds
        self._step = self.progress.step
        self._tokens = self.progress.tokens
        return loss, seconds

    def _add_loss(self, values: dict[str, float]) -> None:
        point, was_spiking = self._add_point(values), self.divergence.is_spiking
        self.divergence.add_point(point)
        if self.divergence.has_timed_out(point, self.trainer.step_count):
            raise self.divergence.create_error(self.saved_step)
        if self.divergence.is_spiking != was_spiking:
            transition = (
                "has recovered" if was_spiking else "has spiked; checkpoints are paused until it recovers"
            )
            self.log_message(f"step {self.progress.step:,}, the loss {transition}")

    def _add_point(self, values: dict[str, float]) -> CurvePoint:
        progress = self.progress
        point = {"step": progress.step, "tokens": progress.tokens, "seconds": progress.seconds, **values}
        progress.curve.append(point)
        self.log_point(point)
        return point


class DivergenceDetector:
    """Detects loss spikes: periods in which the smoothed loss exceeds `max_loss_rise` times its minimum."""

    def __init__(self, max_loss_rise: float) -> None:
        self.max_loss_rise = max_loss_rise
        self.smoothed_loss, self.best_loss, self._floor = 0.0, math.inf, 1.0
        self._step, self._sum, self._weight = 0.0, 0.0, 0.0
        self._spike_start: CurvePoint | None = None

    def add_point(self, point: CurvePoint) -> None:
        """Update the smoothed loss with `point`, whose `loss` is the mean since the previous point."""
        loss, decay = point["loss"], math.exp((self._step - point["step"]) / SMOOTHING_STEPS)
        if not self._step:
            # A single batch's loss is noisy, and a loss near zero varies by large factors without diverging.
            self.best_loss, self._floor = 5 * max(1, loss), max(1, loss / 4)
        self._step = point["step"]
        self._sum, self._weight = decay * self._sum + (1 - decay) * loss, decay * self._weight + 1 - decay
        self.smoothed_loss = self._sum / self._weight
        if self._step >= SMOOTHING_STEPS:
            self.best_loss = min(self.best_loss, self.smoothed_loss)
        self._spike_start = (self._spike_start or point) if self.is_spiking else None

    @property
    def is_spiking(self) -> bool:
        return self.smoothed_loss > self.max_loss_rise * max(self.best_loss, self._floor)

    def has_timed_out(self, point: CurvePoint, step_count: int) -> bool:
        """Return whether a spike has lasted until the divergence timeout or the last step."""
        spike_start = self._spike_start
        return spike_start is not None and (
            point["step"] >= min(step_count, spike_start["step"] + DIVERGENCE_TIMEOUT_STEPS)
            or point["seconds"] >= spike_start["seconds"] + DIVERGENCE_TIMEOUT_SECONDS
        )

    def create_error(self, saved_step: int) -> UserError:
        """Return the error to raise for a spike that has timed out."""
        cause = f"the smoothed loss has exploded to {self.smoothed_loss:.3g}"
        return create_divergence_error(
            int(self._step), saved_step, cause, " To continue anyway, increase `run.max_loss_rise`."
        )


def create_divergence_error(
    step: int, saved_step: int, cause: str = "the loss or the training state is not finite", hint: str = ""
) -> UserError:
    """Return the error for divergence by `step`. `saved_step` is the last checkpoint's step, or 0."""
    checkpoint_status = f"The checkpoint of step {saved_step:,} is unchanged. " if saved_step else ""
    return UserError(
        f"Training diverged by step {step:,}: {cause}. {checkpoint_status}"
        f"Try a lower `rate`, a longer `warmup` or a lower `clip`, which starts a new training run.{hint}"
    )


@contextmanager
def open_tensorboard_log(directory: Path, curve: list[CurvePoint]) -> Iterator[Callable[[CurvePoint], None]]:
    """Yield a function that adds a curve point to the TensorBoard log in `directory`.

    The saved `curve` is rewritten on every start, so no step is missing or duplicated after the process is
    killed.
    """
    for event_file in directory.glob("events.out.tfevents.*"):
        # Truncate instead of deleting: a running TensorBoard never advances past a deleted event file.
        event_file.write_bytes(b"")
    # TensorBoard's wall time counts only training time, excluding interruptions.
    origin = time.time() - (curve[-1]["seconds"] if curve else 0)

    def log_point(point: CurvePoint) -> None:
        for name, value in point.items():
            if name not in _AXES:
                tag = ("training/" if name in _TRAINING_METRICS else "validation/") + name
                writer.add_scalar(tag, value, int(point["step"]), origin + point["seconds"])
        writer.flush()

    with (
        _suppress_writer_tracebacks(),
        translate_disk_errors(directory),
        SummaryWriter(directory, purge_step=0) as writer,
    ):
        for point in curve:
            log_point(point)
        yield log_point


@contextmanager
def _suppress_writer_tracebacks() -> Iterator[None]:
    """Suppress the writer thread's traceback for a full disk. The next write raises the same error."""
    previous_hook = threading.excepthook

    def report_exception(failure: threading.ExceptHookArgs) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard."):
            previous_hook(failure)

    threading.excepthook = report_exception
    yield
    # Deliberately skipped after an exception, which the writer thread may be about to report.
    threading.excepthook = previous_hook
