"""`bertc proofread` on a Word manuscript, against `bertc correct` on the same text as plain lines."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import docx
from harness import TINY, generate_text, report_case

PAGE_CHARACTERS = 10 if TINY else 800
RUN_CHARACTERS = 12
"""Word splits a paragraph into runs wherever it was edited or its script changes."""


def write_manuscript(paragraphs: list[str], path: Path) -> None:
    document = docx.Document()
    for text in paragraphs:
        paragraph = document.add_paragraph()
        for index, start in enumerate(range(0, len(text), RUN_CHARACTERS)):
            paragraph.add_run(text[start : start + RUN_CHARACTERS]).bold = index % 7 == 6
    document.save(str(path))


def run_bertc(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "bertc.cli", *map(str, arguments)], check=True, capture_output=True)


def time_command(*arguments: object) -> tuple[float, float]:
    """Return the wall-clock seconds and processor seconds of a bertc command."""
    start, processor_start = time.perf_counter(), sum(os.times()[:4])
    run_bertc(*arguments)
    return time.perf_counter() - start, sum(os.times()[:4]) - processor_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", help="A corrector. By default, a random one of the default size.")
    parser.add_argument("--text", type=Path, help="A file with a paragraph a line. By default, generated.")
    parser.add_argument("--pages", type=int, nargs="+", default=[75, 300, 1200])
    parser.add_argument("--repeats", type=int, default=1 if TINY else 3, help="The fastest counts.")
    options = parser.parse_args()
    max_characters = max(options.pages) * PAGE_CHARACTERS
    text = options.text.read_text("utf-8-sig").splitlines() if options.text else generate_text(max_characters)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        bundle = options.bundle or directory / "corrector"
        if not options.bundle:
            from predict_models import build_random_bundles

            from bertc.bundles.bundle import save_bundle

            save_bundle(build_random_bundles("default", text)["corrector"], bundle)
        for pages in options.pages:
            paragraphs, characters, lines = [], 0, cycle(filter(str.strip, text))
            while characters < pages * PAGE_CHARACTERS:
                paragraphs.append(next(lines))
                characters += len(paragraphs[-1])
            write_manuscript(paragraphs, directory / "book.docx")
            (directory / "book.txt").write_text("\n".join(paragraphs), "utf-8")
            runs = [
                (
                    time_command("proofread", bundle, directory / "book.docx", "--out", directory / "out"),
                    time_command("correct", bundle, directory / "book.txt"),
                )
                for _ in range(options.repeats)
            ]
            ours, peer = map(min, zip(*runs, strict=True))
            rates = characters / ours[0], characters / peer[0]
            details = {"seconds": ours[0], "processor_seconds": ours[1], "peer_processor_seconds": peer[1]}
            details = {name: round(value, 2) for name, value in details.items()}
            report_case(f"{pages} pages", *rates, "characters/s", **details)


if __name__ == "__main__":
    main()
