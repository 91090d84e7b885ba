"""Lookup of task kinds by name. Each kind is discovered from its directory in bertc/tasks."""

from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import bertc.tasks

if TYPE_CHECKING:
    from bertc.settings.task import Task


def get_task_kinds() -> "dict[str, type[Task]]":
    """Return the settings class of each task kind, by kind name."""
    return _discover_kinds(*bertc.tasks.__path__)


@cache
def _discover_kinds(*search_paths: str) -> "dict[str, type[Task]]":
    package_names = sorted(
        path.parent.name for search_path in search_paths for path in Path(search_path).glob("*/settings.py")
    )
    task_classes = (
        task_class
        for package_name in package_names
        for task_class in import_module(f"bertc.tasks.{package_name}.settings").TASKS
    )
    return {task_class.model_fields["kind"].default: task_class for task_class in task_classes}


def import_kind_module(kind: str, module_name: str) -> ModuleType:
    """Return a module of the kind's package, such as `data`, `train`, `predict` or `score`."""
    return import_module(f"{get_task_kinds()[kind].__module__.removesuffix('.settings')}.{module_name}")


def get_predictor_class(kind: str) -> Any:
    """Return the predictor class for a bundle of `kind`, which may also be `backbone`."""
    if kind == "backbone":
        return import_module("bertc.tasks.fill").Filler
    return getattr(import_kind_module(kind, "predict"), get_task_kinds()[kind].predictor)
