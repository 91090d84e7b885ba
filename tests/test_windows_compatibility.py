"""Prediction, `proofread` and `serve` run under the restrictions of Windows."""

import base64
import errno
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import docx
import httpx2
import openpyxl
import pytest
from bundle_samples import make_random_bundle
from document_samples import read_zip_members, save_to_bytes
from predict_bundles import rigged_corrector, wild_bundle

from bertc.bundles.bundle import save_bundle
from bertc.files import DiskFullError, write_atomically

EMULATOR = Path(__file__).parent / "samples" / "windows_emulation.py"
SOURCE_TEXT, TARGET_TEXT = "味道很不措", "味道很不错"


@pytest.fixture
def working_directory(tmp_path):
    for bundle in (rigged_corrector(), make_random_bundle("tagger"), wild_bundle("backbone")):
        save_bundle(bundle, tmp_path / bundle.kind)
    (tmp_path / "terms.txt").write_text("图书官\n", "utf-8")
    return tmp_path


@contextmanager
def start_commands(directory, *commands):
    """Run `commands` in one process, so that torch is imported once."""
    arguments = json.dumps([command.split() for command in commands])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-X", "warn_default_encoding", EMULATOR, arguments]
    with subprocess.Popen(command, cwd=directory, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def create_word_file():
    document = docx.Document()
    document.add_paragraph(SOURCE_TEXT)
    return save_to_bytes(document)


def test_prediction_and_proofread_commands_succeed(working_directory):
    input_directory, output_directory = working_directory / "稿件", working_directory / "out"
    input_directory.mkdir()
    text_files = {
        "一.txt": f"{SOURCE_TEXT}，图书官[MASK]\r\n",
        "a.md": f"# {SOURCE_TEXT}\r\n",
        "a.srt": f"1\r\n00:00:01,000 --> 00:00:02,000\r\n{SOURCE_TEXT}\r\n",
        "a.csv": f"text\r\n{SOURCE_TEXT}\r\n",
    }
    for name, text in text_files.items():
        (input_directory / name).write_bytes(text.encode())
    (input_directory / "a.docx").write_bytes(create_word_file())
    workbook = openpyxl.Workbook()
    workbook.active.append([SOURCE_TEXT])
    workbook.save(input_directory / "a.xlsx")
    with start_commands(
        working_directory,
        "correct corrector 稿件/一.txt --terms terms.txt",
        "predict corrector --format csv --column text",
        "tag tagger 稿件/一.txt --dictionary terms.txt",
        "fill backbone 稿件/一.txt",
        "proofread corrector 稿件 --out out --threshold 1",
        "proofread corrector 稿件 --out out --terms terms.txt",  # Replaces every output file.
        *(f"{name} --help" for name in ("predict", "correct", "tag", "fill", "proofread", "serve")),
    ) as process:
        stdout, stderr = process.communicate(f"id,text\r\n1,{SOURCE_TEXT}\r\n".encode())
    assert process.returncode == 0, stderr.decode("cp1252")
    corrected, predicted, tagged, filled = stdout.partition(b"Usage")[0].decode().splitlines()
    assert (corrected, predicted) == (f"{TARGET_TEXT}，图书官[MASK]", TARGET_TEXT)
    assert "图书官/" in tagged and filled.startswith(SOURCE_TEXT) and "[MASK]" not in filled
    for name, text in text_files.items():
        assert (output_directory / name).read_bytes() == text.replace("措", "错").encode()
    assert "错" in read_zip_members((output_directory / "a.docx").read_bytes())["word/document.xml"].decode()
    assert openpyxl.load_workbook(output_directory / "a.xlsx").active["A1"].value == TARGET_TEXT
    assert (output_directory / "review.xlsx").exists()


def test_server_responds_with_correct_media_types(working_directory):
    with start_commands(working_directory, "serve corrector --port 0") as process:
        urls = (re.search(rb"^Serving .* (http://\S+)", line) for line in process.stderr)
        url = next(filter(None, urls))[1].decode()
        with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
            for path, expected in {
                "/": "text/html",
                "/page/page.js": "text/javascript",
                "/page/page.css": "text/css",
                "/swagger/swagger-ui.css": "text/css",
            }.items():
                assert client.get(path).headers["content-type"].partition(";")[0] == expected
            [result] = client.post("/correct", json={"texts": [SOURCE_TEXT]}).json()["results"]
            body = {"name": "a.docx", "data": base64.b64encode(create_word_file()).decode()}
            response = client.post("/documents/write", json=body | {"edits": [result["edits"]]})
    assert "错" in read_zip_members(response.content)["word/document.xml"].decode()


def test_full_disk_is_detected_by_errno_in_any_system_language(tmp_path):
    with pytest.raises(DiskFullError), write_atomically(tmp_path / "file"):
        raise OSError(errno.ENOSPC, "磁盘空间不足。")
