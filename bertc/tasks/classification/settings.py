"""Settings of the classification of texts and of sentence pairs."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from bertc.settings.base import Count
from bertc.settings.data import Source
from bertc.settings.task import ExampleTask, TextStudent


class LabelledSource(Source):
    text: str | list[str] | None = None
    """The text column, or several to join. For sentence pairs, the two columns. Unset, a common name is
    detected.
    """
    label: str | None = None
    """The label column, detected likewise."""

    @model_validator(mode="after")
    def _reject_column(self) -> Self:
        if self.column is not None:
            raise ValueError("a labelled table's columns are named with `text` and `label`, not `column`")
        return self


class LabellingTask(ExampleTask, TextStudent):
    train: Sequence[LabelledSource] = Field(min_length=1)
    dev: Sequence[LabelledSource] = Field(default_factory=list)
    tests: Mapping[str, LabelledSource] = Field(default_factory=dict)


class ClassificationTask(LabellingTask):
    """Settings of a classifier, whose files hold a text and a label in each row."""

    version = 2
    predictor = "Classifier"

    kind: Literal["classification"] = "classification"


class SentencePairsTask(LabellingTask):
    """Settings of a classifier of pairs, whose files hold two texts and a label in each row."""

    texts_per_example = 2
    version = 2
    predictor = "PairClassifier"

    kind: Literal["sentence_pairs"] = "sentence_pairs"
    rows: Count = 8


TASKS = [ClassificationTask, SentencePairsTask]
