"""The validated config."""

import re
from types import GenericAlias
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, TypeAdapter, model_validator
from pydantic_core import PydanticCustomError

from bertc.kinds import get_task_kinds
from bertc.settings.base import Section
from bertc.settings.data import Corpus, Ngrams, Source, Vocab
from bertc.settings.pretraining import Errors, Further, Noise, Pretrain, validate_section_compatibility
from bertc.settings.task import OnlineStudent, Task, TextStudent, get_teacher
from bertc.settings.training import Backbone, Run, Training

__all__ = [
    "Backbone", "Corpus", "Errors", "Further", "Noise", "Pretrain", "Run", "Settings", "Source", "Task",
    "Training", "Vocab",
]  # fmt: skip

# A task's name is also the name of a rule, a directory under results/ and a bundle.
_RESERVED_NAMES = (
    "all", "fetch", "check", "corpus", "vocab", "tokens", "pretrain", "backbone", "trainings", "score",
    "scores", "result", "results", "bundle", "bundles", "further", "further_on_task", "terms",
    "calibrate", "overlap", "logs", "replaced", "check_task", "int8", "keep_layers", "import_teacher",
    "splits", "split_task", "ngrams",
)  # fmt: skip


def _validate_task(task: Any) -> Any:
    """Return `task` validated by the settings class of its `kind`."""
    if not isinstance(task, dict):
        return task
    if (kind := str(task.get("kind"))) not in get_task_kinds():
        raise PydanticCustomError("unknown_kind", "no such kind of task")
    # Validating `{kind: task}` puts the kind in each error's location, which config_file.py reads.
    by_kind: Any = GenericAlias(dict, (str, get_task_kinds()[kind]))
    return TypeAdapter(by_kind).validate_python({kind: task})[kind]


_AnyTask = Annotated[SerializeAsAny[Task], BeforeValidator(_validate_task)]


class Settings(Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the initial weights, the data order and the noise of every training."""
    corpus: Corpus
    vocab: Vocab = Field(default_factory=Vocab)
    ngrams: Ngrams = Field(default_factory=Ngrams)
    errors: Errors = Field(default_factory=Errors)
    backbone: Backbone = Field(default_factory=Backbone)
    pretrain: Pretrain = Field(default_factory=Pretrain)
    further: Further = Field(default_factory=Further)
    terms: list[Source] = Field(default_factory=list)
    """Sources of terms that correctors protect and taggers keep whole, built into their bundles."""
    tasks: dict[str, _AnyTask] = Field(default_factory=dict)
    """Fine-tuning tasks by name."""
    run: Run = Field(default_factory=Run)
    removed: dict[str, _AnyTask] = Field(default_factory=dict)
    """Not a user setting: the task of each test that `corpus.exclude` names and no current task has.

    Such a test is still excluded from the corpus, so that removing a task repeats no pretraining.
    """

    @property
    def task_name_by_test(self) -> dict[str, str]:
        return {test: name for name, task in self.tasks.items() for test in task.tests}

    def get_task_seed(self, task: Task) -> int:
        """Return the seed of the fine-tuning of `task`."""
        return self.seed if task.seed is None else task.seed

    def get_teacher_chain(self, task_name: str) -> list[str]:
        """Return the names of the task's teacher, that teacher's teacher, and so on."""
        chain = [task_name]
        while (teacher := get_teacher(self.tasks[chain[-1]])) and teacher in self.tasks:
            if teacher in chain:
                raise ValueError(
                    f"tasks.{teacher} is its own teacher ({' ← '.join([*chain, teacher])}). "
                    "Give the teacher and the student a task each"
                )
            chain.append(teacher)
        return chain[1:]

    @model_validator(mode="after")
    def _resolve_teachers(self) -> Self:
        for name, task in self.tasks.items():
            for teacher in self.get_teacher_chain(name)[:1]:
                if (kind := self.tasks[teacher].kind) != task.kind:
                    raise ValueError(f"tasks.{name} is a {task.kind}, and its teacher {teacher} is a {kind}")
                if isinstance(task, OnlineStudent) and task.length > (length := self.tasks[teacher].length):
                    raise ValueError(f"tasks.{name}.length must be at most its teacher's, which is {length}")
            if (
                isinstance(task, TextStudent)
                and task.teacher
                and task.unlabelled is None
                and task.texts_per_example == 1
            ):
                self.tasks[name] = task.model_copy(update={"unlabelled": self.corpus.sources})
        return self

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        task_kinds = {name: task.kind for name, task in self.tasks.items()}
        validate_section_compatibility(self.backbone, self.vocab, self.pretrain, self.further, task_kinds)
        return self

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        _validate_file_names({f"tasks.{name}": name for name in self.tasks}, _RESERVED_NAMES)
        tasks = self.tasks.items()
        _validate_file_names(
            {f"tasks.{name}.tests.{test}": test for name, task in tasks for test in task.tests}, ()
        )
        for name in self.corpus.exclude:
            if name not in {*self.task_name_by_test, *self.removed, *self.tasks}:
                raise ValueError(
                    f"corpus.exclude names {name}, which is no task's test, nor a task. The tests are: "
                    f"{', '.join(self.task_name_by_test) or 'none'}. Set corpus.exclude to a list of those, "
                    "or of tasks"
                )
        return self


def _validate_file_names(names: dict[str, str], reserved_names: tuple[str, ...]) -> None:
    """Raise `ValueError` unless each name is a unique file name, even on a case-insensitive file system."""
    setting_by_name = dict.fromkeys(reserved_names, "a part of the workflow")
    for setting, name in names.items():
        if not re.fullmatch(r"\w[\w-]{0,63}", name):
            raise ValueError(f"{setting}: a name has up to 64 letters, digits, `_` and `-`, and nothing else")
        if setting_by_name.setdefault(name.casefold(), setting) != setting:
            raise ValueError(f"{setting} has the same name as {setting_by_name[name.casefold()]}. Rename it")
