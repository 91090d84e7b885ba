"""`bertc evaluate`: one table of backbones, scored on the user's text and after fine-tuning."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from bertc.commands.bundle import find_model, lock_output
from bertc.commands.compare import format_interval
from bertc.commands.options import (
    DeviceOption,
    EncodingOption,
    FormatOption,
    PrecisionOption,
    SheetOption,
    open_file_source,
)
from bertc.commands.stream import write_stdout
from bertc.errors import UserError
from bertc.files import write_atomically, write_json

BASELINE_NAME, RANDOM_NAME = "character frequencies", "random weights"
TEXT_METRICS = {"loss": "Loss in nats (lower is better)", "accuracy": "Accuracy"}
SCORES_FILE, PLOT_FILE = "backbones.json", "backbones.png"


def evaluate(
    names: Annotated[
        list[str],
        typer.Argument(metavar="BACKBONE...", help="Bundle directories, runs of `bertc status` or hub ids."),
    ],
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Chinese text that no backbone was trained on.")
    ] = None,
    suite: Annotated[bool, typer.Option("--suite", help="Fine-tune each on four public tasks.")] = False,
    seed_count: Annotated[int, typer.Option("--seeds", min=1, help="Fine-tunings of each task.")] = 3,
    random: Annotated[
        bool, typer.Option("--random", help="Add the first backbone with random weights.")
    ] = False,
    output_directory: Annotated[
        Path, typer.Option("--out", help=f"The directory for {SCORES_FILE} and {PLOT_FILE}.")
    ] = Path("evaluation"),
    column: Annotated[list[str] | None, typer.Option(help="A table's column, by name or letter.")] = None,
    file_format: FormatOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = "utf-8-sig",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Compare backbones by masked characters of your text or by fine-tuning, with their size and speed."""
    from bertc.bundles.bundle import get_bundle_kind, load_bundle
    from bertc.status.comparison import compute_paired_scores, measure_speeds
    from bertc.tasks.masked_characters import BackboneScorer, read_masked_sample, score_frequencies
    from bertc.tasks.predict import build_run_settings

    if not (text or suite):
        raise UserError("Give --text FILE, --suite or both.")
    run, models = build_run_settings(device, precision), list(map(find_model, names))
    for name, kind in zip(names, map(get_bundle_kind, models), strict=True):
        if kind != "backbone":
            raise UserError(f"{name} is a {kind}, not a backbone. Use `bertc score` or `bertc compare`.")
    if text:
        options: dict[str, Any] = {
            "format": file_format,
            "sheet": sheet,
            "column": column,
            "encoding": encoding,
        }
        with open_file_source(text, **options) as source:
            sample = read_masked_sample(source)
    with lock_output(output_directory / SCORES_FILE):
        if random or suite:  # It imports torch, which an ONNX backbone doesn't need.
            from bertc.workflow.suite import list_suite_metrics, run_suite, save_random_backbone
        if random:
            save_random_backbone(models[0], output_directory / "random")
            names, models = [*names, RANDOM_NAME], [*models, str(output_directory / "random")]
        # Fine-tuning comes first, while this process holds no GPU memory.
        results = output_directory / "results"
        parts = [[run_suite(model, seed_count, run, results) for model in models]] if suite else []
        metrics = list_suite_metrics() if suite else {}
        rows: list[dict[str, Any]] = []
        scorers = []
        for name, model in zip(names, models, strict=True):
            bundle = load_bundle(model, "backbone", run=run)
            # An ONNX encoder has no `parameters`.
            parameter_count = sum(weight.numel() for weight in getattr(bundle.encoder, "parameters", list)())
            rows.append({"name": name, "model": model, "parameters": parameter_count or None})
            scorers.append(BackboneScorer(bundle, run))
        if text:
            parts.insert(0, [*(scorer.score_sample(sample) for scorer in scorers), score_frequencies(sample)])
            metrics = TEXT_METRICS | metrics
        speeds = measure_speeds([scorer.encode_texts for scorer in scorers], parts[0][0].inputs)
        rows = [row | speed for row, speed in zip(rows, speeds, strict=True)]
        rows += [{"name": BASELINE_NAME}] if text else []
        for evaluations in parts:
            for row, evaluation in zip(rows, evaluations, strict=False):  # The baseline is not fine-tuned.
                row |= evaluation.scores
                if evaluation is not evaluations[0]:
                    row.setdefault("versus_first", {}).update(
                        compute_paired_scores(evaluations[0], evaluation)
                    )
        write_stdout(_format_table(rows, metrics))
        report: dict[str, Any] = {"text": str(text), "baseline": rows[-1]} if text else {}
        write_json(output_directory / SCORES_FILE, report | {"backbones": rows[: len(models)]})
        _write_plot(rows, metrics, output_directory / PLOT_FILE)
    write_stdout(f"Wrote {output_directory / SCORES_FILE} and {output_directory / PLOT_FILE}.\n")


def _format_table(rows: list[dict[str, Any]], metrics: Mapping[str, str]) -> str:
    from tabulate import tabulate

    table = []
    for row in rows:
        cells = {f"{row['examples']:,} masks" if "examples" in row else "backbone": row["name"]}
        for name in metrics:
            paired_score = row.get("versus_first", {}).get(name)
            cells[name] = f"{row[name]:.3f}" if name in row else ""
            cells[f"Δ {name}"] = format_interval(paired_score["difference_ci95"], 3) if paired_score else ""
        if "out_of_vocabulary" in row:
            cells["OOV"] = f"{row['out_of_vocabulary']:.1%}"
        cells["parameters"] = f"{row['parameters'] / 1e6:.1f}M" if row.get("parameters") else ""
        cells["characters/s"] = f"{speed:,.0f}" if (speed := row.get("characters_per_second")) else ""
        table.append(cells)
    return (
        tabulate(table, "keys", "plain", disable_numparse=True)
        + "\n\nΔ is the paired 95% interval of the difference from the first row. With *, it excludes 0.\n"
    )


def _write_plot(rows: list[dict[str, Any]], metrics: Mapping[str, str], path: Path) -> None:
    """Write a bar chart for each of `metrics`, which maps names to titles, with the 95% intervals."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 + 3 * len(metrics), 1.2 + 0.45 * len(rows)), layout="constrained")
    for axes, (name, title) in zip(
        figure.subplots(1, len(metrics), sharey=True), metrics.items(), strict=True
    ):
        for index, row in enumerate(rows):
            if name in row:
                axes.barh(index, row[name], color="C0" if "model" in row else "silver")
                axes.hlines(index, *row[f"{name}_ci95"], color="black")
        axes.set(title=title, ylim=(len(rows) - 0.5, -0.5))
        labels = ["…" * (len(row["name"]) > 40) + row["name"][-40:] for row in rows]
        axes.set_yticks(range(len(rows)), labels, parse_math=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=150)
