"""Settings of the corrector."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat

from bertc.settings.base import Count, Proportion
from bertc.settings.data import Source
from bertc.settings.pretraining import Noise
from bertc.settings.task import OnlineStudent

EditKind = Literal["replace", "insert", "delete"]
"""The type of an edit."""


class DevSource(Source):
    model_config = ConfigDict(from_attributes=True)

    max_false_alarms: Proportion | None = None
    """Overrides the task's `max_dev_false_alarms`. `1` exempts this source."""


class CorrectorTask(OnlineStudent, Noise):
    """Settings of a spelling corrector. Its files hold pairs of a source sentence and its correction."""

    version = 2
    predictor = "Corrector"
    uses_corpus = True
    scores_unseen_only = True
    uses_terms = True
    best_by = ("strict_f1",)
    decoding = frozenset(
        {"unrelated_penalty", "second_pass", "second_look", "ngrams", "screening", "replace"}
        | {"max_false_alarms", "max_dev_false_alarms", "choose_by", "threshold"}
    )

    kind: Literal["corrector"] = "corrector"
    dev: Sequence[DevSource] = Field(default_factory=list)
    tokens: Count = 4_000_000
    """The token budget."""
    epochs: PositiveFloat | None = None
    """Replaces `tokens` with epochs over the pairs."""
    batch_sentences: Count | None = None
    """Replaces `rows` with a batch of this many pairs on average."""
    pair_share: Proportion = 0.25
    """The fraction of sequences that are real pairs, if there are any."""
    clean_pair_share: Proportion = 0.5
    """The fraction of those whose input is the correct sentence."""
    seen_error_share: Proportion = 0.45
    """The fraction of synthetic errors that are copied from the pairs."""
    missing_rate: Proportion = 0.0
    """The fraction of Han characters that are deleted, to train insertion."""
    extra_rate: Proportion = 0.0
    """The fraction that get an extra character or are transposed, to train the inverse edits."""
    confusion_prior: bool = False
    """Adds each confusion's prior to its logit."""
    detection_weight: NonNegativeFloat = 0.0
    """The weight of a focal loss on error detection."""
    unrelated_penalty: NonNegativeFloat = 2.0
    """Subtracted from the logit of a replacement that neither sounds nor looks similar."""
    second_pass: bool = False
    """Runs the model again on the corrected sentence."""
    second_look: bool | Literal["words"] = False
    """Reranks candidate edits with a dictionary and a masked forward pass. `words` omits that pass."""
    ngrams: bool | None = None
    """`true` adds the corpus's n-gram counts to the bundle. It has no effect without `second_look`."""
    screening: Annotated[float, Field(gt=-9, le=-2.5)] | None = None
    """With `ngrams`, the encoder reads only around rare characters, and around replacements that the counts
    give at least this logit. A higher value is faster and misses more errors.
    """
    replace: Source | None = None
    """A source of house-style replacements, which are built into the bundle."""
    max_dev_false_alarms: Proportion = 1.0
    """The maximum false positive rate on each `dev` source's correct sentences."""
    max_false_alarms: Proportion = 0.05
    """The same on the corpus's held-out sentences."""
    choose_by: Literal["strict_f1", "f1"] = "strict_f1"
    """The metric that calibration maximises. `f1` doesn't count wrong edits to erroneous sentences as false
    positives.
    """
    threshold: Proportion | None = None
    """A fixed threshold, instead of calibrated ones."""

    @property
    def changes_length(self) -> bool:
        """Whether it learns to insert or delete characters."""
        return bool(self.missing_rate or self.extra_rate)

    @property
    def uses_ngrams(self) -> bool:
        return bool(self.ngrams and self.second_look)

    def get_split_settings(self) -> dict[str, Any]:
        # Training pairs whose sides differ in length are dropped unless `changes_length` is true.
        return {"changes_length": True} if self.changes_length and self.train else {}

    @property
    def edit_kinds(self) -> list[EditKind]:
        """The types of edit that it is trained to make."""
        rates: dict[EditKind, float] = {"replace": 1, "insert": self.missing_rate, "delete": self.extra_rate}
        return [kind for kind, rate in rates.items() if rate]


TASKS = [CorrectorTask]
