"""Turning termination signals into exceptions, so that cleanup code runs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Windows has no SIGHUP, and only Windows has SIGBREAK.
_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]


class Termination:
    """A context in which SIGINT raises KeyboardInterrupt, and the other signals raise SystemExit."""

    def __init__(self) -> None:
        self._is_deferred = False
        self._pending_signal = 0

    def __enter__(self) -> "Termination":
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in _SIGNALS
            if is_main_thread and signal.getsignal(signal_number) not in (signal.SIG_IGN, None)
        }
        return self

    def __exit__(self, *exception: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Delay the exception until the end of the block."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
            if signal_number := self._pending_signal:
                self._pending_signal = 0
                self._handle_signal(signal_number, None)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._is_deferred:
            self._pending_signal = signal_number
        else:
            raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
