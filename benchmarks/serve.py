"""`bertc serve` against a plain FastAPI wrapper around the same class, with many clients and with one."""

import argparse
import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from harness import TINY, generate_text, report_case

from bertc.text.windows import split_sentences

CLIENTS = [32, 1]
ROUNDS = 1 if TINY else 5
PATHS = {"corrector": "/correct", "tagger": "/tag"}
PEER_STYLES = ["def", "async"]


class Server(NamedTuple):
    port: int
    process: psutil.Process


class Round(NamedTuple):
    rate: float
    latencies: list[float]
    processor_seconds: float
    """The server's processor time per request."""


def run_peer(bundles: list[str]) -> None:
    """Serve two wrappers: `def` calls the model in a thread pool, and `async` in the event loop."""
    import uvicorn
    from fastapi import FastAPI
    from fastapi.responses import JSONResponse
    from pydantic import BaseModel

    from bertc.bundles.bundle import get_bundle_kind
    from bertc.files import to_json_value
    from bertc.kinds import get_predictor_class

    class Body(BaseModel):
        texts: list[str]

    def add_routes(model: Any) -> None:
        def handle_request(body: Body) -> JSONResponse:
            results = model.predict(body.texts)
            if model.kind == "corrector":
                pairs = zip(results, body.texts, strict=True)
                results = [{"corrected": model.line(edits, text), "edits": edits} for edits, text in pairs]
            return JSONResponse({"results": to_json_value(results)})

        async def handle_request_in_loop(body: Body) -> JSONResponse:
            return handle_request(body)

        app.post(f"/def{PATHS[model.kind]}")(handle_request)
        app.post(f"/async{PATHS[model.kind]}")(handle_request_in_loop)

    app = FastAPI()
    for bundle in bundles:
        add_routes(get_predictor_class(get_bundle_kind(bundle)).from_pretrained(bundle))
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, http="h11", log_level="warning", access_log=False)).run([listener])


@contextmanager
def start_server(*arguments: str) -> Iterator[Server]:
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            for line in process.stderr or ():
                lines.append(line)
                if match := re.match(r"Serving.* at http://127.0.0.1:(\d+)", line):
                    break
            else:
                sys.exit("".join(lines))
            yield Server(int(match[1]), psutil.Process(process.pid))
        finally:
            process.terminate()


async def run_client(port: int, path: str, sentences: Iterator[str], end: float) -> list[tuple[float, bytes]]:
    """Post one sentence at a time. An HTTP library would use as much processor time as the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
    responses: list[tuple[float, bytes]] = []
    while not responses or time.perf_counter() < end:
        body, start = json.dumps({"texts": [next(sentences)]}).encode(), time.perf_counter()
        writer.write(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
        reply = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", reply)
        assert length and reply.startswith(b"HTTP/1.1 200"), reply
        response = await reader.readexactly(int(length[1]))
        responses.append((time.perf_counter() - start, response))
    writer.close()
    return responses


async def generate_load(
    server: Server, path: str, sentences: list[str], clients: int, seconds: float
) -> Round:
    stream, start, processor_seconds = (
        cycle(sentences),
        time.perf_counter(),
        sum(server.process.cpu_times()[:2]),
    )
    answers = await asyncio.gather(
        *(run_client(server.port, path, stream, start + seconds) for _ in range(clients))
    )
    latencies = [latency for item in answers for latency, _ in item]
    rate, processor_seconds = (
        len(latencies) / (time.perf_counter() - start),
        sum(server.process.cpu_times()[:2]) - processor_seconds,
    )
    return Round(rate, latencies, processor_seconds / len(latencies))


def summarize_latencies(rounds: list[Round], prefix: str = "") -> dict[str, float]:
    median, p99 = np.percentile([latency for item in rounds for latency in item.latencies], [50, 99])
    processor_seconds = np.median([item.processor_seconds for item in rounds])
    seconds = {"p50_ms": median, "p99_ms": p99, "processor_ms": processor_seconds}
    return {prefix + name: round(float(value) * 1000, 2) for name, value in seconds.items()}


def compare_servers(kind: str, ours: Server, peer: Server, sentences: list[str], seconds: float) -> None:
    """Report throughput against the faster wrapper. Rounds alternate, so that system load affects all."""
    sides = {"ours": (ours, PATHS[kind])} | {style: (peer, f"/{style}{PATHS[kind]}") for style in PEER_STYLES}
    responses = [
        asyncio.run(run_client(server.port, path, iter(sentences), 0)) for server, path in sides.values()
    ]
    assert len({response for ((_, response),) in responses}) == 1, responses
    for clients in CLIENTS:
        rounds: dict[str, list[Round]] = {name: [] for name in sides}
        for _ in range(ROUNDS + 1):
            for name, side in sides.items():
                rounds[name].append(asyncio.run(generate_load(*side, sentences, clients, seconds)))
        rounds = {name: item[1:] for name, item in rounds.items()}  # The first warms up.
        rates = {name: float(np.median([result.rate for result in item])) for name, item in rounds.items()}
        best = max(PEER_STYLES, key=rates.__getitem__)
        metrics: dict[str, Any] = summarize_latencies(rounds["ours"]) | summarize_latencies(
            rounds[best], "peer_"
        )
        metrics["peers"] = {style: round(rates[style], 1) for style in PEER_STYLES}
        metrics["characters"] = round(float(np.mean(list(map(len, sentences)))))
        case = f"{kind}, {clients} client{'s' * (clients > 1)}"
        report_case(case, rates["ours"], rates[best], "requests/s", **metrics)


def save_random_bundles(directory: Path, text: str) -> list[str]:
    from predict_models import build_random_bundles

    from bertc.bundles.bundle import save_bundle

    for kind, bundle in build_random_bundles("default", text.split()).items():
        save_bundle(bundle, directory / kind)
    return [str(directory / kind) for kind in PATHS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="*", help="A corrector, a tagger or both. By default, random ones.")
    parser.add_argument("--text", type=Path, help="A text file. Each request is one of its sentences.")
    parser.add_argument("--seconds", type=float, default=2, help="Of each round.")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        return run_peer(arguments.bundles)
    from bertc.bundles.bundle import get_bundle_kind

    text = arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(generate_text(200_000))
    sentences = [text[start:end] for start, end in split_sentences(text)]
    np.random.default_rng(0).shuffle(sentences)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bundles = arguments.bundles or save_random_bundles(directory, text)
        ours = stack.enter_context(start_server("-m", "bertc.cli", "serve", *bundles, "--port=0"))
        peer = stack.enter_context(start_server(__file__, *bundles, "--as-peer"))
        for bundle in bundles:
            compare_servers(get_bundle_kind(bundle), ours, peer, sentences, arguments.seconds)


if __name__ == "__main__":
    main()
