"""Find the cell texts that a workbook's formulas compare with, which an edit would stop matching."""

import re
from collections.abc import Iterable

from bertc.documents.coverage import HAN_RUN
from bertc.documents.package import Element
from bertc.tasks.corrector.edits import Edit
from bertc.text.terms import TermMatcher

FORMULA_TAGS = tuple(f"{{*}}{name}" for name in ("f", "formula", "formula1", "formula2", "definedName"))
_FILTER_TAGS = ("{*}filter", "{*}customFilter")
_STRING_LITERAL = re.compile(r'"((?:[^"]|"")*+)"')
_SUBSTRING_FUNCTION = re.compile(r"\b(?:SEARCHB?|FINDB?|SUBSTITUTE|LEFT|RIGHT|MID|TEXT[A-Z]+|REGEX[A-Z]+)\(")
_LOOKUP_FUNCTION = re.compile(r"(?:LOOKUP|MATCH|IFS?|SUMPRODUCT|FILTER|EXACT|SWITCH)\(")


class FormulaOperands:
    """The string literals of the formulas, conditional formats, validation lists and filters in `roots`."""

    def __init__(self, roots: Iterable[Element]) -> None:
        self.whole_texts: set[str] = set()
        self.has_lookup = False
        """Whether a formula may compare one cell's text with another's."""
        substrings: set[str] = set()
        for root in roots:
            formulas = {element.text or "" for element in root.iter(*FORMULA_TAGS)}
            formulas |= {f'"{element.get("val", "")}"' for element in root.iter(*_FILTER_TAGS)}
            for formula in formulas:
                self.has_lookup |= bool(_LOOKUP_FUNCTION.search(formula))
                for literal in filter(HAN_RUN.search, _STRING_LITERAL.findall(formula)):
                    literal = literal.replace('""', '"').lstrip("<>=")
                    if _SUBSTRING_FUNCTION.search(formula) or {*literal} & {*"*?"}:
                        substrings.update(filter(HAN_RUN.search, re.split("[*?]", literal)))
                    self.whole_texts.update(map(str.strip, [literal, *literal.split(",")]))
        self._substrings = TermMatcher(frozenset(substrings))
        self._max_length = max(map(len, substrings), default=0)

    def is_affected_by(self, text: str, edit: Edit) -> bool:
        """Whether `edit` changes a cell's `text` where a formula matches it."""
        if text.strip() in self.whole_texts:
            return True
        offset = max(0, edit.start - self._max_length)
        spans = self._substrings.find_spans(text[offset : edit.end + self._max_length])
        return any(offset + start < edit.end and edit.start < offset + end for start, end in spans)
