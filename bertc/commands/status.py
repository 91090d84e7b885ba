"""`bertc status`: the progress of the config's stages, and the older runs under results/."""

import json
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bertc.commands.run import Preset, list_config_files
from bertc.errors import UserError

if TYPE_CHECKING:
    from bertc.workflow.run import WorkflowRun

MAX_DIFFERENCES = 8


def status(
    preset: Preset = None,
    configfile: Annotated[
        list[Path] | None,
        typer.Option(help="An additional config file, as given to the run. Can be repeated."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write one JSON object.")] = False,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="RUN", help="Remove this older run. Can be repeated.")
    ] = None,
    remove_older: Annotated[
        bool, typer.Option("--remove-older", help="Remove all older runs, except those of the last run.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask before --remove-older.")] = False,
) -> None:
    """Show the config's stages and the older runs, with their settings, scores and disk use."""
    from bertc.settings.load import load_settings
    from bertc.workflow.run import WorkflowRun

    current = WorkflowRun.from_settings(load_settings(*list_config_files(preset), *(configfile or [])))
    if remove or remove_older:
        _remove_older_runs(current, remove or [], remove_older, yes)
    elif as_json:
        print(json.dumps(_collect_status(current), ensure_ascii=False))
    else:
        print(_format_status(_collect_status(current)))


def _collect_status(current: "WorkflowRun") -> dict[str, Any]:
    from bertc.files import read_json
    from bertc.status.history import compute_disk_usage, get_scores_by_run, list_older_runs
    from bertc.status.progress import (
        describe_stale_exports,
        get_config_progress,
        get_headline_scores,
        get_int8_progress,
    )

    stages, runs = [], list_older_runs(current)
    for key, (output, progress) in (get_config_progress(current) | get_int8_progress(current)).items():
        is_copy = key.stage in ("result", "bundle", "int8")
        directories = [output] if is_copy else [output.parent, output.with_name("training").resolve()]
        has_scores = key.stage == "score" and progress.state == "done"
        stages.append(
            {"name": str(output) if is_copy else key.title, "output": str(output), "summary": str(progress)}
            | asdict(progress)
            | {"bytes": compute_disk_usage(directories)}
            | {"scores": get_headline_scores(read_json(output / "scores.json")) if has_scores else {}}
        )
    older = [
        {
            "name": run.name,
            "time": datetime.fromtimestamp(run.time).isoformat(" ", "minutes"),
            "summary": str(run.progress),
            **asdict(run.progress),
            "bytes": compute_disk_usage([*run.directories, run.training]),
            "in_last_run": run.in_last_run,
            "differences": run.differences,
            "settings": run.settings,
            "scores": {test: get_headline_scores(scores) for test, scores in run.scores.items()},
        }
        for run in runs
    ]
    is_running, tests = current.get_start_time() is not None, get_scores_by_run(current, runs)
    return {
        "running": is_running,
        "stages": stages,
        "older_runs": older,
        "tests": tests,
        "stale_exports": describe_stale_exports(current),
    }


def _format_status(report: dict[str, Any]) -> str:
    from tabulate import tabulate

    from bertc.status.progress import format_duration

    rows = [
        [
            stage["name"],
            stage["summary"],
            format_duration(stage["seconds"]) if stage["seconds"] else "",
            _format_size(stage["bytes"]),
            _format_scores(stage["scores"]),
        ]
        for stage in report["stages"]
    ]
    lines = ["A run is in progress in this directory.", ""] if report["running"] else []
    lines.append(tabulate(rows, ["Stage", "State", "Time", "Disk", "Scores"], "plain", disable_numparse=True))
    lines += [f"\n{line}" for line in report["stale_exports"]]
    if any(run["in_last_run"] for run in report["older_runs"]):
        lines.append("\nThe last run had another config. For its stages, give its --preset or --configfile.")
    lines += ["", "Older runs, with the settings that differ:" if report["older_runs"] else "No older runs."]
    for run in report["older_runs"]:
        suffix = "  (used by the last run)" if run["in_last_run"] else ""
        lines += ["", f"{run['name']}  {run['time']}  {run['summary']}  {_format_size(run['bytes'])}{suffix}"]
        lines += [f"    {difference}" for difference in run["differences"][:MAX_DIFFERENCES]]
        if omitted_count := len(run["differences"][MAX_DIFFERENCES:]):
            lines.append(f"    and {omitted_count} more, which --json shows")
        lines += [
            f"    scores on {test} (its rows may differ): {_format_scores(scores)}"
            for test, scores in run["scores"].items()
            if scores and run["name"] not in report["tests"].get(test, ())
        ]
    for test, runs in report["tests"].items():
        table = [{f"Scores on {test}": name} | scores for name, scores in runs.items()]
        lines += ["", tabulate(table, "keys", "plain", floatfmt=".4f")]
    if report["tests"]:
        lines.append("\nTo see whether a difference is statistically significant: bertc compare RUN RUN FILE")
    return "\n".join(lines)


def _remove_older_runs(current: "WorkflowRun", names: list[str], all_older: bool, is_confirmed: bool) -> None:
    from bertc.settings.config_file import format_suggestion
    from bertc.status.history import compute_disk_usage, list_older_runs, remove_runs

    # As a shell completes them: results/pretrain/KEY/.
    names = [Path(name).as_posix().removeprefix("results/") for name in names]
    with current.acquire_lock():
        older = {run.name: run for run in list_older_runs(current)}
        for name in names:
            if name not in older:
                hint = format_suggestion(name, older) if older else "There are none."
                raise UserError(f"{name} is not an older run, so nothing was removed. {hint}")
        selected_runs = [
            run for name, run in older.items() if name in names or (all_older and not run.in_last_run)
        ]
        if not selected_runs:
            print("There is nothing to remove.")
            return
        for run in selected_runs:
            print(f"{run.name}  {run.progress}  {'; '.join(run.differences[:2])}")
        if all_older and not is_confirmed:
            typer.confirm("Remove these, with their trained weights and scores?", abort=True)
        directories = [directory for run in selected_runs for directory in (*run.directories, run.training)]
        bytes_before = compute_disk_usage(directories)
        remove_runs(current, selected_runs)
        freed_bytes = bytes_before - compute_disk_usage(directories)
        print(f"Removed {len(selected_runs)}, which held {_format_size(freed_bytes)}.")


def _format_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in scores.items())


def _format_size(size: int) -> str:
    from tqdm import tqdm

    return tqdm.format_sizeof(size, "B") if size else ""
