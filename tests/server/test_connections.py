"""Stalled connections are closed, and a large document blocks no other request."""

import base64
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Event, Semaphore
from urllib.parse import urlsplit

import httpx2
import pytest
from document_samples import build_minimal_docx, build_run
from fastapi import Response
from server_samples import create_test_app, run_server

from bertc.server import connections, documents

TIMEOUT_SECONDS = 0.2
HEADERS = b"POST /correct HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
LARGE_RESPONSE_BYTES = 32 << 20


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(connections, "STALL_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
    app = create_test_app("corrector")
    app.get("/large")(lambda: Response(bytes(LARGE_RESPONSE_BYTES)))
    app.get("/slow")(lambda: time.sleep(4 * TIMEOUT_SECONDS))
    with run_server(app) as url:
        yield url


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_healthy(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).status_code == 200


@pytest.mark.parametrize(
    "sent_bytes",
    [
        b"",
        HEADERS,
        HEADERS + b"Content-Length: 100\r\n\r\n{",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea",
        b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ],
    ids=["no_request", "partial_headers", "partial_body", "partial_second_request", "unread_response"],
)
def test_stalled_connections_stop_counting_towards_the_limit(url, sent_bytes, capfd):
    with ExitStack() as stack:
        for _ in range(connections.MAX_CONNECTIONS - 1):
            stack.enter_context(connect(url)).sendall(sent_bytes)
        wait_until(lambda: is_healthy(url))
    assert "Error" not in capfd.readouterr().err


def test_connection_below_the_minimum_rate_is_closed(url):
    with connect(url) as connection, pytest.raises(ConnectionError):
        connection.sendall(HEADERS + b"Content-Length: 10000\r\n\r\n")
        for _ in range(500):
            connection.sendall(b" ")
            time.sleep(0.02)


def test_slow_endpoint_does_not_time_out(url):
    assert httpx2.get(f"{url}/slow", timeout=30, trust_env=False).status_code == 200


def test_upload_that_makes_progress_does_not_time_out(url, monkeypatch):
    monkeypatch.setattr(connections, "STALL_TIMEOUT_SECONDS", 1)

    def generate_body():
        for _ in range(25):
            yield b" " * connections.MIN_PROGRESS_BYTES
            time.sleep(0.05)
        yield json.dumps({"texts": ["很不措"]}).encode()

    headers = {"Content-Type": "application/json"}
    response = httpx2.post(f"{url}/correct", content=generate_body(), headers=headers, trust_env=False)
    assert response.json()["results"][0]["corrected"] == "很不错"


def test_documents_are_read_while_large_documents_are_being_parsed(monkeypatch):
    started, released = Semaphore(0), Event()

    def open_blocking(name, *arguments, open_document=documents.open_document, **options):
        if name.startswith("blocking"):
            started.release()
            assert released.wait(60)
        return open_document(name, *arguments, **options)

    def read_document(name, data):
        body = {"name": name, "data": base64.b64encode(data).decode()}
        response = httpx2.post(f"{url}/documents/read", json=body, timeout=30, trust_env=False)
        return [passage["text"] for passage in response.json()["results"]]

    monkeypatch.setattr(documents, "open_document", open_blocking)
    monkeypatch.setattr(documents, "MAX_SMALL_DOCUMENT_BYTES", 10_000)
    large_file = build_minimal_docx(build_run("天气"), *[""] * 2000)
    assert len(large_file) < 10_000  # Only its uncompressed size is large.
    with run_server(create_test_app("corrector")) as url, ThreadPoolExecutor(4) as clients:
        try:
            blocked = [clients.submit(read_document, "blocking.docx", large_file)]
            assert started.acquire(timeout=30)
            assert read_document("large.docx", large_file) == ["天气"]
            blocked += [clients.submit(read_document, "blocking.docx", large_file) for _ in range(3)]
            assert started.acquire(timeout=30)
            assert read_document("small.docx", build_minimal_docx(build_run("你好"))) == ["你好"]
        finally:
            released.set()
        assert [future.result() for future in blocked] == [["天气"]] * 4
