"""The int8 graphs that ship beside a bundle's weights, and when they predict."""

import shutil
import sys

import pytest
import torch
from bundle_samples import TEXTS, make_task_bundle, run_python

from bertc import Classifier
from bertc.bundles import int8_graphs, int8_selection, onnx_graphs
from bertc.bundles.bundle import copy_bundle, load_bundle, save_bundle
from bertc.bundles.export import export_bundle
from bertc.bundles.onnx import export_onnx
from bertc.errors import UserError
from bertc.settings import Run
from bertc.settings.load import load_settings
from bertc.tasks.classification.score import evaluate
from bertc.tasks.classification.settings import LabelledSource

pytest.importorskip("onnxruntime", reason="needs the onnx extra")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("int8")
    save_bundle(make_task_bundle("classification"), root / "model")
    int8_graphs.add_int8_graphs(root / "model")
    assert not list((root / "model").glob("*int8*"))  # The model is too small.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8_graphs, "MIN_PARAMETERS", 0)
        int8_graphs.add_int8_graphs(root / "model")
        patch.delattr(onnx_graphs, "convert_to_graphs")  # The export must reuse the graphs.
        export_bundle(root / "model", {}, load_settings(), root / "bundle", "tagger")
    return root / "bundle"


@pytest.fixture
def directory(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(int8_selection, "has_fast_int8", lambda: True)
    return shutil.copytree(exported, tmp_path / "bundle")


def predict_probabilities(directory, precision="auto"):
    return [
        item.probability for item in Classifier.from_pretrained(directory, "cpu", precision).predict(TEXTS)
    ]


def test_prediction_and_scoring_use_int8_unless_fp32_is_requested(directory, tmp_path):
    exact = Classifier(load_bundle(directory), Run(device="cpu", precision="fp32")).predict(TEXTS)
    assert predict_probabilities(directory, "fp32") == [item.probability for item in exact]
    assert "OnnxEncoder" in repr(Classifier.from_pretrained(directory, "cpu").runner.encoder)
    actual = predict_probabilities(directory)
    assert actual == pytest.approx([item.probability for item in exact], abs=0.1)
    (tmp_path / "test.csv").write_text(f"text,label\n{TEXTS[0]},a\n{TEXTS[2]},b\n", "utf-8")
    evaluation = evaluate(directory, LabelledSource(path=str(tmp_path / "test.csv")), Run(device="cpu"))
    assert [row["probability"] for row in evaluation.predictions] == [actual[0], actual[2]]
    assert "*.int8.onnx" in (directory / "README.md").read_text("utf-8")


@pytest.mark.parametrize("cause", ["processor", "onnxruntime", "gpu", "head"])
def test_the_weights_predict_where_int8_is_unsuitable(directory, monkeypatch, cause):
    assert int8_selection.select_int8_graphs(directory, Run(device="cpu")) == ["encoder", "head"]
    if cause == "processor":
        monkeypatch.setattr(int8_selection, "has_fast_int8", lambda: False)
    if cause == "onnxruntime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    if cause == "head":
        (directory / "head.safetensors").write_bytes(
            (directory / "head.safetensors").read_bytes()[:-4] + b"1234"
        )
    bundle = load_bundle(directory, run=Run(device="cuda" if cause == "gpu" else "cpu"))
    assert type(bundle.encoder).__name__ == "Encoder"


def test_a_copy_with_extra_tensors_keeps_its_graphs_and_leaves_the_source_unchanged(directory, tmp_path):
    copy_bundle(directory, tmp_path / "copy", extra_tensors={"extra": torch.ones(2)})
    source, copy = (load_bundle(path, run=Run(device="cpu")) for path in (directory, tmp_path / "copy"))
    assert copy.head.keys() - source.head.keys() == {"extra"} and source.head.keys() < copy.head.keys()
    assert source.encoder.graphs == copy.encoder.graphs == ["encoder", "head"]


def test_int8_needs_no_torch(directory):
    code = "import sys; sys.modules['torch'] = None; import bertc\n"
    code += "print(bertc.Classifier.from_pretrained('.').predict(sys.argv[1]).probability)"
    assert run_python(code, TEXTS[0], cwd=directory) == pytest.approx(predict_probabilities(directory)[0])


def test_graphs_that_differ_from_the_weights_are_not_shipped(exported, tmp_path, monkeypatch):
    onnx, bundle = pytest.importorskip("onnx"), make_task_bundle("classification")
    bundle.encoder.embedding.copy_(bundle.encoder.embedding.flip(0))
    save_bundle(bundle, tmp_path / "model")
    graphs = {name: onnx.load(exported / int8_selection.INT8_GRAPHS[name]) for name in ("encoder", "head")}
    monkeypatch.setattr(onnx_graphs, "_build_graphs", lambda *_: graphs)
    monkeypatch.setattr(onnx_graphs, "_quantise_graphs", lambda *_: None)
    monkeypatch.setattr(int8_graphs, "MIN_PARAMETERS", 0)
    int8_graphs.add_int8_graphs(tmp_path / "model")
    assert int8_selection.read_int8_record(tmp_path / "model")["graphs"] == []
    assert not list((tmp_path / "model").glob("*.onnx"))
    with pytest.raises(UserError, match="failed its check"):
        export_onnx(tmp_path / "model", tmp_path / "onnx", int8=True)
