import asyncio
import random
from threading import Event
from types import SimpleNamespace

import pytest
from fastapi import HTTPException

from bertc.server import batching
from bertc.server.batching import Batcher
from bertc.server.models import ServedModel
from bertc.tasks.predict import Predictor


async def is_never_disconnected():
    return False


class EchoPredictor(Predictor):
    """Records its batches, raises on `bad`, and blocks on `slow` until `released` is set."""

    kind = "classification"

    def __init__(self):
        self.batches, self.released = [], Event()

    def predict(self, text, top=0):
        self.batches.append(text)
        if "bad" in text:
            raise ValueError
        if "slow" in text:
            assert self.released.wait(20)
        return [f"{item}{top}" for item in text]

    def predict_batch(self, inputs, options):
        return self.predict([text for (text,) in inputs], **options)


def submit_concurrently(batcher, requests):
    async def send_requests():
        calls = (
            batcher.submit([[text] for text in texts], options, is_never_disconnected)
            for texts, options in requests
        )
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(send_requests())


@pytest.fixture(autouse=True)
def fixed_batch_size(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_CHARACTERS", batching.MIN_BATCH_CHARACTERS)


def test_concurrent_requests_with_equal_options_share_a_batch():
    model = EchoPredictor()
    submit_concurrently(
        Batcher(model.predict_batch), [([str(index)], {"top": index % 2}) for index in range(6)]
    )
    assert model.batches == [["0", "2", "4"], ["1", "3", "5"]]


@pytest.mark.parametrize("inline_seconds", [0, 1])
def test_each_request_gets_its_own_results_or_its_own_error(inline_seconds):
    rng, model = random.Random(0), EchoPredictor()
    requests = [
        (
            [f"{index}.{text_index}" * rng.choice([1, 40]) for text_index in range(rng.choice([1, 3, 30]))],
            {"top": rng.randrange(3)},
        )
        for index in range(60)
    ]
    for texts, _ in requests[::7]:
        texts.insert(rng.randrange(len(texts)), "bad")
    results = submit_concurrently(Batcher(model.predict_batch, inline_seconds), requests)
    assert any("bad" in batch and len({text[:2] for text in batch}) > 2 for batch in model.batches)
    for (texts, options), result in zip(requests, results, strict=True):
        assert isinstance(result, ValueError) if "bad" in texts else result == model.predict(texts, **options)


@pytest.mark.parametrize(("top", "batch_index"), [(0, 0), (1, 1)])
def test_a_request_waits_for_one_batch_of_a_larger_one_at_most(top, batch_index):
    model = EchoPredictor()
    submit_concurrently(
        Batcher(model.predict_batch), [(["天" * 50] * 200, {"top": 0}), (["气"], {"top": top})]
    )
    assert "气" in model.batches[batch_index] and len(model.batches) > 15


@pytest.mark.parametrize(("blocked_length", "other_length"), [(2000, 1), (6000, 1), (6000, 2000)])
def test_request_is_not_blocked_by_a_much_longer_text(blocked_length, other_length):
    async def send_requests():
        model, request = (
            ServedModel("echo", EchoPredictor()),
            SimpleNamespace(is_disconnected=is_never_disconnected),
        )
        large = asyncio.create_task(model.predict(["slow", "天" * blocked_length], {}, request))
        await asyncio.sleep(0.01)
        assert await model.predict(["a" * other_length], {}, request) and not large.done()
        model.predictor.released.set()
        assert len(await large) == 2

    asyncio.run(send_requests())


@pytest.mark.parametrize(("limit", "value"), [("MAX_QUEUED_REQUESTS", 2), ("MAX_QUEUED_CHARACTERS", 5)])
def test_full_queue_rejects_requests_and_recovers(monkeypatch, limit, value):
    monkeypatch.setattr(batching, limit, value)
    batcher = Batcher(EchoPredictor().predict_batch)
    for _ in range(2):
        *results, error = submit_concurrently(batcher, [(["天气"], {})] * 3)
        assert results == [["天气0"]] * 2 and error.status_code == 429 and error.headers["Retry-After"]


def test_processing_stops_when_the_client_disconnects(monkeypatch):
    async def is_always_disconnected():
        return True

    async def send_requests():
        model = EchoPredictor()
        batcher = Batcher(model.predict_batch)
        with pytest.raises(HTTPException):
            await batcher.submit([["slow"]] * 1000, {}, is_always_disconnected)
        model.released.set()
        assert await batcher.submit([["a"]], {}, is_never_disconnected) == ["a0"]
        assert model.batches[1:] == [["a"]]

    monkeypatch.setattr(batching, "POLL_SECONDS", 0.01)
    asyncio.run(send_requests())
