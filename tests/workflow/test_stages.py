"""The outputs of a run's jobs, and the conditions that rebuild them."""

import asyncio
import json
import logging
import re
import shutil
import signal
import subprocess
import sys
import threading
from importlib import import_module

import pytest
from workflow_samples import copy_data_stages, get_stage_output, load_smoke_settings, stop_pretraining

from bertc.bundles.bundle import load_bundle
from bertc.corpus.prepare import prepare
from bertc.corpus.tokens import open_tokens
from bertc.errors import UserError
from bertc.files import read_json
from bertc.settings.load import HOME
from bertc.workflow import revisions, trainings
from bertc.workflow.direct import run_stages
from bertc.workflow.engine import on_success
from bertc.workflow.inputs import find_input_sources, list_input_paths
from bertc.workflow.run import WorkflowRun

DATA = HOME / "tests" / "data"
SIGHAN = "results/sighan15.json"
TAGGER = "results/bundles/tagger"


def build_sources_layer(*changes):
    source_changes = zip(load_smoke_settings().corpus.sources, changes, strict=True)
    return {"corpus": {"sources": [source.model_dump() | change for source, change in source_changes]}}


def test_score_matches_its_predictions_and_records_provenance(results):
    report = read_json(results / "sighan15.json")
    rows = list(map(json.loads, (results / "sighan15.predictions.jsonl").read_text("utf-8").splitlines()))
    pairs = [line.split("\t") for line in (DATA / "pairs_test.tsv").read_text("utf-8").splitlines()]
    assert [[row["written"], row["right"]] for row in rows] == pairs
    assert report["sentences"] == len(pairs)
    assert report["settings"]["task"]["tokens"] == load_smoke_settings().tasks["corrector"].tokens
    assert report["training"]["pairs"] + report["training"]["development_pairs"]["sentences"] == 24
    assert report["data"]["test"] == "smoke_pairs"
    assert report["code"]["torch"][0] == "2" and "threads" in report["hardware"]
    assert {"score", "model", "backbone", "corpus", "tokens"} <= set(report["folders"])
    assert all((results / directory / "settings.json").exists() for directory in report["folders"].values())
    assert not list(results.glob("trainings/*/*/state*")) and not (results / ".workflow/run.json").exists()


@pytest.mark.parametrize(("task", "test"), [("corrector", "sighan15"), ("tagger", "pd1998")])
def test_score_reads_the_stored_split(results, task, test):
    (split_file,) = results.glob(f"splits/{task}/*/data/test-*.jsonl")
    split_file.write_bytes(b"".join(split_file.read_bytes().splitlines(keepends=True)[:3]))
    shutil.rmtree(results / "scores" / test)
    (results / f"{test}.json").unlink()
    run_stages(load_smoke_settings(), [f"results/{test}.json"], results)
    assert len((results / f"{test}.predictions.jsonl").read_bytes().splitlines()) == 3


def test_threshold_change_does_not_retrain(results):
    jobs = run_stages(load_smoke_settings({"tasks": {"corrector": {"threshold": 0.77}}}), [SIGHAN], results)
    assert list(jobs) == ["calibrate corrector", "score sighan15", "result sighan15"]
    assert read_json(results / "sighan15.json")["threshold"] == 0.77


def test_new_test_reuses_pretraining_and_excludes_contaminated_rows(results, tmp_path):
    in_corpus = [
        line.partition("。")[0] for line in (DATA / "everyday.txt").read_text("utf-8").splitlines()[:2]
    ]
    texts = [*in_corpus, "这条路一直通到火车站。", "窗外的麻雀叫了整整一个上午。"]
    (tmp_path / "leaky.tsv").write_text("".join(f"{text}\t{text}\n" for text in texts), "utf-8")
    settings = load_smoke_settings(
        {"tasks": {"corrector": {"tests": {"leaky": {"path": str(tmp_path / "leaky.tsv")}}}}}
    )
    assert "pretrain" not in run_stages(settings, ["results/leaky.json"], results)
    report = read_json(results / "leaky.json")
    assert report["overlap"] == {"test_texts": 4, "share_in_corpus": 0.5, "share_in_training_files": 0.25}
    assert (report["sentences"], report["rows_left_out_as_seen"]) == (2, 2)


def test_tagger_overlap_is_measured_before_training_and_survives_renaming_a_test(results, tmp_path):
    corpus_sentence = (DATA / "everyday.txt").read_text("utf-8").partition("。")[0]
    sentences = [
        corpus_sentence,
        "这条路一直通到火车站",
        "窗外的麻雀叫了整整一个上午",
        "楼下新开了修鞋铺",
    ]
    (tmp_path / "words.txt").write_text("".join(f"{text[:2]} {text[2:]}\n" for text in sentences), "utf-8")
    source = {"path": str(tmp_path / "words.txt"), "format": "words"}
    for name, runs_overlap in (("first", True), ("second", False)):
        settings = load_smoke_settings({"tasks": {"tagger": {"tests": {name: source}}}})
        jobs = list(run_stages(settings, [f"results/{name}.json"], results))
        assert ("overlap tagger" in jobs[:3]) == runs_overlap
        expected = {"test_texts": 4, "share_in_corpus": 0.25, "share_in_training_files": 0}
        assert read_json(results / f"{name}.json")["overlap"] == expected


def test_contaminated_test_stops_the_run_before_pretraining(tmp_path):
    texts = (DATA / "everyday.txt").read_text("utf-8").splitlines()[:9]
    (tmp_path / "own.tsv").write_text("".join(f"{text}\t{text}\n" for text in texts), "utf-8")
    settings = load_smoke_settings(
        {"tasks": {"corrector": {"tests": {"own": {"path": str(tmp_path / "own.tsv")}}}}}
    )
    with pytest.raises(UserError, match=r"exclude: \[sighan15, pd1998, own\]"):
        run_stages(settings, results=tmp_path)
    assert not (tmp_path / "trainings").exists()


def test_renaming_a_task_or_source_updates_the_card_without_retraining(results):
    task = load_smoke_settings().tasks["tagger"].model_dump()
    task["train"][0] |= {"name": "letters", "terms": "Ours alone"}
    run_stages(
        load_smoke_settings({"tasks": {"tagger": None, "分词": task}}), ["results/bundles/分词"], results
    )
    assert len(list(results.glob("trainings/*/*"))) == 3
    assert read_json(results / "pd1998.json")["data"]["train"] == ["letters"]
    assert "Ours alone" in (results / "bundles" / "分词" / "README.md").read_text("utf-8")


def test_rebuilt_data_with_renamed_sources_reuses_the_training(results, capfd):
    shutil.rmtree(results / "corpus")
    settings = load_smoke_settings(build_sources_layer({"name": "diary"}, {}, {}))
    assert "tokens" in run_stages(settings, ["corpus", "pretrain"], results)
    assert "pretrain: already trained" in capfd.readouterr().err


def test_corpus_is_rebuilt_after_a_source_has_moved(tmp_path):
    def build_corpus(path):
        settings = load_smoke_settings({"corpus": {"sources": [{"path": str(path)}], "exclude": []}})
        return list(run_stages(settings, ["corpus"], tmp_path / "results", cores=1))

    path = shutil.copy(DATA / "everyday.txt", tmp_path / "first.txt")
    assert build_corpus(path) == ["fetch", "corpus"]
    shutil.rmtree(tmp_path / "results" / "corpus")
    assert build_corpus(path.rename(tmp_path / "moved.txt")) == ["corpus"]


def test_sampling_weight_change_retrains_without_rebuilding_shards(results):
    settings = load_smoke_settings(build_sources_layer({"share": 1}, {"share": 2}, {"share": 7}))
    assert list(run_stages(settings, ["pretrain"], results)) == ["pretrain"]
    new, old = (
        get_stage_output(variant, results, "pretrain") / "model.safetensors"
        for variant in (settings, load_smoke_settings())
    )
    assert new.read_bytes() != old.read_bytes()


def test_start_from_skips_pretraining_and_keeps_the_bundle_that_it_names(results):
    bundle = results / "bundles" / "backbone"
    before = {path: path.read_bytes() for path in bundle.iterdir()}
    settings = load_smoke_settings(
        {"backbone": {"start_from": str(bundle), "hidden": 64}, "tasks": {"corrector": None}}
    )
    jobs = run_stages(settings, results=results)
    assert "tagger" in jobs and not {"corpus", "bundle backbone"} & set(jobs)
    assert read_json(results / "pd1998.json")["overlap"]["share_in_corpus"] is None
    assert {path: path.read_bytes() for path in bundle.iterdir()} == before
    assert (
        get_stage_output(settings, results, "pretrain").joinpath("model.safetensors").read_bytes()
        in before.values()
    )


def test_export_preserves_user_files_and_restores_deleted_outputs(results, tmp_path):
    bundle = results / "bundles" / "tagger"
    (bundle / ".git").mkdir()
    for name in (".git/HEAD", "LICENSE", "README.md"):
        (bundle / name).write_text("mine")
    (tmp_path / "terms.txt").write_text("冷萃咖啡\n", "utf-8")
    jobs = run_stages(
        load_smoke_settings({"terms": [{"path": str(tmp_path / "terms.txt")}]}), [TAGGER], results
    )
    assert "terms tagger" in jobs and "tagger" not in jobs and (bundle / "terms.json").exists()
    (replaced,) = results.glob("replaced/*")
    assert (replaced / "README.md").read_text() == "mine" and load_bundle(replaced).kind == "tagger"

    for path in (bundle / "model.safetensors", results / "sighan15.predictions.jsonl"):
        path.unlink()
    assert {name.split()[0] for name in run_stages(load_smoke_settings(), results=results)} == {
        "result",
        "bundle",
    }
    assert (bundle / "model.safetensors").exists() and (results / "sighan15.predictions.jsonl").exists()
    assert not (bundle / "terms.json").exists() and list(results.glob("replaced/*")) == [replaced]
    assert (bundle / ".git/HEAD").read_text() == (bundle / "LICENSE").read_text() == "mine"


def test_missing_column_stops_the_run_before_other_stages(tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"a": "你好", "b": "你好"}\n', "utf-8")
    pairs = {"path": str(tmp_path / "pairs.jsonl"), "column": ["wrong", "b"]}
    with pytest.raises(UserError, match=r"pairs\.jsonl.*wrong"):
        run_stages(load_smoke_settings({"tasks": {"corrector": {"train": [pairs]}}}), results=tmp_path)
    assert not (tmp_path / "corpus").exists()


def test_job_reads_only_declared_settings_and_detects_an_edited_input(tmp_path):
    text = shutil.copy(DATA / "everyday.txt", tmp_path / "text.txt")
    run = WorkflowRun.from_settings(
        load_smoke_settings({"corpus": {"sources": [{"path": str(text)}]}}), tmp_path
    )
    settings = run.select_settings(["corpus.sources", "tasks.tagger"])
    assert list(settings.tasks) == ["tagger"]
    assert not hasattr(settings, "further") and not hasattr(settings.corpus, "shards")
    sources = find_input_sources(settings, list_input_paths(run.settings.corpus))
    assert sources == run.settings.corpus.sources

    run.require_unchanged(sources)
    text.write_text(text.read_text("utf-8").replace("妹妹", "姐姐"), "utf-8")
    with pytest.raises(UserError, match=r"text\.txt has changed"):
        run.require_unchanged(sources)


def test_hub_source_stays_at_the_first_recorded_commit(tmp_path, monkeypatch):
    run = WorkflowRun.from_settings(
        load_smoke_settings({"corpus": {"sources": [{"hub": "a/b", "files": "*"}]}}), tmp_path
    )
    settings, pinned_revisions = run.select_settings(["corpus.sources", "tasks.tagger"]), []
    for cached_commit in (None, "first", "first", "newer", None):
        monkeypatch.setattr(revisions, "get_cached_commit", lambda _, commit=cached_commit: commit)
        pinned = revisions.pin_revisions(run, settings)
        assert pinned.tasks == settings.tasks
        pinned_revisions.append(pinned.corpus.sources[0].revision)
        revisions.record_revisions(run, pinned)
    assert pinned_revisions == [None, None, None, "first", "first"]


def test_forced_training_is_archived_once_until_success_or_a_code_change(tmp_path):
    run, directory = (
        WorkflowRun.from_settings(load_smoke_settings(), tmp_path),
        tmp_path / "trainings" / "0123456789ab",
    )

    def force_and_count_archives():
        (directory / "model").mkdir(parents=True, exist_ok=True)
        trainings._archive_training_once(run, directory)
        return len(list(tmp_path.glob("trainings/*.until-*")))

    assert [force_and_count_archives(), force_and_count_archives()] == [1, 1]
    (run.state_directory / "forced" / directory.name).write_text("the digest of other code")
    assert force_and_count_archives() == 2
    on_success(run)
    assert force_and_count_archives() == 3


def test_run_restores_the_process_state_and_needs_no_earlier_stdout(tmp_path, monkeypatch):
    def get_state():
        return signal.getsignal(signal.SIGTERM), list(sys.path), logging.getLogger("bertc").level

    with (tmp_path / "stdout").open("w") as closed_stdout:
        monkeypatch.setattr(import_module("snakemake.shell"), "STDOUT", closed_stdout)
    expected = get_state()
    assert list(run_stages(load_smoke_settings(), ["fetch"], tmp_path)) == ["fetch"]
    assert get_state() == expected


@pytest.mark.parametrize("in_event_loop", [False, True])
def test_interrupt_stops_the_training_but_not_the_callers_processes(smoke_results, tmp_path, in_event_loop):
    settings = load_smoke_settings(
        {"pretrain": {"tokens": 10**7}, "run": {"save_every_seconds": 0.05, "max_passes": 10**6}}
    )
    results, has_returned = copy_data_stages(smoke_results, tmp_path), threading.Event()

    def interrupt_after_checkpoint():
        while not has_returned.wait(0.05):
            if any(results.glob("trainings/*/*/progress.json")):
                return signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def pretrain():
        # A notebook's kernel installs this handler for each cell.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt_after_checkpoint).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                run_stages(settings, ["pretrain"], results, cores=1)
        finally:
            has_returned.set()
            signal.signal(signal.SIGINT, previous_handler)

    async def run_notebook_cell():
        pretrain()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated_process:
        asyncio.run(run_notebook_cell()) if in_event_loop else pretrain()
        assert unrelated_process.poll() is None
    assert "stopped and saved" in next(results.glob("trainings/*/*/train.log")).read_text("utf-8")


def test_concurrent_run_is_rejected(tmp_path):
    with (
        WorkflowRun.from_settings(load_smoke_settings(), tmp_path).acquire_lock(),
        pytest.raises(UserError, match="Another run"),
    ):
        run_stages(load_smoke_settings(), ["corpus"], tmp_path)


@pytest.mark.parametrize("stated_thread_count", [None, 2])
def test_resumed_training_is_limited_by_cores(smoke_results, tmp_path, stated_thread_count):
    results, settings = (
        copy_data_stages(smoke_results, tmp_path),
        load_smoke_settings({"run": {"threads": stated_thread_count}}),
    )
    directory = stop_pretraining(load_smoke_settings(), results, 3)
    (directory / "threads.json").write_text("2")  # As written by 0.4.0.
    run_stages(settings, ["pretrain"], results, cores=1)
    resumed_log = (directory / "train.log").read_text("utf-8")
    assert "resuming at step 3" in resumed_log and re.findall(r"(\d+) threads", resumed_log)[-1] == "1"


def test_prepare_returns_the_data_directories(results):
    corpus, vocab, tokens = prepare(load_smoke_settings(), results, workers=1)
    assert (corpus / "report.json").exists() and (vocab / "tokenizer.json").exists()
    assert len(open_tokens(tokens)) == 3


def test_directory_named_default_is_not_loaded_as_a_profile(tmp_path, monkeypatch):
    (tmp_path / "default").mkdir()
    monkeypatch.chdir(tmp_path)
    assert "fetch" in run_stages(load_smoke_settings(), ["fetch"], cores=1)
