"""Every GPU measurement, most important first, in parts that each take under ten minutes on an H100.

Each part writes its results to its own file, and is skipped if that file exists.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from harness import TINY

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent


def get_part_commands(data: Path | None, results: Path) -> dict[str, list[str | Path]]:
    """Return the Python arguments of each part."""
    data_arguments: list[str | Path] = ["--data", data] if data else []
    tiny_arguments = ["--tokens=8192", "--rates=2e-3", "--shares=0.5"] if TINY else []
    return {
        "tests": ["-m", "pytest", "-q", *sorted(BENCHMARK_DIRECTORY.parent.glob("tests/**/test_gpu*.py"))],
        "sprint": [BENCHMARK_DIRECTORY / "sprint.py", "--results", results / "sprint", *data_arguments],
        "time-to-loss": [
            BENCHMARK_DIRECTORY / "time_to_loss.py",
            results / "sprint/corpus/*/data/*-train-*.parquet",
            *tiny_arguments,
        ],
        "proofread": [
            BENCHMARK_DIRECTORY / "sprint.py",
            "--preset=proofread",
            "--results",
            results / "proofread",
            *data_arguments,
        ],
        "pretrain": [BENCHMARK_DIRECTORY / "pretrain.py"],
        "finetune": [BENCHMARK_DIRECTORY / "finetune.py"],
        "predict": [BENCHMARK_DIRECTORY / "predict.py"],
    }


def run_part(arguments: list[str | Path]) -> tuple[bool, str]:
    """Run Python with `arguments`, and return whether it succeeded and its stdout."""
    process = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, encoding="utf-8")
    return not process.returncode, process.stdout


def main() -> None:
    names = list(get_part_commands(None, Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(names)}; by default all")
    parser.add_argument("--data", type=Path, help="a directory of local files, in place of the downloads")
    parser.add_argument("--results", type=Path, default=Path("results/gpu"))
    options, failed = parser.parse_args(), []
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part named {min(unknown)}")
    if not (TINY or torch.cuda.is_available()):
        sys.exit("torch sees no CUDA GPU. BENCHMARK_TINY=1 rehearses these parts on a CPU.")
    options.results.mkdir(parents=True, exist_ok=True)
    for name in options.parts or names:
        result_path = options.results / f"{name}.txt"
        if not result_path.exists():
            succeeded, output = run_part(get_part_commands(options.data, options.results)[name])
            if not succeeded:
                result_path = result_path.with_suffix(".failed.txt")
                failed.append(name)
            result_path.write_text(output, "utf-8")
        print(result_path.read_text("utf-8"), end="", flush=True)
    if failed:
        sys.exit(f"These parts failed, and the same command retries them: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
