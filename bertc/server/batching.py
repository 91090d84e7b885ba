"""Dynamic batching: concurrent requests share one call of the model."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from bertc.server.errors import RequestError, build_queue_error
from bertc.text.windows import Texts

MAX_QUEUED_REQUESTS = 512
MAX_QUEUED_CHARACTERS = 2_000_000
TARGET_BATCH_SECONDS = 0.25
"""The target duration of a full batch.

Batch size follows the measured throughput, within the bounds below.
"""
MIN_BATCH_CHARACTERS, MAX_BATCH_CHARACTERS = 512, 32_768
POLL_SECONDS = 0.5

Options = dict[str, Any]
PredictBatch = Callable[[list[Texts], Options], list[bytes]]


def count_characters(inputs: Sequence[Texts]) -> int:
    """Return the total length of `inputs`, counting an empty text as 1."""
    return sum(len(text) or 1 for texts in inputs for text in texts)


@dataclass(eq=False)
class QueuedRequest:
    """A request's inputs, and the results computed so far."""

    inputs: list[Texts]
    options: Options
    results: list[bytes] = field(default_factory=list)
    error: Exception | None = None
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)

    def get_next_inputs(self, capacity: int) -> list[Texts]:
        """Return pending inputs until `capacity` characters are reached, and at least one."""
        selected = []
        for texts in islice(self.inputs, len(self.results), None):
            selected.append(texts)
            if (capacity := capacity - count_characters([texts])) <= 0:
                break
        return selected


class Batcher:
    """A request queue with one worker thread. Requests with equal options share each batch equally."""

    def __init__(self, predict_batch: PredictBatch, inline_seconds: float = 0) -> None:
        """A batch estimated at under `inline_seconds` runs in the event loop, which saves a thread switch."""
        self._predict_batch, self._inline_seconds, self._executor = (
            predict_batch,
            inline_seconds,
            ThreadPoolExecutor(1),
        )
        self._queue: dict[QueuedRequest, None] = {}
        """An ordered set, in round-robin order."""
        self._queued_characters = 0
        self._characters_per_second = 0.0
        """The throughput of the last batch."""
        self._worker: asyncio.Task[None] | None = None

    async def submit(
        self, inputs: list[Texts], options: Options, is_disconnected: Callable[[], Awaitable[bool]]
    ) -> list[bytes]:
        """Return one result per input. Raises RequestError on a full queue or a client disconnect."""
        character_count = count_characters(inputs)
        if (
            len(self._queue) >= MAX_QUEUED_REQUESTS
            or self._queued_characters + character_count > MAX_QUEUED_CHARACTERS
        ):
            raise build_queue_error()
        request = QueuedRequest(inputs, options)
        self._queue[request] = None
        self._queued_characters += character_count
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._process_queue())
        try:
            while not (await asyncio.wait([request.done], timeout=POLL_SECONDS))[0]:
                if await is_disconnected():
                    raise RequestError(408, "client_disconnected", "The client has disconnected.")
        finally:
            self._queue.pop(request, None)
            self._queued_characters -= character_count
        if request.error:
            raise request.error
        return request.results

    async def _process_queue(self) -> None:
        while self._queue:
            batch = self._build_next_batch()
            if (
                sum(map(count_characters, batch.values()))
                < self._characters_per_second * self._inline_seconds
            ):
                self._run_batch(batch)
            else:
                await asyncio.get_running_loop().run_in_executor(self._executor, self._run_batch, batch)
            for request in batch:
                if request in self._queue:
                    del self._queue[request]
                    if request.error or len(request.results) == len(request.inputs):
                        request.done.set_result(None)
                    else:
                        self._queue[request] = None
            if self._queue:
                await asyncio.sleep(0.001)  # Yield, so that responses are sent and new requests are queued.

    def _build_next_batch(self) -> dict[QueuedRequest, list[Texts]]:
        options = next(iter(self._queue)).options
        compatible_requests = [request for request in self._queue if request.options == options]
        capacity = int(
            min(
                max(self._characters_per_second * TARGET_BATCH_SECONDS, MIN_BATCH_CHARACTERS),
                MAX_BATCH_CHARACTERS,
            )
        )
        batch, capacity_per_request = {}, capacity // len(compatible_requests)
        for request in compatible_requests:
            batch[request] = request.get_next_inputs(capacity_per_request)
            if (capacity := capacity - count_characters(batch[request])) <= 0:
                break
        return batch

    def _run_batch(self, batch: dict[QueuedRequest, list[Texts]]) -> None:
        """If the batch fails, retry each request alone, so that only the failing one gets the error."""
        first_request, start_time = next(iter(batch)), time.perf_counter()
        inputs = [texts for request_inputs in batch.values() for texts in request_inputs]
        try:
            results = iter(self._predict_batch(inputs, first_request.options))
        except Exception as error:
            if len(batch) == 1:
                first_request.error = error
            else:
                for request, request_inputs in batch.items():
                    self._run_batch({request: request_inputs})
            return
        for request, request_inputs in batch.items():
            request.results += islice(results, len(request_inputs))
        self._characters_per_second = count_characters(inputs) / (time.perf_counter() - start_time)
