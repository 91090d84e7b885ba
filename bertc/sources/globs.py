"""Selecting files by a glob: on disk, in an archive or in a data set.

`*` matches within one path component, and `**` matches any number of directories. Square brackets are literal
if a name contains them, as in `资料[12]`, and otherwise denote a character set.
"""

import glob
import re
from collections.abc import Callable, Collection
from itertools import takewhile
from pathlib import Path

# Metadata files and directories of Windows, macOS, Office, WSL and network drives.
_SYSTEM_NAME = re.compile(
    r"(eh)?thumbs\.db|desktop\.ini|~\$.*|~.*\.tmp|.*:Zone\.Identifier|Icon\r"
    r"|__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found",
    re.IGNORECASE,
)


def is_system_file(name: str) -> bool:
    """Return whether any component of the path is a metadata file of an operating system or Office."""
    return any(_SYSTEM_NAME.fullmatch(part) for part in name.split("/"))


def find_files(path: Path) -> list[Path]:
    """Return the files of a directory or a glob, sorted by name, without hidden and system files."""
    root = next((directory for directory in (path, *path.parents) if directory.is_dir()), Path())
    pattern = ""
    for part in path.relative_to(root).parts or ["**"]:
        literal = f"{pattern}/{_escape_brackets(part)}".lstrip("/")
        exists = "[" in part and any(glob.iglob(literal, root_dir=root, recursive=True))  # noqa: PTH207
        pattern = literal if exists else f"{pattern}/{part}".lstrip("/")
    names = sorted(set(glob.iglob(pattern, root_dir=root, recursive=True)))  # noqa: PTH207
    paths = (root / name for name in names if not is_system_file(Path(name).as_posix()))
    return [file for file in paths if not file.is_dir()]


def compile_matchers(pattern: str) -> list[Callable[[str], object]]:
    """Return two match functions: one reads brackets literally, and the other as character sets."""
    from fsspec.utils import glob_translate

    # Within a path component, `**` is equivalent to `*`.
    pattern = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/"))
    return [re.compile(glob_translate(variant)).match for variant in (_escape_brackets(pattern), pattern)]


def filter_names(names: Collection[str], pattern: str) -> list[str]:
    """Return the sorted names that match `pattern`. Literal brackets take precedence over character sets."""
    literal, match_sets = compile_matchers(pattern)
    return sorted(filter(literal, names)) or sorted(filter(match_sets, names))


def get_static_prefix(pattern: str) -> str:
    """Return the directory that contains every match: the pattern up to its first wildcard or `..`."""
    return "/".join(takewhile(re.compile(r"[^*?\[.][^*?\[]*").fullmatch, pattern.split("/")[:-1]))


def _escape_brackets(pattern: str) -> str:
    return pattern.replace("[", "[[]")
