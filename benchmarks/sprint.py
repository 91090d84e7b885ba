"""Every stage of the sprint preset or another, timed, with its scores. There is no peer.

Config files given as arguments override the preset.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from harness import TINY, report_case
from local_files import build_local_layer

from bertc.files import read_json
from bertc.settings import Settings
from bertc.settings.load import load_settings, preset_path
from bertc.workflow.direct import run_stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path)
    parser.add_argument("--preset", default="sprint")
    parser.add_argument("--data", type=Path, help="a directory of local files, in place of the downloads")
    parser.add_argument("--results", type=Path, help="by default results/PRESET; finished stages are reused")
    options = parser.parse_args()
    results = options.results or Path("results", options.preset)
    layers = [preset_path(options.preset), *options.configs]
    settings = load_settings(*layers)
    if options.data:
        settings = load_settings(*layers, build_local_layer(settings, options.data))
    if TINY:
        settings = _shrink_settings(settings)
    for name, task in settings.tasks.items():
        targets = [*(f"results/{test}.json" for test in task.tests), f"results/bundles/{name}"]
        start = time.monotonic()
        stages = {stage: round(spent, 1) for stage, spent in run_stages(settings, targets, results).items()}
        scores = {test: _select_metrics(read_json(results / f"{test}.json")) for test in task.tests}
        report_case(
            f"{options.preset} {name}", time.monotonic() - start, None, "s", stages=stages, scores=scores
        )


def _shrink_settings(settings: Settings) -> Settings:
    """Return `settings` with the smoke preset's sizes."""
    smoke, values = load_settings(preset_path("smoke")), settings.model_dump(serialize_as_any=True)
    sizes = {
        "layers",
        "hidden",
        "size",
        "shards",
        "tokens",
        "epochs",
        "length",
        "rows",
        "freeze",
        "threshold",
    }
    for name in ("corpus", "vocab", "backbone", "pretrain"):
        values[name] |= getattr(smoke, name).model_dump(include=sizes)
    for task in values["tasks"].values():
        task |= smoke.tasks[task["kind"]].model_dump(include=sizes)
    return Settings.model_validate(values | {"run": smoke.run})


def _select_metrics(scores: dict[str, Any]) -> dict[str, Any]:
    extra_keys = ("strict", "f1_ci95")
    return {name: value for name, value in scores.items() if isinstance(value, float) or name in extra_keys}


if __name__ == "__main__":
    main()
