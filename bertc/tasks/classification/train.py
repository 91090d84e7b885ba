"""Fine-tuning a backbone for classification."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from bertc.bundles.bundle import Bundle
from bertc.errors import UserError
from bertc.model.base import BaseEncoder
from bertc.model.hf_encoder import HFEncoder
from bertc.readers.labelled import LabelledRow, get_label_spellings
from bertc.settings import Run, Settings
from bertc.tasks.classification.data import MAX_LISTED_LABELS, list_training_labels, read_data
from bertc.tasks.classification.predict import BaseClassifier
from bertc.tasks.classification.score import score_rows
from bertc.tasks.classification.settings import LabellingTask
from bertc.tasks.distillation import TrainingPlan, add_pseudo_labelled_rows, load_teacher
from bertc.tasks.finetune import (
    PackedBatches,
    build_document_mask,
    get_previous_head_info,
    load_matching_head,
    start_finetuning,
    train_and_save,
)
from bertc.tasks.mixing import mix_sources
from bertc.text.tokenizer import Tokenizer
from bertc.text.windows import Texts, Windows
from bertc.training.objective import Objective

logger = logging.getLogger(__name__)


class ClassificationObjective(Objective):
    def __init__(self, encoder: BaseEncoder, label_count: int) -> None:
        super().__init__(encoder)
        self.labels = nn.Linear(encoder.width, label_count)
        nn.init.zeros_(self.labels.weight)
        nn.init.zeros_(self.labels.bias)

    def compute_logits(self, hidden: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """Return [batch, length, labels] logits: the document mean at every token, for static shapes."""
        document_mask = build_document_mask(batch["positions"]).float()
        return document_mask @ self.labels(hidden.float()) / document_mask.sum(2, keepdim=True)

    def compute_loss(self, hidden: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """Return the weighted cross-entropy of the labels. One token of each document has nonzero weight."""
        logits = self.compute_logits(hidden, batch).flatten(0, 1)
        losses = functional.cross_entropy(logits, batch["labels"].flatten(), reduction="none")
        return (losses * batch["weights"].flatten()).sum()


def select_label_head(labels: Sequence[str], model: Bundle, info: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the head of `model` reordered to `labels`, or an empty dict if it lacks one of them."""
    label_indices = {label.casefold(): index for index, label in enumerate(info["labels"])}
    if any(label.casefold() not in label_indices for label in labels):
        return {}
    row_indices = [label_indices[label.casefold()] for label in labels]
    return {name: value[row_indices] for name, value in model.head.items()}


def predict_teacher_labels(
    teacher: Bundle, run: Run, labels: Sequence[str], task_name: str, inputs: Sequence[Texts]
) -> Iterator[str]:
    """Yield the teacher's most probable label for each of `inputs`, among the student's `labels`."""
    spellings = get_label_spellings(labels)
    if spellings.keys() - get_label_spellings(teacher.info["labels"]).keys():
        teacher_labels, student_labels = (
            ", ".join(names[:MAX_LISTED_LABELS]) for names in (teacher.info["labels"], labels)
        )
        raise UserError(
            f"The teacher of tasks.{task_name} must know each of its labels ({student_labels}), and it has "
            f"others ({teacher_labels}). Name the labels as the teacher does."
        )
    for prediction in BaseClassifier(teacher, run).classify(inputs):
        yield next(name for name in prediction.probabilities if name.casefold() in spellings)


def train(
    settings: Settings,
    name: str,
    backbone: str | Path,
    folder: Path,
    teacher: Path | None = None,
    splits: Path | None = None,
) -> None:
    """Train a classifier and save it in `folder`/model. `teacher` is the teacher's bundle directory."""
    task, backbone_bundle = start_finetuning(settings, name, backbone, LabellingTask)
    data = read_data(task, splits)
    labels = list_training_labels(task, data)
    label_counts = Counter(row.label.casefold() for row in data.train)
    info: dict[str, Any] = {
        "labels": labels,
        "label_counts": [label_counts[label.casefold()] for label in labels],
    }
    tokenizer = backbone_bundle.tokenizer
    objective = ClassificationObjective(backbone_bundle.encoder, len(labels))
    seed = settings.get_task_seed(task)
    epoch_rows = mix_sources(task.train, data.sources)
    batches = build_labelled_batches(epoch_rows, labels, tokenizer, task, seed)
    plan = TrainingPlan(objective, batches, batches.step_count)
    if backbone_info := get_previous_head_info(backbone_bundle, task):
        load_matching_head(objective, head := select_label_head(labels, backbone_bundle, backbone_info), name)
        if not head:
            logger.warning(f"tasks.{name} has labels that backbone.start_from lacks, so its head is new.")
    # transformers' BERT classifies the [CLS] token. A previous head keeps its own pooling.
    encoder, keeps_mean = backbone_bundle.encoder, backbone_info and not backbone_info.get("pools_cls")
    if isinstance(encoder, HFEncoder) and encoder.model.config.model_type == "bert" and not keeps_mean:
        encoder.repeats_cls = info["pools_cls"] = True
    if teacher_bundle := load_teacher(task, name, teacher, backbone_bundle, settings.run):

        def build_batches(records: Sequence[dict[str, Any]], batch_size: int) -> PackedBatches:
            rows = [LabelledRow(tuple(record["texts"]), record["output"], Path(), 0) for record in records]
            resized_task = task.model_copy(update={"rows": batch_size})
            return build_labelled_batches(rows, labels, tokenizer, resized_task, seed)

        predict = partial(predict_teacher_labels, teacher_bundle, settings.run, labels, name)
        plan = add_pseudo_labelled_rows(plan, task, data, seed, folder, predict, build_batches)
    bundle = replace(backbone_bundle, info=info)
    train_and_save(plan, bundle, task, name, data, score_rows, settings.run, folder)


def build_labelled_batches(
    rows: Sequence[LabelledRow], labels: Sequence[str], tokenizer: Tokenizer, task: LabellingTask, seed: int
) -> PackedBatches:
    """Return the packed training batches of `rows`.

    Each window of a long text has the text's label, and the weights of a text's windows sum to 1.
    """
    windows = Windows.from_inputs(tokenizer, [row.texts for row in rows], task.length)
    label_indices = {label.casefold(): index for index, label in enumerate(labels)}
    targets = np.array([label_indices[row.label.casefold()] for row in rows])
    lengths = np.diff(windows.bounds)
    weights = np.zeros(len(windows.ids))
    weights[windows.bounds[:-1]] = 1 / np.bincount(windows.input_indices)[windows.input_indices]
    values = {
        "ids": windows.ids,
        "labels": targets[windows.input_indices].repeat(lengths),
        "weights": weights,
    }
    return PackedBatches(lengths, values, task, seed)
