"""The simulated cost of the published size before training. It needs Linux and about 8 GB of disk.

graph: `--dag` and a dry run of the 315M preset. duplicates: the whole corpus stage, on many short documents
with a known number of exact and near copies. loader: that preset's batches, from sparse token shards. There
is no peer. Each measurement has its own process, to measure its memory.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from harness import TINY, generate_text, report_case

from bertc.corpus.tokens import FORMAT
from bertc.corpus.vocab import learn_tokenizer
from bertc.files import read_json, write_json
from bertc.settings.load import HOME, load_settings, preset_path
from bertc.text.tokenizer import Tokenizer

PRESET = preset_path("bertc-315m")
DOCUMENTS_IN_FILE = 1_000 if TINY else 250_000
DOCUMENT_CHARACTERS = 40
DUPLICATE_FRACTION = 0.1
DOCUMENT_TOKENS = 1_000
LOADER_STEPS = 1 if TINY else 40

Measurement = dict[str, Any]
"""`seconds` is the reported value, and the other fields are details."""


def measure_graph(directory: Path, _: argparse.Namespace) -> Iterator[Measurement]:
    snakemake = [sys.executable, "-m", "snakemake", "--snakefile", str(HOME / "Snakefile")]
    environment = os.environ | {"BERTC_CACHE": str(directory / "cache")}
    for flag in ("--dag", "--dry-run"):
        start = time.perf_counter()
        command = [*snakemake, flag, "--configfile", str(PRESET)]
        subprocess.run(command, cwd=directory, env=environment, capture_output=True, check=True)
        yield {"flag": flag, "seconds": time.perf_counter() - start}


def measure_deduplication(directory: Path, options: argparse.Namespace) -> Iterator[Measurement]:
    """Each file but the first repeats documents of the previous one, half with one character changed."""
    documents, rng, copies = int(options.documents), np.random.default_rng(0), 0
    previous = np.zeros((0, DOCUMENT_CHARACTERS + 1), "<u2")
    for first in range(0, documents, DOCUMENTS_IN_FILE):
        count = min(DOCUMENTS_IN_FILE, documents - first)
        lines = rng.integers(ord("一"), ord("龥"), (count, DOCUMENT_CHARACTERS + 1)).astype("<u2")
        lines[:, -1] = ord("\n")
        copied = min(len(previous), round(count * DUPLICATE_FRACTION))
        lines[:copied] = previous[len(previous) - copied :]
        lines[: copied // 2, -2] = ord("〇")
        (directory / f"{first:012}.txt").write_text(lines.tobytes().decode("utf-16-le"), "utf-8")
        previous, copies = lines, copies + copied
    yield {
        "documents": documents,
        "copies_planted": copies,
        "near_copies_among_them": copies // 2,
    } | _run_in_subprocess(_time_cleaning, directory)


def _time_cleaning(directory: Path) -> Measurement:
    from bertc.corpus.clean import clean_corpus

    corpus = {"sources": [{"path": str(directory / "*.txt")}], "exclude": [], "shards": 64}
    start, before = time.process_time(), _read_memory_mb("VmRSS")
    clean_corpus(load_settings({"corpus": corpus}).corpus, [], directory / "clean", worker_count=1)
    (source,) = read_json(directory / "clean" / "report.json")["sources"]
    return {
        "copies_found": source["dropped"].get("duplicate", 0),
        "near_copies_found": source["dropped"].get("near_duplicate", 0),
        "seconds": time.process_time() - start,
        "peak_mb": _read_memory_mb("VmHWM"),
        "bytes_a_document": round((_read_memory_mb("VmHWM") - before) * 1e6 / source["documents_read"]),
    }


def measure_loader(directory: Path, options: argparse.Namespace) -> Iterator[Measurement]:
    settings = load_settings(PRESET)
    learn_tokenizer(generate_text(200_000), settings.vocab.size).save(directory)
    for tokens in map(int, options.tokens):
        sources, size = (
            len(settings.corpus.sources),
            tokens // len(settings.corpus.sources) // settings.corpus.shards,
        )
        shards = [
            {f"{source}-{shard}.bin": size for shard in range(settings.corpus.shards)}
            for source in range(sources)
        ]
        lengths = np.random.default_rng(0).geometric(1 / DOCUMENT_TOKENS, 2 * size // DOCUMENT_TOKENS + 1)
        lengths = np.diff(np.unique(lengths.cumsum().clip(max=size)), prepend=0).astype(np.uint32)
        for name in chain(*shards):
            with (directory / name).open("wb") as file:
                file.truncate(2 * size)
            np.savez_compressed((directory / name).with_suffix(".lengths.npz"), lengths=lengths)
        source_entries = [
            {"name": str(index), "share": 1 / sources, "train": shard_sizes, "held_out": {}}
            for index, shard_sizes in enumerate(shards)
        ]
        write_json(directory / "index.json", {"format": FORMAT, "sources": source_entries})
        np.save(directory / "counts.npy", np.ones(Tokenizer.load(directory).size, np.int64))
        files = sum(map(len, shards))
        yield {"tokens": size * files, "documents": len(lengths) * files} | _run_in_subprocess(
            _time_batches, directory
        )


def _time_batches(directory: Path) -> Measurement:
    """Private memory excludes the shards' pages, which are in the reclaimable page cache."""
    from bertc.pretraining.batches import create_corpus_batches

    settings, before, start = load_settings(PRESET), _read_memory_mb("RssAnon"), time.perf_counter()
    batches, steps = create_corpus_batches(settings, settings.pretrain, Tokenizer.load(directory), directory)
    batches(steps // 2)
    first_mb, first = _read_memory_mb("RssAnon") - before, time.perf_counter()
    for step in range(1, LOADER_STEPS + 1):
        batches(steps // 2 + step)
    return {
        "seconds_to_first_batch": round(first - start, 1),
        "seconds": (time.perf_counter() - first) / LOADER_STEPS,
        "private_mb_after_first_batch": first_mb,
        "private_mb_after_last_batch": _read_memory_mb("RssAnon") - before,
    }


def _run_in_subprocess(measure: Callable[[Path], Measurement], directory: Path) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, directory).result()


def _read_memory_mb(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return round(int(status[field].split()[0]) * 1024 / 1e6)


CASES = {"graph": measure_graph, "duplicates": measure_deduplication, "loader": measure_loader}
UNITS = {"graph": "s", "duplicates": "s of processor time", "loader": "s/batch"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--documents", type=float, default=20e6)
    parser.add_argument("--tokens", type=float, nargs="+", default=[2e9, 20e9])
    options = parser.parse_args()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            for measured in CASES[case](Path(scratch), options):
                report_case(case, measured.pop("seconds"), None, UNITS[case], **measured)


if __name__ == "__main__":
    main()
