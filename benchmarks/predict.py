"""The corrector and the tagger against transformers on the same weights (predict_peer.py).

It runs offline, with random weights and synthetic text, unless --bundles and --text give real ones. Bundles
run unchanged and with the default settings, and `int8` says whether that selected their int8 graphs. The peer
of a `python` case is the fastest tuned variant, and `plain` is the untuned loop. The sides alternate until
each has run for 3 seconds, and medians are reported. A `cli` case is one new process, including start-up,
against the untuned loop as a script.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import TINY, generate_text, report_case
from predict_models import build_random_bundles
from predict_peer import PEERS

from bertc import Corrector, Tagger
from bertc.bundles.bundle import get_bundle_kind, save_bundle
from bertc.bundles.int8_graphs import add_int8_graphs
from bertc.bundles.int8_selection import select_int8_graphs
from bertc.model.hardware import Hardware
from bertc.settings import Run
from bertc.tasks.corrector.edits import compute_edits
from bertc.text.windows import split_sentences

SENTENCES = 400 if TINY else 10_000
DOCUMENT_CHARACTERS = 3_000 if TINY else 333_333  # 1 MB of UTF-8.
REPEAT_SECONDS = 0 if TINY else 3
COMPARED_SENTENCES = 10 if TINY else 2_000
SINGLE_CALLS = 3 if TINY else 40
"""The `one` case in Python makes this many calls, because screening makes some sentences much faster."""
COMMANDS = {"corrector": "correct", "tagger": "tag"}

# A child inherits its parent's peak memory, so a small intermediate process launches it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print([time.perf_counter() - start, peak])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in {
        "--tasks": list(COMMANDS),
        "--sizes": ["default", "bert", "165m"],
        "--inputs": ["one", "sentences", "document"],
        "--ways": ["python", "cli"],
    }.items():
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the 10,000 sentences and 1 MB")
    parser.add_argument("--large-scale", type=float, help="the same for large sizes; 1, or 0.01 on a CPU")
    parser.add_argument("--bundles", nargs="+", type=Path, help="bundles to time, in place of --sizes")
    parser.add_argument("--student", type=Path, help="a student of --bundles, to time beside them")
    parser.add_argument("--text", type=Path, help="a UTF-8 file of real text, repeated if it is short")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--no-onnx", action="store_true", help="on neither side, as on a GPU")
    parser.add_argument("--peers", nargs="+", choices=["plain", "fp32", "bf16", "int8"], help="only these")
    parser.add_argument("--processor-time", action="store_true", help="in Python, for one thread under load")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hardware = Hardware.choose(Run(device=options.device))
    options.no_onnx |= hardware.is_gpu
    torch_precision = "bf16" if hardware.dtype == torch.bfloat16 else "fp32"
    options.precision = torch_precision if options.no_onnx else "auto"
    text = (
        options.text.read_text(encoding="utf-8-sig").splitlines() if options.text else generate_text(600_000)
    )
    sentences = [line[start:end] for line in text for start, end in split_sentences(line)]
    sentences = list(islice(cycle(sentences), 4 * SENTENCES))
    large_scale = options.large_scale or (1 if hardware.is_gpu else 0.01)

    with tempfile.TemporaryDirectory() as scratch:
        compare = partial(_compare_bundle, scratch=Path(scratch), hardware=hardware, options=options)
        for bundle_path in options.bundles or []:
            compare("given", bundle_path, options.student, _build_inputs(sentences, options.scale))
        for size in [] if options.bundles else options.sizes:
            has_student = size == "bert" and not options.no_onnx
            bundles_by_size = {
                item: build_random_bundles(item, sentences[:SENTENCES])
                for item in [size] + ["student"] * has_student
            }
            for kind in options.tasks:
                for name, bundles in bundles_by_size.items():
                    save_bundle(bundles[kind], Path(scratch, name))
                    if not options.no_onnx:
                        add_int8_graphs(Path(scratch, name))
                inputs = _build_inputs(sentences, options.scale if size == "default" else large_scale)
                compare(size, Path(scratch, size), Path(scratch, "student") if has_student else None, inputs)


def _build_inputs(sentences: list[str], scale: float) -> dict[str, list[str]]:
    median_length = statistics.median_low(map(len, sentences))
    return {
        "one": [next(sentence for sentence in sentences if len(sentence) == median_length)],
        "sentences": sentences[: max(1, round(SENTENCES * scale))],
        "document": ["".join(sentences)[: max(1, round(DOCUMENT_CHARACTERS * scale))]],
    }


def _compare_bundle(
    size: str,
    directory: Path,
    student: Path | None,
    inputs: dict[str, list[str]],
    scratch: Path,
    hardware: Hardware,
    options: argparse.Namespace,
) -> None:
    kind, device, file = get_bundle_kind(directory), str(hardware.device), scratch / "input.txt"
    ours = {"": directory} | ({"student": student} if student else {})
    if "python" in options.ways:
        _compare_in_python(kind, size, ours, inputs, hardware, options)
    for name in options.inputs if "cli" in options.ways else []:
        file.write_text("\n".join(inputs[name]) + "\n", encoding="utf-8")
        peer = measure_process(Path(__file__).with_name("predict_peer.py"), kind, directory, device, file)
        for variant, model in ours.items():
            seconds, peak = measure_process(
                "-m",
                "bertc.cli",
                COMMANDS[kind],
                model,
                file,
                f"--device={device}",
                f"--precision={options.precision}",
            )
            memory = {"peak_mb": round(peak / 1e6), "peer_peak_mb": round(peer[1] / 1e6)}
            _report_throughput(
                f"{kind} {size} {name} cli {variant}".strip(),
                inputs[name],
                seconds,
                peer[0],
                hardware,
                memory,
            )


def _compare_in_python(
    kind: str,
    size: str,
    directories: dict[str, Path],
    inputs: dict[str, list[str]],
    hardware: Hardware,
    options: argparse.Namespace,
) -> None:
    device, clock = str(hardware.device), time.process_time if options.processor_time else time.perf_counter
    ours = {
        variant or "python": _load_predictor(kind, directory, device, options.precision)
        for variant, directory in directories.items()
    }
    variants = ["plain", "bf16" if hardware.dtype == torch.bfloat16 else "fp32"] + ["int8"] * (
        not options.no_onnx
    )
    peers: dict[str, Callable] = {
        variant: PEERS[kind](directories[""], device, variant) for variant in options.peers or variants
    }
    sample = inputs["sentences"][:COMPARED_SENTENCES]
    uses_int8 = bool(select_int8_graphs(directories[""], Run(device=device, precision=options.precision)))
    for predict in (*ours.values(), *peers.values()):
        predict(sample[: max(2, len(sample) // 20)])
    for name in options.inputs:
        texts, predictors = inputs[name], ours | peers
        if name == "one":
            texts = inputs["sentences"][:SINGLE_CALLS]
            predictors = {variant: partial(_predict_singly, item) for variant, item in predictors.items()}
        results = _time_alternately(predictors, texts, clock)
        peer_results = {variant: results[variant] for variant in peers}
        best, characters = (
            min(peer_results, key=lambda variant: peer_results[variant][0]),
            sum(map(len, texts)),
        )
        rates = {variant: round(characters / seconds) for variant, (seconds, _) in peer_results.items()}
        reference = (
            _load_predictor(kind, directories[""], device, "fp32")(sample) if name == "sentences" else None
        )
        for variant, predict in ours.items():
            seconds, output = results[variant]
            details: dict[str, Any] = {"int8": uses_int8}
            if "plain" in peers:
                details |= {
                    "plain": rates["plain"],
                    "plain_ratio": round(peer_results["plain"][0] / seconds, 2),
                }
            details |= {"peer_way": best, "peers": rates} | _count_outputs(
                kind, texts, output, peer_results[best][1]
            )
            if reference and not variant.startswith("student"):
                details |= _measure_agreement(sample, predict, output[: len(sample)], reference)
            _report_throughput(
                f"{kind} {size} {name} {variant}", texts, seconds, peer_results[best][0], hardware, details
            )


def _predict_singly(predict: Callable[[list[str]], list[Any]], texts: list[str]) -> list[Any]:
    return [predict([text])[0] for text in texts]


def _load_predictor(
    kind: str, directory: Path, device: str, precision: Any
) -> Callable[[list[str]], list[Any]]:
    if kind == "corrector":
        return Corrector.from_pretrained(directory, device, precision).correct
    return Tagger.from_pretrained(directory, device, precision).predict


def _count_outputs(kind: str, texts: list[str], ours: list[Any], peer: list[list[Any]]) -> dict[str, int]:
    """Return each side's output counts, which show that both do a comparable amount of work."""
    if kind == "corrector":
        outputs = {"edits": ours, "peer_edits": list(map("".join, peer))}
        return {name: sum(map(len, map(_extract_annotations, texts, item))) for name, item in outputs.items()}
    counts = {}
    for name in ("words", "entities"):
        counts[name] = sum(len(getattr(analysis, name)) for analysis in ours)
        counts[f"peer_{name}"] = sum(len(part[name]) for parts in peer for part in parts)
    return counts


def _extract_annotations(text: str, output: Any) -> set[tuple]:
    """Return a corrector's edits, or a tagger's words with their parts of speech and its entities."""
    if isinstance(output, str):
        return {edit[:4] for edit in compute_edits(text, output)}
    return {*zip(output.spans, output.pos, strict=True), *output.entities}


def _measure_agreement(
    texts: list[str], ours: Callable, outputs: list[Any], fp32_outputs: list[Any]
) -> dict[str, float]:
    """Return the F1 of `outputs` against fp32, and the fraction that is identical without batching."""
    actual, reference = (
        list(map(_extract_annotations, texts, outputs)),
        list(map(_extract_annotations, texts, fp32_outputs)),
    )
    shared, total = sum(map(len, map(set.intersection, actual, reference))), sum(map(len, actual + reference))
    matches_single_call = [
        ours([text]) == [output] for text, output in zip(texts[: len(texts) // 10 + 1], outputs, strict=False)
    ]
    return {
        "f1_against_fp32": round(2 * shared / total, 4) if total else 1,
        "same_alone": statistics.fmean(matches_single_call),
    }


def _time_alternately(
    predictors: dict[str, Callable], texts: list[str], clock: Callable[[], float]
) -> dict[str, tuple[float, Any]]:
    """Return each predictor's median seconds and its output."""
    times: dict[str, list[float]] = {name: [] for name in predictors}
    outputs = {}
    while pending := [name for name, values in times.items() if not values or sum(values) < REPEAT_SECONDS]:
        for name in pending:
            start, outputs[name] = clock(), predictors[name](texts)
            times[name].append(clock() - start)
    return {name: (statistics.median_low(values), outputs[name]) for name, values in times.items()}


def measure_process(*arguments: str | Path) -> list[float]:
    """Return the seconds and the peak memory in bytes of a new Python process."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return json.loads(finished.stdout)


def _report_throughput(
    case: str, texts: list[str], ours: float, peer: float, hardware: Hardware, details: dict[str, Any]
) -> None:
    size = sum(map(len, texts))
    common = {
        "texts": len(texts),
        "characters": size,
        "seconds": round(ours, 4),
        "peer_seconds": round(peer, 4),
    }
    report_case(
        case, size / ours, size / peer, "characters/s", **common, **details, hardware=hardware.describe()
    )


if __name__ == "__main__":
    main()
