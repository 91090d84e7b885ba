"""Recognizing binary file formats by their first bytes."""

import re
from pathlib import Path

_SIGNATURES = {
    rb"\{\\rtf": "an RTF document",
    rb"%PDF-": "a PDF document",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office or WPS file",
    rb"PK\x03\x04": "a zip archive",
    rb"Rar!\x1a|7z\xbc\xaf": "a RAR or 7z archive",
    rb"\x1f\x8b": "a gzip file without the suffix .gz",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP": "an image",
    rb"ID3[\2-\4]|RIFF....(?:WAVE|AVI )|\0...ftyp": "a recording",
    rb"SQLite format 3\0": "a database",
    rb"PAR1\x15": "a Parquet file",
}
_SIGNATURE = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SIGNATURES), re.DOTALL)
_ZIP_FORMATS_BY_SUFFIX = {
    ".docx": "a Word document", ".pptx": "a PowerPoint file", ".xlsx": "an Excel workbook",
    ".odt": "an OpenDocument file", ".ods": "an OpenDocument file", ".epub": "an EPUB book",
}  # fmt: skip


def detect_binary_format(leading_bytes: bytes, path: Path) -> str | None:
    """Return a description of the binary format that `leading_bytes` identify, or None if they match none."""
    if not (match := _SIGNATURE.match(leading_bytes)):
        return None
    description = list(_SIGNATURES.values())[(match.lastindex or 0) - 1]
    return (
        _ZIP_FORMATS_BY_SUFFIX.get(path.suffix.lower(), description)
        if leading_bytes.startswith(b"PK")
        else description
    )
