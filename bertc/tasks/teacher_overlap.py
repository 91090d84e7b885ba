"""Checking that a student is not evaluated on examples that its teacher is trained on."""

import logging
from collections.abc import Sequence
from typing import Any

from bertc.errors import UserError
from bertc.kinds import import_kind_module
from bertc.settings import Settings, Source
from bertc.tasks.data import Splits

logger = logging.getLogger(__name__)


def check_teacher_overlap(settings: Settings, student_name: str) -> None:
    """Raise `UserError` if a teacher in this config trains on the student's `tests` or `dev` examples.

    Development examples that are split off `train` are in no source that the teacher could exclude, so for
    those it logs a warning.
    """
    if not (teacher_names := settings.get_teacher_chain(student_name)):
        return
    student = settings.tasks[student_name]
    read_data = import_kind_module(student.kind, "data").read_data
    student_data: Splits[Any] = read_data(student)
    evaluation_sets = [
        (f"tests.{name}", [source], student_data.tests[name]) for name, source in student.tests.items()
    ]
    evaluation_sets.append(("dev", list(student.dev), student_data.dev))
    for teacher_name in teacher_names:
        teacher = settings.tasks[teacher_name]
        teacher_examples = read_data(teacher).train
        excluded_sources = _dump_sources([*teacher.dev, *teacher.tests.values()])
        for setting, sources, examples in evaluation_sets:
            if sources and all(source in excluded_sources for source in _dump_sources(sources)):
                continue
            if overlap_count := student_data.comparison.find_contaminated_examples(
                examples, teacher_examples
            ).sum():
                message = (
                    f"{overlap_count:,} of the {len(examples):,} examples of tasks.{student_name}.{setting} "
                    f"overlap the training data of its teacher {teacher_name}, which inflates their scores."
                )
                if sources:
                    raise UserError(
                        f"{message} Add the same data to tasks.{teacher_name}.tests under a new name, so "
                        "that the teacher's training excludes it, or evaluate on other data."
                    )
                logger.warning(f"{message} Give both tasks the same `dev` to avoid that.")


def _dump_sources(sources: Sequence[Source]) -> list[dict[str, Any]]:
    """Return the fields that determine each source's text."""
    fields = Source.model_fields.keys() - {"name", "terms", "share"}
    return [source.model_dump(include=fields | {"text"}) for source in sources]
