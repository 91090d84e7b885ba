"""The output directory of `bertc proofread`: it has one writer, and replaced files are backed up."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from bertc.documents.inputs import BACKUP_DIRECTORY_NAME, LOCK_FILE, REVIEW_FILE, find_inputs, get_file_id
from bertc.errors import UserError
from bertc.files import write_atomically


@dataclass
class Outputs:
    directory: Path
    names: dict[Path, Path]
    """Maps each file to proofread to its result's path in `directory`."""
    skipped: dict[Path, str]
    """Maps each file or directory that is not proofread to the reason."""
    backup_directory: Path | None = field(default=None, init=False)
    """Where the files that results replaced were moved, if there were any."""

    @classmethod
    def from_paths(cls, paths: Sequence[Path], directory: Path, resources: Sequence[Path] = ()) -> "Outputs":
        """Return the output paths for `paths`. Raises UserError if one would replace an input.

        `resources` are the bundle and the term lists.
        """
        inputs = find_inputs(paths, directory, resources)
        outputs = cls(directory, _make_names_unique(inputs.documents), inputs.skipped)
        original_ids = set(map(get_file_id, outputs.names)) - {None}
        resources_by_id = {get_file_id(path): path for path in resources if path.exists()}
        for name in (*outputs.names.values(), REVIEW_FILE):
            path = directory / name
            if get_file_id(path) in original_ids:
                raise UserError(f"{path} is an original, and must stay. Give --out another directory.")
            for file_id in map(get_file_id, (path, *Path(os.path.realpath(path.parent), name.name).parents)):
                if resource := resources_by_id.get(file_id):
                    raise UserError(
                        f"Writing {path} would change the input {resource}. Give --out another directory."
                    )
        return outputs

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Create `directory`, and raise if another process writes to it, above it or in a part of it."""
        lock_path = self.directory / LOCK_FILE
        subdirectories = {parent for name in self.names.values() for parent in name.parents[:-1]}
        overlapping = [
            *self.directory.resolve().parents,
            *(self.directory / subdirectory for subdirectory in subdirectories),
        ]
        with ExitStack() as stack:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(lock_path, blocking=False))
                stack.callback(_remove_lock_file, lock_path)
                for directory in overlapping:
                    if os.access(directory / LOCK_FILE, os.W_OK):
                        FileLock(directory / LOCK_FILE).acquire(blocking=False).lock.release()
            except Timeout as error:
                raise UserError(
                    f"Another bertc proofread is writing to {Path(error.lock_file).parent}. "
                    "Wait for it to finish, or give --out another directory."
                ) from None
            except OSError as error:
                raise UserError(
                    f"--out {self.directory} is not a writable directory: {error.strerror}."
                ) from None
            yield

    def write(self, name: Path, data: bytes) -> None:
        """Write `data` to `name` in `directory`.

        An existing file may have manual edits, so it is backed up.
        """
        path = self.directory / name
        try:
            if path.is_file() and path.read_bytes() == data:
                return
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(data)
                if os.path.lexists(path):
                    timestamp = f"{datetime.now():%Y%m%d-%H%M%S.%f}"
                    self.backup_directory = (
                        self.backup_directory or self.directory / BACKUP_DIRECTORY_NAME / timestamp
                    )
                    (self.backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(self.backup_directory / name)
        except OSError as error:
            raise UserError(f"{path} can't be written: {error.strerror}.") from None


def _remove_lock_file(path: Path) -> None:
    """Call with the lock held: filelock rejects a lock on an unlinked file. Windows removes it on release."""
    with suppress(OSError):
        path.unlink()


def _make_names_unique(names: dict[Path, Path]) -> dict[Path, Path]:
    """On a name collision, all names keep their distinguishing directories, or else get a numeric suffix."""
    if len(set(map(_normalize_file_name, names.values()))) < len(names):
        # resolve() would rename links, and commonpath() rejects paths on different Windows drives.
        absolute_paths = {file: os.path.splitdrive(os.path.abspath(file))[1] for file in names}  # noqa: PTH100
        common_directory = os.path.commonpath(
            [Path(absolute_path).parent for absolute_path in absolute_paths.values()]
        )
        names = {
            file: Path(absolute_path).relative_to(common_directory)
            for file, absolute_path in absolute_paths.items()
        }
    used_names, unique_names = {_normalize_file_name(REVIEW_FILE)}, {}
    for file, name in names.items():
        candidates = chain([name], (name.with_stem(f"{name.stem} ({number})") for number in count(2)))
        unique_names[file] = next(
            candidate for candidate in candidates if _normalize_file_name(candidate) not in used_names
        )
        used_names.add(_normalize_file_name(unique_names[file]))
    return unique_names


def _normalize_file_name(name: Path) -> str:
    """Return a key that is equal for names that a case-insensitive file system treats as one."""
    return unicodedata.normalize("NFC", str(name)).casefold()
