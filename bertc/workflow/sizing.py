"""Choosing a backbone's shape and token budget for a duration, this machine and a corpus."""

import logging
import math
import time
from pathlib import Path
from typing import Any

from bertc.corpus.tokens import open_tokens
from bertc.errors import UserError
from bertc.model.cores import count_physical_cores
from bertc.pretraining.rows import count_source_tokens
from bertc.settings import Settings
from bertc.settings.load import load_settings, merge_layers, preset_path
from bertc.text.tokenizer import Tokenizer
from bertc.training.environment import configure_torch_environment
from bertc.workflow.direct import run_stages
from bertc.workflow.duration import Speed, Work, estimate_pretraining_work, measure_speed
from bertc.workflow.run import WorkflowRun

log = logging.getLogger(__name__)

WIDTH_PER_LAYER = 64
"""The aspect ratio of the default recipe and of `sprint`."""
MAX_LAYERS = 32
TOKENS_PER_PARAMETER = 6
"""The geometric mean for the two shapes that tie in the scaling table of docs/pretraining.md."""
WARMUP_STEP_COUNT = 3
MEASUREMENT_SECONDS = 10


def plan_pretraining(layer: dict[str, Any], hours: float, results: Path) -> dict[str, Any]:
    """Return the config `layer` without tasks, and with a shape and tokens that pretrain for `hours`.

    It builds the token shards in `results`, where the run reuses them.
    """
    configure_torch_environment()
    settings = load_settings(layer)
    if settings.backbone.start_from:
        raise UserError("--hours sizes a pretraining, and this preset has backbone.start_from instead.")
    run = settings.run.model_copy(update={"threads": settings.run.threads or count_physical_cores()})
    if not (speed := measure_speed(run)):
        raise UserError(f"The speed of run.device ({run.device}) can't be measured. Run: bertc run check")
    layer = layer | {"tasks": dict.fromkeys(settings.tasks)}
    if speed.kind == "gpu" and "preset" not in layer:  # The default batch is too small to occupy a GPU.
        sprint = load_settings(preset_path("sprint")).pretrain
        layer["pretrain"] = sprint.model_dump(include={"length", "rows", "rate"})
    settings = load_settings(layer)
    run_stages(settings, ["tokens"], results)
    keys = WorkflowRun.from_settings(settings, results).keys
    vocab, tokens = (results / key.stage / str(key) / "data" for key in (keys.vocab, keys.tokens))
    sources = open_tokens(tokens, settings.corpus.shares)
    max_tokens = run.max_passes * min(count_source_tokens([source]) / source.share for source in sources)
    settings, seconds = settings.model_copy(update={"run": run}), 3600 * hours
    layer = merge_layers(layer, {"backbone": choose_shape(settings, speed, seconds, max_tokens)})
    settings = load_settings(layer, {"run": {"threads": run.threads}, "pretrain": {"tokens": 10**12}})
    seconds -= Work(0, settings.backbone.hidden).estimate_seconds(speed, run)
    token_count = seconds * measure_tokens_per_second(settings, vocab, tokens)
    if token_count > max_tokens:
        log.warning(
            f"run.max_passes ({run.max_passes:g}) limits this corpus to {max_tokens:,.0f} tokens, which take "
            f"about {hours * max_tokens / token_count:.2g} hours. Add text to use all {hours:g}."
        )
    batch_tokens = settings.pretrain.rows * settings.pretrain.length
    if (step_count := int(min(token_count, max_tokens) // batch_tokens)) < 1:
        raise UserError(f"--hours {hours:g} and this corpus allow no batch of {batch_tokens:,} tokens.")
    return merge_layers(layer, {"pretrain": {"tokens": step_count * batch_tokens}})


def choose_shape(settings: Settings, speed: Speed, seconds: float, max_tokens: float) -> dict[str, Any]:
    """Return the shape that is nearest to `TOKENS_PER_PARAMETER` within `seconds` and `max_tokens`."""
    derived_fields = {name: None for name in ("heads", "geglu") if getattr(settings.backbone, name)}

    def build_shape(layers: int) -> dict[str, Any]:
        return {"layers": layers, "hidden": WIDTH_PER_LAYER * layers} | derived_fields

    def compute_log_distance(layers: int) -> float:
        backbone = settings.backbone.model_copy(update=build_shape(layers))
        work = estimate_pretraining_work(settings.model_copy(update={"backbone": backbone}), max_tokens)
        token_count = max_tokens * min(1, seconds / work.estimate_seconds(speed, settings.run))
        parameter_count = backbone.hidden * (12 * layers * backbone.hidden + settings.vocab.size)
        return abs(math.log(token_count / parameter_count / TOKENS_PER_PARAMETER))

    return build_shape(min(range(1, MAX_LAYERS + 1), key=compute_log_distance))


def measure_tokens_per_second(settings: Settings, vocab_directory: Path, tokens_directory: Path) -> float:
    """Return the throughput of real pretraining steps, after compilation."""
    from bertc.pretraining.pretrain import set_up_pretraining
    from bertc.training.loop import prefetch_batches
    from bertc.training.step import Trainer

    job = set_up_pretraining(settings, Tokenizer.load(vocab_directory), tokens_directory)
    training_config = settings.pretrain.resolve_auto_for_small_backbone()
    trainer = Trainer(job.objective, training_config, settings.run, job.step_count)
    # In the middle of the schedule, the batch has its full size.
    steps = range(job.step_count // 2, job.step_count)
    batches = zip(steps, prefetch_batches(job.get_batch, steps), strict=True)
    for _ in range(WARMUP_STEP_COUNT):
        trainer.step(*next(batches))
    trainer.loss_sum.item()  # This waits for a GPU's queued work.
    start, token_count = time.perf_counter(), 0
    while not token_count or time.perf_counter() - start < MEASUREMENT_SECONDS:
        token_count += trainer.step(*next(batches))
    trainer.loss_sum.item()
    return token_count / (time.perf_counter() - start)
