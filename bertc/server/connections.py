"""uvicorn's configuration, with a timeout for connections that stall before, in or after a request."""

import asyncio

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 1_000
STALL_TIMEOUT_SECONDS = 30.0
MIN_PROGRESS_BYTES = 1 << 10


class TimeoutProtocol(H11Protocol):
    """Aborts a connection whose client transfers under `MIN_PROGRESS_BYTES` in `STALL_TIMEOUT_SECONDS`.

    uvicorn's own timer covers only the idle time between two requests. A request that is waiting for the
    model never times out.
    """

    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def _cancel_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()

    def _restart_timer(self) -> None:
        self._cancel_timer()
        self._received_bytes, self._buffered_bytes = 0, self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(STALL_TIMEOUT_SECONDS, self._check_progress)

    def _check_progress(self) -> None:
        buffered_bytes = self.transport.get_write_buffer_size()
        progress_bytes = self._received_bytes + abs(self._buffered_bytes - buffered_bytes)
        is_waiting_for_client = buffered_bytes > 0 or self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if is_waiting_for_client and progress_bytes < MIN_PROGRESS_BYTES:
            self.transport.abort()
        else:
            self._restart_timer()


def create_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        http=TimeoutProtocol,  # It extends h11. httptools would accept headers of any size.
        ws="none",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=10,
    )
    return uvicorn.Server(config)
