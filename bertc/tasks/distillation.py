"""Knowledge distillation: pseudo-labels that a teacher computes once, or its logits on every batch."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from bertc.bundles.bundle import Bundle, load_bundle
from bertc.errors import UserError
from bertc.files import write_json_lines
from bertc.settings import Run, Task
from bertc.settings.task import OnlineStudent, TextStudent, get_teacher
from bertc.tasks.data import Splits
from bertc.tasks.unlabelled import read_unlabelled
from bertc.text.tokenizer import Tokenizer
from bertc.text.windows import Texts, batch_by_characters
from bertc.training.objective import Batch, BatchFunction, Objective

PSEUDO_LABELS = "pseudo_labels.jsonl"

logger = logging.getLogger(__name__)


class TrainingPlan(NamedTuple):
    """The objective, batches and step count of a task's training, with or without a teacher."""

    objective: Objective
    batches: BatchFunction
    step_count: int
    counts: Mapping[str, int] = {}
    """Task-specific counts of examples, for the training report."""


def load_teacher(
    task: Task,
    task_name: str,
    teacher_path: str | Path | None,
    student: Bundle | None = None,
    run: Run | None = None,
) -> Bundle | None:
    """Return the task's teacher, or None. `teacher_path` overrides the location in the task's settings.

    The teacher's provenance is added to that of `student`. With `run`, it only predicts, possibly in int8.
    """
    if not (configured_teacher := get_teacher(task)):
        return None
    try:
        teacher = load_bundle(teacher_path or configured_teacher, task.kind, trainable=not run, run=run)
    except UserError as error:
        raise UserError(
            f"tasks.{task_name}.teacher must name another task or a {task.kind}. {error}"
        ) from None
    if isinstance(task, OnlineStudent) and task.length > (window := teacher.info["window"]):
        raise UserError(
            f"tasks.{task_name}.length is {task.length}, but its teacher's window is {window} tokens. "
            "Decrease it."
        )
    if student:
        student.provenance += teacher.provenance
    return teacher


class Distillation[StudentObjective: Objective, TeacherObjective: Objective](Objective):
    """The student's supervised loss plus its divergence from the teacher.

    The teacher's weights are frozen, so no optimiser or checkpoint holds them.
    """

    teacher_ids: Tensor

    def __init__(
        self,
        student: StudentObjective,
        tokenizer: Tokenizer,
        teacher: TeacherObjective,
        teacher_tokenizer: Tokenizer,
        task: OnlineStudent,
    ) -> None:
        super().__init__(student.encoder)
        self.student, self.teacher, self.task = student, teacher.requires_grad_(False), task
        teacher_ids = torch.from_numpy(map_to_teacher_ids(tokenizer, teacher_tokenizer))
        self.register_buffer("teacher_ids", teacher_ids, persistent=False)
        widths = student.encoder.width, teacher.encoder.width
        self.projection = nn.Linear(*widths) if task.hidden_weight and len({*widths}) > 1 else nn.Identity()

    @property
    def static_shapes(self) -> bool:
        return self.student.static_shapes and self.teacher.static_shapes

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def compute_loss(self, hidden: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """Return the scalar total loss for the student's [batch, length, width] hidden states."""
        self.teacher.encoder.activation_dtype = self.encoder.activation_dtype
        with torch.no_grad():
            teacher_hidden = self.teacher.encoder(
                self.teacher_ids[batch["ids"]], batch["positions"], batch["bounds"]
            )
        supervised_loss, distillation_loss = self.compute_losses(hidden, teacher_hidden, batch)
        loss = supervised_loss + self.task.teacher_weight * distillation_loss
        if self.task.hidden_weight:
            distance = 1 - functional.cosine_similarity(
                self.projection(hidden.float()), teacher_hidden.float(), 2
            )
            loss = loss + self.task.hidden_weight * (distance * batch["teacher_weights"]).sum()
        return loss

    def get_head_state(self) -> dict[str, Tensor]:
        return self.student.get_head_state()

    def compute_losses(
        self, hidden: Tensor, teacher_hidden: Tensor, batch: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the scalar supervised and distillation losses, from [batch, length, width] states."""
        raise NotImplementedError


def compute_kl_divergence(
    student: Tensor, teacher: Tensor, temperature: float, class_indices: Tensor | None = None
) -> Tensor:
    """Return the [...] KL divergence of the student from the teacher, for [..., classes] logits.

    `class_indices` has the student's index of each teacher class. Scaling by the squared temperature keeps
    the gradient's magnitude (Hinton et al., 2015).
    """
    student, teacher = ((logits.float() / temperature).log_softmax(-1) for logits in (student, teacher))
    student = student if class_indices is None else student.index_select(-1, class_indices)
    return temperature**2 * (teacher.exp() * (teacher - student)).sum(-1)


def map_to_teacher_ids(student_tokenizer: Tokenizer, teacher_tokenizer: Tokenizer) -> NDArray[np.int64]:
    """Return the teacher's id for each student id: the same token, or else the first of its encoding.

    The mapping is one token to one token, so the two models' outputs align for any vocabularies.
    """
    if student_tokenizer.id_to_token == teacher_tokenizer.id_to_token:
        return np.arange(student_tokenizer.size)
    teacher_vocabulary = teacher_tokenizer.backend.get_vocab()
    unknown_id = next(
        (teacher_vocabulary[name] for name in ("[UNK]", "<unk>") if name in teacher_vocabulary),
        teacher_tokenizer.mask_id,
    )
    encoded = teacher_tokenizer.encode(
        [token.removeprefix("##").lstrip("▁ ") for token in student_tokenizer.id_to_token]
    )
    ids = np.where(np.diff(encoded.bounds) > 0, np.append(encoded.ids, 0)[encoded.bounds[:-1]], unknown_id)
    ids[student_tokenizer.special_ids] = unknown_id
    for id_, token in enumerate(student_tokenizer.id_to_token):
        ids[id_] = teacher_vocabulary.get(token, unknown_id if token.startswith("<0x") else ids[id_])
    ids[student_tokenizer.pad_id] = teacher_tokenizer.pad_id
    ids[student_tokenizer.mask_id] = teacher_tokenizer.mask_id
    with suppress(UserError):  # Only pairs need a separator, and not every tokenizer has one.
        ids[student_tokenizer.sep_id] = teacher_tokenizer.sep_id
    return ids


def add_teacher_weights(get_labelled_batch: BatchFunction, tokenizer: Tokenizer) -> BatchFunction:
    """Return a batch function that adds `teacher_weights`, uniform over the non-padding tokens."""

    def get_weighted_batch(step: int) -> Batch:
        batch = get_labelled_batch(step)
        is_text = (batch["ids"] != tokenizer.pad_id) & (batch["ids"] != 0)
        return batch | {"teacher_weights": (is_text / max(is_text.sum(), 1)).astype(np.float32)}

    return get_weighted_batch


def add_pseudo_labelled_rows(
    plan: TrainingPlan,
    task: TextStudent,
    data: Splits,
    seed: int,
    output_directory: Path,
    predict: Callable[[list[Texts]], Iterable[Any]],
    build_batches: Callable[[Sequence[dict[str, Any]], int], BatchFunction],
    split_example: Callable[[Texts], Iterable[Texts]] = lambda texts: [texts],
) -> TrainingPlan:
    """Return `plan` with rows that the teacher has labelled appended to each batch.

    `split_example` maps an unlabelled example's texts to model inputs, and `predict` maps those to JSON
    values. `build_batches` takes records with `texts` and `output`, and a batch size. The records are stored
    in `output_directory`, so a resumed training and other ranks reuse them.
    """
    examples, overlap_count = read_unlabelled(task, data)
    if overlap_count:
        logger.warning(
            f"Excluding {overlap_count:,} unlabelled texts that overlap development or test data "
            f"({len(examples):,} remain)."
        )
    fraction = task.unlabelled_share
    row_count = math.ceil(round(len(plan.batches(0)["ids"]) * fraction / (1 - fraction), 6))
    order = np.random.default_rng(seed).permutation(len(examples))
    inputs = (texts for index in order for texts in split_example(examples[index]) if any(texts))
    max_characters = plan.step_count * row_count * task.length
    selected = next(batch_by_characters(inputs, max_characters, lambda texts: sum(map(len, texts))), [])
    if not selected:
        raise UserError("All text of `unlabelled` overlaps `dev` or `tests`. Give other text.")
    with FileLock((path := output_directory / PSEUDO_LABELS).with_suffix(".lock")):
        if not path.exists():
            logger.info(f"The teacher labels {len(selected):,} texts.")
            outputs = zip(selected, predict(selected), strict=True)
            write_json_lines(path, ({"texts": texts, "output": output} for texts, output in outputs))
    records = list(map(json.loads, path.read_bytes().splitlines()))
    parts = (plan.batches, 1 - fraction), (build_batches(records, row_count), fraction)

    def get_mixed_batch(step: int) -> Batch:
        batches = [(get_batch(step), weight) for get_batch, weight in parts]
        return {
            name: np.concatenate(
                [batch[name] * (weight if name.endswith("weights") else 1) for batch, weight in batches]
            )
            for name in batches[0][0]
        }

    counts = {"unlabelled_examples": len(examples), "unlabelled_overlapping_dev_or_tests": overlap_count}
    return plan._replace(batches=get_mixed_batch, counts=counts | {"pseudo_labels": len(records)})
