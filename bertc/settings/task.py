"""Base classes of every task's settings, with the class attributes that describe a kind of task."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from bertc.settings.data import Source, validate_shares
from bertc.settings.training import Layers, Training


class Task(Training):
    version: ClassVar[int] = 1
    """Part of the training's key. Increment it when the kind's code changes its results."""
    predictor: ClassVar[str]
    """The name of the predictor class in the kind's predict.py."""
    uses_corpus: ClassVar[bool] = False
    """Whether it also trains on the corpus. Its held_out.py then scores it on the held-out split."""
    scores_unseen_only: ClassVar[bool] = False
    """Whether its text is its label, so that rows which overlap the corpus are not scored."""
    decoding: ClassVar[frozenset[str]] = frozenset()
    """Settings that training never reads. A kind that has any applies them in its calibrate.py."""
    uses_terms: ClassVar[bool] = False
    best_by: ClassVar[tuple[str, ...]] = ("accuracy",)
    """The dev metrics whose sum `keep_best` maximises."""

    kind: str
    """`corrector`, `tagger`, `classification`, `sentence_pairs`, `questions` or `cloze`. Unset, it is the
    task's name.
    """
    train: Sequence[Source] = Field(default_factory=list)
    """Sources of labelled data. They are optional only for a corrector."""
    dev: Sequence[Source] = Field(default_factory=list)
    """Sources of development data. Without any, a tenth of `train` is split off, up to 1,000 examples."""
    tests: Mapping[str, Source] = Field(default_factory=dict)
    """Sources by name. Each produces `results/NAME.json`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Replaces the top-level `seed` in this task's fine-tuning. Changing it repeats no pretraining."""
    further_epochs: PositiveFloat | None = None
    """Epochs of continued pretraining on the task's text, before fine-tuning."""
    keep_layers: Layers | None = None
    """Like `backbone.keep_layers`, for this task only."""
    keep_best: bool | None = None
    """`true` keeps the weights with the best `dev` score instead of the last."""
    head_rate: PositiveFloat | Literal["auto"] | None = "auto"

    @property
    def uses_ngrams(self) -> bool:
        """Whether its calibrate.py takes the corpus's n-gram counts."""
        return False

    def get_split_settings(self) -> dict[str, Any]:
        """Return the settings, other than sources, that determine the training and development splits."""
        return {}

    @model_validator(mode="after")
    def _validate_train_shares(self) -> Self:
        validate_shares(self.train, "train")
        return self


class Student(Task):
    """A task that supports distillation from a teacher model."""

    teacher: Annotated[str, Field(min_length=1)] | None = None
    """Another task's name, a bundle directory or a hub id."""


class OnlineStudent(Student):
    """A student whose input has new noise at every step, so that its teacher runs on every batch."""

    teacher_weight: NonNegativeFloat = 3.0
    """The weight of the distillation loss, relative to the label loss."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits."""
    hidden_weight: NonNegativeFloat = 0.0
    """The weight of the cosine distance between the models' last hidden states."""


class TextStudent(Student):
    """A student that also trains on unlabelled text, which its teacher labels once."""

    texts_per_example: ClassVar[int] = 1
    """The number of texts in an example."""

    unlabelled: Sequence[Source] | None = None
    """Sources for the teacher to label. Unset, they are the corpus's, except for sentence pairs."""
    unlabelled_share: Annotated[float, Field(gt=0, le=0.95)] = 0.5
    """Their fraction of a batch, up to 0.95. These sequences are added to `rows`."""

    @model_validator(mode="after")
    def _validate_unlabelled(self) -> Self:
        if self.unlabelled and not self.teacher:
            raise ValueError("unlabelled text needs a `teacher`")
        return self


def get_teacher(task: Task | None) -> str | None:
    """Return the task's `teacher` setting, or None if it has none."""
    return task.teacher if isinstance(task, Student) else None


def get_unlabelled_sources(task: Task | None) -> Sequence[Source]:
    """Return the sources that the task's teacher labels, which may be empty."""
    return task.unlabelled or [] if isinstance(task, TextStudent) else []


class ExampleTask(Task):
    small_backbone_defaults: ClassVar[dict[str, Any]] = {"optimizer": "muon", "rate": 1e-3, "head_rate": 1e-2}

    train: Sequence[Source] = Field(min_length=1)
    epochs: PositiveFloat | None = None
    """Epochs over `train`. Unset, 3, or enough for 100 steps."""
