"""Middleware for authorisation, request size limits, and error logs that omit users' text."""

import logging
import re
import secrets
import traceback

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertc.server.errors import RequestError, build_limit_error, build_queue_error

MAX_BODY_BYTES = 4 << 20
MAX_DOCUMENT_BODY_BYTES = 32 << 20
MAX_IN_FLIGHT_BYTES = 128 << 20
"""The total over all requests in progress. Requests of up to `SMALL_BODY_BYTES` are exempt."""
SMALL_BODY_BYTES = 16 << 10

LOOPBACK_HOST = re.compile(rb"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)
PUBLIC_PATHS = re.compile(r"/(health|docs|openapi\.json|(page|swagger)/.*)?")
"""These paths reveal nothing about the models, and browsers and probes request them without a token."""

log = logging.getLogger("uvicorn.error")


class RequestGuard:
    """ASGI middleware. Without `token`, it accepts only local programs and same-origin pages."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token, self._in_flight_bytes = app, token, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        max_bytes, received_bytes = (
            MAX_DOCUMENT_BODY_BYTES if scope["path"].startswith("/documents/") else MAX_BODY_BYTES,
            0,
        )

        async def receive_within_limits() -> Message:
            nonlocal received_bytes
            message = await receive()
            byte_count = len(message.get("body", b""))
            received_bytes, self._in_flight_bytes = (
                received_bytes + byte_count,
                self._in_flight_bytes + byte_count,
            )
            _check_size(received_bytes, max_bytes)
            if (
                byte_count
                and received_bytes > SMALL_BODY_BYTES
                and self._in_flight_bytes > MAX_IN_FLIGHT_BYTES
            ):
                raise build_queue_error()
            return message

        try:
            self._validate_headers(scope, max_bytes)
            await self.app(scope, receive_within_limits, send)
        except RequestError as error:
            await error.build_response()(scope, receive, send)
        except Exception as error:
            # An exception's message may contain a user's text. Its traceback contains only source code.
            log.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            failure = RequestError(500, "internal_error", "The server failed. Its log says where.")
            await failure.build_response()(scope, receive, send)
        finally:
            self._in_flight_bytes -= received_bytes

    def _validate_headers(self, scope: Scope, max_bytes: int) -> None:
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"")
        if self.token:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            is_authorized = scheme.lower() == b"bearer" and secrets.compare_digest(token, self.token.encode())
            if not is_authorized and not PUBLIC_PATHS.fullmatch(scope["path"]):
                detail = "Send the server's token in the header `Authorization: Bearer TOKEN`."
                raise RequestError(401, "unauthorized", detail, {"WWW-Authenticate": "Bearer"})
        # DNS rebinding can point any site's name at 127.0.0.1, and any site can send a cross-origin POST.
        elif not LOOPBACK_HOST.fullmatch(host):
            detail = "Ask for localhost. To use another name, start it with BERTC_TOKEN set."
            raise RequestError(403, "forbidden", detail)
        elif headers.get(b"origin", b"http://" + host) != b"http://" + host:
            raise RequestError(403, "forbidden", "Pages of other sites may not call this server.")
        if scope["method"] == "POST":
            _check_size(int(headers.get(b"content-length", 0)), max_bytes)
            if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
                detail = "Send JSON, with the header `Content-Type: application/json`."
                raise RequestError(415, "invalid_json", detail)


def _check_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise build_limit_error("The request", max_bytes >> 20, "MiB")
