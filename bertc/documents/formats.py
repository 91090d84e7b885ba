"""Open a document by its suffix. Each format's library is imported lazily."""

import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

from bertc.documents.columns import ColumnsNeeded
from bertc.documents.document import MAX_FILE_BYTES, Document
from bertc.documents.tables import DelimitedFile
from bertc.documents.text import Subtitles, TextFile
from bertc.errors import UserError

__all__ = ["SUFFIXES", "ColumnsNeeded", "open_document", "read_file", "require_documents_extra"]

SUFFIXES = (".docx", ".docm", ".md", ".markdown", ".srt", ".txt", ".xlsx", ".xlsm", ".csv", ".tsv")


def open_document(
    name: str, data: bytes, encoding: str = "utf-8-sig", columns: Sequence[str] = (), suffix: str = ""
) -> Document:
    """Return the document in `data`, parsed in the format of `suffix` or else of the suffix of `name`.

    `encoding` applies to a text file without a BOM. `columns` selects a table's columns by name, by letter,
    or by a range such as `B:B` or `Sheet1!B3:B`.
    """
    with require_documents_extra(name):
        match suffix or PurePath(name).suffix.lower():
            case ".txt":
                return TextFile(name, data, encoding)
            case ".srt":
                return Subtitles(name, data, encoding)
            case ".csv" | ".tsv":
                return DelimitedFile(name, data, encoding, columns)
            case ".md" | ".markdown":
                from bertc.documents.markdown import Markdown

                return Markdown(name, data, encoding)
            case ".docx" | ".docm":
                from bertc.documents.word import WordFile

                return WordFile(name, data)
            case ".xlsx" | ".xlsm":
                from bertc.documents.workbook import Workbook

                return Workbook(name, data, columns)
    raise UserError(
        f"{name} can't be proofread. Save it as .docx, .md, .srt, .txt, .xlsx, .csv or .tsv.",
        code="unsupported_format",
    )


@contextmanager
def require_documents_extra(name: str) -> Iterator[None]:
    """Convert a failed import into a UserError that names the file `name` and the `documents` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{name} needs {error.name}. Install bertc with its `documents` extra.") from None


def read_file(file: Path) -> bytes:
    """Return the bytes of a regular file of at most `MAX_FILE_BYTES`. Raises UserError otherwise."""
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{file} is neither a regular file nor a directory that can be listed.")
        if status.st_size > MAX_FILE_BYTES:
            raise UserError(f"{file} is over {MAX_FILE_BYTES >> 30} GiB. Split it.")
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"{file} can't be read: {error.strerror}.") from None
