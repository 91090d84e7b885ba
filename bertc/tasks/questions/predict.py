"""`Answerer`, the public class. Evaluation uses it too."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, overload

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bertc.bundles.bundle import Bundle, Card
from bertc.settings import Run
from bertc.tasks.predict import Predictor, to_text_pairs
from bertc.text.windows import SEPARATOR, Texts, Windows, batch_inputs

OVERLAP = 0.25
"""The fraction of a window's passage tokens that the next window repeats."""


class Answer(NamedTuple):
    """A span of a passage: `context[start:end] == text`. `text` is empty if there is no answer."""

    text: str
    start: int
    end: int
    probability: float


class Answerer(Predictor):
    """Finds the span of a passage, of any length, that answers a question.

    Each window has one softmax for the answer's first token and one for its last, over its passage tokens and
    its [SEP], which means "not in this window". That makes the windows' probabilities comparable.
    """

    kind = "questions"
    card = Card(
        "Chinese extractive question answering",
        "question-answering",
        "from bertc import Answerer\n\n"
        'print(Answerer.from_pretrained(model).predict("图书馆几点开门？", "图书馆每天八点开门。"))',
        [
            "An answer is always one span of the passage. Unless it was trained on questions with no "
            "answer, it gives one even where the passage has none."
        ],
        {"exact_match": "Exact match", "character_f1": "Character F1"},
    )

    def __init__(self, bundle: Bundle, run: Run | None = None) -> None:
        super().__init__(bundle, run)
        self.abstains: bool = bundle.info["abstains"]
        """Whether the training data had unanswerable questions, so that the model may return no answer."""
        self._max_answer_length: int = bundle.info["longest_answer"]
        self._logits = self.runner.build_head(["ends"])

    @overload
    def predict(self, question: str, context: str) -> Answer: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, question: Iterable[str], context: Iterable[str]) -> list[Answer]: ...
    def predict(self, question: Iterable[str], context: Iterable[str]) -> Answer | list[Answer]:
        """Return the answer, or a list of them. A single text is paired with every item of a list."""
        pairs = [(query.strip(), passage) for query, passage in to_text_pairs(question, context)]
        answers = [answer for batch in batch_inputs(pairs) for answer in self._answer_batch(batch)]
        return answers[0] if isinstance(question, str) and isinstance(context, str) else answers

    def line(self, answer: Answer, *texts: str) -> str:
        """Return the output line of `bertc predict`: the answer's text."""
        return answer.text

    def _answer_batch(self, pairs: Sequence[Texts]) -> list[Answer]:
        windows = Windows.from_inputs(self.tokenizer, pairs, self.runner.window, OVERLAP)
        answers, null_probabilities = [Answer("", 0, 0, 0.0)] * len(pairs), [1.0] * len(pairs)
        if not len(windows.ids):
            return answers
        logits = self.runner.compute_logits(windows.ids, windows.bounds, self._logits).astype(np.float64)
        for index, window in windows.iter_slices():
            candidates = get_answer_range(windows, window)
            tokens = windows.tokens[candidates][1:]
            if not len(tokens):
                continue
            scores = logits[candidates] - np.logaddexp.reduce(logits[candidates])
            null_probabilities[index] = min(null_probabilities[index], float(np.exp(scores[0].sum())))
            first, last, probability = find_best_span(scores[1:], self._max_answer_length)
            start, end = int(windows.encoded.starts[tokens[first]]), int(windows.encoded.ends[tokens[last]])
            text = pairs[index][1][start:end]
            if probability > answers[index].probability and text.strip():
                start += len(text) - len(text.lstrip())
                answers[index] = Answer(text.strip(), start, start + len(text.strip()), probability)
        return [
            Answer("", 0, 0, null_probability)
            if self.abstains and null_probability > answer.probability
            else answer
            for answer, null_probability in zip(answers, null_probabilities, strict=True)
        ]


def get_answer_range(windows: Windows, window: slice) -> slice:
    """Return the token range in which an answer may start or end: the [SEP] and the passage after it."""
    return slice(window.start + int((windows.tokens[window] == SEPARATOR).argmax()), window.stop)


def find_best_span(scores: NDArray[np.float64], max_length: int) -> tuple[int, int, float]:
    """Return the first index, last index and probability of the most probable span.

    `scores` is [tokens, 2] log-probabilities of being the first and the last token.
    """
    end_scores = sliding_window_view(np.append(scores[:, 1], np.full(max_length - 1, -np.inf)), max_length)
    span_scores = scores[:, :1] + end_scores
    first, offset = divmod(int(span_scores.argmax()), max_length)
    return first, first + offset, float(np.exp(span_scores[first, offset]))
