"""File helpers. Writes are atomic: a crash leaves either the old file or the complete new one."""

import errno
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import IO, Any

from bertc.errors import UserError

MAX_FSYNC_FILES = 1000
STANDARD_INPUT = Path("/dev/stdin")
# safetensors and tokenizers raise errors without an errno, and numpy reports a short write.
_DISK_FULL_MESSAGE = re.compile(r"No space left on device|[Qq]uota exceeded|\d+ requested and \d+ written")


class DiskFullError(UserError):
    """A write failed because the disk is full or the quota is exceeded."""


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a new file or directory, which replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.partial")
    with translate_disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_path(temporary_path)
        try:
            yield temporary_path
            # Without fsync, a power failure can leave an empty file at `path`.
            _sync_files([path for path in (temporary_path, *temporary_path.rglob("*")) if path.is_file()])
            if temporary_path.is_dir():
                remove_atomically(path)
            temporary_path.replace(path)
        finally:
            remove_path(temporary_path)


def _sync_files(paths: list[Path]) -> None:
    """Flush `paths` to disk, through writable descriptors, which `fsync` requires on Windows."""
    # Each fsync waits milliseconds for the disk. Only Linux's `sync` waits until all data is written.
    if len(paths) > MAX_FSYNC_FILES and sys.platform == "linux":
        os.sync()
        return
    for path in paths:
        # A read-only file is a hard link to an existing file, so it has no unwritten data.
        with suppress(PermissionError), path.open("r+b") as file:
            os.fsync(file.fileno())


def open_binary(path: Path) -> IO[bytes]:
    """Open `path` for reading. `STANDARD_INPUT` is opened by descriptor, since Windows has no such path."""
    return open(sys.stdin.fileno(), "rb", closefd=False) if path == STANDARD_INPUT else path.open("rb")


@contextmanager
def translate_disk_errors(path: Path) -> Iterator[None]:
    """Convert a disk-full error in the block into a `DiskFullError` that names `path`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        has_errno = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if not has_errno and not _DISK_FULL_MESSAGE.search(str(error)):
            raise
        raise DiskFullError(
            f"The disk is full, so {path} could not be written. Existing files are unchanged. "
            "Free some space, then rerun the same command to resume."
        ) from None


def remove_path(path: Path) -> None:
    """Remove the file, symbolic link or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_atomically(path: Path) -> None:
    """Rename `path` and then remove it, so that a crash leaves no partial directory at `path`."""
    renamed_path = path.with_name(f".{path.name}.discarded")
    remove_path(renamed_path)
    if os.path.lexists(path):
        remove_path(path.rename(renamed_path))


def to_json_value(value: Any) -> Any:
    """Return `value` as nested dicts and lists. `json` would serialise a named tuple as a list."""
    if type(value) in (str, int, float):
        return value
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {name: to_json_value(item) for name, item in value.items()}
    return list(map(to_json_value, value)) if isinstance(value, list | tuple) else value


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically as indented UTF-8 JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")


def write_json_lines(path: Path, records: Iterable[Any]) -> None:
    """Write `records` to `path` atomically, one JSON value per line."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read_json(path: Path) -> Any:
    """Return the parsed content of the JSON file at `path`, ignoring a BOM."""
    return json.loads(path.read_text(encoding="utf-8-sig"))


def link_tree(source_directory: Path, destination_directory: Path) -> None:
    """Copy `source_directory` using hard links, where the file system supports them."""
    # Snakemake reads a directory's mtime from this file. If it were linked, touching the copy would also
    # change the mtime of the source.
    shutil.copytree(
        source_directory,
        destination_directory,
        ignore=shutil.ignore_patterns(".snakemake_timestamp"),
        copy_function=_link_or_copy,
    )


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
