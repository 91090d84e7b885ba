"""`Classifier` and `PairClassifier`, the public classes. Evaluation uses them too."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, overload

import numpy as np

from bertc.bundles.bundle import Bundle, Card
from bertc.model.arrays import log_softmax
from bertc.settings import Run
from bertc.tasks.predict import Predictor, to_text_list, to_text_pairs
from bertc.text.windows import Texts, Windows, batch_inputs

METRICS = {"accuracy": "Accuracy", "macro_f1": "Macro F1"}
LIMITS = ["It always gives one of its training labels, even to text that none of them suits."]


class Prediction(NamedTuple):
    label: str
    probability: float
    probabilities: dict[str, float]
    """The probability of every label, in descending order."""


class BaseClassifier(Predictor):
    """The base class of the text and pair classifiers.

    The logits are the mean over all tokens of all windows, so a text of any length is used in full.
    """

    def __init__(self, bundle: Bundle, run: Run | None = None) -> None:
        super().__init__(bundle, run)
        self.labels: list[str] = bundle.info["labels"]
        self.label_counts: list[int] = bundle.info["label_counts"]
        """The number of training examples of each label."""
        self._logits = self.runner.build_head(["labels"])

    def classify(self, inputs: Sequence[Texts]) -> list[Prediction]:
        """Return a prediction for each input, which is one text or a pair."""
        return [prediction for batch in batch_inputs(inputs) for prediction in self._classify_batch(batch)]

    def line(self, prediction: Prediction, *texts: str) -> str:
        """Return the output line of `bertc predict`: the label and its probability."""
        return f"{prediction.label}\t{prediction.probability:.4f}"

    def _classify_batch(self, inputs: Sequence[Texts]) -> list[Prediction]:
        windows = Windows.from_inputs(self.tokenizer, inputs, self.runner.window)
        # An input without tokens gets the training label frequencies.
        logits = np.tile(np.log(np.array(self.label_counts) + 1e-9), (len(inputs), 1))
        if len(windows.ids):
            token_logits = self.runner.compute_logits(windows.ids, windows.bounds, self._logits)
            input_indices, first_windows = np.unique(windows.input_indices, return_index=True)
            starts = windows.bounds[first_windows]
            sums = np.add.reduceat(token_logits, starts, dtype=np.float64)
            logits[input_indices] = sums / np.diff(starts, append=len(token_logits))[:, None]
        order = np.argsort(-logits, kind="stable")
        probabilities = np.exp(np.take_along_axis(log_softmax(logits), order, 1))
        names = np.array(self.labels, object)[order].tolist()
        return [
            Prediction(labels[0], values[0], dict(zip(labels, values, strict=True)))
            for labels, values in zip(names, probabilities.tolist(), strict=True)
        ]


class Classifier(BaseClassifier):
    """Assigns a text one of the training labels."""

    kind = "classification"
    card = Card(
        "Chinese text classifier",
        "text-classification",
        'from bertc import Classifier\n\nprint(Classifier.from_pretrained(model).predict("房间很干净。"))',
        LIMITS,
        METRICS,
    )

    @overload
    def predict(self, text: str) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, text: Iterable[str]) -> list[Prediction]: ...
    def predict(self, text: str | Iterable[str]) -> Prediction | list[Prediction]:
        """Return the prediction for a text of any length, or one for each of several texts."""
        predictions = self.classify([(item.strip(),) for item in to_text_list(text)])
        return predictions[0] if isinstance(text, str) else predictions


class PairClassifier(BaseClassifier):
    """Encodes two texts together, and assigns the pair one of the training labels."""

    kind = "sentence_pairs"
    card = Card(
        "Chinese classifier of sentence pairs",
        "text-classification",
        "from bertc import PairClassifier\n\n"
        'print(PairClassifier.from_pretrained(model).predict("怎么还款", "如何还钱"))',
        [*LIMITS, "The order of a pair's two texts can change its label."],
        METRICS,
    )

    @overload
    def predict(self, first: str, second: str) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, first: Iterable[str], second: Iterable[str]) -> list[Prediction]: ...
    def predict(self, first: Iterable[str], second: Iterable[str]) -> Prediction | list[Prediction]:
        """Return the prediction for a pair, or a list of them if either argument is a list."""
        predictions = self.classify(
            [(left.strip(), right.strip()) for left, right in to_text_pairs(first, second)]
        )
        return predictions[0] if isinstance(first, str) and isinstance(second, str) else predictions
