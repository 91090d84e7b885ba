"""A student's unlabelled text, excluding any that overlaps its evaluation data."""

from collections.abc import Iterator
from itertools import chain, compress
from pathlib import Path

from bertc.corpus.overlap import OverlapIndex
from bertc.errors import UserError, truncate_text
from bertc.formats.tables import DEFAULT_TEXT_COLUMNS
from bertc.kinds import import_kind_module
from bertc.readers.documents import check_files_readable, describe_documents, read_documents
from bertc.readers.labelled import LabelledRow
from bertc.readers.lines import ParseResult, log_source_summary, read_files
from bertc.readers.tables import ColumnSpec, build_column_matcher, read_table
from bertc.settings import Source, Task
from bertc.settings.task import TextStudent, get_unlabelled_sources
from bertc.tasks.data import Splits
from bertc.text.windows import Texts, batch_by_characters

MAX_CHARACTERS = 50_000_000
"""The limit on the text held in memory. It is read from the start of each source, in equal amounts."""
_ROLES = ["first text", "second text"]


def read_unlabelled(task: TextStudent, data: Splits) -> tuple[list[Texts], int]:
    """Return the distinct examples that overlap no dev or test text, and the count of those that do.

    Without `unlabelled` sources, they are the texts of the training examples.
    """
    sources, read_texts = get_unlabelled_sources(task), import_kind_module(task.kind, "data").texts
    if not sources:
        return [item.texts if isinstance(item, LabelledRow) else (item.text,) for item in data.train], 0
    examples: list[Texts] = []
    for source in sources:
        chunks = batch_by_characters(
            _read_examples(task, source),
            MAX_CHARACTERS // len(sources),
            lambda example: sum(map(len, example)),
        )
        examples += next(chunks, [])
    if task.texts_per_example == 2:
        # A pair overlaps only if both sides match, as with labelled pairs.
        keys = {data.comparison.key(item) for item in chain(data.dev, *data.tests.values())}
        overlaps = [
            data.comparison.key(LabelledRow(tuple(example), "", Path(), 0)) in keys for example in examples
        ]
    else:
        # `data.dev` includes the examples that were split off `train`.
        evaluation_texts = [text for item in data.dev for text in data.comparison.texts(item)]
        evaluation_texts += (
            text for source in (*task.dev, *task.tests.values()) for text in read_texts(task, source)
        )
        overlaps = (
            OverlapIndex(evaluation_texts).find_overlapping_texts(example[0] for example in examples).tolist()
        )
    return list(dict.fromkeys(compress(examples, (not is_overlap for is_overlap in overlaps)))), sum(overlaps)


def check_unlabelled(task: Task) -> None:
    """Read the start of each unlabelled source, and log its detected format."""
    for source in get_unlabelled_sources(task):
        assert isinstance(task, TextStudent)
        if task.texts_per_example == 2:
            log_source_summary(
                source, _read_pairs, "unlabelled pairs", lambda pair: " | ".join(map(truncate_text, pair))
            )
        else:
            check_files_readable(source)
            describe_documents(source)
        if not next(_read_examples(task, source), None):
            raise UserError(
                f"The source {source.display_name} is empty. Add text, or remove it from `unlabelled`."
            )


def _read_examples(task: TextStudent, source: Source) -> Iterator[Texts]:
    if task.texts_per_example == 2:
        return read_files(source, _read_pairs, "unlabelled pairs")
    return ((text.strip(),) for text in read_documents(source))


def _read_pairs(source: Source, path: Path) -> ParseResult[Texts]:
    column_spec = ColumnSpec.from_source(source, _ROLES, build_column_matcher(*DEFAULT_TEXT_COLUMNS[2]))
    layout, rows = read_table(source, path, column_spec)
    return ParseResult(layout, (tuple(cell.strip() for cell in cells) for _, cells in rows))
