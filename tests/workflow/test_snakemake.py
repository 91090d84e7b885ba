"""The real workflow, on the smoke preset, as users start and stop it."""

import contextlib
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import termios
import time
import tomllib
from pathlib import Path

import pytest

from bertc.files import read_json, write_json
from bertc.model.cores import count_physical_cores
from bertc.settings.load import HOME, load_settings, preset_path
from bertc.workflow.run import WorkflowRun

SIGHAN = "results/sighan15.json"
UP_TO_DATE_MESSAGE = "Nothing to be done"
# Long enough to be stopped in the middle of a training.
USER_CONFIG = """
pretrain: {tokens: 51200}
tasks: {corrector: {tokens: 38400}}
run: {save_every_seconds: 0.05, threads: null}
"""
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--snakefile", HOME / "Snakefile"]
PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture(scope="module", autouse=True)
def _passive_wait_policy():
    """OpenMP's threads spin while they wait, which makes tiny steps very slow on a busy machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_WAIT_POLICY", "passive")
        yield


def run_command(command, directory, succeeds=True, **environment):
    completed = subprocess.run(
        command, cwd=directory, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert (completed.returncode == 0) == succeeds, completed.stdout + completed.stderr
    return completed.stdout + completed.stderr


def build_smoke_command(*arguments):
    return [
        *SNAKEMAKE,
        *arguments,
        "--cores",
        "8",
        "--configfile",
        HOME / "presets" / "smoke.yaml",
        "config.yaml",
    ]


def read_weights(directory, stage):
    (model,) = directory.glob(f"results/{stage}/*/model")
    return (model / "model.safetensors").read_bytes()


def get_training_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("results/trainings/*/*/*.*")}


def interrupt_stage(stage, command, directory, send_signal):
    """Run `command`, call `send_signal` once `stage` writes a new checkpoint, and return its stderr."""

    def get_checkpoint_mtimes():
        return {
            path.stat().st_mtime_ns for path in directory.glob(f"results/trainings/{stage}/*/curve.jsonl")
        }

    before = get_checkpoint_mtimes()
    with subprocess.Popen(
        command,
        cwd=directory,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A background shell ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while get_checkpoint_mtimes() <= before:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        send_signal(process.pid)
        # This returns only when every process that shares the pipe has exited.
        output = process.stderr.read()
    assert process.returncode != 0 and "Traceback" not in output, output
    assert not list(directory.glob(f"results/trainings/{stage}/{'?' * 12}/model")), "it was stopped too late"
    return output


@pytest.fixture(scope="module")
def source_repository(tmp_path_factory):
    """A git repository with the files that the wheel is built from."""
    directory = tmp_path_factory.mktemp("source")
    wheel = tomllib.loads((HOME / "pyproject.toml").read_text("utf-8"))["tool"]["hatch"]["build"]["targets"][
        "wheel"
    ]
    for name in ("pyproject.toml", "LICENSE", ".gitignore", *wheel["packages"], *wheel["force-include"]):
        (shutil.copytree if (HOME / name).is_dir() else shutil.copy)(HOME / name, directory / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "test"]):
        run_command([*git, *arguments], directory)
    return directory


@pytest.fixture(scope="module")
def uninterrupted_run(source_repository, tmp_path_factory):
    """The working directory of a complete `bertc run` from an installed wheel, and the install directory."""
    site, directory = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("我的 model")
    run_command([sys.executable, "-m", "build", "--no-isolation", "--outdir", site], source_repository)
    run_command([*PIP_INSTALL, "--target", site, *site.glob("*.whl")], site)
    (directory / "config.yaml").write_text(USER_CONFIG, "utf-8-sig")
    command = [site / "bin" / "bertc", "run", "--preset", "smoke", "--cores", "8"]
    (site / "printed").write_text(run_command(command, directory, PYTHONPATH=str(site)), "utf-8")
    (directory / "config.yaml").write_text(USER_CONFIG, "utf-8")
    return directory, site


@pytest.fixture
def finished_directory(uninterrupted_run, tmp_path):
    """A copy of that working directory, without Snakemake's metadata."""
    shutil.copytree(uninterrupted_run[0], tmp_path, symlinks=True, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / ".snakemake")
    return tmp_path


def test_installed_wheel_builds_every_score_and_bundle(uninterrupted_run):
    directory, site = uninterrupted_run
    report = read_json(directory / SIGHAN)
    assert report["settings"]["pretrain"]["tokens"] == 51200
    assert Path(report["settings"]["task"]["train"][0]["path"]).is_relative_to(site)
    assert f"{min(8, count_physical_cores())} threads" in report["training"]["hardware"]
    word_f1 = read_json(directory / "results" / "pd1998.json")["cws_f1"]
    assert word_f1 > 0.5
    assert f"{word_f1:.4f}" in (directory / "results/bundles/tagger/README.md").read_text("utf-8")
    assert {path.name for path in directory.glob("results/bundles/*")} == {"backbone", "corrector", "tagger"}
    assert not list(directory.glob("results/bundles/*/.*"))


def test_run_prints_its_stages_and_a_result_summary(uninterrupted_run):
    directory, site = uninterrupted_run
    console_output = (site / "printed").read_text("utf-8")
    assert len(console_output.splitlines()) < 70 and "localrule" not in console_output
    assert re.search(r"^\[\d+/\d+\] pretrain$", console_output, re.MULTILINE)
    assert (
        f"results/pd1998.json: cws_f1 {read_json(directory / 'results/pd1998.json')['cws_f1']:.3f}"
        in console_output
    )
    assert (
        "  results/bundles/tagger\n" in console_output
        and "| bertc correct results/bundles/corrector" in console_output
    )


def test_check_lists_input_files_and_builds_nothing(tmp_path):
    bertc = [sys.executable, "-m", "bertc.cli"]
    console_output = run_command([*bertc, "run", "check", "--preset", "smoke"], tmp_path)
    assert all(name in console_output for name in ("pairs_train.tsv", "tagged.txt", "notices.jsonl"))
    assert {path.name for path in (tmp_path / "results").iterdir()} == {".workflow", "logs"}
    assert re.fullmatch(r"bertc \d+\.\d+\.\d+\n", run_command([*bertc, "--version"], tmp_path))


def test_git_install_runs_with_the_preset_from_init(source_repository, tmp_path):
    site = tmp_path / "site"
    run_command([*PIP_INSTALL, "--target", site, f"git+{source_repository.as_uri()}"], tmp_path)
    for arguments in (["init", "--preset", "smoke"], ["run", "corpus"]):
        run_command([site / "bin" / "bertc", *arguments], tmp_path, PYTHONPATH=str(site))
    (record,) = tmp_path.glob("results/corpus/*/settings.json")
    assert (
        read_json(record)["code"]["commit"]
        == run_command(["git", "rev-parse", "HEAD"], source_repository).strip()
    )


def test_second_run_is_up_to_date_after_reinstall_or_metadata_loss(uninterrupted_run, finished_directory):
    directory, site = uninterrupted_run
    for path in (site / "bertc").rglob("*"):
        path.touch()
    for run_directory in (directory, finished_directory):
        assert UP_TO_DATE_MESSAGE in run_command(
            [site / "bin" / "bertc", "run", "--preset", "smoke"], run_directory, PYTHONPATH=str(site)
        )


def test_setting_change_rebuilds_dependents_and_reverting_does_not_retrain(finished_directory):
    first = read_json(finished_directory / SIGHAN)
    changed_command = build_smoke_command(SIGHAN, "--config", "tasks={corrector: {tokens: 2560}}")
    mtimes = {path: path.stat().st_mtime_ns for path in finished_directory.glob("results/*.json*")}
    assert "rule result" in run_command([*changed_command, "--dry-run"], finished_directory)
    assert {path: path.stat().st_mtime_ns for path in mtimes} == mtimes
    assert "rule pretrain" not in run_command(changed_command, finished_directory)
    assert read_json(finished_directory / SIGHAN)["training"]["tokens"] == 2560

    shutil.rmtree(finished_directory / ".snakemake")
    before = get_training_mtimes(finished_directory)
    run_command(build_smoke_command(SIGHAN), finished_directory)
    # The settings contain the paths of another installation.
    assert read_json(finished_directory / SIGHAN) | {"settings": first["settings"]} == first
    assert get_training_mtimes(finished_directory) == before


def test_rebuilding_deleted_outputs_does_not_retrain(finished_directory):
    before = get_training_mtimes(finished_directory)
    for stage in ("corpus", "vocab", "tokens", "pretrain", "corrector"):
        shutil.rmtree(finished_directory / "results" / stage)
    assert run_command(build_smoke_command("corrector"), finished_directory).count("already trained") == 2
    assert get_training_mtimes(finished_directory) == before


def test_resuming_after_sigint_or_sigkill_gives_identical_weights(uninterrupted_run, tmp_path):
    (tmp_path / "config.yaml").write_text(USER_CONFIG)
    command = build_smoke_command("corrector")
    assert "stopped and saved" in interrupt_stage(
        "pretrain", command, tmp_path, lambda pid: os.killpg(pid, signal.SIGINT)
    )
    output = interrupt_stage("corrector", command, tmp_path, lambda pid: os.kill(pid, signal.SIGKILL))
    assert "pretrain: resuming at step" in output
    assert "corrector: resuming at step" in run_command(command, tmp_path)
    for stage in ("pretrain", "corrector"):
        assert read_weights(tmp_path, stage) == read_weights(uninterrupted_run[0], stage)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_forced_compiled_training_restarts_and_resumes_after_sigkill(finished_directory):
    command = build_smoke_command("pretrain", "--forcerun", "pretrain", "--config", "run={compile: true}")
    old = read_weights(finished_directory, "pretrain")
    assert ", compiled" in run_command(command, finished_directory)
    (archive_directory,) = finished_directory.glob("results/trainings/pretrain/*.until-*")
    assert (archive_directory / "model" / "model.safetensors").read_bytes() == old
    compiled = read_weights(finished_directory, "pretrain")

    interrupt_stage("pretrain", command, finished_directory, lambda pid: os.killpg(pid, signal.SIGKILL))
    assert "pretrain: resuming at step" in run_command(command, finished_directory)
    assert read_weights(finished_directory, "pretrain") == compiled
    assert len(list(finished_directory.glob("results/trainings/pretrain/*.until-*"))) == 2
    assert "corrector" in run_command(build_smoke_command(SIGHAN, "--dry-run"), finished_directory)


def test_terminal_shows_progress_bars_and_trainings_run_sequentially(finished_directory):
    for stage in ("corrector", "tagger", "trainings/corrector", "trainings/tagger"):
        shutil.rmtree(finished_directory / "results" / stage)
    master_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 120))
    terminal_output = b""
    with subprocess.Popen(
        build_smoke_command("corrector", "tagger"), cwd=finished_directory, stderr=terminal_fd
    ) as process:
        os.close(terminal_fd)
        with contextlib.suppress(OSError), os.fdopen(master_fd, "rb", buffering=0) as output:
            while chunk := output.read(4096):
                terminal_output += chunk
    assert process.returncode == 0, terminal_output.decode()
    assert b"corrector: 100%|" in terminal_output and b"tagger: 100%|" in terminal_output
    assert re.findall(rb"localrule|Finished jobid", terminal_output) == [b"localrule", b"Finished jobid"] * 2


def test_forcing_an_initial_job_keeps_downstream_jobs_scheduled(tmp_path):
    """Snakemake treats an interrupted job as a forced one."""
    (tmp_path / "config.yaml").write_text("seed: 0")
    keys = WorkflowRun.from_settings(load_settings(preset_path("smoke")), tmp_path / "results").keys
    for path in (f"fetch/{keys.fetch}/files.json", f"check/corrector/{keys.check['corrector']}/passed"):
        write_json(tmp_path / "results" / path, [])
    for first_job in ("check_task", "fetch"):
        dry_run_output = run_command(
            build_smoke_command(SIGHAN, "--dry-run", "--forcerun", first_job), tmp_path
        )
        assert all(
            f"rule {rule}:" in dry_run_output for rule in ("corpus", "pretrain", "corrector", "result")
        )


def test_dag_needs_no_download_or_torch_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('the Snakefile imported torch')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "BERTC_CACHE": str(tmp_path / "cache")}
    graph = subprocess.check_output([*SNAKEMAKE, "--dag"], cwd=tmp_path, env=environment, text=True)
    assert graph.startswith("digraph")
    for rule in ("fetch", "corpus", "vocab", "tokens", "pretrain", "corrector", "tagger", "score", "bundle"):
        assert f'label = "{rule}' in graph
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("config", "target", "message"),
    [
        ("seed: 1\nvocab: {sise: 1}", "vocab", "line 2: vocab.sise is not a setting. Did you mean size?"),
        ("seed: 1", "results/sighan.json", "Did you mean results/sighan15.json?"),
        ("seed: 1", "pretrian", "Did you mean pretrain? The targets are: check, fetch, corpus,"),
        ("tasks: {corrector: {train: [{path: a.jsonl}]}}", SIGHAN, "Error: a.jsonl"),
        ("corpus: {sources: [{path: a.jsonl, column: body}]}", "pretrain", "no column body"),
    ],
)
def test_user_error_stops_the_run_early_without_a_traceback(tmp_path, config, target, message):
    (tmp_path / "config.yaml").write_text(config)
    (tmp_path / "a.jsonl").write_text('{"text": "今天天气很好。"}\n', "utf-8")
    output = run_command(build_smoke_command(target), tmp_path, succeeds=False)
    assert message in output and "Traceback" not in output
    assert not (tmp_path / "results" / "corpus").exists()


def test_makefile_targets_are_scheduled_for_the_default_config(tmp_path):
    targets = [SIGHAN, "results/bundles/backbone/", "./results/bundles/corrector"]
    dry_run_output = run_command([*SNAKEMAKE, *targets, "--dry-run"], tmp_path)
    assert dry_run_output.count("rule bundle:") == 2 and "rule tagger:" not in dry_run_output
