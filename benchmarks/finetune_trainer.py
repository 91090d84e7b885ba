"""Fine-tuning a classifier beside transformers' Trainer, on the same model and texts."""

from pathlib import Path
from typing import Any

import transformers
from harness import generate_text, report_case, save_random_bert
from training_speed import get_synchronized_time, measure_steps_per_second, release_memory

from bertc.bundles.bundle import load_bundle
from bertc.readers.labelled import LabelledRow, read_rows
from bertc.settings import Run, Source
from bertc.tasks.classification.settings import ClassificationTask
from bertc.tasks.classification.train import ClassificationObjective, build_labelled_batches
from bertc.training.sampling import estimate_packed_row_count
from bertc.training.step import Trainer

MAX_TEXT_LENGTH = 126
"""Both sides then encode a text in one window."""
TRAINER_BATCH_SIZE = 8
WARM_UP_STEPS = 2
MIN_TIMED_STEPS = 5


def time_classifier(
    model: str | None, labelled: str | None, run: Run, directory: Path, seconds: float
) -> None:
    """Report each side with its defaults, then with Trainer's batch size, then with Trainer in bf16."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = model or save_random_bert(directory / "bert")
    rows = (
        read_rows(Source(path=labelled), text_count=1)
        if labelled
        else [
            LabelledRow((text,), str(line % 2), directory, line)
            for line, text in enumerate(generate_text(1_000_000))
        ]
    )
    rows = [row._replace(texts=(row.texts[0][:MAX_TEXT_LENGTH],)) for row in rows]
    labels = sorted({row.label for row in rows})
    default_throughput, details = _measure_bertc(model, rows, labels, run, seconds, None)
    release_memory()
    small_batch_throughput, small_details = _measure_bertc(
        model, rows, labels, run, seconds, TRAINER_BATCH_SIZE
    )
    release_memory()
    peer = _measure_trainer(model, rows, labels, directory, seconds, bf16=False)
    report_case("classifier, defaults", default_throughput, peer, "texts/s", **details)
    report_case("classifier, Trainer's batch", small_batch_throughput, peer, "texts/s", **small_details)
    if details["hardware"].endswith("bf16"):
        peer = _measure_trainer(model, rows, labels, directory, seconds, bf16=True)
        report_case("classifier, Trainer in bf16", default_throughput, peer, "texts/s", **details)


def _measure_bertc(
    model: str, rows: list[LabelledRow], labels: list[str], run: Run, seconds: float, batch_size: int | None
) -> tuple[float, dict[str, Any]]:
    bundle = load_bundle(model, trainable=True)
    task = ClassificationTask.model_validate({"train": [{"path": "rows"}]})
    task = task.resolve_auto_for_pretrained_backbone(bundle.encoder.width)
    batches = build_labelled_batches(rows, labels, bundle.tokenizer, task, seed=0)
    packed_row_count = len(batches.packed["ids"])
    if batch_size:
        batches.batch_size = estimate_packed_row_count(batch_size, len(rows), packed_row_count)
    stepper = Trainer(ClassificationObjective(bundle.encoder, len(labels)), task, run, batches.step_count)
    texts_per_step = batches.batch_size * len(rows) / packed_row_count
    details = {"hardware": stepper.hardware.describe(), "texts_a_step": round(texts_per_step, 1)}
    return texts_per_step * measure_steps_per_second(stepper.step, batches, seconds), details


def _measure_trainer(
    model: str, rows: list[LabelledRow], labels: list[str], directory: Path, seconds: float, bf16: bool
) -> float:
    """Return Trainer's texts per second. It pads batches of 8 and uses fused AdamW. Saving is disabled."""
    tokenizer, step_end_times = transformers.AutoTokenizer.from_pretrained(model), []

    class TimingCallback(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            step_end_times.append(get_synchronized_time())
            timed = step_end_times[WARM_UP_STEPS - 1 :]
            control.should_training_stop = len(timed) > MIN_TIMED_STEPS and timed[-1] - timed[0] > seconds

    network = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(labels))
    on_cpu = transformers.TrainingArguments(str(directory)).device.type == "cpu"
    trainer = transformers.Trainer(
        network,
        transformers.TrainingArguments(str(directory), save_strategy="no", bf16=bf16, use_cpu=on_cpu),
        train_dataset=[tokenizer(row.texts[0]) | {"label": labels.index(row.label)} for row in rows],
        processing_class=tokenizer,
        callbacks=[TimingCallback()],
    )
    for printer in (transformers.ProgressCallback, transformers.PrinterCallback):
        trainer.remove_callback(printer)
    trainer.train()
    return (
        TRAINER_BATCH_SIZE
        * (len(step_end_times) - WARM_UP_STEPS)
        / (step_end_times[-1] - step_end_times[WARM_UP_STEPS - 1])
    )
