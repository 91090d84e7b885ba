"""The held-out loss of several shapes at equal operation counts. `bertc init --hours` is based on it."""

import argparse
from itertools import product
from pathlib import Path

from harness import report_case

from bertc.files import read_json
from bertc.settings.load import load_settings
from bertc.workflow.direct import run_stages
from bertc.workflow.duration import estimate_pretraining_work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, nargs="*", help="files that override the default recipe")
    parser.add_argument("--shapes", nargs="+", default=["1x32", "1x64", "2x128"], help="LAYERSxHIDDEN")
    parser.add_argument("--operations", type=float, nargs="+", default=[1e12, 4e12])
    parser.add_argument("--results", type=Path, default=Path("results"), help="finished runs are reused")
    options = parser.parse_args()
    base_layers = [*options.configs, {"tasks": dict.fromkeys(load_settings(*options.configs).tasks)}]
    for operations, shape in product(options.operations, options.shapes):
        layer_count, hidden = map(int, shape.split("x"))
        layers = [*base_layers, {"backbone": {"layers": layer_count, "hidden": hidden}}]
        tokens = round(operations / estimate_pretraining_work(load_settings(*layers), 1).operations)
        settings = load_settings(*layers, {"pretrain": {"tokens": tokens}})
        run_stages(settings, ["results/backbone.held_out.json"], options.results)
        training = read_json(options.results / "backbone.held_out.json")["training"]
        details = {name: training[name] for name in ("tokens", "seconds")}
        report_case(f"{shape}, {operations:g} operations", training["held_out_loss"], None, "nats", **details)


if __name__ == "__main__":
    main()
