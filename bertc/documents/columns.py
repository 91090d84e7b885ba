"""Selecting the columns of a table to proofread, and accounting for the other cells."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from bertc.documents.coverage import EXCERPT_LENGTH, Location, Reason, SkippedText, count_han
from bertc.errors import UserError, truncate_text
from bertc.formats.tables import DEFAULT_TEXT_COLUMNS, HEADER_SEARCH_ROWS

Row = tuple[int, Mapping[int, str]]
"""A row number, and the text of its non-blank cells by column number. Both count from 1."""

DEFAULT_COLUMN_NAMES = tuple(chain(*DEFAULT_TEXT_COLUMNS[1]))
_LETTERS = re.compile("[A-Z]{1,3}")
_RANGE = re.compile(r"(?:(?P<sheet>.+)!)?(?P<letters>[A-Z]{1,3})(?P<first_row>[1-9]\d{0,6})?:(?P=letters)")


class TableColumn(NamedTuple):
    """A non-empty column of a CSV file or of a visible sheet."""

    selector: str
    """The value for `columns` that selects every row of this column and no other, such as `Sheet1!B:B`."""
    sheet: str
    """Empty in a CSV or TSV file."""
    letter: str
    name: str
    """Its cell in the row that is most likely the header. In a table without a header, it is data."""
    sample: str
    """The start of its first cell below that row."""
    han_count: int
    is_selected: bool


class ColumnsNeeded(UserError):
    """No column is selected, or a name is ambiguous. The caller must select among `table_columns`."""

    def __init__(self, message: str, hint: str, table_columns: Sequence[TableColumn]) -> None:
        super().__init__(message, setting="column", hint=hint)
        self.table_columns = list(table_columns)
        self.columns = _get_column_names(table_columns)


@dataclass
class Selection:
    """The cells of one table to proofread."""

    first_rows: dict[int, int] = field(default_factory=dict)
    """Maps each selected column's number to the number of its first selected row."""
    matched_selectors: set[str] = field(default_factory=set)
    ambiguity: tuple[str, str] | None = None
    """If a selector has two interpretations, an error message that names both, and its hint."""

    def includes(self, row_number: int, column_number: int) -> bool:
        return row_number >= self.first_rows.get(column_number, row_number + 1)


def select_columns(head_rows: Sequence[Row], selectors: Sequence[str], sheet: str = "") -> Selection:
    """Return the cells that `selectors` denote, given the table's first rows, `head_rows`.

    A selector is a name, a letter, or a range such as `B:B` and `Sheet1!B3:B`. Without selectors, select the
    table's only column, or the only one with a default name for text.
    """
    selection = Selection()
    if not selectors:
        headers = find_header_cells(head_rows, DEFAULT_COLUMN_NAMES)
        columns = {column for _, cells in head_rows for column in cells}
        if len(headers) == 1:
            selection.first_rows = {column: row + 1 for column, row in headers.items()}
        elif len(columns) == 1:
            selection.first_rows = dict.fromkeys(columns, 1)
        return selection
    column_count = max((max(cells) for _, cells in head_rows), default=0)
    letter_columns = []
    for selector in selectors:
        if match := _RANGE.fullmatch(selector):
            if head_rows and (match["sheet"] or sheet).strip("'") == sheet.strip("'"):
                selection.first_rows[parse_column_letters(match["letters"])] = int(match["first_row"] or 1)
                selection.matched_selectors.add(selector)
            continue
        letter_column = parse_column_letters(selector) if _LETTERS.fullmatch(selector) else column_count + 1
        # Search only the first row for a header, since a data cell may also be a single letter.
        headers = find_header_cells(head_rows[:1] if letter_column <= column_count else head_rows, [selector])
        candidates = {column: row + 1 for column, row in headers.items()}
        if letter_column <= column_count and not headers:
            letter_columns.append(letter_column)
        elif letter_column <= column_count:
            candidates.setdefault(letter_column, 1)
        if len(set(candidates.values())) > 1:
            selection.ambiguity = _describe_ambiguity(selector, candidates, sheet)
        selection.first_rows |= candidates
        if candidates or letter_column <= column_count:
            selection.matched_selectors.add(selector)
    first_row = min(selection.first_rows.values(), default=1)
    selection.first_rows = dict.fromkeys(letter_columns, first_row) | selection.first_rows
    return selection


def find_header_cells(head_rows: Sequence[Row], names: Iterable[str]) -> dict[int, int]:
    """Map the number of each column in which a cell equals one of `names` to that cell's row number."""
    keys = set(map(_normalize_name, names))
    matches = [
        (row, column, len(cells))
        for row, cells in head_rows
        for column, text in cells.items()
        if _normalize_name(text) in keys
    ]
    last_rows = {column: row for row, cells in head_rows for column in cells}
    last_header_row = max((row for row, _, cell_count in matches if cell_count > 1), default=0)
    # A title is alone in its row, above the header. A footnote's label has no cell below it.
    matches = [match for match in matches if match[2] > 1 or match[0] > last_header_row]
    matches[1:] = [
        match for match in matches[1:] if match[0] < last_rows[match[1]] or match[0] == matches[0][0]
    ]
    return {column: row for row, column, _ in reversed(matches)}


def _normalize_name(name: str) -> str:
    """Remove what varies between copies of a header: width, case, white space, a colon and an asterisk."""
    return "".join(unicodedata.normalize("NFKC", name[:200]).casefold().split()).strip(":*\ufeff") or name


def _describe_ambiguity(selector: str, first_rows: Mapping[int, int], sheet: str) -> tuple[str, str]:
    descriptions, ranges = [], []
    for column, first_row in sorted(first_rows.items(), key=lambda item: item[::-1]):
        letters = format_column_letters(column)
        descriptions.append(f"the header {letters}{first_row - 1}" if first_row > 1 else "a column letter")
        ranges.append(f"{sheet}{'!' * bool(sheet)}{letters}{first_row}:{letters}")
    return (f"{selector} matches {' and '.join(descriptions)}.", f"Set {{setting}} to {' or '.join(ranges)}.")


def list_columns(rows: Iterable[Row], selection: Selection, sheet: str = "") -> list[TableColumn]:
    """Return a description of each non-empty column of `rows`, in column order."""
    head_rows: list[Row] = []
    han_counts: Counter[int] = Counter()
    for row in rows:
        if len(head_rows) < HEADER_SEARCH_ROWS:
            head_rows.append(row)
        for column, text in row[1].items():
            han_counts[column] += count_han(text)
    header_number, header = max(head_rows[:5], key=lambda row: len(row[1]), default=(0, {}))
    samples = {
        column: text
        for row_number, cells in head_rows[::-1]
        if row_number > header_number
        for column, text in cells.items()
    }
    return [
        TableColumn(
            selector=f"{sheet}{'!' * bool(sheet)}{(letters := format_column_letters(column))}:{letters}",
            sheet=sheet,
            letter=letters,
            name=header.get(column, "").strip()[:EXCERPT_LENGTH],
            sample=samples.get(column, "").strip()[:EXCERPT_LENGTH],
            han_count=han_count,
            is_selected=column in selection.first_rows,
        )
        for column, han_count in sorted(han_counts.items())
    ]


def find_unselected_cells(
    rows: Iterable[Row], selection: Selection, sheet: str = ""
) -> Iterator[SkippedText]:
    """Yield each non-ASCII cell outside `selection`, with the reason that it is not checked."""
    sheet_location: Location = (("sheet", sheet),) if sheet else ()
    for row_number, cells in rows:
        for column, text in cells.items():
            if text.isascii() or selection.includes(row_number, column):
                continue
            if column in selection.first_rows:
                yield SkippedText.from_text(locate_cell(row_number, column, sheet), Reason.TABLE_HEADER, text)
            elif selection.first_rows:
                location = (*sheet_location, ("column", format_column_letters(column)))
                yield SkippedText.from_text(location, Reason.UNSELECTED_COLUMN, text)
            else:
                yield SkippedText.from_text(sheet_location, Reason.UNSELECTED_SHEET, text)


def build_selection_error(
    file_name: str,
    table_columns: Sequence[TableColumn],
    selectors: Sequence[str],
    ambiguity: tuple[str, str] | None = None,
) -> ColumnsNeeded:
    if ambiguity:
        return ColumnsNeeded(f"{file_name}: {ambiguity[0]}", ambiguity[1], table_columns)
    cause = f"has no column {' or '.join(selectors)}" if selectors else "has several columns"
    names = ", ".join(truncate_text(name, 30) for name in _get_column_names(table_columns)[:20])
    return ColumnsNeeded(
        f"{file_name} {cause}. It has: {names}.",
        "Set {setting} to the name or the letter of each that is to be proofread.",
        table_columns,
    )


def _get_column_names(table_columns: Sequence[TableColumn]) -> list[str]:
    return list(dict.fromkeys(column.name for column in table_columns if column.name))


def parse_column_letters(letters: str) -> int:
    """Return the 1-based number of a column, such as 28 for `AB`."""
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(reversed(letters)))


def format_column_letters(column_number: int) -> str:
    letters = ""
    while column_number:
        column_number, remainder = divmod(column_number - 1, 26)
        letters = chr(65 + remainder) + letters
    return letters


def locate_cell(row_number: int, column_number: int, sheet: str = "") -> Location:
    reference = "reference", f"{format_column_letters(column_number)}{row_number}"
    return (("sheet", sheet), reference) if sheet else (reference,)
