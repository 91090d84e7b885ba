"""Every case of every benchmark runs, at a tiny size. No time is checked."""

import json
import runpy
import shutil
import sys
from contextlib import redirect_stdout
from hashlib import sha256
from importlib import import_module
from io import BytesIO, TextIOWrapper
from itertools import accumulate, pairwise, product
from pathlib import Path
from statistics import fmean

import pytest
import torch
from corpus_samples import serve_mock_site
from typer.testing import CliRunner

from bertc.cli import app
from bertc.settings.load import preset_path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
DATA = Path(__file__).parent / "data"


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch, capfd):
    """Return a function that runs a benchmark in this process, offline, and returns its lines by case."""
    monkeypatch.setenv("BENCHMARK_TINY", "1")
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.chdir(tmp_path)

    def run_benchmark(name, *arguments, has_peer=True):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        import_module(name).main()
        lines = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
        for line in lines:
            assert line["tiny"] and line["ours"] > 0
            ratio = pytest.approx(line["ours"] / line["peer"], rel=0.01) if has_peer else line["peer"]
            assert line["ratio"] == ratio
        return {line["case"]: line for line in lines}

    with serve_mock_site(tmp_path) as site:
        yield run_benchmark
    assert not site.requests
    torch.use_deterministic_algorithms(False)


def test_every_benchmark_has_a_test():
    """`test_gpu` runs the sprint."""
    scripts = {path.stem for path in BENCHMARKS.glob("*.py") if "parse_args()" in path.read_text("utf-8")}
    assert scripts and {f"test_{name}" for name in scripts - {"sprint"}} <= set(globals())


def test_pretrain(run_benchmark):
    sizes, peers = list(import_module("training_speed").SIZES), ["eager", "compiled"]
    assert list(run_benchmark("pretrain", *sizes, "optimizers", "--peers", *peers)) == [
        *(f"{size}, ModernBERT {peer}" for size, peer in product(sizes, peers)),
        "optimizer muon",
    ]
    assert run_benchmark("pretrain", "default", "--peers", has_peer=False)["default"]["peer"] is None


def test_contention(run_benchmark):
    assert list(run_benchmark("contention")) == ["idle", "half of the processor"]


def test_finetune(run_benchmark):
    *cases, classifier = import_module("finetune").CASES
    lines = run_benchmark("finetune", *cases, classifier)
    assert list(lines)[: len(cases) + 2] == [
        *(case.replace("-", " ") for case in cases),
        "classifier, defaults",
        "classifier, Trainer's batch",
    ]
    assert list(run_benchmark("finetune", "corrector-default", "--pairs", DATA / "pairs_train.tsv"))


def test_time_to_loss(run_benchmark, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(import_module("harness").generate_text(20_000)), "utf-8")
    options = ["--tokens=8192", "--rates=2e-3", "--shares=0.5", "--plot=loss.svg"]
    assert run_benchmark("time_to_loss", "text.txt", *options)["time to loss, default"]["ours_tokens"] == 4096
    assert "Held-out loss" in (tmp_path / "loss.svg").read_text("utf-8")


def test_scaling(run_benchmark, results):
    options = ["--shapes", "1x16", "1x32", "--operations", "1e9", "--results", results]
    narrow, wide = run_benchmark("scaling", preset_path("smoke"), *options, has_peer=False).values()
    assert narrow["tokens"] > 2 * wide["tokens"] and narrow["ours"] != wide["ours"]


def test_predict(run_benchmark, monkeypatch):
    predict, outputs = import_module("predict"), []
    seconds, memory = predict.measure_process("-c", "pass")

    def launch_in_process(*arguments):
        """Subprocesses would each import torch."""
        as_module = arguments[0] == "-m"
        monkeypatch.setattr(sys, "argv", list(map(str, arguments[as_module:])))
        with redirect_stdout(TextIOWrapper(BytesIO(), "utf-8", write_through=True)) as output:
            try:
                (runpy.run_module if as_module else runpy.run_path)(sys.argv[0], run_name="__main__")
            except SystemExit as exit_error:
                assert not exit_error.code
        outputs.append(output.buffer.getvalue())
        return seconds, memory

    monkeypatch.setattr(predict, "measure_process", launch_in_process)
    lines = run_benchmark("predict", "--scale=0.05", "--no-onnx")
    cases = product(
        ["corrector", "tagger"],
        ["default", "bert", "165m"],
        ["one", "sentences", "document"],
        ["python", "cli"],
    )
    assert set(lines) == set(map(" ".join, cases))
    assert len(outputs) == len(lines) and all(outputs)
    tagged = lines["tagger default sentences python"]
    # bertc also splits at every punctuation character.
    assert tagged["words"] == pytest.approx(tagged["peer_words"], rel=0.3)
    pytest.importorskip("onnxruntime", reason="the int8 cases need the onnx extra")
    lines = run_benchmark("predict", "--tasks=tagger", "--sizes=bert", "--inputs=sentences", "--ways=python")
    assert list(lines) == [f"tagger bert sentences {way}" for way in ("python", "student")]
    line = lines["tagger bert sentences python"]
    assert line["peer"] == pytest.approx(max(line["peers"].values()), rel=0.01) and "int8" in line["peers"]


def test_predict_tasks(run_benchmark):
    assert list(run_benchmark("predict_tasks", "--characters=300")) == import_module("predict_tasks").KINDS


def test_proofread(run_benchmark, monkeypatch):
    def invoke_in_process(*arguments):
        assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0

    monkeypatch.setattr(import_module("proofread"), "run_bertc", invoke_in_process)
    assert list(run_benchmark("proofread", "--pages", 300)) == ["300 pages"]


def test_checks(run_benchmark, tmp_path):
    text = "很好,约20人左右。"
    Path("a.md").write_bytes(text.encode())
    Path("news.jsonl").write_text(f"{json.dumps({'text': text})}\n" * 2, "utf-8")
    record = {"file": "a.md", "sha256": sha256(text.encode()).hexdigest()}
    labels = [record | {"errors": {"punctuation": [[2, 3], [9, 10]]}}]

    def run_checks(*arguments, **options):
        Path("labels.jsonl").write_text("\n".join(map(json.dumps, labels)), "utf-8")
        return run_benchmark("checks", "--labels", "labels.jsonl", *arguments, **options)

    cases = run_checks("--edited", "news.jsonl", "--documents", tmp_path, has_peer=False)
    assert (cases["punctuation"]["errors"], cases["punctuation"]["ours"]) == (2, 1)
    assert cases["news"]["false_edits"] is None
    labels.append({"corpus": "news", "findings_sha256": cases["news"]["findings_sha256"], "false": [[1, 2]]})
    news = run_checks("--edited", "news.jsonl", has_peer=False)["news"]
    assert (news["false_edits"], news["false_queries"], news["queries"]) == (1, 0, 1)


def test_prepare(run_benchmark, monkeypatch):
    prepare = import_module("prepare")
    assert prepare.run_in_subprocess(abs, -1) == 1
    # Eight processes would each load jieba's dictionary.
    monkeypatch.setattr(prepare, "run_in_subprocess", lambda function, *arguments: function(*arguments))
    assert list(run_benchmark("prepare", "--characters=2e4")) == ["prepare small", "prepare large"]


def test_serve(run_benchmark):
    lines = run_benchmark("serve", "--seconds=0.02")
    assert list(lines) == list(map(", ".join, product(["corrector", "tagger"], ["32 clients", "1 client"])))
    assert all(0 < line["p50_ms"] <= line["p99_ms"] for line in lines.values())


@pytest.mark.skipif(sys.platform != "linux", reason="It reads its memory from /proc.")
def test_scale(run_benchmark):
    lines = run_benchmark("scale", "--documents=2000", "--tokens=2e6", has_peer=False)
    assert list(lines) == ["graph", "duplicates", "loader"]
    assert (lines["duplicates"]["copies_found"], lines["duplicates"]["near_copies_found"]) == (50, 50)


def read_sprint_predictions(test):
    lines = Path(f"results/gpu/sprint/{test}.predictions.jsonl").read_text("utf-8").splitlines()
    return list(map(json.loads, lines))


def compute_word_f1(rows):
    expected, actual = (
        {
            (row_index, span)
            for row_index, row in enumerate(rows)
            for span in pairwise(accumulate(map(len, row[side]["words"]), initial=0))
        }
        for side in ("right", "output")
    )
    return 2 * len(expected & actual) / (len(expected) + len(actual))


def test_gpu(run_benchmark, tmp_path, monkeypatch, capfd):
    """`make gpu` on local files. Its last three parts are benchmarks with their own tests above."""
    gpu, harness, data_directory = import_module("gpu"), import_module("harness"), tmp_path / "local"
    (data_directory / "corpus").mkdir(parents=True)
    files = {"corpus/everyday.txt": "everyday.txt", "stroke_orders.txt": "strokes.txt"}
    files |= {"sighan14_train.tsv": "pairs_train.tsv", "sighan15.tsv": "pairs_test.tsv"}
    for name, source in (files | {"ecspell_law.tsv": "pairs_test.tsv"}).items():
        shutil.copy(DATA / source, data_directory / name)
    for name in ("sighan14_test", "cctc"):
        (data_directory / f"{name}.tsv").write_text("他明天在来。\t他明天再来。\n", "utf-8")
    tagged = (DATA / "tagged.txt").read_text("utf-8").split("\n")
    filler = [f"{number}/m 号/q" for number in range(3000)]
    (data_directory / "peoples_daily_1998.txt").write_text("\n".join(tagged + filler), "utf-8")
    (data_directory / "pku.txt").write_text("列车 准点 到站 。\n", "utf-8")
    harness.save_random_bert(data_directory / "bert-base-chinese")
    started = []

    def run_part_in_process(arguments):
        script, *options = arguments
        started.append(script)
        if script == "-m":
            return False, "a test failed\n"
        assert script.exists()
        return True, "".join(json.dumps(line) + "\n" for line in get_lines(script.stem, *options))

    def get_lines(name, *options):
        if name in ("sprint", "time_to_loss"):
            capfd.readouterr()
            return run_benchmark(name, *options, has_peer=name != "sprint").values()
        return []

    monkeypatch.setattr(gpu, "run_part", run_part_in_process)
    for _ in range(2):
        monkeypatch.setattr(sys, "argv", ["gpu", "--data=local"])
        with pytest.raises(SystemExit, match=r"retries them: tests\.$"):
            gpu.main()
    assert len(started) == len(gpu.get_part_commands(None, Path())) + 1
    reports = [json.loads(line) for line in capfd.readouterr().out.splitlines() if line.startswith("{")]
    reports = {line["case"]: line for line in reports}
    assert "pretrain" in reports["sprint corrector"]["stages"]
    for test, sentence_count in {"pd1998": 2000, "pku": 1}.items():
        rows = read_sprint_predictions(test)
        assert len(rows) == sentence_count
        assert reports["sprint tagger"]["scores"][test]["cws_f1"] == pytest.approx(compute_word_f1(rows))
    rows = read_sprint_predictions("sighan15")
    expected_rate = fmean(row["output"] != row["right"] for row in rows if row["written"] == row["right"])
    assert reports["sprint corrector"]["scores"]["sighan15"]["false_alarm_rate"] == pytest.approx(
        expected_rate
    )
    assert {"time to loss, default", "proofread corrector"} < set(reports)
