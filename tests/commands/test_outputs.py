"""No output replaces an input, and a failed write or a missing module gives a message."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock
from predict_bundles import rigged_corrector
from typer.testing import CliRunner

from bertc import cli
from bertc.bundles.bundle import load_bundle, save_bundle
from bertc.bundles.onnx import export_onnx
from bertc.errors import UserError

BERTC = [sys.executable, "-m", "bertc.cli"]
SCORE = "score corrector test.tsv --terms terms.txt --protect names.txt --replace pairs.tsv"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_bundle(rigged_corrector(), Path("corrector"))
    Path("tests").mkdir()
    for name in ("test.tsv", "pairs.tsv", "tests/a.tsv"):
        Path(name).write_text("不措\t不错\n", "utf-8")
    for name in ("terms.txt", "names.txt", "text.txt"):
        Path(name).write_text("图书官\n", "utf-8")
    Path("symbolic").symlink_to("terms.txt")
    Path("linked_directory").symlink_to("corrector")
    Path("hard").hardlink_to("names.txt")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_cli(command):
    return CliRunner().invoke(cli.app, command.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    "command",
    [
        *(f"{SCORE} --predictions {name}" for name in ("test.tsv", "terms.txt", "names.txt", "pairs.tsv")),
        *(f"{SCORE} --predictions {name}" for name in ("symbolic", "hard", "tests/../terms.txt")),
        f"{SCORE} --predictions missing/../terms.txt",
        f"{SCORE} --predictions corrector/model.safetensors",
        f"{SCORE} --predictions linked_directory/bertc.json",
        "score corrector test.tsv --terms symbolic --predictions terms.txt",
        "score corrector tests --predictions tests/a.tsv",
        "score corrector tests --predictions tests/new.jsonl",
        "score corrector tests/*.tsv --predictions tests/a.tsv",
        "onnx corrector linked_directory",
    ],
)
def test_an_output_that_is_an_input_is_rejected(command):
    before = read_all_files()
    with pytest.raises(UserError, match="input"):
        run_cli(command)
    assert read_all_files() == before


def test_earlier_predictions_are_replaced_unless_another_command_is_writing_them():
    Path("out").write_text("old", "utf-8")
    with FileLock(".out.lock"), pytest.raises(UserError, match="Another command is writing"):
        run_cli(f"{SCORE} --predictions out")
    assert run_cli(f"{SCORE} --predictions out").exit_code == 0
    assert "不错" in Path("out").read_text("utf-8") and not list(Path().glob(".out*"))
    with pytest.raises(UserError, match="can't be written"):
        run_cli(f"{SCORE} --predictions text.txt/out")


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("correct corrector text.txt", "text.txt"),
        ("correct corrector", "text.txt"),
        ("tag corrector text.txt --force names.txt", "hard"),
        ("predict corrector text.txt", "corrector/bertc.json"),
        ("compare corrector corrector test.tsv", "test.tsv"),
    ],
)
def test_standard_output_appended_to_an_input_is_rejected(command, output):
    before = read_all_files()
    with Path(output).open("ab") as stdout, Path("text.txt").open("rb") as stdin:
        result = subprocess.run(
            [*BERTC, *command.split()], stdin=stdin, stdout=stdout, stderr=subprocess.PIPE
        )
    assert result.returncode == 1 and b"Writing to standard output would replace" in result.stderr
    assert read_all_files() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("command", ["correct corrector text.txt", "--version"])
def test_a_full_disk_on_standard_output_gives_a_message(command):
    with Path("/dev/full").open("wb") as stdout:
        result = subprocess.run([*BERTC, *command.split()], stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "Error: The output can't be written: No space left on device. It is incomplete.\n"


@pytest.mark.parametrize(
    ("module", "absent_modules", "message"),
    [
        ("lxml.etree", [], "`documents` extra"),
        ("rjieba", [], "No module named 'rjieba'. The installation is incomplete"),
        ("pandas", ["torch", "snakemake"], "needs pandas, which a light install lacks"),
    ],
)
def test_a_missing_module_is_attributed_to_its_cause(monkeypatch, module, absent_modules, message):
    def raise_missing(**_):
        raise ModuleNotFoundError(f"No module named {module!r}", name=module)

    monkeypatch.setattr(cli, "app", raise_missing)
    for name in absent_modules:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SystemExit, match=message):
        cli.main()


def test_every_onnx_path_names_onnxruntime_and_its_python(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with tarfile.open(Path(__file__).parents[1] / "released" / "onnx-0.3.0.tar.xz") as archive:
        archive.extractall("released", filter="data")
    exported = min(Path("released").rglob("model.onnx")).parent
    for use_onnx in (
        lambda: load_bundle(exported),
        lambda: export_onnx("corrector", Path("exported"), int8=True),
        lambda: run_cli(f"predict {exported} text.txt"),
        lambda: run_cli("onnx corrector exported"),
    ):
        with pytest.raises(UserError, match=r"needs onnxruntime, which needs Python 3\.14"):
            use_onnx()
    assert run_cli("correct corrector text.txt").stdout == "图书馆\n"
