"""JSON responses."""

import json
from typing import Any

from fastapi import Response

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def encode_json(value: Any) -> bytes:
    """Return `value` as JSON in UTF-8. A lone surrogate, which UTF-8 cannot encode, becomes an escape."""
    return _encode(value).encode(errors="backslashreplace")


def create_json_response(content: bytes, status: int = 200) -> Response:
    return Response(content, status, media_type="application/json")
