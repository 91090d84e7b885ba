"""Checking that no output of a command, including standard output, is one of its inputs."""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import IO, Any

from bertc.errors import UserError

_OUTPUT_PARAMETERS = ("predictions", "output_directory")
_MODEL_PARAMETERS = ("model", "a", "b")

FileId = tuple[int, int]
"""A device and an inode, which all links to a file share."""


def protect_inputs(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that it rejects an output that is one of its `Path` arguments or model files."""

    @wraps(command)
    def run_checked(**arguments: Any) -> None:
        paths = {name: value for name, value in arguments.items() if isinstance(value, Path)}
        outputs = [paths.pop(name) for name in _OUTPUT_PARAMETERS if name in paths]
        model_files = [file for name in _MODEL_PARAMETERS for file in list_model_files(arguments.get(name))]
        reads_standard_input = str(arguments.get("file", "")) in ("None", "-")
        check_outputs(outputs, [*paths.values(), *model_files], reads_standard_input)
        command(**arguments)

    return run_checked


def list_model_files(model: str | None) -> list[Path]:
    """Return the files of a local model. An empty one is not part of it: the shell has just created it."""
    files = Path(model).expanduser().glob("*") if model else ()
    return [file for file in files if file.is_file() and file.stat().st_size]


def check_outputs(
    outputs: Iterable[Path], inputs: Iterable[Path], reads_standard_input: bool = False
) -> None:
    """Raise `UserError` if standard output or one of `outputs` is, or contains, a file of `inputs`."""
    # Without `resolve`, missing/../terms.txt would not exist until its parent directory is created.
    output_files = (item for output in outputs for item in _list_files(output.resolve(), "*"))
    output_names = {file_id: str(file) for file_id, file in output_files}
    if stdout_id := _get_stream_id(sys.stdout):
        if stdout_id in output_names:
            raise UserError(f"{output_names[stdout_id]} is also standard output. Give them different files.")
        output_names[stdout_id] = "standard output"
    if not output_names:
        return
    input_files: list[tuple[FileId | None, Path | str]] = [
        item for path in inputs for item in _list_files(path.expanduser(), "**/*")
    ]
    if reads_standard_input:
        input_files.append((_get_stream_id(sys.stdin), "on standard input"))
    for file_id, file in input_files:
        if file_id in output_names:
            hint = "If the shell's `>` emptied it, restore it. " * (file_id == stdout_id)
            raise UserError(
                f"Writing to {output_names[file_id]} would replace {file}, which is an input of this "
                f"command. {hint}Give another output path."
            )


def _list_files(path: Path, pattern: str) -> Iterator[tuple[FileId, Path]]:
    """Yield `path` if it is a regular file, or the files of that directory that match `pattern`."""
    for file in path.glob(pattern) if path.is_dir() else [path]:
        with suppress(OSError):
            if file_id := _get_file_id(file.stat()):
                yield file_id, file


def _get_stream_id(stream: IO[str]) -> FileId | None:
    try:
        return _get_file_id(os.fstat(stream.fileno()))
    except (OSError, ValueError, AttributeError):  # The stream is closed, or has no descriptor.
        return None


def _get_file_id(status: os.stat_result) -> FileId | None:
    # Some Windows file systems report inode 0 for every file.
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) and status.st_ino else None
