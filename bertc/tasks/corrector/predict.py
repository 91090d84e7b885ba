"""`Corrector`, the spelling corrector's public class. Evaluation uses it too."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import TypedDict, Unpack, overload

import numpy as np

from bertc.bundles.bundle import Bundle, Card
from bertc.errors import UserError
from bertc.ngrams.scorer import NgramScorer
from bertc.settings import Run
from bertc.tasks.corrector.decode import Decoder
from bertc.tasks.corrector.edits import (
    KINDS,
    Alternative,
    Edit,
    Thresholds,
    apply_edits,
    select_confident_edits,
)
from bertc.tasks.corrector.fuzzy_matching import TERM_THRESHOLD, FuzzyTermMatcher
from bertc.tasks.corrector.length_edits import CANDIDATE_THRESHOLD
from bertc.tasks.corrector.normalization import NormalizedText
from bertc.tasks.corrector.reranker import (
    CandidateEdit,
    Reranker,
    add_network_logits,
    extract_features,
    rerank_candidates,
)
from bertc.tasks.corrector.screening import iter_screened_states
from bertc.tasks.corrector.terms import Replacements, apply_user_rules, get_matcher, to_word_set
from bertc.tasks.corrector.traditional import may_simplify
from bertc.tasks.predict import Predictor, to_text_list
from bertc.text.scripts import detect_script
from bertc.text.windows import batch_sentences


class Options(TypedDict, total=False):
    """The keyword arguments of `Corrector.check`."""

    protect: Iterable[str]
    replace: Mapping[str, str] | None
    terms: Iterable[str]
    kinds: Iterable[str] | None


def _validate_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold is a probability, from 0 to 1, not {threshold}.")


class Corrector(Predictor):
    """Replaces, inserts and deletes Han characters. Each sentence is checked independently."""

    kind = "corrector"
    card = Card(
        "Chinese spelling corrector",
        "text-generation",
        "from bertc import Corrector\n\n"
        "corrector = Corrector.from_pretrained(model)\n"
        'print(corrector.correct("他平时喜欢锻练身体。"))\n'
        'print(corrector.check("他平时喜欢锻练身体。"))  # each edit, with its offsets and confidence',
        [
            "It replaces Han characters and, if it has thresholds for that, inserts and deletes them. "
            "It can't correct grammar or punctuation.",
            "It misses errors and changes correct text, most of all names and the terms of other fields. "
            "Review its edits.",
        ],
        {
            "f1": "F1",
            "precision": "Precision",
            "recall": "Recall",
            "false_alarm_rate": "Share of clean sentences changed",
            "synthetic_error_recall": "Recall of synthetic errors",
            "held_out_false_alarm_rate": "Share of held-out sentences changed",
        },
    )

    def __init__(self, bundle: Bundle, run: Run | None = None) -> None:
        super().__init__(bundle, run)
        if "threshold" not in bundle.info:
            raise UserError(
                "This corrector is trained but has no threshold yet. Use its copy in results/bundles."
            )
        self._threshold: float = bundle.info["threshold"]
        self._term_threshold = TERM_THRESHOLD
        self.thresholds: Thresholds = dict(bundle.info.get("thresholds", {"replace": self._threshold}))
        """The minimum confidence of each kind of edit that the model makes."""
        self.terms = frozenset(bundle.terms)
        """The terms stored in the bundle."""
        self.replace: dict[str, str] = bundle.info.get("replace", {})
        """The replacement pairs stored in the bundle, from source to target."""
        self.reranker = Reranker(bundle.info["judge"]) if "judge" in bundle.info else None
        self._uses_masked_pass: bool = bundle.info.get("masked_reading", bool(self.reranker))
        self._decoder = Decoder(bundle, self.runner)
        self._uses_encoder: bool = bundle.info.get("uses_encoder", True)
        """False for the baseline that `counts_alone` describes."""
        self.ngram_scorer = (
            NgramScorer(bundle.attachments, self.tokenizer, self._decoder.confusions, self._uses_encoder)
            if "counts_alone" in bundle.info
            else None
        )
        is_exact = run is not None and run.precision == "fp32"
        self._min_ngram_logit: float | None = None if is_exact else bundle.info.get("min_ngram_logit")
        self._screens_spans: bool = bundle.info.get("screens_spans", False)
        self._calibrated_thresholds = dict(self.thresholds)
        self._get_fuzzy_matcher = lru_cache(maxsize=4)(
            partial(FuzzyTermMatcher, self._decoder, simplify=self.simplifies)
        )
        # The terms of a bundle from 0.2.0 are only protected, and not fuzzily matched.
        self._corrects_bundle_terms = "thresholds" in bundle.info

    @property
    def threshold(self) -> float:
        """The minimum confidence of a replacement. Assigning it sets the default of `check`'s `threshold`."""
        return self.thresholds.get("replace", self._threshold)

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        _validate_threshold(threshold)
        self._threshold = self._term_threshold = threshold
        self.thresholds = dict.fromkeys(self.thresholds, threshold)

    # A str is an iterable of str, so mypy reports these overloads as overlapping.
    @overload
    def check(  # type: ignore[overload-overlap]
        self, text: str, threshold: float | None = None, **options: Unpack[Options]
    ) -> list[Edit]: ...

    @overload
    def check(
        self, text: Iterable[str], threshold: float | None = None, **options: Unpack[Options]
    ) -> list[list[Edit]]: ...

    def check(  # type: ignore[misc]
        self,
        text: str | Iterable[str],
        threshold: float | None = None,
        *,
        protect: Iterable[str] = (),
        replace: Mapping[str, str] | None = None,
        terms: Iterable[str] = (),
        kinds: Iterable[str] | None = None,
    ) -> list[Edit] | list[list[Edit]]:
        """Return the sorted edits for `text`, or one such list for each of several texts.

        `threshold` is the minimum confidence of an edit, by default the bundle's for its kind. Nothing inside
        a word of `protect` changes. `replace` maps wrong words to right ones, of any script or length.
        `terms` extend the bundle's: the model does not edit them, and their fuzzy matches are corrected.
        `kinds` limits the edits to some of `replace`, `insert` and `delete`.
        """
        if threshold is not None:
            _validate_threshold(threshold)
        kinds = set(KINDS if kinds is None else [kinds] if isinstance(kinds, str) else kinds)
        if unknown_kinds := kinds.difference(KINDS):
            raise UserError(f"The kinds of edit are replace, insert and delete, not {min(unknown_kinds)}.")
        normalized_texts = [NormalizedText(source, self.simplifies) for source in to_text_list(text)]
        texts = [normalized.text for normalized in normalized_texts]
        thresholds = {
            kind: default if threshold is None else threshold
            for kind, default in self.thresholds.items()
            if kind in kinds
        }
        replace = self.replace | dict(replace or {})
        caller_terms = to_word_set(terms)
        all_terms = self.terms | caller_terms if caller_terms else self.terms
        fuzzy_terms = all_terms if self._corrects_bundle_terms else caller_terms
        term_threshold = self._term_threshold if threshold is None else threshold
        term_edits_by_text = (
            self._get_fuzzy_matcher(fuzzy_terms).find_edits(texts, term_threshold)
            if fuzzy_terms
            else [[] for _ in texts]
        )
        rules = get_matcher(protect), Replacements(replace), get_matcher(all_terms)
        edits = []
        for normalized, candidates, term_edits in zip(
            normalized_texts, self.generate_candidates(texts, thresholds), term_edits_by_text, strict=True
        ):
            text_edits = apply_user_rules(
                normalized,
                select_confident_edits(rerank_candidates(candidates, self.reranker), thresholds),
                term_edits,
                *rules,
            )
            edits.append([edit for edit in text_edits if edit.is_among(kinds)])
        return edits[0] if isinstance(text, str) else edits

    @overload
    def correct(  # type: ignore[overload-overlap]
        self, text: str, threshold: float | None = None, **options: Unpack[Options]
    ) -> str: ...

    @overload
    def correct(
        self, text: Iterable[str], threshold: float | None = None, **options: Unpack[Options]
    ) -> list[str]: ...

    def correct(
        self, text: str | Iterable[str], threshold: float | None = None, **options: Unpack[Options]
    ) -> str | list[str]:
        """Return `text`, or each of several texts, with the edits of `check` applied."""
        texts = to_text_list(text)
        corrected = list(map(apply_edits, texts, self.check(texts, threshold, **options)))
        return corrected[0] if isinstance(text, str) else corrected

    predict = check

    def line(self, edits: list[Edit], text: str) -> str:
        """Return the output line of `bertc predict`: the corrected text."""
        return apply_edits(text, edits)

    def generate_candidates(self, texts: Sequence[str], thresholds: Thresholds) -> list[list[CandidateEdit]]:
        """Return each text's candidate edits of the kinds in `thresholds`, before reranking."""
        candidates_by_text: list[list[CandidateEdit]] = [[] for _ in texts]
        for batch in batch_sentences(texts):
            for sentence_index, candidate in self._generate_sentence_candidates(batch.sentences, thresholds):
                edit, offset = candidate.edit, batch.offsets[sentence_index]
                shifted_edit = (
                    edit._replace(start=edit.start + offset, end=edit.end + offset) if offset else edit
                )
                candidates_by_text[batch.text_indices[sentence_index]].append(
                    CandidateEdit(shifted_edit, candidate.features)
                )
        if self.ngram_scorer:
            add_network_logits(chain.from_iterable(candidates_by_text), self.ngram_scorer.reranker_network)
        return candidates_by_text

    def _get_min_ngram_logit(self, thresholds: Thresholds) -> float | None:
        """Return the n-gram logit that flags a token for the encoder, or None if nothing is skipped."""
        # A limit that calibration chose holds at the bundle's thresholds, and would miss edits below them.
        is_lowered = any(
            value < self._calibrated_thresholds.get(kind, 0) for kind, value in thresholds.items()
        )
        return None if is_lowered and not self._screens_spans else self._min_ngram_logit

    def _generate_sentence_candidates(
        self, sentences: list[str], thresholds: Thresholds
    ) -> Iterator[tuple[int, CandidateEdit]]:
        tokens = self.tokenizer.encode(sentences)
        ngram_scores = self.ngram_scorer.score_tokens(tokens) if self.ngram_scorer else None
        query_ids, hidden_states = np.full(len(tokens.ids), -1), None
        # A masked pass for each of the counts' proposals would take the time that screening saves.
        if ngram_scores and not (self._uses_masked_pass and self._screens_spans):
            query_ids = ngram_scores.proposed_ids
        if ngram_scores and (min_logit := self._get_min_ngram_logit(thresholds)) is not None:
            is_flagged = ngram_scores.best_logits >= min_logit
            if self._screens_spans:  # The counts can't propose the correction of a term that they lack.
                is_flagged |= ngram_scores.find_rare_tokens()
            hidden_states = iter_screened_states(self.runner, tokens, is_flagged, self._screens_spans)
        min_probability = CANDIDATE_THRESHOLD if self.reranker else thresholds.get("replace", 1.0)
        proposals = (
            self._decoder.propose_edits(sentences, tokens, min_probability, query_ids, hidden_states)
            if self._uses_encoder
            else self._decoder.list_query_edits(sentences, tokens, query_ids)
        )
        edits_by_sentence: dict[int, list[Edit]] = defaultdict(list)
        for sentence_index, edit in proposals:
            edits_by_sentence[sentence_index].append(edit)
        proposals = [(sentence_index, edit) for sentence_index, edit in proposals if edit.kind in thresholds]
        # A masked pass adds no information about a deletion or a two-character edit.
        edits_to_mask = [
            (sentence_index, edit)
            for sentence_index, edit in proposals
            if not edit.wrong or (self._uses_masked_pass and len(edit.right) == 1)
        ]
        masked_predictions = self._decoder.predict_masked(
            [(sentences[sentence_index], edit) for sentence_index, edit in edits_to_mask]
        )
        predictions = dict(zip(edits_to_mask, masked_predictions, strict=True))
        scripts = {
            sentence_index: detect_script(sentences[sentence_index]) for sentence_index in edits_by_sentence
        }
        for sentence_index, edit in proposals:
            prediction = predictions.get((sentence_index, edit))
            if prediction and not edit.wrong:
                best, *others = (
                    Alternative(right, probability * edit.confidence)
                    for right, probability in prediction.choices
                )
                prediction = prediction._replace(right=math.log(max(prediction.choices[0].confidence, 1e-9)))
                edit = Edit(edit.start, edit.end, "", *best, others)
            if len(edit.right) == 1 and may_simplify(edit.wrong, edit.right, scripts[sentence_index]):
                continue
            features, ngram_features = {}, None
            if ngram_scores and len(edit.wrong) == len(edit.right) == 1:
                target_id = self._decoder.han_ids[edit.right]
                ngram_features = ngram_scores.get_features(sentence_index, edit.start, target_id)
            if self.reranker:
                confusion_bias = self._decoder.get_confusions(edit.wrong).get(edit.right, 0.0)
                sentence, sentence_edits = sentences[sentence_index], edits_by_sentence[sentence_index]
                features = extract_features(
                    sentence, edit, prediction, confusion_bias, sentence_edits, ngram_features
                )
            yield sentence_index, CandidateEdit(edit, features)
