"""An int8 export and its scores are updated with the model, or are reported as out of date."""

import pytest
from typer.testing import CliRunner
from workflow_samples import load_smoke_settings

from bertc.cli import app
from bertc.files import read_json, write_json
from bertc.status.progress import format_run_summary
from bertc.workflow.direct import run_stages
from bertc.workflow.run import WorkflowRun

pytest.importorskip("onnxruntime", reason="needs the onnx extra")


def test_stale_int8_export_is_reported_then_updated_by_the_default_target(results, monkeypatch):
    monkeypatch.chdir(results.parent)
    scores_path = results / "sighan15.int8.json"
    assert list(run_stages(load_smoke_settings(), ["results/sighan15.int8.json"])) == ["int8 corrector"]
    assert read_json(scores_path)["threshold"] == 0.3

    layer = {"tasks": {"corrector": {"threshold": 0.4}}}
    write_json(results.parent / "config.yaml", layer)
    assert "int8 corrector" not in run_stages(load_smoke_settings(layer), ["results/bundles/corrector"])
    expected = "Out of date: results/bundles/corrector.int8, results/sighan15.int8.json."
    assert expected in format_run_summary(WorkflowRun.from_settings(load_smoke_settings(layer)))
    assert expected in CliRunner().invoke(app, ["status", "--preset", "smoke"]).output

    assert list(run_stages(load_smoke_settings(layer))) == ["int8 corrector"]
    assert read_json(scores_path)["threshold"] == 0.4
    assert read_json(results / "bundles/corrector.int8/bertc.json")["info"]["threshold"] == 0.4
    assert "Out of date" not in format_run_summary(WorkflowRun.from_settings(load_smoke_settings(layer)))
    assert not run_stages(load_smoke_settings(layer)) and not (results / "bundles/tagger.int8").exists()
