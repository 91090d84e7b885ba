import json
from pathlib import Path

from task_samples import backbone, settings_with
from typer.testing import CliRunner

import bertc.tasks
from bertc.cli import app
from bertc.files import read_json
from bertc.workflow.direct import run_stages


def test_new_kind_needs_only_its_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(
        bertc.tasks, "__path__", [*bertc.tasks.__path__, str(Path(__file__).parent / "added")]
    )
    # The workflow's subprocesses must also find the directory.
    (tmp_path / "sitecustomize.py").write_text(
        f"import bertc.tasks\nbertc.tasks.__path__ = {bertc.tasks.__path__}"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("天天天\n" + "气" * 6 + "\n", encoding="utf-8")
    task = {"kind": "length", "train": [{"path": "a.txt"}], "tests": {"seen": {"path": "a.txt"}}}
    task |= {"length": 16, "rows": 1, "head_rate": 0.05, "steps": 60}
    run_stages(settings_with(backbone(tmp_path / "backbone"), toy=task))

    def get_stdout(*command):
        result = CliRunner().invoke(app, [*command, "results/bundles/toy", "a.txt"], catch_exceptions=False)
        return result.stdout

    assert read_json(Path("results/seen.json"))["error"] < 0.3 > json.loads(get_stdout("score"))["error"]
    assert json.loads(get_stdout("compare", "--json", "toy"))["scores"]["error"]["difference_ci95"] == [0, 0]
    assert "Mean error" in Path("results/bundles/toy/README.md").read_text("utf-8")
    assert [round(json.loads(line)["prediction"]) for line in get_stdout("predict").splitlines()] == [3, 6]
    assert round(bertc.Measurer.from_pretrained("results/bundles/toy").predict(["天天天"])[0]) == 3
