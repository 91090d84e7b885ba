"""Extracting selected members of a zip, tar or 7z archive."""

import io
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import IO

from filelock import FileLock

from bertc.errors import UserError
from bertc.files import write_atomically
from bertc.sources.globs import compile_matchers, is_system_file

MAX_EXPANSION = 200
"""The maximum ratio of expanded to compressed size. Text has a ratio of about 3."""
EXPANSION_ALLOWANCE_BYTES = 1 << 26
MAX_MEMBERS = 1_000_000
MAX_7Z_BYTES = 1 << 30
"""A 7z archive is one compressed stream, so all of its members are unpacked in memory."""
_ARCHIVE_SUFFIXES = (".zip", ".whl", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".7z")
_CORRUPTION_ERRORS = (
    tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, OSError,
    UnicodeDecodeError,
)  # fmt: skip


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES)


def get_max_expanded_size(compressed_path: Path) -> int:
    """Return the maximum number of bytes that a compressed file may expand to."""
    return EXPANSION_ALLOWANCE_BYTES + MAX_EXPANSION * compressed_path.stat().st_size


def sanitize_file_name(name: str) -> str:
    """Return a sanitised file name for the last component of `name`, with its suffixes."""
    return re.sub(r"[^\w.-]", "_", name.rpartition("/")[2]).lstrip(".")[-60:] or "file"


def extract_members(archive: Path, pattern: str, output_directory: Path, label: str) -> list[Path]:
    """Return the members that match `pattern`, extracted once under sanitised names."""
    if not output_directory.exists():
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(output_directory.with_suffix(".lock")):
            if not output_directory.exists():
                try:
                    with write_atomically(output_directory) as temporary_directory:
                        _extract_to_directory(archive, pattern, temporary_directory, label)
                except _CORRUPTION_ERRORS as error:
                    raise UserError(
                        f"{label} could not be unpacked as a zip, tar or 7z archive: {error}"
                    ) from None
    return list(_list_members(output_directory))


@cache
def _list_members(directory: Path) -> tuple[Path, ...]:
    """Return the extracted files. They never change, and listing 70,000 of them takes seconds."""
    return tuple(sorted(directory.glob("*/*")))


def _extract_to_directory(archive: Path, pattern: str, output_directory: Path, label: str) -> None:
    output_directory.mkdir()
    remaining_bytes = get_max_expanded_size(archive)
    member_names: list[str] = []
    extracted_paths: dict[str, Path] = {}
    # A source archive keeps everything in one top-level directory, which the pattern may omit.
    literal_matchers, set_matchers = zip(
        compile_matchers(pattern), compile_matchers(f"*/{pattern}"), strict=True
    )
    for name, size, open_member in _iter_members(archive):
        name = name.replace("\\", "/").removeprefix("./")
        member_names.append(name)
        # Both libraries stop reading at the stated size. Skipping a tar member also decompresses it.
        remaining_bytes -= size
        if remaining_bytes < 0 or len(member_names) > MAX_MEMBERS:
            raise UserError(
                f"{label} expands over {MAX_EXPANSION} times or has over {MAX_MEMBERS:,} members. "
                "If you trust it, unpack it yourself and give the files as a path."
            )
        is_hidden = any(part.startswith(".") and part != ".." for part in name.split("/"))
        is_match = any(match(name) for match in (*literal_matchers, *set_matchers))
        if name == pattern or (is_match and not (is_hidden or is_system_file(name))):
            path = extracted_paths.setdefault(name, output_directory / f"_{len(member_names)}")
            with open_member() as member, path.open("wb") as file:
                shutil.copyfileobj(member, file)
    if not extracted_paths:
        similar_names = [name for name in member_names if name.endswith(Path(pattern).suffix)] or member_names
        raise UserError(
            f"Nothing in {label} matches member: {pattern}. It holds {', '.join(similar_names[:10])}."
        )
    literal_names = [name for name in extracted_paths if any(match(name) for match in literal_matchers)]
    selected_names = literal_names or list(extracted_paths)
    for name in extracted_paths.keys() - selected_names:
        extracted_paths[name].unlink()
    for index, name in enumerate(sorted(selected_names)):
        (output_directory / f"{index:07}").mkdir()
        extracted_paths[name].rename(output_directory / f"{index:07}" / sanitize_file_name(name))


def _iter_members(archive: Path) -> Iterator[tuple[str, int, Callable[[], IO[bytes]]]]:
    """Yield the name, size and opener of each regular file. Links are not followed."""
    if archive.suffix.lower() == ".7z":
        for name, content in _read_7z_members(archive).items():
            yield name, len(content), partial(io.BytesIO, content)
    elif zipfile.is_zipfile(archive) and not tarfile.is_tarfile(archive):
        with zipfile.ZipFile(archive) as zip_file:
            for entry in zip_file.infolist():
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, partial(zip_file.open, entry)
    else:
        with tarfile.open(archive) as tar:
            for item in tar:
                if item.isfile():
                    yield item.name, item.size, partial(tar.extractfile, item)  # type: ignore[misc]


def _read_7z_members(archive: Path) -> dict[str, bytes]:
    try:
        import py7zr.io
    except ImportError:
        raise UserError(f"{archive.name} needs py7zr. Install bertc with its `7z` extra.") from None
    factory = py7zr.io.BytesIOFactory(min(MAX_7Z_BYTES, get_max_expanded_size(archive)))
    try:
        with py7zr.SevenZipFile(archive) as file:
            entries = file.list()
            if sum(entry.uncompressed for entry in entries) > factory.limit:
                raise UserError(
                    f"{archive.name} expands to over {factory.limit:,} bytes. "
                    "If you trust it, unpack it yourself and give the files as a path."
                )
            file.extractall(factory=factory)
    except (py7zr.exceptions.ArchiveError, py7zr.PasswordRequired) as error:
        raise OSError(error) from None
    links = {entry.filename for entry in entries if entry.is_symlink}
    for member in factory.products.values():
        member.seek(0)
    return {name: member.read() for name, member in factory.products.items() if name not in links}
