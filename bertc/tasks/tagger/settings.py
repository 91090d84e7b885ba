"""Settings of the tagger."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat

from bertc.settings.base import Count, Proportion
from bertc.settings.data import Source
from bertc.settings.task import TextStudent

Head = Literal["words", "pos", "entities"]


class TaggedSource(Source):
    model_config = ConfigDict(from_attributes=True)

    heads: Annotated[list[Head], Field(min_length=1)] | None = None
    """The heads that it trains or scores. Unset, all that it has labels for."""
    own_tags: bool | None = None
    """`true` keeps its part-of-speech tags, and `false` reads them as PFR's. Unset, this is detected."""
    rename: dict[str, str] | None = None
    """New names for entity types, such as `{PER: Nh}`."""


class TaggedTest(TaggedSource):
    published_protocol: bool = False
    """Also scores as the published BERTc did: 2,000 lines of up to 254 characters, with adjacent entities
    merged.
    """


class TaggerTask(TextStudent):
    version = 2
    predictor = "Tagger"
    uses_terms = True
    best_by = ("cws_f1", "word_pos_f1", "ner_f1")
    small_backbone_defaults: ClassVar[dict[str, Any]] = {"optimizer": "muon", "rate": 3e-3, "head_rate": 5e-3}

    kind: Literal["tagger"] = "tagger"
    train: list[TaggedSource] = Field(min_length=1)
    dev: list[TaggedSource] = Field(default_factory=list)
    """Lines that are scored during training."""
    tests: dict[str, TaggedTest] = Field(default_factory=dict)
    epochs: PositiveFloat | None = None
    """Epochs over `train`, or over its least repeated source. Unset, 5, or enough for 200 steps."""
    batch_sentences: Count | None = None
    """Replaces `rows` with a batch of this many lines on average."""
    pos_weight: NonNegativeFloat = 2.0
    """The weight of the part-of-speech loss, relative to segmentation."""
    entity_weight: NonNegativeFloat = 0.5
    """The weight of the entity loss."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Dropout before the heads."""
    substitution: Proportion = 0.0
    """The fraction of longer words that each epoch replaces with others of the same labels."""


TASKS = [TaggerTask]
