"""Settings of the cloze task."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from bertc.settings.task import ExampleTask


class ClozeTask(ExampleTask):
    """Settings of a model that predicts masked tokens. Its files hold plain text."""

    version = 2
    predictor = "Cloze"
    best_by = ("top1_accuracy",)
    scores_unseen_only = True

    kind: Literal["cloze"] = "cloze"
    freeze: Annotated[int, Field(ge=0)] | bool | None = True
    """`true` trains a new linear head. Any other value trains the backbone and its own head."""
    head_rate: PositiveFloat | Literal["auto"] | None = 3e-4
    """The new head's learning rate."""
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """The fraction of tokens that are masked."""


TASKS = [ClozeTask]
