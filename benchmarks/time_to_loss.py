"""The time until bertc's configuration reaches the published one's final held-out loss, in the same trainer.

Each run has its own full schedule. Compilation and validation are not timed. It needs real text.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from harness import TINY, report_case
from training_speed import (
    WARM_UP_STEPS,
    build_offline_layer,
    get_synchronized_time,
    load_size_settings,
    prepare_tokens,
    release_memory,
)

from bertc.pretraining import pretrain as pretraining
from bertc.settings import Settings
from bertc.training.loop import prefetch_batches
from bertc.training.step import Trainer

POINTS = 2 if TINY else 8
PLAIN_MASKING = {"masking": "word", "error_rate": 0, "scored": 0, "sentence_breaks": 0}
PUBLISHED = {
    "optimizer": "stable_adamw", "eps": 1e-6, "weight_decay": 0.01, "clip": 0.5, "warmup": 0.06,
    "schedule": "damped_cosine", "final_rate_share": 0.1, "batch_ramp": 0.05, "mask_rate": 0.15,
    "late_mask_rate": None, "sound_embeddings": False,
}  # fmt: skip
OURS = {"mask_rate": 0.3, "late_mask_rate": 0.15, "sound_embeddings": False}


@dataclass(frozen=True)
class Curve:
    name: str
    tokens: int
    seconds: list[float]
    losses: list[float]


def record_loss_curve(name: str, settings: Settings, directory: Path) -> Curve:
    job = pretraining.set_up_pretraining(settings, *prepare_tokens(settings, directory))
    stepper = Trainer(job.objective, settings.pretrain, settings.run, job.step_count)
    if job.step_count // POINTS <= WARM_UP_STEPS:
        sys.exit(
            f"{name} would have only {job.step_count} steps. Raise --tokens or the smallest of --shares."
        )
    curve, elapsed, start = Curve(name, settings.pretrain.tokens, [], []), 0.0, get_synchronized_time()
    for step, batch in enumerate(prefetch_batches(job.get_batch, range(job.step_count)), 1):
        stepper.step(step - 1, batch)
        if step == WARM_UP_STEPS:
            start = get_synchronized_time()
        if step in {job.step_count * (point + 1) // POINTS for point in range(POINTS)}:
            elapsed += get_synchronized_time() - start
            curve.seconds.append(elapsed * step / (step - WARM_UP_STEPS))
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                assert job.validate
                curve.losses.append(job.validate()["held_out_loss"])
            start = get_synchronized_time()
    print(json.dumps(vars(curve)), file=sys.stderr)
    release_memory()
    return curve


def plot_curves(curves: list[Curve], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for curve in curves:
        axes.plot(
            curve.seconds, curve.losses, marker=".", label=f"{curve.name}, {curve.tokens / 1e6:g}M tokens"
        )
    axes.axhline(curves[0].losses[-1], color="grey", linestyle=":")
    axes.set(xlabel="Seconds of training", ylabel="Held-out loss", xlim=0)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file or glob of real text")
    parser.add_argument("--tokens", type=float, default=96e6 if gpu else 4e6, help="the published recipe's")
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3], help="its best one counts"
    )
    parser.add_argument("--shares", type=float, nargs="+", default=[1 / 12, 1 / 8, 1 / 6, 1 / 4, 1 / 2, 1])
    parser.add_argument("--plot", type=Path, help="where to draw loss against time")
    options = parser.parse_args()
    size, length, rows = ("sprint", 512, 64) if gpu else ("default", 64, 8 if TINY else 64)
    with tempfile.TemporaryDirectory() as name:
        data = build_offline_layer(options.text, Path(name))

        def run_configuration(label: str, positions: str, **overrides: Any) -> Curve:
            layer = {
                "backbone": {"positions": positions},
                "pretrain": PLAIN_MASKING | {"length": length} | overrides,
            }
            return record_loss_curve(label, load_size_settings(size, data, layer), Path(name))

        published_curves = [
            run_configuration(
                f"published at {rate:g}",
                "sinusoidal",
                tokens=options.tokens,
                rows=rows,
                rate=rate,
                **PUBLISHED,
            )
            for rate in options.rates
        ]
        published = min(published_curves, key=lambda candidate: candidate.losses[-1])
        for fraction in options.shares:
            ours = run_configuration(
                "ours", "rotary", tokens=round(fraction * options.tokens), rows=rows // 2, **OURS
            )
            if ours.losses[-1] <= published.losses[-1]:
                break
    report_case(
        f"time to loss, {size}", 1 / ours.seconds[-1], 1 / published.seconds[-1], "runs/s",
        reached=ours.losses[-1] <= published.losses[-1], ours_tokens=ours.tokens, ours_loss=ours.losses[-1],
        peer_is=published.name, peer_loss=published.losses[-1],
    )  # fmt: skip
    if options.plot:
        plot_curves([published, ours], options.plot)


if __name__ == "__main__":
    main()
