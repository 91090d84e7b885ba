"""Exceptions that are shown without a traceback, and helpers that make text safe to put in a message."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

# The second alternative matches a password that contains a slash. Unlike a port, it is not numeric.
_LOGIN = re.compile(r"(?<=://)(?:[^\s/]*|[^\s/:@\[]*:(?!\d+/)\S*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def redact_urls(text: str) -> str:
    """Return `text` without the user information and the query string of any URL."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def remove_credentials(settings: Any) -> Any:
    """Return a copy of nested mappings and lists, with credentials removed from every `url` value."""
    if isinstance(settings, dict):
        return {
            name: redact_urls(value)
            if name == "url" and isinstance(value, str)
            else remove_credentials(value)
            for name, value in settings.items()
        }
    return [remove_credentials(item) for item in settings] if isinstance(settings, list) else settings


class UserError(Exception):
    """An error that the user can fix. It is shown without a traceback.

    `code`, `file`, `line`, `setting` and `fields` identify it to callers, which never parse the message.
    With both `file` and `line`, the message gets the prefix `FILE, line LINE: `.
    `hint` follows the message, and tells the user to change `setting`: one or several settings of a source,
    whose names replace `{setting}`.
    """

    def __init__(
        self,
        message: str,
        code: str = "",
        *,
        file: PurePath | str | None = None,
        line: int | None = None,
        setting: str | tuple[str, ...] = (),
        hint: str = "",
        **fields: Any,
    ) -> None:
        self.code, self.file, self.line, self.setting, self.hint = code, file, line, setting, hint
        self.fields = fields if line is None else fields | {"line": line}
        self.option_names: Mapping[str, str] | None = None
        """Set by a command: the option for each setting. A hint about a setting without one is omitted."""
        # Messages quote settings and libraries' errors, and are written to logs.
        self.message = redact_urls(
            message if file is None or line is None else f"{file}, line {line}: {message}"
        )
        super().__init__(self.message)

    def __str__(self) -> str:
        return f"{self.message} {hint}" if (hint := self.format_hint()) else self.message

    def format_hint(self) -> str:
        """Return `hint` with the names of the settings, or of the options in `option_names`."""
        settings = (self.setting,) if isinstance(self.setting, str) else self.setting
        if self.option_names is None:
            names = f"the source's {' and '.join(settings)}"
        elif self.option_names.keys() >= set(settings):
            names = " and ".join(self.option_names[setting] for setting in settings)
        else:
            return ""
        return redact_urls(self.hint.replace("{setting}", names, 1))


class UnreadableFileError(UserError):
    """A file can't be read as text or as a document. `cause` says why, and `suggestion` what to do."""

    def __init__(self, cause: str, suggestion: str = "", code: str = "", **fields: Any) -> None:
        super().__init__(f"{cause} {suggestion}".rstrip(), code, **fields)
        self.cause, self.suggestion = cause, suggestion


def truncate_text(text: str, max_length: int = 40) -> str:
    """Return the start of a user's text for a message, with spaces in place of control characters."""
    return "".join(char if char.isprintable() else " " for char in text[:max_length]) + "…" * (
        len(text) > max_length
    )


def require_encoding(encoding: str, setting: str, error_class: type[Exception] = UserError) -> None:
    """Raise `error_class` unless `encoding` names a text encoding. `setting` identifies it in the message."""
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise error_class(f"{setting} is not a known encoding. Try utf-8, gb18030, big5 or utf-16.") from None
