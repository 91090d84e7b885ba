import copy
import json
import re
import shutil
import sys
import tarfile
import tomllib
from dataclasses import asdict, is_dataclass
from importlib import metadata
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch
from bundle_samples import TEXTS, make_task_bundle, run_python
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import bertc
from bertc.bundles import onnx_graphs
from bertc.bundles.bundle import load_bundle, save_bundle
from bertc.bundles.export import export_bundle
from bertc.bundles.onnx import export_onnx
from bertc.errors import UserError
from bertc.kinds import get_predictor_class
from bertc.settings.load import HOME, load_settings
from bertc.text.han import is_han

pytest.importorskip("onnxruntime", reason="needs the onnx extra")
onnx = pytest.importorskip("onnx", reason="needs the onnx extra")

EXPECTED_FILES = {
    "backbone": {"logits.onnx"},
    "corrector": {"head.onnx", "logits.onnx", "han_logits.onnx", "head.safetensors", "ngrams.unused"},
    "tagger": {"head.onnx", "head.safetensors", "tokenizer_options.json"},
    "classification": {"head.onnx"},
    "sentence_pairs": {"head.onnx"},
    "questions": {"head.onnx"},
    "cloze": {"head.onnx"},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each kind as KIND, KIND-fp32 and KIND-int8. Tracing takes seconds, so it is cached by shape."""
    root, trace, traced = tmp_path_factory.mktemp("onnx"), onnx_graphs._trace_module, {}

    def trace_once(encoder, *arguments):
        if encoder.shape not in traced:
            traced[encoder.shape] = trace(encoder, *arguments)
        return copy.deepcopy(traced[encoder.shape])

    save_bundle(make_task_bundle("corrector"), root / "model")
    (root / "model" / "ngrams.unused").write_text("counts")
    export_bundle(root / "model", {}, load_settings(), root / "corrector")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_graphs, "_trace_module", trace_once)
        for kind in EXPECTED_FILES:
            if kind != "corrector":
                save_bundle(
                    make_task_bundle(kind, "sinusoidal" if kind == "tagger" else "rotary"), root / kind
                )
            export_onnx(root / kind, root / f"{kind}-fp32")
            export_onnx(root / kind, root / f"{kind}-int8", int8=True)
    return root


@pytest.mark.parametrize("kind", ["corrector", "tagger"])
@pytest.mark.parametrize(
    ("batch_size", "length", "document_length"), [(1, 1, 1), (3, 20, 7), (1, 1024, 1024)]
)
def test_encoder_graph_matches_torch_at_any_shape(root, kind, batch_size, length, document_length):
    ids, positions = (
        torch.randint(50, (batch_size, length)),
        (torch.arange(length) % document_length).repeat(batch_size, 1),
    )
    session = sys.modules["onnxruntime"].InferenceSession(root / f"{kind}-fp32" / "model.onnx")
    (actual,) = session.run(["hidden"], {"ids": ids.numpy(), "positions": positions.numpy()})
    np.testing.assert_allclose(actual, load_bundle(root / kind).encoder(ids, positions).detach(), atol=1e-4)


def run_prediction(directory, kind, texts=TEXTS):
    model = get_predictor_class(kind).from_pretrained(directory, "cpu", "fp32")
    texts = [text + "[MASK]" * (kind in ("backbone", "cloze")) for text in texts]
    return model.predict(*[texts] * (2 if kind in ("sentence_pairs", "questions") else 1))


def flatten_values(value):
    value = asdict(value) if is_dataclass(value) else value
    value = list(value.items()) if isinstance(value, dict) else value
    return (
        [leaf for item in value for leaf in flatten_values(item)]
        if isinstance(value, list | tuple)
        else [value]
    )


@pytest.mark.parametrize("kind", EXPECTED_FILES)
def test_export_matches_the_original_and_has_only_required_files(root, kind):
    expected = flatten_values(run_prediction(root / kind, kind))
    assert len(expected) > 20
    assert flatten_values(run_prediction(root / f"{kind}-fp32", kind)) == pytest.approx(expected, abs=1e-4)
    for directory in (root / f"{kind}-fp32", root / f"{kind}-int8"):
        common = {"README.md", "bertc.json", "model.onnx", "tokenizer.json"}
        assert {path.name for path in directory.iterdir()} == common | EXPECTED_FILES[kind]
        assert all("confusion" in name or "_crf." in name for name in load_bundle(directory).head)


@pytest.mark.parametrize("kind", EXPECTED_FILES)
def test_an_int8_batch_equals_single_calls(root, kind):
    texts = ["今天的天气很好。", "他喜欢锻练身体。", "研究所在北京的天", "天"]
    directory = root / f"{kind}-int8"
    assert run_prediction(directory, kind, texts) == [
        run_prediction(directory, kind, [text])[0] for text in texts
    ]


def test_int8_is_close_to_fp32_and_adjacent_weights_fit_16_bits(root):
    exact, quantised = (load_bundle(root / f"corrector-{item}").encoder for item in ("fp32", "int8"))
    hidden = exact(np.arange(50)[None])
    logits = [item.build_inference_head("cpu", None)(hidden[0]) for item in (exact, quantised)]
    for expected, actual in ((hidden, quantised(np.arange(50)[None])), logits):
        assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.04
    graph = onnx.load(root / "corrector-int8" / "model.onnx").graph
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = [tensors[node.input[1]] for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(weights) == 10 and tensors["embedding.int8"].dtype == np.int8 and "embedding" not in tensors
    assert all(255 * np.abs(item[::2].astype(int) + item[1::2]).max() < 2**15 for item in weights)


def find_light_distributions():
    """Return the installed distributions that `pip install ./light` requires, by name."""
    pending = tomllib.loads((HOME / "light/pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    distributions = {}
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        if name not in distributions and (
            not requirement.marker or requirement.marker.evaluate({"extra": ""})
        ):
            distributions[name] = metadata.distribution(name)
            pending += distributions[name].requires or []
    return distributions


def test_light_install_is_small_and_a_subset_of_the_full_install():
    full, light = (
        tomllib.loads((HOME / directory / "pyproject.toml").read_text("utf-8"))["project"]
        for directory in (".", "light")
    )
    assert set(light["dependencies"]) <= {*full["dependencies"], *full["optional-dependencies"]["onnx"]}
    assert light["optional-dependencies"].items() <= full["optional-dependencies"].items()
    files = (
        Path(file.locate())
        for distribution in find_light_distributions().values()
        for file in distribution.files
    )
    assert 100e6 < sum(file.stat().st_size for file in files if file.exists()) < 275e6  # pip has the rest.


def test_commands_run_every_kind_with_nothing_but_the_light_install(root, tmp_path):
    (tmp_path / "in.txt").write_text("今天的天气很好[MASK]\t他平时喜欢锻练身体。\n", "utf-8")
    (tmp_path / "terms.txt").write_text("锻炼身体\n圖書館\n", "utf-8")
    (tmp_path / "pairs.tsv").write_text("今天\t明天\n", "utf-8")
    commands = [f"predict {root}/{kind}-int8 in.txt" for kind in EXPECTED_FILES]
    commands += [
        f"correct {root}/corrector-int8 in.txt --terms terms.txt --replace pairs.tsv",
        f"tag {root}/tagger-int8 in.txt --dictionary terms.txt",
        f"fill {root}/backbone-int8 in.txt",
        f"correct {root}/corrector in.txt",
        "status",
    ]
    installed = find_light_distributions()
    absent = [
        module
        for module, names in metadata.packages_distributions().items()
        if module != "bertc" and not installed.keys() & set(map(canonicalize_name, names))
    ]
    code = """
import json, sys
from bertc.cli import main
absent, commands = map(json.loads, sys.argv[1:])
sys.modules.update({name: None for name in absent if name not in {*sys.stdlib_module_names, *sys.modules}})
ends = []
for command in commands:
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as end:
        ends.append(end.code)
print(json.dumps([sys.modules["torch"], ends]))
"""
    torch_module, (*exit_codes, not_onnx_error, status_error) = run_python(
        code, json.dumps(absent), json.dumps(commands), cwd=tmp_path
    )
    assert torch_module is None and exit_codes == [0] * len(exit_codes)
    assert "bertc onnx" in not_onnx_error and "light install" in status_error


def test_exports_of_an_earlier_release_predict_the_same(tmp_path):
    with tarfile.open(HOME / "tests/released/onnx-0.3.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "answers.json").read_text("utf-8"))
    for name in ("corrector", "bert"):
        assert bertc.Corrector.from_pretrained(tmp_path / name).correct(TEXTS) == expected[name] != TEXTS

    def get_han_boundaries(words):
        """Return word boundaries between Han characters. Rules now decide all other boundaries."""
        text = "".join(words)
        return [
            end for end in accumulate(map(len, words)) if all(map(is_han, text[max(0, end - 2) : end + 2]))
        ]

    actual = [get_han_boundaries(result.words) for result in run_prediction(tmp_path / "tagger", "tagger")]
    assert actual == list(map(get_han_boundaries, expected["tagger"])) and sum(map(len, actual)) > 10


@pytest.mark.parametrize("name", ["head.onnx", "han_logits.onnx", "head.safetensors"])
def test_error_names_a_missing_file(root, tmp_path, name):
    (shutil.copytree(root / "corrector-int8", tmp_path / "copy") / name).unlink()
    with pytest.raises(UserError, match=f"{name} can't be read"):
        bertc.Corrector.from_pretrained(tmp_path / "copy")


def test_the_card_keeps_the_terms_and_its_example_runs(root, monkeypatch, capsys):
    card = (root / "corrector-int8" / "README.md").read_text(encoding="utf-8")
    assert load_settings().corpus.sources[0].terms in card
    assert "not scored" in card
    monkeypatch.chdir(root / "corrector-int8")
    exec(re.findall(r"```python\n(.*?)```", card, re.DOTALL)[0], {})
    assert "confidence=" in capsys.readouterr().out


def test_no_local_path_is_exported(root):
    graph = (root / "corrector-fp32" / "model.onnx").read_bytes()
    assert bytes(Path(bertc.__file__).parent) not in graph
    assert b".py" not in graph


def test_nothing_is_overwritten_or_exported_twice(root):
    for model, directory, message in [
        ("corrector", "corrector", "would replace the model itself"),
        ("corrector", "tagger", "holds a model that is not an ONNX export"),
        ("corrector", ".", "would delete"),
        ("corrector-fp32", "again", "only predicts"),
    ]:
        with pytest.raises(UserError, match=message):
            export_onnx(root / model, root / directory)
