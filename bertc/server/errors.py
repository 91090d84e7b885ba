"""Error responses: `detail` is an English sentence, and `code` and the other fields are for programs."""

from collections.abc import Mapping
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError

from bertc.errors import UserError
from bertc.server.responses import create_json_response, encode_json


class RequestError(HTTPException):
    def __init__(
        self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None, **fields: Any
    ) -> None:
        super().__init__(status, detail, headers)
        self.code, self.fields = code, fields

    def build_response(self) -> Response:
        content = encode_json({"detail": self.detail, "code": self.code, **self.fields})
        response = create_json_response(content, self.status_code)
        response.headers.update(self.headers or {})
        return response


def build_queue_error() -> RequestError:
    detail = "The server's queue is full. Try again shortly."
    return RequestError(429, "queue_full", detail, {"Retry-After": "1"})


def build_limit_error(subject: str, limit: int, unit: str, hint: str = "") -> RequestError:
    detail = f"{subject} is over the limit of {limit:,} {unit}. {hint}".rstrip()
    return RequestError(413, "too_large", detail, limit=limit, unit=unit)


async def _handle_request_error(_: Request, error: RequestError) -> Response:
    return error.build_response()


async def _handle_user_error(_: Request, error: UserError) -> Response:
    return RequestError(422, error.code or "invalid_input", str(error), **error.fields).build_response()


async def _handle_undecodable_body(*_: Any) -> Response:
    return RequestError(400, "invalid_json", "The body can't be read as JSON in UTF-8.").build_response()


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    """Report one error. FastAPI would list all of them, each with a copy of the input."""
    # Among the members of a union, the one with the deepest location is the intended one.
    issue = max(error.errors(), key=lambda issue: (issue["type"].endswith("too_long"), len(issue["loc"])))
    field, *path = issue["loc"][1:] or [None]
    if issue["type"] == "json_invalid":
        detail = f"The body is not JSON, from character {field}."
        return RequestError(400, "invalid_json", detail).build_response()
    cause = "there is no such field" if issue["type"] == "extra_forbidden" else issue["msg"]
    indices = "".join(f"[{step}]" for step in path if isinstance(step, int))
    detail = f"{field or 'The body'}{indices}: {cause.removeprefix('Value error, ')}."
    if issue["type"].endswith("too_long"):
        unit = "characters" if issue["type"] == "string_too_long" else "items"
        fields = {"field": field, "limit": issue["ctx"]["max_length"], "unit": unit}
        return RequestError(413, "too_large", detail, **fields).build_response()
    return RequestError(422, "invalid_field", detail, field=field).build_response()


EXCEPTION_HANDLERS: dict[Any, Any] = {
    RequestError: _handle_request_error,
    RequestValidationError: _handle_validation_error,
    UserError: _handle_user_error,
    400: _handle_undecodable_body,
}
