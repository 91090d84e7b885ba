"""Finding the files to proofread, and recording why each other file is skipped."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from bertc.documents.formats import SUFFIXES
from bertc.errors import UserError
from bertc.sources.globs import is_system_file

REVIEW_FILE = Path("review.xlsx")
BACKUP_DIRECTORY_NAME = "replaced"
LOCK_FILE = ".bertc-proofread.lock"

FileId = tuple[int, int]
"""A device number and an inode number."""


@dataclass
class Inputs:
    documents: dict[Path, Path] = field(default_factory=dict)
    """Maps each file to proofread to its path relative to the argument that named it."""
    skipped: dict[Path, str] = field(default_factory=dict)
    """Maps each other file or directory under the arguments to the reason for skipping it."""


def find_inputs(paths: Sequence[Path], output_directory: Path, resources: Sequence[Path] = ()) -> Inputs:
    """Return the files under `paths`. `resources`, the command's bundle and term lists, are skipped."""
    inputs = Inputs()
    excluded = dict.fromkeys(map(get_file_id, resources), "It is this command's bundle or one of its lists")
    excluded[get_file_id(output_directory)] = "It is the output directory"
    excluded.pop(None, None)
    first_paths: dict[str, Path] = {}
    for path in paths:
        is_directory = path.is_dir()
        for file, reason in _walk_directory(path, excluded) if is_directory else [(path, "")]:
            if not reason and (first := first_paths.setdefault(os.path.realpath(file), file)) != file:
                reason = f"It is the same file as {first}"
            if reason:
                inputs.skipped.setdefault(file, reason)
            else:
                inputs.documents.setdefault(file, file.relative_to(path) if is_directory else Path(file.name))
    inputs.skipped = {file: reason for file, reason in inputs.skipped.items() if file not in inputs.documents}
    if not inputs.documents:
        details = "".join(f" Skipped {file}: {reason}." for file, reason in list(inputs.skipped.items())[:3])
        raise UserError(f"There is no {', '.join(SUFFIXES)} file in {', '.join(map(str, paths))}.{details}")
    return inputs


def _walk_directory(root: Path, excluded: dict[FileId | None, str]) -> Iterator[tuple[Path, str]]:
    """Yield each entry under `root` in order, with the reason to skip it or else an empty string.

    Symbolic links are followed. A directory that cannot be listed is yielded, so that reading it fails.
    """
    earlier_outputs = (
        {root / REVIEW_FILE, root / BACKUP_DIRECTORY_NAME} if _is_output_directory(root) else set()
    )
    visited: dict[FileId | None, Path] = {}
    pending = [root]
    while pending:
        path = pending.pop()
        file_id, is_directory = get_file_id(path), os.path.isdir(path)  # noqa: PTH112  # It never raises.
        if path != root and (path.name.startswith(".") or is_system_file(path.name)):
            yield path, "It is hidden, or is a system file"
        elif path != root and file_id in excluded:
            yield path, excluded[file_id]
        elif path in earlier_outputs or (is_directory and path != root and _is_output_directory(path)):
            yield path, "It is the output of an earlier run"
        elif not is_directory:
            is_supported = path.suffix.lower() in SUFFIXES or file_id is None
            yield path, "" if is_supported else "Its format is not read"
        elif visited.setdefault(file_id, path) != path:
            yield path, f"It is the same directory as {visited[file_id]}"
        else:
            try:
                pending += sorted(path.iterdir(), reverse=True)
            except OSError:
                yield path, ""


def _is_output_directory(directory: Path) -> bool:
    """Whether a run is writing to `directory`, was killed while it did, or left its review there."""
    if os.path.lexists(directory / LOCK_FILE):
        return True
    try:
        if not (directory / REVIEW_FILE).is_file():
            return False
        with ZipFile(directory / REVIEW_FILE) as review, review.open("xl/workbook.xml") as part:
            workbook = part.read(1 << 16)
    except (OSError, BadZipFile, KeyError, RuntimeError):
        return False
    return b'name="Edits"' in workbook and b'name="Files"' in workbook


def get_file_id(path: Path) -> FileId | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
