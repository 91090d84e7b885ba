"""Short digests of settings and of file contents."""

import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from bertc.errors import UserError
from bertc.files import read_json, write_json

# The coarsest common file system timestamp resolution. A newer file could change with equal timestamps.
MIN_CACHEABLE_AGE_NS = 2 * 10**9


def compute_digest(value: Any) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of `value` serialised as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def compute_file_digests(paths: Iterable[Path], cache_path: Path) -> list[str]:
    """Return each file's SHA-256. A file is rehashed only if its size, inode or timestamps changed."""
    cached_entries = read_json(cache_path) if cache_path.exists() else {}
    new_entries: dict[str, Any] = {}
    try:
        return [_compute_file_digest(path, cached_entries, new_entries) for path in paths]
    finally:
        if new_entries:
            with FileLock(cache_path.with_suffix(".lock")):
                write_json(cache_path, (read_json(cache_path) if cache_path.exists() else {}) | new_entries)


def compute_directory_digest(directory: Path, cache_path: Path) -> str:
    """Return a short digest of the names and contents of the non-hidden files in `directory`."""
    contents = hash_directory_files(directory, cache_path)
    return compute_digest([list(contents), list(contents.values())])


def hash_directory_files(directory: Path, cache_path: Path) -> dict[str, str]:
    """Return each file's SHA-256 by relative path.

    Hidden files are excluded, because Snakemake, git and the hub client store metadata in them.
    """
    names = (path.relative_to(directory) for path in sorted(directory.rglob("*")) if path.is_file())
    visible_names = [
        name.as_posix() for name in names if not any(part.startswith(".") for part in name.parts)
    ]
    return dict(
        zip(
            visible_names,
            compute_file_digests((directory / name for name in visible_names), cache_path),
            strict=True,
        )
    )


def _compute_file_digest(path: Path, cached_entries: dict[str, Any], new_entries: dict[str, Any]) -> str:
    try:
        file_stat, name = path.stat(), str(path.absolute())
        # `cp -p` and `rsync` can keep the modification time, but not the change time.
        signature = f"{file_stat.st_size} {file_stat.st_ino} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
        if name in cached_entries and cached_entries[name][0] == signature:
            return cached_entries[name][1]
        is_cacheable = time.time_ns() - file_stat.st_ctime_ns > MIN_CACHEABLE_AGE_NS
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from None
    if is_cacheable:
        new_entries[name] = [signature, sha256]
    return sha256
