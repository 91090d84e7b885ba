"""`bertc status` and the report, on real results of the smoke preset."""

import json
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from typer.testing import CliRunner
from workflow_samples import get_stage_output, stop_pretraining

from bertc.cli import app
from bertc.errors import UserError
from bertc.files import read_json, write_json
from bertc.readers.pairs import read_pairs
from bertc.settings import Source
from bertc.settings.load import HOME, load_settings, preset_path
from bertc.status.history import get_scores_by_run, list_older_runs
from bertc.status.mispredictions import sample_mispredictions
from bertc.status.report import get_published_scores, render_report
from bertc.workflow.direct import run_stages
from bertc.workflow.run import WorkflowRun

SMOKE = preset_path("smoke")
SHORTER = {"tasks": {"corrector": {"tokens": 2560}}}
MARKUP = "</script><b>粗</b>{{7*7}}\u2028.. include:: config.yaml"


def create_run(*layers):
    return WorkflowRun.from_settings(load_settings(SMOKE, Path("config.yaml"), *layers))


def get_layered_output(stage, name=None, *layers):
    return get_stage_output(create_run(*layers).settings, Path("results"), stage, name)


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """An older run with a shorter corrector, then the config's own."""
    directory = tmp_path_factory.mktemp("runs")
    pairs = (HOME / "tests/data/pairs_test.tsv").read_text("utf-8").splitlines()
    rows = [dict(zip(("source", "target"), line.split("\t"), strict=True)) for line in pairs[:4]]
    rows.append({"source": f"他说{MARKUP}很号", "target": f"他说{MARKUP}很好吗"})
    (directory / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = {"corrector": {"tests": {"sighan15": {"path": "test.jsonl"}}}, "tagger": {"epochs": 1}}
    write_json(directory / "config.yaml", {"tasks": tasks})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_stages(create_run(SHORTER).settings, ["results/sighan15.json"])
        run_stages(create_run().settings)
    return directory


@pytest.fixture
def working_directory(two_runs, tmp_path, monkeypatch):
    shutil.copytree(two_runs, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def invoke_status(*arguments, answer=None):
    return CliRunner().invoke(
        app, ["status", "--preset", "smoke", *arguments], answer, catch_exceptions=False
    )


def read_status(*arguments):
    result = json.loads(invoke_status("--json", *arguments).output)
    return {stage["name"]: stage for stage in result["stages"]}, result["older_runs"]


def list_result_files():
    return {path for path in Path("results").rglob("*") if ".workflow" not in path.parts}


def test_status_lists_the_stages_and_an_older_run_with_its_settings_scores_and_disk_use(working_directory):
    before = list_result_files()
    stages, (older,) = read_status()
    assert {stage["state"] for stage in stages.values()} == {"done"}
    assert (
        stages["score pd1998"]["scores"]["cws_f1"]
        == read_json(working_directory / "results/pd1998.json")["cws_f1"]
    )
    model, score_directory = (
        get_layered_output("task", "corrector", SHORTER),
        get_layered_output("score", "sighan15", SHORTER),
    )
    assert working_directory / "results" / older["name"] == working_directory / model.parent
    assert older["differences"] == ["corrector.tokens: 2560 (now 5120)"]
    assert older["scores"]["sighan15"]["f1"] == read_json(score_directory / "scores.json")["f1"]
    directories = [
        model.parent,
        get_layered_output("calibrate", "corrector", SHORTER).parent,
        score_directory.parent,
        model.with_name("training").resolve(),
    ]
    assert older["bytes"] == int(subprocess.check_output(["du", "-scb", *directories]).split()[-2])
    assert older["name"] in invoke_status().output and older["differences"][0] in invoke_status().output
    assert list_result_files() == before


def test_score_table_includes_older_runs_and_false_positive_rates(working_directory):
    old, new = (
        read_json(get_layered_output("score", "sighan15", *layers) / "scores.json")
        for layers in ([SHORTER], [])
    )
    name = get_layered_output("task", "corrector", SHORTER).parent.relative_to("results").as_posix()
    soup = BeautifulSoup(render_report(create_run()), "html.parser")
    rendered = invoke_status().output, "\n".join(row.text.replace("\n", " ") for row in soup.select("tr"))
    for text, (run, scores) in product(rendered, {"this run": new, name: old}.items()):
        values = scores["f1"], scores["strict"]["f1"], scores["false_alarm_rate"]
        assert re.search(run + "".join(f" *{value:.4f}" for value in values), text)
    write_json(
        working_directory / "other.yaml", {"tasks": {"corrector": {"tests": {"sighan15": {"lines": [0, 2]}}}}}
    )
    assert "Scores on sighan15" not in invoke_status("--configfile", "other.yaml").output


@pytest.mark.parametrize(
    ("older_index", "current_index", "comparable"), [(0, None, False), (0, 1, False), (1, 1, True)]
)
def test_runs_are_compared_only_on_the_same_rows(working_directory, older_index, current_index, comparable):
    for layers, excluded_index in (([SHORTER], older_index), ([], current_index)):
        directory = get_layered_output("score", "sighan15", *layers)
        if excluded_index is not None:
            lines = (directory / "predictions.jsonl").read_bytes().splitlines(keepends=True)
            del lines[excluded_index]
            (directory / "predictions.jsonl").write_bytes(b"".join(lines))
            scores = read_json(directory / "scores.json")
            write_json(directory / "scores.json", scores | {"rows_left_out_as_seen": 1})
    assert ("sighan15" in get_scores_by_run(create_run(), list_older_runs(create_run()))) == comparable


def test_compare_accepts_listed_runs_and_configured_test_names(working_directory):
    def invoke_compare(*runs):
        command = ["compare", *runs, "sighan15", "--preset", "smoke", "--json", "--no-speed"]
        return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)

    older = get_layered_output("task", "corrector", SHORTER).parent
    result = invoke_compare(older.relative_to("results").as_posix(), "corrector")
    assert [result["a"], result["b"]] == [
        str(get_layered_output("calibrate", "corrector", *entry)) for entry in ([SHORTER], [])
    ]
    assert result["scores"]["f1"]["b"] == read_json(working_directory / "results/sighan15.json")["f1"]
    assert invoke_compare(f"{older}/", "results/bundles/corrector")["scores"] == result["scores"]
    shutil.rmtree(older / "model")
    for name, message in (("corrector/" + "0" * 12, "no run"), (str(older), "no finished model")):
        with pytest.raises(UserError, match=message):
            invoke_compare(name, "corrector")


def test_config_change_lists_pending_stages_and_setting_differences(working_directory):
    (working_directory / "other.yaml").write_text("pretrain: {rate: 0.5}")
    stages, older = read_status("--configfile", "other.yaml")
    assert {name for name in stages if stages[name]["state"] == "done"} == {
        "fetch", "corpus", "vocab", "tokens", "check corrector", "check tagger", "overlap corrector",
        "overlap tagger", "splits corrector", "splits tagger",
    }  # fmt: skip
    assert len(older) == 4 and all("pretrain.rate: 0.004 (now 0.5)" in run["differences"] for run in older)
    assert "The last run had another config" in invoke_status("--configfile", "other.yaml").output


def test_interrupted_training_reports_progress_and_remaining_time(working_directory):
    layer = {"pretrain": {"tokens": 7680}}
    write_json(working_directory / "other.yaml", layer)
    run = create_run(layer)
    record = working_directory / "results" / "pretrain" / str(run.keys.pretrain) / "settings.json"
    with run.acquire_lock():
        run.write_state_files()
        write_json(record, {"stage": "pretrain", "settings": {}, "needs": {}})
        record.with_name("training").symlink_to(
            stop_pretraining(run.settings, working_directory / "results", 5)
        )
        assert read_status("--configfile", "other.yaml")[0]["pretrain"]["state"] == "running"
    stopped = read_status("--configfile", "other.yaml")[0]["pretrain"]
    assert re.fullmatch(r"part done, step 5 of 30, [\d.]+ s left", stopped["summary"])
    assert "Part done, step 5 of 30" in render_report(run)


def test_removal_requires_confirmation_and_keeps_current_outputs(working_directory):
    before, training = (
        list_result_files(),
        get_layered_output("task", "corrector", SHORTER).with_name("training").resolve(),
    )
    assert invoke_status("--remove-older", answer="n\n").exit_code == 1 and list_result_files() == before
    assert "Removed 1" in invoke_status("--remove-older", answer="y\n").output
    assert not training.exists() and read_status()[1] == []
    assert run_stages(create_run().settings) == {}


def test_outputs_in_use_are_not_removed(working_directory):
    before, run, (older,) = list_result_files(), create_run(), read_status()[1]
    training = get_layered_output("pretrain").with_name("training").resolve().relative_to(working_directory)
    for name in (get_layered_output("pretrain").parent, training, "..", "bundles/tagger"):
        with pytest.raises(UserError, match="is not an older run, so nothing was removed"):
            invoke_status("--remove", older["name"], "--remove", str(name))
    with run.acquire_lock(), pytest.raises(UserError, match="Another run"):
        invoke_status("--remove", older["name"])
    create_run(SHORTER).write_state_files()
    assert "nothing to remove" in invoke_status("--remove-older", "--yes").output
    assert list_result_files() == before
    assert "Removed 1" in invoke_status("--remove", f"results/{older['name']}/").output


def test_resumable_training_is_not_removed(working_directory):
    """This occurs after deleting the job directory, or interrupting bertc 0.1.0, which created the symlink
    last.
    """
    model = get_layered_output("task", "tagger")
    training = model.with_name("training").resolve()
    shutil.rmtree(model.parent)
    archived = shutil.copytree(training, training.with_name(f"{training.name}.until-20250101"))
    assert "set aside by --forcerun" in invoke_status("--remove-older", "--yes").output
    assert training.exists() and not archived.exists()


def test_start_from_model_is_not_removed(working_directory):
    model = get_layered_output("pretrain")
    write_json(working_directory / "other.yaml", {"backbone": {"start_from": str(model)}})
    tagger = get_layered_output("task", "tagger")
    create_run(working_directory / "other.yaml").write_state_files()
    assert "Removed" in invoke_status("--configfile", "other.yaml", "--remove-older", "--yes").output
    assert (model / "model.safetensors").exists() and not tagger.exists()


def test_status_and_the_report_work_before_any_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stages, older = read_status()
    assert {stage["state"] for stage in stages.values()} == {"to do"} and not older
    assert "No training has saved a step" in render_report(WorkflowRun.from_settings(load_settings(SMOKE)))


def test_report_is_self_contained_and_escapes_user_text(working_directory):
    command = [sys.executable, "-m", "bertc.cli", "run", "--preset", "smoke", "--report", "report.html"]
    subprocess.run(command, check=True, capture_output=True)
    document = BeautifulSoup((working_directory / "report.html").read_text("utf-8"), "html.parser")
    rendered = BeautifulSoup(
        json.loads(document.find(id="workflow-desc").text.split("=", 1)[1].strip(" ;\n")), "html.parser"
    )
    assert '"pretrain"' in document.find("script", id="rulegraph").text
    assert "everyday" not in rendered.text and "test.jsonl" not in rendered.text
    assert not document.select("[src], link") and not rendered.select(
        "[src], link, script, b, .system-message"
    )
    assert MARKUP.replace("\u2028", " ") in rendered.text and len(rendered.select("svg")) == 3
    scores = read_json(working_directory / "results/pd1998.json")
    assert "{:.4f}\n{:.4f} to {:.4f}".format(scores["cws_f1"], *scores["cws_f1_ci95"]) in rendered.text
    # The test is named sighan15, but it isn't that set.
    assert "(published)" not in rendered.text
    for source in read_json(get_layered_output("corpus") / "report.json")["sources"]:
        assert (
            f"Of {source['documents_read']} documents, {source['documents']} are for training"
            in rendered.text
        )


def test_misprediction_diff_marks_changed_items():
    analysis = {"words": ["北京", "大学"], "pos": ["ns", "n"], "entities": []}
    mispredictions = sample_mispredictions(
        [
            {"right": "天气很好", "output": "天汽很好"},
            {"right": "天气很好", "output": "天气很好"},
            {"right": ["一九四九年", "1949"], "output": "1949", "correct": True},
            {"right": 5, "output": 1},
            {"right": analysis, "output": analysis | {"pos": ["ns", "v"]}},
        ]
    )
    differences = [
        [text for text, differs in entry.expected + entry.output if differs]
        for entry in mispredictions.sample
    ]
    assert differences == [["气", "汽"], ["5", "1"], ["大学/n ", "大学/v "]]


def test_published_scores_require_complete_sighan15(shared_data):
    pairs = read_pairs(Source(path=str(shared_data / "labelled/sighan15_707/sighan2015_test.tsv")))
    rows = [{"written": pair.source_text, "right": pair.target_text} for pair in pairs]
    assert "BERTc-315M" in get_published_scores({}, rows) and not get_published_scores({}, rows[1:])


def test_published_tagging_scores_require_june_1998(tmp_path):
    june, january = (
        WorkflowRun.from_settings(load_settings(*layers), tmp_path).keys.score["pd1998"].settings
        for layers in ([preset_path("bertc-315m")], [])
    )
    assert "BERTc-315M" in get_published_scores(june, [])
    assert not get_published_scores(january, []) and not get_published_scores(june | {"lines": (0, 100)}, [])
