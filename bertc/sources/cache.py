"""Resolving a source to local files, through a cache that all configs share.

HTTP libraries are imported only on a cache miss.
"""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from bertc.errors import UserError
from bertc.files import DiskFullError, read_json, translate_disk_errors, write_json
from bertc.settings.data import Source
from bertc.sources.archives import extract_members, is_archive, sanitize_file_name
from bertc.sources.globs import find_files
from bertc.sources.pins import REVISIONS

if TYPE_CHECKING:
    from bertc.sources.download import Remote


@dataclass(frozen=True)
class Download:
    """A remote file's path in the cache, and a function that resolves its URL."""

    path: Path
    resolve_remote: Callable[[], "Remote"]


def get_cache_directory() -> Path:
    """Return the root directory of the download cache."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bertc")
    return Path(os.environ.get("BERTC_CACHE") or default_directory).expanduser()


def fetch_source_files(source: Source) -> list[Path]:
    """Return the source's files in order, after any download and extraction. The list is never empty."""
    required_downloads = list_downloads(source)
    for download in required_downloads:
        if not download.path.exists():
            from bertc.sources.download import download_file

            with _translate_cache_errors():
                download_file(download.resolve_remote(), download.path)
    files: list[Path] = []
    for path in find_local_paths(source) or [download.path for download in required_downloads]:
        if source.member or is_archive(path):
            identity = _hash_file(path) if source.path else path.parent.name
            directory = get_cache_directory() / "members" / _hash_values(identity, source.member)
            with _translate_cache_errors():
                files += extract_members(path, source.member or "**", directory, source.package or path.name)
        else:
            files.append(path)
    return files


def get_offline_files(source: Source) -> list[Path]:
    """Return the source's files, with archives unextracted, or an empty list if any needs a download."""
    if source.hub and not _get_listing_path(source).exists():
        return []
    paths = find_local_paths(source) or [download.path for download in list_downloads(source)]
    return paths if all(path.exists() for path in paths) else []


def find_local_paths(source: Source) -> list[Path]:
    """Return the files of a `path` source, without hidden and system files. A remote source has none."""
    if not source.path:
        return []
    path = Path(source.path).expanduser()
    if path.is_file():
        return [path]
    paths = find_files(path)
    if not paths:
        raise UserError(f"No file matches path: {source.path} (relative to {Path.cwd()}).")
    return paths[: source.max_files]


def list_downloads(source: Source) -> list[Download]:
    """Return a `Download` for each remote file. Only a data set with no cached listing needs the network."""
    directory = get_cache_directory() / "downloads"
    if source.package:
        return [Download(directory / str(source.sha256) / "archive", partial(_resolve_remote, source))]
    if source.url:
        return [
            Download(
                directory
                / (source.sha256 or _hash_values(url))
                / sanitize_file_name(unquote(urlsplit(url).path)),
                partial(_resolve_remote, source.model_copy(update={"url": url})),
            )
            for url in source.list_urls()
        ]
    if source.hub:
        listing = get_hub_listing(source)
        return [
            Download(
                directory
                / (_hash_values(file["sha256"] or (source.hub, listing["commit"], file["path"])))
                / sanitize_file_name(file["path"]),
                partial(_resolve_remote, source, listing["commit"], file),
            )
            for file in listing["files"]
        ]
    return []


def get_hub_listing(source: Source) -> dict[str, Any]:
    """Return the data set's commit and matching files. They are cached at first use, and never change."""
    name, pattern, path = str(source.hub), str(source.files), _get_listing_path(source)
    if not path.exists():
        from bertc.sources.hub import list_hub_files

        revision = source.revision or REVISIONS.get((name, pattern))
        with _translate_cache_errors(), FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_json(path, list_hub_files(name, revision, pattern, source.max_files))
    return read_json(path)


def get_cached_commit(source: Source) -> str | None:
    """Return the commit of a hub source's cached listing, or None if it has not been listed."""
    path = _get_listing_path(source)
    return read_json(path)["commit"] if path.exists() else None


def _get_listing_path(source: Source) -> Path:
    name = _hash_values(source.hub, source.revision, source.files, source.max_files)
    return get_cache_directory() / "listings" / f"{name}.json"


def _resolve_remote(source: Source, commit: str = "", file: dict[str, Any] | None = None) -> "Remote":
    if source.package:
        from bertc.sources.packages import resolve_package_remote

        return resolve_package_remote(source.package, str(source.version), str(source.sha256))
    if source.hub and file:
        from bertc.sources.hub import build_hub_remote

        return build_hub_remote(source.hub, commit, file)
    from bertc.sources.download import build_url_remote

    return build_url_remote(str(source.url), source.sha256)


@contextmanager
def _translate_cache_errors() -> Iterator[None]:
    """Raise `UserError` with a hint if the cache is full or not writable."""
    try:
        with translate_disk_errors(get_cache_directory()):
            yield
    except DiskFullError:
        raise DiskFullError(
            f"The disk of the download cache, {get_cache_directory()}, is full. Free some space and repeat "
            "the command, or set BERTC_CACHE to a directory on a larger disk."
        ) from None
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise
        raise UserError(
            f"The download cache, {get_cache_directory()}, can't be written to ({error.strerror}). "
            "Set BERTC_CACHE to a writable directory."
        ) from None


def _hash_file(path: Path) -> str:
    """Return the file's sha256. Its size and mtime are not enough, because an edit can preserve both."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.", file=path) from None


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
