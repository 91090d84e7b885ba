"""Tuning the corrector's confidence thresholds on text that it was not trained on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from bertc.bundles.bundle import copy_bundle, load_bundle
from bertc.errors import UserError
from bertc.metrics import compute_ratio
from bertc.model.arrays import to_numpy
from bertc.ngrams.network import DEFAULT_NETWORKS, NETWORKS_FILE
from bertc.ngrams.table import TABLE_FILE
from bertc.readers.pairs import Pair, read_pairs
from bertc.settings import Settings
from bertc.tasks.corrector.batches import CorrectorBatches
from bertc.tasks.corrector.data import check_held_out, read_data, read_replacements
from bertc.tasks.corrector.edits import Edit, Thresholds, apply_edits, is_correct_edit, select_confident_edits
from bertc.tasks.corrector.head import compute_confusion_biases
from bertc.tasks.corrector.predict import Corrector
from bertc.tasks.corrector.reranker import (
    NETWORK_WEIGHTS,
    PRETRAINED_REPLACEMENT_WEIGHTS,
    PRIOR_WEIGHTS,
    CandidateEdit,
    Reranker,
    rerank_candidates,
)
from bertc.tasks.corrector.score import classify_outcome, predict_in_batches, score_edits, score_pairs
from bertc.tasks.corrector.screening import choose_min_logit
from bertc.tasks.corrector.settings import CorrectorTask
from bertc.text.scripts import is_mostly_traditional

# Evenly spaced in logit space, from 0.1 to nearly 1.
THRESHOLDS = [*np.round(1 / (1 + np.exp(-np.arange(-2.2, 9, 0.1))), 5).tolist(), 1.0]

SEARCH_ROUND_COUNT = 2
MIN_ERROR_SENTENCES_FOR_CHECK = 50

EditsByText = Mapping[str, list[Edit]]
"""The candidate edits of each text, before thresholding."""


def calibrate(
    settings: Settings,
    name: str,
    model: Path,
    corpus: Path,
    tokens: Path,
    output_directory: Path,
    seen: frozenset[str] = frozenset(),
    splits: Path | None = None,
    ngrams: Path | None = None,
) -> None:
    """Copy the corrector at `model` to `output_directory`, with decoding settings and tuned thresholds.

    The contaminated texts in `seen` are excluded. With the table in `ngrams`, a baseline that doesn't use the
    encoder is tuned in the same way. Raise `UserError` if the corrector would never edit.
    """
    task = settings.tasks[name]
    assert isinstance(task, CorrectorTask)
    pairs = read_data(task, splits)
    data = check_held_out(task, pairs, corpus, seen, settings.corpus.shares)
    bundle = load_bundle(model, Corrector.kind, run=settings.run)
    info: dict[str, Any] = bundle.info | {
        "unrelated_penalty": task.unrelated_penalty,
        "second_pass": task.second_pass,
        "masked_reading": task.second_look is True,
        "traditional": is_mostly_traditional([*data.clean, *(pair.target_text for pair in data.dev)]),
    }
    if ngrams:
        info["counts_alone"] = {}
        bundle.attachments = {TABLE_FILE: ngrams / TABLE_FILE, NETWORKS_FILE: DEFAULT_NETWORKS}
        if task.screening is not None:
            info |= {"min_ngram_logit": task.screening, "screens_spans": True}
    get_batches = cache(partial(CorrectorBatches, settings, task, bundle.tokenizer, tokens, pairs.sources))
    extra_tensors = {}
    if task.second_look and not task.confusion_prior:
        probabilities = get_batches().misspeller.compute_probabilities(to_numpy(bundle.head["confusions"]))
        extra_tensors["confusion_evidence"] = compute_confusion_biases(probabilities)
        bundle.head |= extra_tensors
    dev_sides = [pair.source_text for pair in data.dev], [pair.target_text for pair in data.dev]
    source_texts, target_texts = (
        dev_sides if data.uses_dev_pairs else (get_batches().add_synthetic_errors(data.clean), data.clean)
    )
    min_thresholds = dict.fromkeys(
        task.edit_kinds, THRESHOLDS[0] if task.threshold is None else task.threshold
    )
    caps = [(data.clean, task.max_false_alarms), *_get_dev_false_positive_caps(task, data.dev)]
    capped_texts = chain.from_iterable(clean_texts for clean_texts, _ in caps)
    texts = list(
        dict.fromkeys(chain(source_texts, dev_sides[0], capped_texts, *data.evaluation_sentences.values()))
    )
    by_file = groupby(data.dev, lambda pair: pair.file)
    pair_sets = [[(pair.source_text, pair.target_text) for pair in file_pairs] for _, file_pairs in by_file]
    if not data.uses_dev_pairs:
        pair_sets = [list(zip(source_texts, target_texts, strict=True))]

    def tune_decoding(overrides: dict[str, Any]) -> tuple[dict[str, Any], EditsByText]:
        """Return `overrides` with the fitted reranker and thresholds, and the reranked edits of `texts`."""
        tuned_info: dict[str, Any] = (
            info | overrides | {"threshold": 1.0} | ({"judge": {}} if task.second_look else {})
        )
        corrector = Corrector(replace(bundle, info=tuned_info), settings.run)
        generate_candidates = partial(corrector.generate_candidates, thresholds=min_thresholds)
        candidates = dict(
            zip(texts, predict_in_batches(generate_candidates, texts, "Calibrating"), strict=True)
        )
        reranker = None
        if task.second_look:
            fixed_weights = NETWORK_WEIGHTS if ngrams else PRETRAINED_REPLACEMENT_WEIGHTS
            prior = NETWORK_WEIGHTS if ngrams else PRIOR_WEIGHTS
            reranker = Reranker.fit_candidates(_label_candidates(pair_sets, candidates), prior)
            if not (tuned_info["masked_reading"] or data.uses_dev_pairs):
                reranker = Reranker(reranker.weights | {"replace": fixed_weights})
            overrides = overrides | {"judge": reranker.weights}
        edits = {text: rerank_candidates(items, reranker) for text, items in candidates.items()}
        thresholds = (
            min_thresholds
            if task.threshold is not None
            else choose_thresholds(task, edits, source_texts, target_texts, caps)
        )
        if corrector.ngram_scorer and tuned_info.get("uses_encoder", True) and task.screening is None:
            min_logit = choose_min_logit(corrector.ngram_scorer, bundle.tokenizer, edits, thresholds)
            overrides = overrides | {"min_ngram_logit": min_logit}
        return overrides | {"threshold": thresholds.get("replace", 1.0), "thresholds": thresholds}, edits

    decoding, edits = tune_decoding({})
    thresholds = decoding["thresholds"]
    _check_makes_edits(task, thresholds, edits, source_texts, target_texts)

    metrics: dict[str, Any] = {"dev_rows_left_out_as_seen": len(pairs.dev) - len(data.dev)}
    if not data.uses_dev_pairs and task.threshold is None:
        metrics["synthetic_errors"] = _compute_scores(source_texts, target_texts, edits, thresholds)
    if data.dev:
        metrics["development_pairs"] = _compute_scores(*dev_sides, edits, thresholds)
    metrics["held_out_false_alarms"] = {
        source: {"rate": _compute_edit_rate(sentences, edits, thresholds), "sentences": len(sentences)}
        for source, sentences in data.evaluation_sentences.items()
    }
    if ngrams:
        info["counts_alone"], baseline_edits = tune_decoding({"uses_encoder": False, "masked_reading": False})
        if data.dev:
            metrics["development_pairs"]["counts_alone"] = _compute_scores(
                *dev_sides, baseline_edits, info["counts_alone"]["thresholds"]
            )
    info |= decoding
    if task.replace:
        info["replace"] = read_replacements(task.replace)
    info["training"] = info["training"] | metrics
    copy_bundle(
        model, output_directory, info=info, extra_tensors=extra_tensors, attachments=bundle.attachments
    )


def _get_dev_false_positive_caps(
    task: CorrectorTask, dev_pairs: Sequence[Pair]
) -> Iterator[tuple[list[str], float]]:
    """Yield the clean sentences of each capped `dev` source, with their maximum false positive rate.

    A source without a clean pair uses its target sentences. Pairs split off `train` count as one source.
    """
    groups = [(list(read_pairs(source)), source.max_false_alarms) for source in task.dev]
    # A file may have moved since the splits were written, so its path is not compared.
    get_pair_id = attrgetter("source_text", "target_text", "line")
    for source_pairs, source_cap in groups or [(list(dev_pairs), None)]:
        source_ids = set(map(get_pair_id, source_pairs))
        cap = task.max_dev_false_alarms if source_cap is None else source_cap
        pairs = [pair for pair in dev_pairs if get_pair_id(pair) in source_ids]
        clean_pairs = [pair for pair in pairs if pair.source_text == pair.target_text]
        if cap < 1:
            yield [pair.target_text for pair in clean_pairs or pairs], cap


def _label_candidates(
    pair_sets: Sequence[Sequence[tuple[str, str]]], candidates: Mapping[str, list[CandidateEdit]]
) -> Iterator[tuple[CandidateEdit, bool]]:
    """Yield each candidate edit and whether it is correct.

    Many sets do not annotate missing and extra characters. If any set does, insertions and deletions are
    taken from those sets only.
    """
    length_flags = [any(len(source) != len(target) for source, target in pairs) for pairs in pair_sets]
    for pairs, has_length_edits in zip(pair_sets, length_flags, strict=True):
        for source, target in pairs:
            for candidate in candidates[source]:
                if has_length_edits or candidate.edit.kind == "replace" or not any(length_flags):
                    yield candidate, is_correct_edit(candidate.edit, source, target)


def choose_thresholds(
    task: CorrectorTask,
    edits: EditsByText,
    source_texts: Sequence[str],
    target_texts: Sequence[str],
    caps: Sequence[tuple[Sequence[str], float]],
) -> Thresholds:
    """Return the thresholds with the highest F1 on the pairs, subject to the false positive `caps`.

    Each cap is a list of clean sentences and the maximum fraction that may change. Coordinate ascent over
    edit kinds starts from the best common threshold. A kind that does not improve F1 is disabled.
    """
    error_sentence_count = sum(map(str.__ne__, source_texts, target_texts))
    pairs = [
        (source, target) for source, target in zip(source_texts, target_texts, strict=True) if edits[source]
    ]

    def compute_f1(thresholds: Thresholds) -> float:
        if any(_compute_edit_rate(clean, edits, thresholds) > cap for clean, cap in caps):
            return -1.0
        counts = Counter(
            classify_outcome(
                source, target, apply_edits(source, select_confident_edits(edits[source], thresholds))
            )
            for source, target in pairs
        )
        wrong_edit_count = counts["wrong_edit"] if task.choose_by == "strict_f1" else 0
        return float(
            compute_ratio(
                2 * counts["hit"],
                counts["hit"] + counts["false_alarm"] + wrong_edit_count + error_sentence_count,
            )
        )

    # On a tie, `max` returns the first: no edits, or else the highest threshold.
    best = max([{}, *(dict.fromkeys(task.edit_kinds, value) for value in THRESHOLDS[::-1])], key=compute_f1)
    for kind in task.edit_kinds[::-1] * SEARCH_ROUND_COUNT if len(task.edit_kinds) > 1 else ():
        other_thresholds = {other: value for other, value in best.items() if other != kind}
        best = max(
            [other_thresholds, *({**other_thresholds, kind: value} for value in THRESHOLDS[::-1])],
            key=compute_f1,
        )
    return best


def _compute_edit_rate(texts: Sequence[str], edits: EditsByText, thresholds: Thresholds) -> float:
    """Return the fraction of `texts` that would be edited. Texts assumed clean may contain real errors."""
    changed_count = sum(
        any(edit.confidence >= thresholds.get(edit.kind, 2) for edit in edits[text]) for text in texts
    )
    return float(compute_ratio(changed_count, len(texts)))


def _compute_scores(
    source_texts: Sequence[str], target_texts: Sequence[str], edits: EditsByText, thresholds: Thresholds
) -> dict[str, Any]:
    applied_edits = [select_confident_edits(edits[text], thresholds) for text in source_texts]
    outputs = list(map(apply_edits, source_texts, applied_edits))
    sentence_scores = score_pairs(source_texts, target_texts, outputs, interval=False)
    return sentence_scores | score_edits(source_texts, target_texts, applied_edits)


def _check_makes_edits(
    task: CorrectorTask,
    thresholds: Thresholds,
    edits: EditsByText,
    source_texts: Sequence[str],
    target_texts: Sequence[str],
) -> None:
    """Raise `UserError` if the corrector would make no edit at `thresholds`."""
    if not thresholds:
        raise UserError(
            f"Calibration failed: F1 is 0 on {len(source_texts):,} development sentences at every threshold "
            f"within max_false_alarms ({task.max_false_alarms:g}) and max_dev_false_alarms "
            f"({task.max_dev_false_alarms:g}), so the corrector is not exported. Increase `tokens` or "
            "those limits, add more text, or use a better backbone."
        )
    error_sentence_count = sum(map(str.__ne__, source_texts, target_texts))
    if error_sentence_count >= MIN_ERROR_SENTENCES_FOR_CHECK and not _compute_edit_rate(
        source_texts, edits, thresholds
    ):
        raise UserError(
            f"At a `threshold` of {task.threshold:g} the corrector edits none of its {len(source_texts):,} "
            "development sentences, so it is not exported. Lower the threshold, or remove it to have one "
            "chosen."
        )
