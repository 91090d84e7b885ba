"""Detecting CoNLL-U, and reading its sentences as rows of cells."""

import re
from collections.abc import Iterator
from pathlib import Path

from bertc.errors import UserError
from bertc.readers.tag_layouts import FileSample, read_text_lines
from bertc.settings.data import Source

CONLLU_WIDTH = 10
MAX_WORDS = 100_000
_NON_WORD_ID = re.compile(r"\d+[-.]\d+")
"""The id of a token that stands for several words, or of an empty node."""


def is_conllu(sample: FileSample) -> bool:
    """Return whether most rows of `sample` are CoNLL-U word rows."""
    rows = [list(filter(None, cells)) for cells in sample.data_rows]
    words = [cells for cells in rows if len(cells) == CONLLU_WIDTH and cells[0].isdecimal() and "_" in cells]
    return 2 * len(words) > len(rows)


def read_conllu_sentences(source: Source, path: Path) -> Iterator[tuple[int, list[list[str]]]]:
    """Yield each sentence's line number and rows. Word id 1 starts a sentence, so blank rows don't matter."""
    sample = FileSample.from_file(source, path)
    first_line = next((line_number for line_number, cells in sample.rows if cells[0].isdecimal()), 1)
    rows: list[list[str]] = []
    start_line = first_line
    for line_number, line in read_text_lines(source, path):
        cells = list(filter(None, sample.split(line)))
        if (
            line_number < first_line
            or not cells
            or cells[0].startswith("#")
            or _NON_WORD_ID.fullmatch(cells[0])
        ):
            continue
        if len(cells) != CONLLU_WIDTH:
            raise UserError(
                f"{len(cells)} non-empty cell(s), where CoNLL-U has {CONLLU_WIDTH} with "
                "tabs between them. Write _ in an empty one.",
                file=path,
                line=line_number,
            )
        if cells[0] == "1" and rows:
            yield start_line, rows
            start_line, rows = line_number, []
        if cells[0] != str(len(rows) + 1):
            raise UserError(
                f"the id is {cells[0][:30]!r}, where {len(rows) + 1} should follow. "
                "A row is missing or out of order.",
                file=path,
                line=line_number,
            )
        if len(rows) == MAX_WORDS:
            raise UserError(f"a sentence of over {MAX_WORDS:,} words. Split it.", file=path, line=line_number)
        rows.append(cells)
    if rows:
        yield start_line, rows
