"""Settings of extractive question answering."""

from typing import Literal

from bertc.settings.base import Count, Proportion
from bertc.settings.task import ExampleTask


class QuestionsTask(ExampleTask):
    """Settings of a model that answers questions.

    Its files hold passages, questions about them, and answers that are spans of the passages.
    """

    version = 2
    predictor = "Answerer"
    best_by = ("character_f1",)

    kind: Literal["questions"] = "questions"
    length: Count = 384
    """Tokens in a window, including the question."""
    rows: Count = 8
    other_windows: Proportion = 1.0
    """The fraction of windows without the answer that are trained on."""


TASKS = [QuestionsTask]
