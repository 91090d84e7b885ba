"""Splits that are loaded from their files equal those that are computed from the sources."""

import json
from dataclasses import replace

import pytest

from bertc.kinds import import_kind_module
from bertc.settings.load import HOME, load_settings, preset_path
from bertc.tasks.split_files import write_splits

TEXTS = (HOME / "tests/data/everyday.txt").read_text("utf-8").splitlines()[:40]
RECORD_BUILDERS = {
    "classification": lambda index, text: {"text": f'{text}\u2028"甲', "label": str(index % 2)},
    "sentence_pairs": lambda index, text: {
        "sentence1": text,
        "sentence2": text[::-1],
        "label": str(index % 2),
    },
    "questions": lambda index, text: {"question": f"第{index}问", "context": text, "answer": text[:2]},
    "cloze": lambda index, text: {"text": text},
}


@pytest.mark.parametrize("kind", ["corrector", "tagger", *RECORD_BUILDERS])
def test_loaded_splits_equal_computed_splits(tmp_path, kind):
    layer = {}
    if kind in RECORD_BUILDERS:
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(RECORD_BUILDERS[kind](*row)) + "\n" for row in enumerate(TEXTS)))
        tests = {"first_rows": {"path": str(path), "lines": [0, 4]}}
        layer = {"tasks": {kind: {"kind": kind, "train": [{"path": str(path)}], "tests": tests}}}
    task = load_settings(preset_path("smoke"), layer).tasks[kind]
    read_data = import_kind_module(kind, "data").read_data
    expected = read_data(task)
    write_splits(expected, tmp_path / "splits")
    if layer:
        path.unlink()
    loaded = read_data(task, tmp_path / "splits")
    assert expected.train and expected.dev and all(expected.tests.values())
    assert replace(loaded, comparison=expected.comparison) == expected
    assert type(loaded.train[0]) is type(expected.train[0])
