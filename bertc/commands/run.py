"""The `bertc init`, `run` and `join` commands, which run the installed workflow in any directory."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bertc.errors import UserError
from bertc.files import write_atomically

MAX_HOURS = 10_000
TEMPLATE = """\
# Settings for `bertc run` in this directory. They override the defaults, so keep only what you change.
# Mappings merge, a list or a source replaces, and null removes a task or a test.
# To use a line below, remove its first `# `. bertc's docs/configuration.md has every setting.

{preset}

corpus:
  # sources:                        # your own text, instead of the default sources
  #   - {{path: my_text}}             # a directory, a file or a glob. Add `encoding: gb18030` if not UTF-8
  # exclude: [{exclude}]     # test sets excluded from it

# terms: [{{path: terms.txt}}]        # a word a line, for the corrector to leave and the tagger to keep whole
{backbone}
# tasks:
#   corrector:
#     train: [{{path: my_pairs.tsv}}]            # source sentence, tab, corrected sentence
#     tests: {{contracts: {{path: my_test.tsv}}}}  # bertc run results/contracts.json
#   sentiment:                                 # bertc run results/bundles/sentiment
#     kind: classification
#     train: [{{path: reviews.csv, text: review, label: stars}}]
"""
NO_PRESET = "# preset: adapt                     # start from a trained BERT, and skip pretraining"
FROM_SCRATCH = """
backbone:
  # layers: {settings.backbone.layers}
  # hidden: {settings.backbone.hidden}

pretrain:
  # tokens: {settings.pretrain.tokens:_}
"""
FROM_PRETRAINED = """
backbone:
  # start_from: {settings.backbone.start_from}  # a directory or a hub id

further:
  # tokens: 300_000                 # pretrain it further on your text, before any task
"""
SIZED_HEADER = """\
# `bertc init --hours {hours:g}` chose the shape and the tokens for this machine and corpus.
# Remove a line under `tasks` to train that task too. bertc's docs/configuration.md has every setting.
"""

Preset = Annotated[str | None, typer.Option(help="Such as sprint or smoke.")]


def init(
    preset: Annotated[
        str | None, typer.Option(help="A preset for the file to build on, such as adapt.")
    ] = None,
    hours: Annotated[
        float | None, typer.Option(help="Size a backbone that pretrains for this long on this machine.")
    ] = None,
    corpus: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="With --hours, your own text. Repeatable.")
    ] = None,
) -> None:
    """Write a short, commented ./config.yaml to start from."""
    from bertc.settings.load import load_settings, preset_path

    path = Path("config.yaml")
    if path.exists():
        raise UserError(f"{path} already exists. Edit it, or move it away first.")
    if corpus and hours is None:
        raise UserError("--corpus goes with --hours. Without it, set corpus.sources in the written file.")
    settings = load_settings(*([preset_path(preset)] if preset else []))
    text = TEMPLATE.format(
        preset=f"preset: {preset}" if preset else NO_PRESET,
        exclude=", ".join(settings.corpus.exclude),
        backbone=(FROM_PRETRAINED if settings.backbone.start_from else FROM_SCRATCH).format(
            settings=settings
        ),
    )
    if hours is not None:
        typer.echo(text := _build_sized_config(preset, hours, corpus))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
    typer.echo(f"Wrote {path}. Edit it, then make every score and bundle with: bertc run")


def _build_sized_config(preset: str | None, hours: float, corpus: list[str] | None) -> str:
    """Return the text of a config that pretrains for `hours` on the paths in `corpus`, or the recipe's."""
    import yaml

    from bertc.workflow.sizing import plan_pretraining

    if not 0 < hours <= MAX_HOURS:
        raise UserError(f"--hours must be above 0 and at most {MAX_HOURS:,}, not {hours:g}.")
    layer: dict[str, Any] = {"preset": preset} if preset else {}
    layer |= {"corpus": {"sources": [{"path": path} for path in corpus]}} if corpus else {}
    layer = plan_pretraining(layer, hours, Path("results"))
    return SIZED_HEADER.format(hours=hours) + yaml.safe_dump(layer, allow_unicode=True, sort_keys=False)


def run(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]... [SNAKEMAKE OPTIONS]",
            help="check, a stage, results/TEST.json or results/bundles/NAME. By default, all of those.",
        ),
    ] = None,
    preset: Preset = None,
) -> None:
    """Train, score and export, with the preset or the default recipe, then ./config.yaml."""
    from bertc.status.progress import format_run_summary
    from bertc.workflow import engine

    invocation = engine.Invocation(list_config_files(preset), brief=True)
    succeeded = engine.run_snakemake(invocation, arguments or [])
    if succeeded is False:
        raise typer.Exit(1)
    if succeeded and invocation.run and "check" not in (arguments or []):
        print("\nDone." if invocation.has_started else "Nothing to be done: the targets are up to date.")
        print(format_run_summary(invocation.run))


def list_config_files(preset: str | None) -> list[Path]:
    """Return the config files that override the defaults, in order of increasing precedence."""
    from bertc.settings.load import DEFAULT_RECIPE, preset_path

    layers = [preset_path(preset)] if preset else []
    local_config = Path("config.yaml")
    # In a checkout, ./config.yaml contains the defaults, which would override the preset.
    if local_config.exists() and local_config.read_bytes() != DEFAULT_RECIPE.read_bytes():
        layers.append(local_config)
    return layers


def join() -> None:
    """Join the trainings that another node starts in this shared directory (run.machines)."""
    from bertc.workflow import torchrun
    from bertc.workflow.run import configure_logging

    configure_logging()
    torchrun.join_trainings(Path("results"))
