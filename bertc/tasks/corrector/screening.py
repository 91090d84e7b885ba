"""Screening: skipping the encoder on text in which the n-gram counts find no plausible replacement."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bertc.ngrams.scorer import MIN_PROPOSAL_LOGIT, NgramScorer
from bertc.tasks.corrector.edits import Edit, Thresholds, select_confident_edits
from bertc.tasks.predict import HiddenStates, Runner
from bertc.text.tokenizer import EncodedTexts, Tokenizer
from bertc.text.windows import batch_sentences, split_sentences

MISS_RATE = 0.005
"""The maximum fraction of calibration's edited sentences that screening skips."""
MIN_SENTENCE_COUNT = 200
"""With fewer edited sentences that quantile is unreliable, and nothing is skipped."""
CONTEXT_TOKENS = 5
"""A span has this many tokens on each side of a flagged token."""
EDGE_TOKENS = 3
"""The tokens at a span's cut edge are only context, because a truncated word looks like an error."""


def iter_screened_states(
    runner: Runner, tokens: EncodedTexts, is_flagged: NDArray[np.bool_], uses_spans: bool
) -> HiddenStates:
    """Yield as `Runner.iter_hidden_states` does, for the sentences with a token that `is_flagged`.

    With `uses_spans`, only the spans around those tokens are encoded, each as a separate sequence.
    """
    sentence_indices = np.arange(len(tokens.bounds) - 1).repeat(np.diff(tokens.bounds))
    is_encoded = _dilate_mask(is_flagged, sentence_indices, CONTEXT_TOKENS if uses_spans else len(is_flagged))
    token_indices = np.flatnonzero(is_encoded)
    if not len(token_indices):
        return
    is_output = ~_dilate_mask(~is_encoded, sentence_indices, EDGE_TOKENS)[token_indices]
    starts = np.flatnonzero(np.diff(token_indices + sentence_indices[token_indices], prepend=-2) > 1)
    bounds = np.append(starts, len(token_indices))
    for indices, hidden in runner.iter_hidden_states(tokens.ids[token_indices], bounds):
        if len(rows := np.flatnonzero(is_output[indices])):
            yield token_indices[indices[rows]], hidden[runner.to_device(rows)]


def _dilate_mask(mask: NDArray[np.bool_], groups: NDArray[np.int64], radius: int) -> NDArray[np.bool_]:
    """Return whether each item is within `radius` of a true item of its group. `groups` is sorted."""
    coordinates = np.arange(len(mask)) + radius * groups
    centres = coordinates[mask]
    return centres.searchsorted(coordinates - radius) < centres.searchsorted(coordinates + radius, "right")


def choose_min_logit(
    scorer: NgramScorer, tokenizer: Tokenizer, edits: Mapping[str, list[Edit]], thresholds: Thresholds
) -> float | None:
    """Return the n-gram logit that flags a token, given each text's candidate `edits`, or None.

    It is lower for an encoder that finds errors which the counts miss.
    """
    sentences = []
    for text, candidates in edits.items():
        offsets = [edit.start for edit in select_confident_edits(candidates, thresholds)]
        spans = split_sentences(text) if offsets else []
        sentences += [text[start:end] for start, end in spans if any(start <= item < end for item in offsets)]
    if len(sentences) < MIN_SENTENCE_COUNT:
        return None
    logits: list[float] = []
    for batch in batch_sentences(sentences):
        tokens = tokenizer.encode(batch.sentences)
        logits += np.maximum.reduceat(scorer.score_tokens(tokens).best_logits, tokens.bounds[:-1]).tolist()
    # The encoder must score every proposal of the counts.
    return min(MIN_PROPOSAL_LOGIT, float(np.quantile(logits, MISS_RATE, method="lower")))
