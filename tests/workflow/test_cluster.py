"""The Slurm profile, without Slurm. scripts/slurm_smoke.sh runs it on a real cluster."""

import re
import subprocess
import sys

import pytest

from bertc.errors import UserError
from bertc.kinds import get_task_kinds
from bertc.settings.load import HOME, load_settings, preset_path
from bertc.workflow.run import WorkflowRun

SNAKEMAKE = [sys.executable, "-m", "snakemake", "--snakefile", HOME / "Snakefile"]
ALL_RULES_CONFIG = """
further: {tokens: 1000}
terms: [{path: terms.txt}]
tasks:
  tagger: {further_epochs: 1, teacher: some/tagger}
  cloze: {train: [{path: terms.txt}], tests: {blanks: {path: terms.txt}}}
backbone: {keep_layers: 2}
run: {processes: 2}
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The directory of a config that uses every rule, and Snakemake's description of each job."""
    pytest.importorskip("snakemake_executor_plugin_slurm")
    directory = tmp_path_factory.mktemp("every_rule")
    (directory / "config.yaml").write_text(ALL_RULES_CONFIG)
    (directory / "terms.txt").write_text("冷萃咖啡\n", "utf-8")
    command = [sys.executable, "-m", "bertc.cli", "run", "all", "check", "results/bundles/cloze.int8"]
    command += ["-n", "--workflow-profile", "slurm"]
    output = subprocess.check_output(command, cwd=directory, text=True)
    return directory, [
        job for job in re.findall(r"rule ([\w.]+):\n((?:    .*\n)+)", output) if job[0] != "all"
    ]


def test_rules_declare_resources_and_only_model_jobs_request_gpus(jobs):
    jobs = dict(jobs[1])
    declared = re.findall(r"rule (\w+):", "".join(path.read_text() for path in HOME.glob("rules/*.smk")))
    assert set(jobs) == {*declared, "corrector", "tagger", "cloze", "cloze.int8"} - {"splits"}  # An alias.
    assert all(re.search(r"runtime=\d", job) and re.search(r"mem_mb=\d", job) for job in jobs.values())
    gpus = {name: int(re.search(r"gpu=(\d)", job)[1]) for name, job in jobs.items()}
    training_rules = ("pretrain", "further", "further_on_task", "corrector", "tagger", "cloze")
    expected = dict.fromkeys(training_rules, 2) | {"calibrate": 1, "score": 1}
    assert {name: count for name, count in gpus.items() if count} == expected
    assert all("nodes=1" in jobs[name] for name in training_rules)


def test_rule_inputs_equal_key_inputs(jobs, monkeypatch):
    monkeypatch.chdir(jobs[0])
    keys = WorkflowRun.from_settings(load_settings(jobs[0] / "config.yaml")).keys.all
    expected = {
        str(key): set(map(str, key.inputs.values())) for key in keys if key.stage not in ("result", "bundle")
    }
    input_keys_by_key = {}
    for _, job in jobs[1]:
        if output_match := re.search(r"output: \S*/([0-9a-f]{12})/", job):
            inputs = re.search(r"input: (.*)|$", job)[1] or ""
            input_keys_by_key[output_match[1]] = set(re.findall(r"/([0-9a-f]{12})/(?:data|model)", inputs))
    # A key covers the data behind its splits directly, which test_every_setting.py checks.
    split_keys = {str(key) for key in keys if key.stage == "splits"}
    assert {key: input_keys - split_keys for key, input_keys in input_keys_by_key.items()} == expected
    assert all(
        input_keys_by_key[str(key)] & split_keys
        for key in keys
        if key.stage in (*get_task_kinds(), "overlap", "calibrate")
    )


def test_remote_job_uses_frozen_settings_and_rejects_modified_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = tmp_path / "text.txt"
    text.write_bytes((HOME / "tests/data/everyday.txt").read_bytes())
    run = WorkflowRun.from_settings(
        load_settings(preset_path("smoke"), {"corpus": {"sources": [{"path": "text.txt"}]}})
    )
    run.write_state_files()
    (tmp_path / "config.yaml").write_text("corpus: {shards: edited meanwhile}")
    node_command = [
        *SNAKEMAKE,
        "--target-jobs",
        "fetch:",
        "--mode",
        "remote",
        "--cores",
        "1",
        "--force",
        "--no-hooks",
        "--nolock",
        "--configfile",
        "config.yaml",
    ]
    subprocess.run(node_command, check=True, capture_output=True)
    assert (tmp_path / f"results/fetch/{run.keys.fetch}/files.json").exists()

    text.write_text("今天天气很好。\n", "utf-8")
    assert subprocess.run(node_command, capture_output=True).returncode
    assert "has changed since this run began" in run.read_error()
    assert [path.name for path in tmp_path.glob("results/fetch/*")] == [str(run.keys.fetch)]


def test_lock_fails_while_slurm_has_jobs_of_the_previous_run(tmp_path, monkeypatch):
    run, squeue = WorkflowRun.from_settings(load_settings(), tmp_path / "results"), tmp_path / "squeue"
    run.state_directory.mkdir(parents=True)
    (run.state_directory / "on_cluster").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="squeue can't say"):
        run.acquire_lock().close()

    unrelated_jobs_script = f"#!/bin/sh\necho '5\trule_pretrain\t/elsewhere'\necho '6\t(null)\t{tmp_path}'\n"
    squeue.touch(0o700)
    squeue.write_text(f"{unrelated_jobs_script}echo '7\trule_pretrain\t{tmp_path}'\n")
    with pytest.raises(UserError, match="`scancel 7`"):
        run.acquire_lock().close()
    squeue.write_text(unrelated_jobs_script)
    run.acquire_lock().close()
    squeue.unlink()
    run.acquire_lock().close()
