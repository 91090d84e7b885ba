"""Decoding: from sentences to the model's candidate edits and their probabilities."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertc.bundles.bundle import Bundle
from bertc.model.arrays import Array, log_softmax, select_top_k, to_numpy
from bertc.tasks.corrector.confusions import (
    AFTER,
    BEFORE,
    EMPTY,
    EXTRA,
    OUTPUTS,
    SWAPPED,
    build_confusion_table,
    compute_copy_bias,
)
from bertc.tasks.corrector.edits import Alternative, Edit
from bertc.tasks.corrector.length_edits import LengthEditDecoder
from bertc.tasks.predict import HiddenStates, Runner
from bertc.text.tokenizer import EncodedTexts
from bertc.text.windows import batch_by_characters

TOP_K = 4
"""The number of characters predicted for a token: the best one and its alternatives."""
MIN_ALTERNATIVE_PROBABILITY = 0.001
# Far larger than a logit's bf16 or int8 rounding error, so the prefilter never changes a result.
PREFILTER_MARGIN = 1.0
# It is independent of the caller's threshold, so that raising that threshold only removes edits.
SECOND_PASS_THRESHOLD = 0.5
MASK_CONTEXT = 12
MAX_LOGIT_ROWS = 256
"""The maximum number of tokens whose full-vocabulary logits are computed at once."""
UNKNOWN_LOG_PROBABILITY = -12.0
SKIPPED_LOGIT = -30.0
"""The edit head's outputs for a token that the encoder skipped."""

ForwardPass = Callable[..., NDArray]
"""Maps token ids, sentence bounds, a threshold, and optional query ids and hidden states to a row per token.

A row has TOP_K pairs of a replacement id and its probability, most probable first, then the head's outputs,
and last the probability of its query id. A token without a query has the query id -1.
"""


class MaskedPrediction(NamedTuple):
    """The model's prediction for an edit's span when one mask replaces the span."""

    wrong: float
    right: float
    """Log-probabilities of the two sides: 0 if empty, UNKNOWN_LOG_PROBABILITY if out of vocabulary."""
    empty: float
    """The logit that the mask has no target character."""
    choices: list[Alternative]


class Decoder:
    """Runs a corrector's model and decodes its outputs. It is thread-safe."""

    def __init__(self, bundle: Bundle, runner: Runner) -> None:
        self.tokenizer, self.runner = bundle.tokenizer, runner
        han_ids, vocabulary_size = self.tokenizer.han_ids, self.tokenizer.size
        self.logits, self.han_logits = runner.build_tied_head(), runner.build_han_head()
        self.edit_head = runner.build_head(["edits.inner"], ["edits.outer"])
        self.han_ids = {self.tokenizer.id_to_token[id_]: id_ for id_ in han_ids.tolist()}
        self.is_han, self.han_ranks = np.zeros(vocabulary_size, bool), np.zeros(vocabulary_size, np.int64)
        """`han_ranks` maps a token id to its index in `han_logits` and in the confusion table."""
        self.is_han[han_ids], self.han_ranks[han_ids] = True, np.arange(len(han_ids))
        pairs = to_numpy(bundle.head.get("confusions", np.zeros((0, 2), np.int64)))
        prior = to_numpy(bundle.head["confusion_bonuses"]) if "confusion_bonuses" in bundle.head else None
        self.has_prior = prior is not None
        confusable, self.logit_biases = build_confusion_table(
            len(han_ids), self.han_ranks[pairs], prior, bundle.info["unrelated_penalty"]
        )
        self._confusable_ranks, self._device_logit_biases = (
            runner.to_device(confusable),
            runner.to_device(self.logit_biases),
        )
        # `confusion_evidence` is added to no logit: it is only a feature of the reranker.
        evidence = bundle.head.get("confusion_evidence")
        weights = (0 if prior is None else prior) + bundle.info["unrelated_penalty"]
        weights = np.broadcast_to(weights, len(pairs)) if evidence is None else to_numpy(evidence)
        order = pairs[:, 0].argsort(kind="stable")
        self.confusions = pairs[order, 0], pairs[order, 1], weights[order]
        """The source id, target id and weight of each confusion, sorted by source."""
        self._han_ids = runner.to_device(han_ids)
        self.get_confusions = lru_cache(maxsize=1 << 13)(self._lookup_confusions)
        self.changes_length: bool = bundle.info.get("changes_length", False)
        self.forward_pass: ForwardPass = (
            partial(run_two_passes, self._run_forward_pass)
            if bundle.info.get("second_pass")
            else self._run_forward_pass
        )

    def propose_edits(
        self,
        sentences: Sequence[str],
        tokens: EncodedTexts,
        threshold: float,
        query_ids: NDArray[np.integer],
        hidden_states: HiddenStates | None = None,
    ) -> list[tuple[int, Edit]]:
        """Return candidate edits of `sentences`, each with its sentence index. They may overlap.

        Replacements must reach `threshold` or be in the [tokens] `query_ids`, and other edits must reach
        CANDIDATE_THRESHOLD. An insertion has no character yet: `predict_masked` supplies it.
        `hidden_states` replaces the encoder's first pass. It may omit sentences that have no query.
        """
        if not len(tokens.ids):
            return []
        bounds = tokens.bounds[np.diff(tokens.bounds, prepend=-1) > 0]
        rows = self.forward_pass(tokens.ids, bounds, threshold, query_ids, hidden_states)
        sentence_indices, is_han = (
            np.arange(len(sentences)).repeat(np.diff(tokens.bounds)),
            self.is_han[tokens.ids],
        )
        # In fp32, a threshold just above a probability would round down to it.
        token_indices = np.flatnonzero((rows[:, 1].astype(np.float64) >= threshold) | (query_ids >= 0))
        candidates = []
        for sentence_index, start, query_id, row in zip(
            sentence_indices[token_indices].tolist(),
            tokens.starts[token_indices].tolist(),
            query_ids[token_indices].tolist(),
            rows[token_indices].tolist(),
            strict=True,
        ):
            alternatives = self._parse_alternatives(row)
            choices = alternatives[:1] if row[1] >= threshold else []
            if query_id >= 0 and not (choices and row[0] == query_id):
                choices.append(Alternative(self.tokenizer.id_to_token[query_id], row[-1]))
            for choice in choices:
                others = [other for other in alternatives if other.right != choice.right][: TOP_K - 1]
                edit = Edit(start, start + 1, sentences[sentence_index][start], *choice, others)
                candidates.append((sentence_index, edit))
        if self.changes_length:
            length_decoder = LengthEditDecoder(sentences, sentence_indices, tokens.starts, is_han)
            head_outputs = rows[:, 2 * TOP_K :].astype(np.float64)
            odds = np.exp(head_outputs[:, EXTRA : SWAPPED + 1])
            extra, swapped = (odds / (1 + odds.sum(1, keepdims=True))).T
            candidates += [*length_decoder.decode_deletions(extra), *length_decoder.decode_swaps(swapped)]
            candidates += length_decoder.decode_insertions(head_outputs[:, BEFORE], head_outputs[:, AFTER])
        return candidates

    def list_query_edits(
        self, sentences: Sequence[str], tokens: EncodedTexts, query_ids: NDArray[np.integer]
    ) -> list[tuple[int, Edit]]:
        """Return the edits of the [tokens] `query_ids` at a probability of 0.5, without running the model."""
        indices = np.flatnonzero(query_ids >= 0)
        columns = tokens.bounds.searchsorted(indices, "right") - 1, tokens.starts[indices], query_ids[indices]
        return [
            (index, Edit(start, start + 1, sentences[index][start], self.tokenizer.id_to_token[id_], 0.5))
            for index, start, id_ in np.stack(columns, 1).tolist()
        ]

    def _lookup_confusions(self, source_character: str) -> dict[str, float]:
        """Return the known target characters for `source_character`, each with its logit bias."""
        if source_character not in self.han_ids:
            return {}
        source_ids, *target_columns = self.confusions
        row_range = slice(
            *source_ids.searchsorted(np.array([0, 1], source_ids.dtype) + self.han_ids[source_character])
        )
        target_ids, logit_biases = (column[row_range].tolist() for column in target_columns)
        confusions = zip(map(self.tokenizer.id_to_token.__getitem__, target_ids), logit_biases, strict=True)
        return {target: logit_bias for target, logit_bias in confusions if target != source_character}

    def predict_masked(self, sentence_edits: Sequence[tuple[str, Edit]]) -> list[MaskedPrediction]:
        """Return the model's prediction for each edit, with a mask over its span in the local context."""
        predictions = []
        for start in range(0, len(sentence_edits), MAX_LOGIT_ROWS):
            predictions += self._predict_masked_batch(sentence_edits[start : start + MAX_LOGIT_ROWS])
        return predictions

    def _predict_masked_batch(self, sentence_edits: Sequence[tuple[str, Edit]]) -> list[MaskedPrediction]:
        tokens = self.tokenizer.encode(
            [
                side
                for text, edit in sentence_edits
                for side in (
                    text[max(0, edit.start - MASK_CONTEXT) : edit.start],
                    text[edit.end : edit.end + MASK_CONTEXT],
                )
            ]
        )
        mask_counts, mask_offsets = np.arange(len(sentence_edits) + 1), tokens.bounds[1::2]
        ids = np.insert(tokens.ids, mask_offsets, self.tokenizer.mask_id)
        hidden = self.runner.apply(ids, tokens.bounds[::2] + mask_counts)
        hidden = hidden[self.runner.to_device(mask_offsets + mask_counts[:-1])]
        log_probabilities = log_softmax(self.logits(hidden))
        side_ids = np.array(
            [[self.han_ids.get(side, -1) for side in (edit.wrong, edit.right)] for _, edit in sentence_edits]
        )
        side_scores = to_numpy(
            log_probabilities[
                self._make_row_indices(log_probabilities), self.runner.to_device(side_ids.clip(0))
            ]
        )
        side_scores = np.where(side_ids >= 0, side_scores, UNKNOWN_LOG_PROBABILITY)
        empty_logits = (
            to_numpy(self._apply_edit_head(hidden))[:, EMPTY].tolist()
            if self.changes_length
            else [0.0] * len(sentence_edits)
        )
        return [
            MaskedPrediction(
                wrong * bool(edit.wrong), right * bool(edit.right), empty_logit, self._parse_alternatives(row)
            )
            for (_, edit), (wrong, right), empty_logit, row in zip(
                sentence_edits,
                side_scores.tolist(),
                empty_logits,
                self._select_top_han(log_probabilities).tolist(),
                strict=True,
            )
        ]

    def _run_forward_pass(
        self,
        ids: NDArray[np.integer],
        bounds: NDArray[np.integer],
        threshold: float,
        query_ids: NDArray[np.integer] | None = None,
        hidden_states: HiddenStates | None = None,
    ) -> NDArray:
        """A `ForwardPass`. Probabilities are -1 for a token that has no query and can't reach `threshold`."""
        rows = np.full((len(ids), 2 * TOP_K + len(OUTPUTS) + 1), -1, np.float32)
        head_outputs = rows[:, 2 * TOP_K : -1]
        head_outputs[:] = SKIPPED_LOGIT
        queries = np.full(len(ids), -1) if query_ids is None else query_ids
        odds = min(threshold, 0.99) / (1 - min(threshold, 0.99))
        min_margin = math.log(odds) - PREFILTER_MARGIN if odds else -math.inf

        def prefilter_tokens() -> HiddenStates:
            """Yield the indices and hidden states of tokens whose replacement may reach the threshold.

            A two-class softmax against the source character is an upper bound on a replacement's probability.
            That avoids the fp32 softmax over the vocabulary for nearly every token.
            """
            for tokens, hidden in hidden_states or self.runner.iter_hidden_states(ids, bounds):
                margins = self._estimate_logit_margins(hidden, self.han_ranks[ids[tokens]])
                if self.edit_head:
                    head_outputs[tokens] = to_numpy(self._apply_edit_head(hidden))
                margins = to_numpy(margins) - self._compute_copy_biases(ids[tokens], head_outputs[tokens])
                is_selected = (margins >= min_margin) & self.is_han[ids[tokens]] | (queries[tokens] >= 0)
                if len(indices := np.flatnonzero(is_selected)):
                    yield tokens[indices], hidden[self.runner.to_device(indices)]

        for group in batch_by_characters(prefilter_tokens(), MAX_LOGIT_ROWS, lambda part: len(part[0])):
            token_groups, states = zip(*group, strict=True)
            tokens = np.concatenate(token_groups)
            rows[tokens, : 2 * TOP_K], rows[tokens, -1] = self._predict_replacements(
                self.runner.xp.concat(states), ids[tokens], queries[tokens], head_outputs[tokens]
            )
        return rows

    def _estimate_logit_margins(self, hidden: Array, han_ranks: NDArray[np.int64]) -> Array:
        """Return the approximate [tokens] margin of the best other biased Han logit over the source's."""
        xp, logits = self.runner.xp, self.han_logits(hidden)
        row_indices, columns = self._make_row_indices(logits), self.runner.to_device(han_ranks[:, None])
        source_logits = logits[row_indices, columns][:, 0]
        logits[row_indices, columns] = -math.inf
        best = xp.amax(logits, 1)
        if not self.has_prior:  # Only the source character has a bias.
            return best + self._device_logit_biases[:1, 0] - source_logits
        confusable = (
            logits[row_indices, self._confusable_ranks[columns[:, 0]]]
            + self._device_logit_biases[columns[:, 0]]
        )
        return xp.maximum(best, xp.amax(confusable, 1)) - source_logits

    def _predict_replacements(
        self, hidden: Array, ids: NDArray[np.integer], query_ids: NDArray[np.integer], head_outputs: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Return [tokens, 2 * TOP_K] replacements and the [tokens] probabilities of `query_ids`.

        Both are from the full softmax with the confusion biases.
        """
        logits, han_ranks = self.logits(hidden), self.runner.to_device(self.han_ranks[ids])
        row_indices, confusable = (
            self._make_row_indices(logits),
            self._han_ids[self._confusable_ranks[han_ranks]],
        )
        logits[row_indices, confusable[:, 1:]] += self._device_logit_biases[han_ranks, 1:]
        logits[row_indices, confusable[:, :1]] += self.runner.to_device(
            self._compute_copy_biases(ids, head_outputs)[:, None]
        )
        log_probabilities = log_softmax(logits)
        log_probabilities[row_indices, confusable[:, :1]] = -math.inf
        query_columns = self.runner.to_device(query_ids.clip(0)[:, None])
        query_probabilities = np.exp(to_numpy(log_probabilities[row_indices, query_columns]))
        top_k = self._select_top_han(log_probabilities)
        if self.changes_length:
            # The logits are trained only on tokens that are neither extra nor swapped.
            divisors = 1 + np.exp(head_outputs[:, EXTRA : SWAPPED + 1]).sum(1, keepdims=True)
            top_k[:, 1::2] /= divisors
            query_probabilities /= divisors
        return top_k, query_probabilities[:, 0]

    def _compute_copy_biases(self, ids: NDArray[np.integer], head_outputs: NDArray) -> NDArray[np.float32]:
        """Return the [tokens] logit biases of the source characters."""
        return self.logit_biases[self.han_ranks[ids], 0] + (
            compute_copy_bias(head_outputs) if self.has_prior else 0
        )

    def _apply_edit_head(self, hidden: Array) -> Array:
        assert self.edit_head
        return self.edit_head(hidden)

    def _make_row_indices(self, rows: Array) -> Array:
        return self.runner.xp.arange(len(rows), device=rows.device)[:, None]

    def _select_top_han(self, log_probabilities: Array) -> NDArray[np.float32]:
        """Return [tokens, 2 * TOP_K] Han ids and probabilities, from [tokens, vocabulary] input."""
        best, han_ranks = select_top_k(log_probabilities[:, self._han_ids], TOP_K)
        pairs = np.stack([self.tokenizer.han_ids[han_ranks], np.exp(best)], 2, dtype=np.float32)
        return pairs.reshape(len(pairs), -1)

    def _parse_alternatives(self, row: list[float]) -> list[Alternative]:
        alternatives = [
            Alternative(self.tokenizer.id_to_token[int(row[2 * rank])], row[2 * rank + 1])
            for rank in range(TOP_K)
        ]
        return alternatives[:1] + [
            alternative
            for alternative in alternatives[1:]
            if alternative.confidence >= MIN_ALTERNATIVE_PROBABILITY
        ]


def run_two_passes(
    forward_pass: ForwardPass,
    ids: NDArray[np.integer],
    bounds: NDArray[np.integer],
    threshold: float,
    *first_pass_arguments: Any,
) -> NDArray:
    """Run `forward_pass` again with the probable errors corrected, because one error can hide another.

    Return rows as `ForwardPass` does. Second-pass probabilities are capped by the sentence's first-pass
    maximum, so the second pass never flags a sentence that the first accepted.
    """
    first_rows = forward_pass(ids, bounds, min(threshold, SECOND_PASS_THRESHOLD), *first_pass_arguments)
    sizes, max_probabilities = np.diff(bounds), np.maximum.reduceat(first_rows[:, 1], bounds[:-1])
    needs_rerun = max_probabilities.astype(np.float64) >= max(threshold, SECOND_PASS_THRESHOLD)
    if not needs_rerun.any():
        return first_rows
    tokens = np.flatnonzero(needs_rerun.repeat(sizes))
    is_corrected = first_rows[tokens, 1] >= SECOND_PASS_THRESHOLD
    input_ids = np.where(is_corrected, first_rows[tokens, 0].astype(np.int64), ids[tokens])
    second_rows = forward_pass(input_ids, np.append(0, sizes[needs_rerun].cumsum()), threshold)[
        :, : 2 * TOP_K
    ]
    second_rows[:, 1::2] = np.minimum(
        second_rows[:, 1::2], max_probabilities[needs_rerun].repeat(sizes[needs_rerun])[:, None]
    )
    rows = first_rows.copy()
    rows[tokens[~is_corrected], : 2 * TOP_K] = second_rows[~is_corrected]
    return rows
