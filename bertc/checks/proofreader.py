"""`Proofreader`: a corrector's edits and the findings of the rule checks, without overlaps."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Unpack, overload

from bertc.checks import consistency, numbers, pairs, punctuation, repetition, word_forms
from bertc.checks.findings import Finding, select_checks
from bertc.checks.masking import mask_non_prose
from bertc.checks.rules import MASK, Rule, Violation
from bertc.documents.document import Passage, Segment
from bertc.errors import UserError
from bertc.tasks.corrector.edits import KINDS, Alternative, Edit
from bertc.tasks.corrector.normalization import NormalizedText
from bertc.tasks.corrector.predict import Corrector, Options
from bertc.tasks.corrector.terms import LockedSpans, Replacements, apply_user_rules, get_matcher, to_word_set
from bertc.tasks.predict import to_text_list
from bertc.text.windows import batch_by_characters

BATCH_CHARACTERS = 1 << 15
"""The number of characters that the corrector checks between two progress reports."""

# Where two findings overlap, an edit has priority over a query, and then the earlier rule has.
_RULES: dict[str, Sequence[Rule | Callable[[str], Iterator[Violation]]]] = {
    "word_forms": [word_forms.find_word_forms, word_forms.find_misspelt_idioms],
    "repetition": [repetition.find_repetitions],
    "list_labels": punctuation.LIST_LABEL_RULES,
    "numbers": [
        *numbers.RULES,
        numbers.find_date_errors,
        numbers.find_abbreviated_years,
        numbers.find_list_errors,
    ],
    "punctuation": [pairs.find_half_width_pairs, *punctuation.RULES, punctuation.find_series_commas],
    "pairs": [pairs.find_unmatched_marks],
    "consistency": [
        consistency.find_word_variants,
        consistency.find_han_variants,
        consistency.find_latin_variants,
    ],
    "ranges": numbers.RANGE_RULES,
    "spacing": punctuation.SPACING_RULES,
}
_SPELLING_MESSAGES = {
    "replace": ("{wrong} is probably {right}", "“{wrong}”疑应为“{right}”"),
    "insert": ("{right} is probably missing", "疑缺“{right}”"),
    "delete": ("{wrong} is probably redundant", "“{wrong}”疑为多余"),
}


class Proofreader:
    """Checks spelling with `corrector`, and punctuation, numbers and wording with rules.

    `disable` and `enable` name checks. A corrector's edit below its threshold is a query if its confidence
    reaches `query_threshold`. `threshold` and `options` are those of `Corrector.check`. Protected words,
    terms and the targets of `replace` are exempt from the rules too, and a rule's edit that is not of
    `kinds` becomes a query.
    """

    def __init__(
        self,
        corrector: Corrector | None = None,
        *,
        disable: Iterable[str] = (),
        enable: Iterable[str] = (),
        query_threshold: float | None = None,
        threshold: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.corrector, self.checks = corrector, select_checks(disable, enable)
        if query_threshold is not None and not 0 <= query_threshold <= 1:
            raise UserError(f"query_threshold must be from 0 to 1, not {query_threshold}.")
        self.threshold, self.query_threshold = threshold, query_threshold
        # An option may be an iterator, and is used for every batch.
        self._options: dict[str, Any] = {
            name: value if name == "replace" else to_word_set(value)  # type: ignore[arg-type]
            for name, value in options.items()
            if value is not None
        }
        replacements = (corrector.replace if corrector else {}) | dict(self._options.get("replace", {}))
        words = [self._options.get(name, ()) for name in ("protect", "terms")]
        self._replacements = Replacements(replacements)
        self._protected_words = get_matcher(
            frozenset(replacements.values()).union(*words, corrector.terms if corrector else ())
        )

    # A str is an iterable of str, so mypy reports these overloads as overlapping.
    @overload
    def check(self, text: str) -> list[Finding]: ...  # type: ignore[overload-overlap]

    @overload
    def check(self, text: Iterable[str]) -> list[list[Finding]]: ...

    def check(self, text: str | Iterable[str]) -> list[Finding] | list[list[Finding]]:
        """Return the sorted findings of `text`, or a list for each of several paragraphs of one document."""
        findings = self.check_passages(create_passages(to_text_list(text)))
        return findings[0] if isinstance(text, str) else findings

    def check_passages(
        self, passages: Sequence[Passage], report_progress: Callable[[float], object] = lambda fraction: None
    ) -> list[list[Finding]]:
        """Return the findings of each of a document's `passages`, by the conventions of its format.

        `report_progress` receives the fraction of the text that each batch was.
        """
        texts = [passage.text for passage in passages]
        total_length = sum(map(len, texts)) or 1
        edits: list[list[Edit]] = []
        query_edits: list[list[Edit]] = []
        for batch in batch_by_characters(texts, BATCH_CHARACTERS):
            edits += self._check_spelling(batch, self.threshold)
            if self.query_threshold is not None:
                query_edits += self._check_spelling(batch, self.query_threshold)
            report_progress(sum(map(len, batch)) / total_length)
        return self.merge_findings(passages, edits, query_edits)

    def _check_spelling(self, texts: list[str], threshold: float | None) -> list[list[Edit]]:
        if self.corrector and "spelling" in self.checks:
            return self.corrector.check(texts, threshold, **self._options)
        return [self._find_replacements(text) for text in texts]

    def _find_replacements(self, text: str) -> list[Edit]:
        """Return the edits of the user's replacement pairs, which need no model."""
        protected = get_matcher(self._options.get("protect", ()))
        normalized = NormalizedText(text, bool(self.corrector and self.corrector.simplifies))
        edits = apply_user_rules(normalized, [], [], protected, self._replacements, get_matcher(()))
        return [edit for edit in edits if edit.is_among(self._options.get("kinds", KINDS))]

    def merge_findings(
        self,
        passages: Sequence[Passage],
        edits: Sequence[Iterable[Edit]] = (),
        query_edits: Sequence[Iterable[Edit]] = (),
    ) -> list[list[Finding]]:
        """Return each passage's rule findings, with the corrector's `edits`, and `query_edits` as queries."""
        if "spelling" not in self.checks:
            edits, query_edits = [self._find_replacements(passage.text) for passage in passages], ()
        merged = []
        for index, (passage, findings) in enumerate(zip(passages, self._apply_rules(passages), strict=True)):
            # The user's replacement pairs have confidence 1, so they come first, and the model's edits last.
            candidates = [*map(_convert_edit, edits[index] if edits else ()), *findings]
            candidates.sort(key=lambda finding: (finding.replacement is None, -finding.confidence))
            candidates += (
                [_convert_edit(edit).to_query() for edit in query_edits[index]] if query_edits else []
            )
            merged.append(sorted(_select_findings(passage, candidates), key=lambda finding: finding[:2]))
        return merged

    def _apply_rules(self, passages: Sequence[Passage]) -> list[list[Finding]]:
        text = mask_non_prose("\n".join(passage.mask_markup(MASK) for passage in passages))
        offsets = list(accumulate((len(passage.text) + 1 for passage in passages), initial=0))
        protected = LockedSpans(len(text), (match[:2] for match in self._protected_words.find_matches(text)))
        kinds = self._options.get("kinds", KINDS)
        findings: list[list[Finding]] = [[] for _ in passages]
        for check, (rule, start, end, replacement, value) in self._find_violations(text):
            index = bisect_right(offsets, start) - 1
            passage, is_protected = passages[index], protected.overlaps(start, end)
            start, end = start - offsets[index], end - offsets[index]
            if is_protected or passage.role in rule.exempt_roles or passage.has_boundary(start, end):
                continue
            source = passage.text[start:end]
            fields = {"text": source, "replacement": replacement, "value": value}
            message, message_zh = (template.format(**fields) for template in (rule.message, rule.message_zh))
            alternatives = (Alternative(value, 1.0),) if rule.suggests_value else ()
            finding = Finding(start, end, check, message, replacement, source, message_zh, 1.0, alternatives)
            findings[index].append(finding if finding.to_edit().is_among(kinds) else finding.to_query())
        return findings

    def _find_violations(self, text: str) -> Iterator[tuple[str, Violation]]:
        for check, rules in _RULES.items():
            for rule in rules if check in self.checks else ():
                violations = rule.find_violations(text) if isinstance(rule, Rule) else rule(text)
                yield from ((check, violation) for violation in violations)


def create_passages(texts: Iterable[str]) -> list[Passage]:
    """Return a passage of plain text for each of `texts`."""
    return [Passage([Segment(text, 0)], ()) for text in texts]


def _convert_edit(edit: Edit) -> Finding:
    start, end, wrong, right, confidence = edit
    message, message_zh = (text.format(wrong=wrong, right=right) for text in _SPELLING_MESSAGES[edit.kind])
    return Finding(start, end, "spelling", message, right, wrong, message_zh, confidence, edit.alternatives)


def _select_findings(passage: Passage, candidates: list[Finding]) -> Iterator[Finding]:
    """Yield each of `candidates` that is in prose and overlaps no earlier one."""
    locked = LockedSpans(len(passage.text))
    for finding in candidates:
        start, end = finding[:2]
        if finding.check == "numbers" and finding.replacement is None:
            # An edit of a unit or a parenthesis leaves the question open, so keep the text before it.
            end = next((index for index in range(start + 1, end) if locked.overlaps(start, index + 1)), end)
            finding = finding._replace(end=end, text=passage.text[start:end])
        if passage.is_prose(start, end) and not locked.overlaps(start, end):
            locked.add(start, end)
            yield finding
