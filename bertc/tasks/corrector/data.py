"""Splitting real spelling pairs and held-out sentences into training, calibration and evaluation data."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from pathlib import Path
from typing import Any

from bertc.corpus.overlap import OverlapIndex, find_contaminated_texts
from bertc.corpus.shards import read_held_out_documents
from bertc.errors import UserError
from bertc.readers.pairs import Pair, describe_pairs, read_pairs
from bertc.readers.replacements import describe_replacements, read_replacements
from bertc.settings import Source
from bertc.tasks.corrector.edits import compute_edits
from bertc.tasks.corrector.settings import CorrectorTask
from bertc.tasks.data import Comparison, Splits, build_splits
from bertc.tasks.split_files import load_metadata, load_splits
from bertc.text.han import compute_han_mask, is_han, normalize_for_matching, to_code_points
from bertc.text.windows import split_sentences

logger = logging.getLogger(__name__)

MAX_LISTED_LINES = 10
TRAIN_OVERLAP_REASON = "overlaps a test or development set"
DEV_OVERLAP_REASON = "overlaps a test, so calibration excludes it"

MIN_HAN_CHARACTERS = 6
MAX_SENTENCES_PER_SOURCE = 1_500
MIN_FULL_SHARE = 0.05
"""A source with a smaller `share` has proportionally fewer held-out sentences."""
MIN_CALIBRATION_PAIRS = 100
MIN_CLEAN_SENTENCES = 20

# Sources and targets are all compared with each other: a row may have a test sentence as its target.
PAIRS = Comparison[Pair](
    key=lambda pair: normalize_for_matching(pair.target_text),
    texts=lambda pair: (pair.source_text, pair.target_text),
    group=lambda pair: pair.target_text,
)

SentencesBySource = dict[str, list[str]]
"""Sentences by the name of their corpus source."""


@dataclass(frozen=True)
class PairSplits(Splits[Pair]):
    unusable: Mapping[str, list[Pair]]
    """Training pairs that are unusable, by reason."""

    def get_counts(self) -> dict[str, Any]:
        reasons = Counter({reason: len(pairs) for reason, pairs in self.unusable.items()})
        return {
            "pairs": len(self.train),
            "pairs_left_out": dict(reasons + Counter({TRAIN_OVERLAP_REASON: len(self.excluded_train)})),
            "dev_examples_overlapping_tests": len(self.excluded_dev),
        }

    def get_metadata(self) -> dict[str, Any]:
        return {"unusable": self.unusable}

    def log_excluded_pairs(self) -> None:
        """Log the line numbers of the excluded pairs, by file and reason."""
        line_numbers: dict[tuple[str, Path], list[int]] = defaultdict(list)
        for reason, pairs in {
            **self.unusable,
            TRAIN_OVERLAP_REASON: self.excluded_train,
            DEV_OVERLAP_REASON: self.excluded_dev,
        }.items():
            for pair in pairs:
                line_numbers[reason, pair.file].append(pair.line)
        for (reason, file), lines in line_numbers.items():
            listed_lines = ", ".join(map(str, lines[:MAX_LISTED_LINES])) + (
                ", ..." if len(lines) > MAX_LISTED_LINES else ""
            )
            logger.warning(
                "%s: left out %d of its pairs (%s), at lines %s", file, len(lines), reason, listed_lines
            )


def read_data(task: CorrectorTask, splits: Path | None = None) -> PairSplits:
    """Return the task's disjoint splits, loaded from the `splits` stage's output if `splits` is given."""
    if splits:
        unusable = load_metadata(splits, "unusable", dict[str, list[Pair]])
        return PairSplits(**vars(load_splits(splits, Pair, PAIRS)), unusable=unusable)
    usable, unusable = _partition_pairs(map(read_pairs, task.train), task.changes_length)
    dev = [pair for source in task.dev for pair in read_pairs(source)]
    tests = {name: list(read_pairs(source)) for name, source in task.tests.items()}
    data = build_splits(task, usable, dev, tests, PAIRS, [not task.dev] * len(usable))
    for source, pairs in zip(task.train, data.sources, strict=True):
        if not pairs:
            raise UserError(
                f"{source.display_name} has no pair that can be trained on. "
                "Fix it, or remove it from `train`."
            )
    return PairSplits(**vars(data), unusable=unusable)


def _partition_pairs(
    sources: Iterable[Iterable[Pair]], allow_length_change: bool
) -> tuple[list[list[Pair]], dict[str, list[Pair]]]:
    """Return the usable pairs of each source, and the unusable pairs by reason."""
    previous_pairs: set[tuple[str, str]] = set()
    usable: list[list[Pair]] = []
    unusable: dict[str, list[Pair]] = defaultdict(list)
    for pairs in sources:
        usable.append([])
        for pair in pairs:
            reason = _get_exclusion_reason(pair, allow_length_change) or (
                "repeated" if (pair.source_text, pair.target_text) in previous_pairs else None
            )
            (unusable[reason] if reason else usable[-1]).append(pair)
            previous_pairs.add((pair.source_text, pair.target_text))
    return usable, unusable


def _get_exclusion_reason(pair: Pair, allow_length_change: bool) -> str | None:
    if len(pair.source_text) != len(pair.target_text) and not allow_length_change:
        return "sides differ in length"
    if not all(
        map(
            is_han,
            "".join(edit.wrong + edit.right for edit in compute_edits(pair.source_text, pair.target_text)),
        )
    ):
        return "changes a character that is not Han"
    return None


def split_held_out_sentences(
    documents: Mapping[str, Sequence[str]], shares: Sequence[float | None] = ()
) -> tuple[SentencesBySource, SentencesBySource]:
    """Return each source's Chinese sentences in two halves, for calibration and for evaluation."""
    halves: tuple[SentencesBySource, SentencesBySource] = {}, {}
    for (source, texts), share in zip(documents.items(), chain(shares, repeat(None)), strict=False):
        max_count = math.ceil(MAX_SENTENCES_PER_SOURCE * min(1, (share or 1) / MIN_FULL_SHARE))
        for offset, half in enumerate(halves):
            sentences = [text[start:end] for text in texts[offset::2] for start, end in split_sentences(text)]
            chinese_sentences = [
                text
                for text in sentences
                if compute_han_mask(to_code_points(text)).sum() >= MIN_HAN_CHARACTERS
            ]
            if chinese_sentences:
                half[source] = chinese_sentences[:: -(-len(chinese_sentences) // max_count)]
    return halves


def load_uncontaminated_halves(
    data: PairSplits, corpus: Path, contaminated_texts: frozenset[str], shares: Sequence[float | None] = ()
) -> list[SentencesBySource]:
    """Return the corpus's two held-out halves, without sentences that overlap training data or a test."""
    halves = split_held_out_sentences(read_held_out_documents(corpus), shares)
    sentences = [text for half in halves for texts in half.values() for text in texts]
    test_overlap = OverlapIndex(text for pair in chain(*data.tests.values()) for text in PAIRS.texts(pair))
    train_texts = (text for pair in data.train for text in PAIRS.texts(pair))
    excluded = contaminated_texts.union(
        compress(
            sentences,
            test_overlap.find_overlapping_texts(sentences) | find_contaminated_texts(sentences, train_texts),
        )
    )
    return [
        {
            source: retained
            for source, texts in half.items()
            if (retained := [text for text in texts if text not in excluded])
        }
        for half in halves
    ]


@dataclass(frozen=True)
class CalibrationData:
    dev: list[Pair]
    uses_dev_pairs: bool
    """Whether the threshold is tuned on `dev`. Otherwise it is tuned on `clean` with synthetic errors."""
    clean: list[str]
    """The sentences on which the false positive rate is capped."""
    evaluation_sentences: SentencesBySource


def check_held_out(
    task: CorrectorTask,
    data: PairSplits,
    corpus: Path,
    contaminated_texts: frozenset[str],
    shares: Sequence[float | None] = (),
) -> CalibrationData:
    """Return the calibration and evaluation data. Raise `UserError` if the former is too small."""
    calibration_sentences, evaluation_sentences = load_uncontaminated_halves(
        data, corpus, contaminated_texts, shares
    )
    dev = PAIRS.filter_uncontaminated(data.dev, contaminated_texts)
    has_enough_pairs = bool(task.dev) or len(dev) >= MIN_CALIBRATION_PAIRS
    uses_dev_pairs = has_enough_pairs and any(pair.source_text != pair.target_text for pair in dev)
    clean = list(chain.from_iterable(calibration_sentences.values()))
    if len(clean) < MIN_CLEAN_SENTENCES:
        clean = list(dict.fromkeys([*clean, *(pair.target_text for pair in dev)]))
    if task.threshold is None and len(clean) < MIN_CLEAN_SENTENCES:
        raise UserError(
            f"The corrector can't be calibrated: that takes {MIN_CLEAN_SENTENCES} Chinese sentences which "
            f"it is not trained on, and the corpus's held-out part and `dev` have {len(clean)}. Add more "
            "text, or more varied text, to corpus.sources, or give the task `dev` pairs or a `threshold`."
        )
    return CalibrationData(dev, uses_dev_pairs, clean, evaluation_sentences)


def check(task: CorrectorTask) -> None:
    """Read every source, log the excluded pairs, and validate the threshold settings."""
    for source in (*task.train, *task.dev, *task.tests.values()):
        describe_pairs(source)
    data = read_data(task)
    data.log_excluded_pairs()
    if task.replace:
        describe_replacements(task.replace)
        read_replacements(task.replace)
    if task.threshold == 1:
        raise UserError("With a `threshold` of 1 the corrector would never edit. Lower it, or remove it.")
    if task.threshold is None and task.dev and all(pair.source_text == pair.target_text for pair in data.dev):
        raise UserError(
            f"No threshold can be chosen on {task.dev[0].display_name} and the rest of `dev`, where no "
            "pair has an error. Add pairs with errors, or remove `dev`."
        )


def texts(task: CorrectorTask, source: Source) -> Iterator[str]:
    """Yield both sides of each pair in `source`."""
    return (side for pair in read_pairs(source) for side in (pair.source_text, pair.target_text))


def training_texts(task: CorrectorTask, splits: Path | None = None) -> list[str]:
    """Return the distinct target sentences of the retained training pairs."""
    return list(dict.fromkeys(pair.target_text for pair in read_data(task, splits).train))
