"""Each setting either changes a key, or cannot change a result for a reason that is listed here."""

from contextlib import suppress
from itertools import chain, islice
from typing import Literal, get_args, get_origin

import pytest
from pydantic import BaseModel, ValidationError
from workflow_samples import load_smoke_settings

from bertc.kinds import get_task_kinds
from bertc.settings import Settings, Source
from bertc.workflow.keys import Keys

# `run` only configures hardware use, and tests/training checks that it leaves the weights unchanged.
# These fields are only published at the fixed paths, whose keys cover them.
METADATA_FIELDS = ("name", "terms")
SOURCE = {"url": "https://example.org/a.txt", "sha256": "0" * 64}
LOCATION_FIELDS = {"path", "hub", "package", "version", "revision", "files", "max_files"}
HUB = {"hub": "a/b", "files": "*"}
PACKAGE = {"package": "a", "version": "1", "sha256": "0" * 64, "member": "a"}
VALUES = [
    True, False, 0, 1, 2, 3, 8, 64, 128, 512, 0.001, 0.5, -3,
    "a", "cpu", "gb18030", "1" * 64, "https://example.org/b.txt",
    [1, 2], [0.5, 0.5], ["a"], ["words"], ["corrector_test"], [SOURCE], SOURCE, {"other": SOURCE}, {"a": "b"},
]  # fmt: skip
# These settings are valid only together with the given ones.
PREREQUISITES = {
    ("pretrain", "next_sentence"): {
        "backbone": {"positions": "learned"},
        "pretrain": {"sentence_breaks": 0, "sound_embeddings": False},
    },
    ("pretrain", "fgm"): {"pretrain": {"sound_embeddings": False}},
    ("pretrain", "longest_ngram"): {"pretrain": {"masking": "ngram"}},
    ("further", "longest_ngram"): {"further": {"masking": "ngram"}},
    ("vocab", "anonymised"): {"tasks": {"corrector": None, "tagger": None}},
}


def build_full_settings(*layers):
    """Return settings in which every section has an effect, with each type of source."""
    train_sources = [SOURCE, SOURCE | {"sha256": "2" * 64}]
    tasks = {
        kind: {"kind": kind, "train": train_sources, "dev": [SOURCE], "tests": None}
        for kind in get_task_kinds()
    }
    for kind in (kind for kind, task in get_task_kinds().items() if "teacher" in task.model_fields):
        tasks[kind] |= {"teacher": "a/b"} | ({} if kind == "corrector" else {"unlabelled": [SOURCE]})
    tasks["corrector"] |= {"second_look": True}  # `ngrams` has no effect without it.
    tests = {kind: {"tests": {f"{kind}_test": SOURCE}} for kind in get_task_kinds()}
    corpus = {"sources": [SOURCE, HUB, PACKAGE, {"path": "a"}], "exclude": []}
    layer = {"corpus": corpus, "errors": {"strokes": SOURCE}, "further": {"tokens": 1000}, "terms": [SOURCE]}
    return load_smoke_settings(layer | {"tasks": tasks}, {"tasks": tests}, *layers)


def iter_fields(value, field_path=()):
    """Yield each setting's key path and type annotation."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            nested_fields = list(iter_fields(getattr(value, name), (*field_path, name)))
            yield from nested_fields or [((*field_path, name), field.annotation)]
    elif isinstance(value, dict | list):
        for name, item in (
            value.items()
            if isinstance(value, dict)
            else enumerate(value if "corpus" in field_path else value[:1])
        ):
            yield from iter_fields(item, (*field_path, name))


def list_literals(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for argument in get_args(annotation) for value in list_literals(argument)]


def get_parent(tree, field_path):
    for name in field_path[:-1]:
        tree = tree[name] if isinstance(tree, dict | list) else getattr(tree, name)
    return tree


def iter_variants(settings, field_path, annotation):
    """Yield copies of `settings` with each other valid value at `field_path`."""
    dumped, other = (settings.model_dump(mode="json") for _ in range(2))
    for value in [*list_literals(annotation), *VALUES]:
        get_parent(other, field_path)[field_path[-1]] = value
        with suppress(ValidationError):
            if (variant := Settings.model_validate(other)).model_dump(mode="json") != dumped:
                yield variant


class Contents(dict):
    def __missing__(self, name):
        return name  # Each path has distinct content.


def compute_keys(settings, stages=lambda stage: stage not in ("fetch", "check", "result", "bundle")):
    return {str(key) for key in Keys(settings, Contents()).all if stages(key.stage)}


def build_single_task_settings(kind, *layers):
    """Return the full settings with only the task of `kind`. Validating the others is slow."""
    return build_full_settings({"tasks": dict.fromkeys(get_task_kinds().keys() - {kind})}, *layers)


@pytest.mark.parametrize(
    ("section", "kind"),
    [(name, None) for name in Settings.model_fields if name not in ("removed", "tasks")]
    + [("tasks", kind) for kind in get_task_kinds()],
)
def test_setting_changes_a_key_unless_it_cannot_affect_results(section, kind):
    base = build_single_task_settings(kind) if kind else build_full_settings()
    visited_paths, unkeyed_paths = set(), set()
    default_keys = compute_keys(base)
    for field_path, annotation in (
        field_entry for field_entry in iter_fields(base) if field_entry[0][0] == section
    ):
        settings = build_full_settings(PREREQUISITES[field_path]) if field_path in PREREQUISITES else base
        parent_section, name = get_parent(settings, field_path), field_path[-1]
        is_source = isinstance(parent_section, Source)
        # A value can equal the effective default, as `heads: 1` does, so up to three are tried.
        first = list(islice(others := iter_variants(settings, field_path, annotation), 1))
        before = default_keys if settings is base else compute_keys(settings)
        changes_key = any(compute_keys(other) != before for other in chain(first, islice(others, 2)))
        if not first:
            # Only `kind` and the fields of another source type have no other valid value.
            assert name == "kind" or (is_source and name in {*LOCATION_FIELDS, "url", "sha256", "column"}), (
                field_path
            )
        elif section == "run":
            assert not changes_key, field_path
        elif is_source and name in METADATA_FIELDS:
            assert not changes_key and compute_keys(first[0], bool) != compute_keys(settings, bool), (
                field_path
            )
        elif is_source and name == "share" and not ({"sources", "train"} & set(field_path)):
            assert not changes_key, field_path  # Only sources that are trained on are mixed.
        elif not changes_key:
            unkeyed_paths.add(field_path)
        visited_paths.add(field_path)
    assert visited_paths and not unkeyed_paths


@pytest.mark.parametrize("kind", get_task_kinds())
def test_task_setting_changes_exactly_the_keys_that_depend_on_it(kind):
    """Without `dev`, the development rows are split off `train`."""
    stages = ("splits", "overlap", "further_on_task", "task", "calibrate")
    split_settings = {"train", "dev", "tests", "missing_rate", "extra_rate"}

    def get_task_keys(settings):
        all_keys = Keys(settings, Contents())
        return {stage: str(getattr(all_keys, stage).get(kind)) for stage in stages}

    source = SOURCE | {"sha256": "3" * 64}
    layer = {"dev": [], "tests": {f"{kind}_test": source}, "further_epochs": 5}
    layer |= {"unlabelled": [source]} if "unlabelled" in get_task_kinds()[kind].model_fields else {}
    base = build_single_task_settings(kind, {"tasks": {kind: layer}})
    task, base_keys = base.tasks[kind], get_task_keys(base)
    for name, field in type(task).model_fields.items():
        if name == "kind":
            continue
        if name in task.decoding:
            expected = {"calibrate"}
        elif name in split_settings:
            expected = set(stages)
        else:
            expected = {"task", "calibrate"} | ({"further_on_task"} if name == "further_epochs" else set())
        # A value can equal the default in effect, so up to three are tried.
        variants = map(get_task_keys, islice(iter_variants(base, ("tasks", kind, name), field.annotation), 3))
        changed_stages = {stage for keys in variants for stage in stages if keys[stage] != base_keys[stage]}
        assert changed_stages == expected - (set() if task.decoding else {"calibrate"}), name
