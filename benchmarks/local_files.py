"""Redirecting a preset's sources to a directory of local files, for an offline machine."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertc.settings import Settings, Source

# These fields describe the remote file. Its local copy is extracted and in UTF-8.
_REMOTE = {
    "url", "hub", "package", "version", "sha256", "revision", "files", "max_files", "member", "encoding",
}  # fmt: skip


def build_local_layer(settings: Settings, directory: Path) -> dict[str, Any]:
    """Return a config layer in which each source is the file in `directory` with the source's name.

    A training source without a file is omitted, and any files in `corpus/` are added to the corpus.
    """
    directory = directory.resolve()

    def localize_source(
        source: Source, name: str | None = None, required: bool = True
    ) -> dict[str, Any] | None:
        name = name or source.display_name
        for path in sorted(directory.glob(f"{name}.*")):
            return source.model_dump(exclude_defaults=True, exclude=_REMOTE) | {"path": str(path)}
        if required:
            sys.exit(f"{directory} has no file named {name}, with any suffix.")
        print(f"Training without {name}, which is not in {directory}.", file=sys.stderr)
        return None

    def localize_available(sources: Sequence[Source]) -> list[dict[str, Any]]:
        return [localized for source in sources if (localized := localize_source(source, required=False))]

    tasks = {
        name: task.model_dump(include={"epochs"})
        | {
            "train": localize_available(task.train),
            "dev": [localize_source(source) for source in task.dev],
            "tests": {
                test: localize_source(source, source.name or test) for test, source in task.tests.items()
            },
        }
        for name, task in settings.tasks.items()
    }
    texts = [
        {"path": str(path), "name": path.name.split(".")[0]} for path in sorted(directory.glob("corpus/*"))
    ]
    backbone = settings.backbone.start_from
    return {
        "corpus": {"sources": texts + localize_available(settings.corpus.sources)},
        "errors": {"strokes": settings.errors.strokes and localize_source(settings.errors.strokes)},
        "backbone": {"start_from": backbone and str(directory / Path(backbone).name)},
        "tasks": tasks,
    }
