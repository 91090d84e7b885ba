"""A bundle credits its own and its ancestors' data, and names no local file or directory."""

import json
import shutil
from dataclasses import replace

import pytest
from bundle_samples import make_random_bundle
from hf_samples import save_tiny_bert
from huggingface_hub import ModelCard

from bertc.bundles.bundle import load_bundle, save_bundle
from bertc.bundles.export import export_bundle
from bertc.bundles.onnx import export_onnx
from bertc.bundles.provenance import Credit, list_data_uses
from bertc.errors import UserError
from bertc.pretraining.continued import pretrain_on_task
from bertc.settings.load import load_settings

PRIVATE_NAME = "绝密_甲公司并购案"
FALSE_POSITIVES = {"rate": 0.045, "sentences": 900}
OLD_CARD = r"""---
license: other
---

Made with bertc.

## Data and terms

It starts from owner/the\_base\_, whose own data and terms also apply.

| Use | Name | From | Makers and terms |
| --- | --- | --- | --- |
| Pretraining | 绝密_甲公司并购案 | Local files | Board \| staff only |
| Pretraining | wiki | Hugging Face data set owner/wiki | CC BY-SA 4.0 |

These terms may limit how the weights can be used. Check them before use or sharing.
"""


def assert_no_local_names(directory):
    for file in directory.iterdir():
        for word in (PRIVATE_NAME, json.dumps(PRIVATE_NAME)[1:-1], "并购案", directory.parent.name):
            assert word.encode() not in file.read_bytes(), (file.name, word)


def make_corrector_with_sources(*names):
    bundle = make_random_bundle("corrector")
    bundle.info["training"] = {"held_out_false_alarms": dict.fromkeys(names, FALSE_POSITIVES)}
    return bundle


def export_and_load_card(bundle, directory, config, scores=()):
    save_bundle(bundle, model := directory.with_name("model"))
    export_bundle(model, dict(scores), load_settings(config), directory)
    return ModelCard.load(directory / "README.md")


@pytest.mark.parametrize(
    ("sources", "expected_name"),
    [
        ([{"path": PRIVATE_NAME}], "local data 1"),
        ([{"path": PRIVATE_NAME, "name": "named later"}], "named later"),
        ([{"path": "too short to measure on"}, {"path": f"/srv/{PRIVATE_NAME}/*.txt"}], "text 1"),
    ],
)
def test_no_local_name_reaches_a_bundle(tmp_path, sources, expected_name):
    file = {"path": f"{PRIVATE_NAME}.tsv"}
    task = {"train": [file], "dev": [file], "tests": {"own": file}}
    config = {"corpus": {"sources": sources}, "errors": {"strokes": file}, "terms": [file]}
    score = {"f1": 0.5, "data": {"test": file["path"]}, "split": f"all 9 lines of {file['path']}"}
    (tmp_path / "own.json").write_text(json.dumps(score))
    config["tasks"], scores = {"corrector": task}, {"own": tmp_path / "own.json"}
    card = export_and_load_card(
        make_corrector_with_sources(PRIVATE_NAME), tmp_path / "bundle", config, scores
    )
    assert f"| {expected_name} | 4.5% | 900 |" in card.text and "| all 9 lines |" in card.text
    assert_no_local_names(tmp_path / "bundle")


def test_directory_of_a_transformers_backbone_is_not_named(tmp_path):
    directory = save_tiny_bert(tmp_path / PRIVATE_NAME)
    config = json.loads((directory / "config.json").read_text()) | {"_name_or_path": f"/srv/{PRIVATE_NAME}"}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "README.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlicense: cc-by-nc-4.0\r\ndatasets: [a/b]\r\n---\r\n"
    )
    card = export_and_load_card(
        load_bundle(directory), tmp_path / "bundle", {"backbone": {"start_from": str(directory)}}
    )
    assert "cc-by-nc-4.0" in card.text and card.data.datasets == ["a/b"]
    assert_no_local_names(tmp_path / "bundle")


def test_terms_are_inherited_through_continued_pretraining_fine_tuning_and_onnx(tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")

    def make_corpus_config(terms):
        return {"corpus": {"sources": [{"path": PRIVATE_NAME, "terms": terms}]}}

    export_and_load_card(make_random_bundle(), tmp_path / "first", make_corpus_config("Research only"))
    further = {"tokens": 512, "length": 8, "rows": 2, "error_rate": 0, "masking": "character"}
    config = make_corpus_config("Staff only") | {
        "backbone": {"start_from": str(tmp_path / "first")},
        "further": further,
    }
    config |= {"tasks": {"tagger": {"further_epochs": 1}}, "run": {"device": "cpu", "compile": False}}
    save_bundle(load_bundle(tmp_path / "first"), tmp_path / "copy")
    shutil.rmtree(tmp_path / "first")
    pretrain_on_task(
        load_settings(config), "tagger", ["今天的天气很好。" * 4], tmp_path / "copy", tmp_path / "further"
    )
    export_and_load_card(load_bundle(tmp_path / "further" / "model"), tmp_path / "second", config)

    tuned = replace(
        make_corrector_with_sources(PRIVATE_NAME), provenance=load_bundle(tmp_path / "second").provenance
    )
    config = make_corpus_config("Mine") | {"backbone": {"start_from": "owner/second"}}
    export_and_load_card(tuned, tmp_path / "third", config)
    export_onnx(tmp_path / "third", tmp_path / "onnx")
    for name in ("third", "onnx"):
        card = ModelCard.load(tmp_path / name / "README.md")
        direct, inherited = card.text.split("the models that it descends from")
        assert "| Mine |" in direct and "| Staff only |" in inherited and "| Research only |" in inherited
        assert card.data.base_model == "owner/second"
        assert_no_local_names(tmp_path / name)


def test_bundle_of_0_2_0_keeps_its_terms_and_redacts_local_names(tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    save_bundle(make_corrector_with_sources(PRIVATE_NAME, "wiki"), tmp_path / "old")
    (tmp_path / "old" / "README.md").write_text(OLD_CARD, "utf-8")
    base, *data = load_bundle(tmp_path / "old").provenance
    assert base.origin == "Hugging Face model owner/the_base_"
    assert data == [
        Credit("Pretraining", "local data 1", "Local files", "Board | staff only"),
        Credit("Pretraining", "wiki", "Hugging Face data set owner/wiki", "CC BY-SA 4.0"),
    ]
    export_onnx(tmp_path / "old", tmp_path / "onnx")
    # Like a tagger trained by 0.2.0, this one has none of its backbone's provenance.
    export_and_load_card(
        make_random_bundle("tagger"), tmp_path / "child", {"backbone": {"start_from": str(tmp_path / "old")}}
    )
    for name in ("onnx", "child"):
        card = ModelCard.load(tmp_path / name / "README.md")
        assert r"Board \| staff only" in card.text and card.data.datasets == ["owner/wiki"]
        assert_no_local_names(tmp_path / name)


def test_invalid_provenance_is_rejected(tmp_path):
    save_bundle(make_random_bundle(), tmp_path / "model")
    manifest = tmp_path / "model" / "bertc.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"provenance": [{"use": 1}]}))
    with pytest.raises(UserError, match=r"bertc\.json has no valid `provenance`"):
        load_bundle(tmp_path / "model")


@pytest.mark.parametrize(
    ("further", "epochs", "expected_uses"),
    [
        ({}, None, []),
        ({"tokens": 512}, None, ["Pretraining", "Look-alike characters"]),
        ({"tokens": 512, "error_rate": 0}, None, ["Pretraining"]),
        ({}, 1, ["Look-alike characters"]),
    ],
)
def test_corpus_and_stroke_table_are_credited_only_when_used(further, epochs, expected_uses):
    config = {"backbone": {"start_from": "owner/base"}, "further": further}
    settings = load_settings(config | {"tasks": {"tagger": {"further_epochs": epochs}}})
    actual_uses = list(dict.fromkeys(data_use.use for data_use in list_data_uses(settings, "tagger")))
    assert actual_uses == [*expected_uses, "Fine-tuning", "Development", "Test"]
