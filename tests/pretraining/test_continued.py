"""Continued pretraining, on the smoke preset's data."""

import pytest
import torch
from corpus_samples import run_data_stages
from hf_samples import save_tiny_bert

from bertc.bundles.bundle import load_bundle
from bertc.corpus.tokens import TokenShard, open_tokens, token_ids, write_token_shard
from bertc.errors import UserError
from bertc.kinds import import_kind_module
from bertc.pretraining import continued
from bertc.pretraining import pretrain as pretraining
from bertc.pretraining.objective import DenoisingObjective
from bertc.pretraining.validation import Validator
from bertc.settings.load import load_settings, preset_path
from bertc.text.fallbacks import add_ascii_fallbacks
from bertc.text.tokenizer import Tokenizer

TRAINING_CONFIG = {"tokens": 8192, "length": 32, "rows": 8, "rate": 5e-3}


def load_smoke_settings(*layers):
    cpu_settings = {"run": {"device": "cpu", "precision": "fp32"}, "further": TRAINING_CONFIG}
    return load_settings(preset_path("smoke"), cpu_settings, *layers)


def run_task_pretraining(settings, name, backbone, directory):
    task = settings.tasks[name]
    continued.pretrain_on_task(
        settings, name, import_kind_module(task.kind, "data").training_texts(task), backbone, directory
    )


@pytest.fixture(scope="module", params=["ours", "transformers"])
def backbone_setup(request, tmp_path_factory):
    """The settings, a backbone, and its vocabulary and token directories."""
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "transformers":
        backbone = save_tiny_bert(directory / "bert")
        settings = load_smoke_settings({"backbone": {"start_from": str(backbone)}})
        return settings, backbone, *run_data_stages(settings, directory, 1)[1:]
    settings = load_smoke_settings({"pretrain": {"tokens": 512}})
    _, vocab, tokens = run_data_stages(settings, directory, 1)
    pretraining.pretrain(settings, vocab, tokens, directory)
    return settings, directory / "model", vocab, tokens


def test_reported_losses_match_initial_and_final_backbones(backbone_setup, tmp_path):
    settings, backbone, vocab, tokens = backbone_setup
    continued.pretrain_on_corpus(settings, backbone, vocab, tokens, tmp_path)
    old, new = load_bundle(backbone), load_bundle(tmp_path / "model")
    before, after = (
        Validator(
            DenoisingObjective(bundle.encoder), open_tokens(tokens), bundle.tokenizer, 32, settings.run
        )()
        for bundle in (old, new)
    )
    summary = new.info["training"]
    assert summary["held_out_loss_before"] == pytest.approx(before["held_out_loss"], abs=1e-4)
    assert summary["held_out_loss"] == pytest.approx(after["held_out_loss"], abs=1e-4)
    low, high = summary["held_out_loss_change_ci95"]
    assert low <= after["held_out_loss"] - before["held_out_loss"] <= min(high, -0.1)
    assert summary.get("earlier") == old.info.get("training")


def test_rerun_from_final_checkpoint_reproduces_weights_and_metrics(backbone_setup, tmp_path):
    settings, *inputs = backbone_setup
    settings = settings.model_copy(update={"further": settings.further.model_copy(update={"tokens": 1024})})
    continued.pretrain_on_corpus(settings, *inputs, tmp_path)
    first = load_bundle((tmp_path / "model").rename(tmp_path / "first"))
    continued.pretrain_on_corpus(settings, *inputs, tmp_path)
    second = load_bundle(tmp_path / "model")
    assert first.info == second.info
    torch.testing.assert_close(first.encoder.state_dict(), second.encoder.state_dict(), rtol=0, atol=0)


def test_task_text_is_trained_for_its_epochs_without_test_text(backbone_setup, tmp_path, monkeypatch):
    leaked, retained = "今天的天气很好我们一起去公园散步", "他每天早上都在学校里读书写字"
    (tmp_path / "train.tsv").write_text(f"{leaked}\t{leaked}\n{retained}\t{retained}\n", "utf-8")
    (tmp_path / "test.tsv").write_text(f"{leaked}\t{leaked}\n", "utf-8")
    files = {
        "train": [{"path": str(tmp_path / "train.tsv")}],
        "tests": {"mine": {"path": str(tmp_path / "test.tsv")}},
    }
    training_config = {"length": 8, "rows": 7, "stride": 4, "scored": 1}
    settings = load_smoke_settings(
        {"further": training_config, "tasks": {"corrector": files | {"further_epochs": 6}}}
    )
    recorded_targets, train = [], continued.loop.train

    def record_and_train(objective, batches, steps, *arguments, name):
        recorded_targets.extend(batches(step)["targets"] for step in range(steps))
        return train(objective, batches, steps, *arguments, name=name)

    monkeypatch.setattr(continued.loop, "train", record_and_train)
    run_task_pretraining(settings, "corrector", backbone_setup[1], tmp_path)
    tokenizer = load_bundle(tmp_path / "model").tokenizer
    ids = tokenizer.encode([retained]).ids
    assert {id_ for targets in recorded_targets for id_ in targets.flat} == set(ids)
    assert len(recorded_targets) == round(6 * len(ids) / 4 / 7)


def test_task_with_enough_text_has_validation_split(backbone_setup, tmp_path):
    run_task_pretraining(
        load_smoke_settings({"tasks": {"tagger": {"further_epochs": 10}}}),
        "tagger",
        backbone_setup[1],
        tmp_path,
    )
    assert load_bundle(tmp_path / "model").info["training"]["held_out_loss_change"] < 0


def test_task_without_text_is_rejected(backbone_setup, tmp_path):
    settings = load_smoke_settings({"tasks": {"corrector": {"train": [], "further_epochs": 1}}})
    with pytest.raises(UserError, match="no training text"):
        run_task_pretraining(settings, "corrector", backbone_setup[1], tmp_path)


def test_external_backbone_shards_use_same_ids_as_corrector(tmp_path):
    backbone = save_tiny_bert(tmp_path / "bert")
    continued.write_backbone_vocab(backbone, tmp_path / "vocab")
    text = "我们说HELLO…"
    write_token_shard(tmp_path / "shard.bin", Tokenizer.load(tmp_path / "vocab"), [text])
    tokenizer = add_ascii_fallbacks(load_bundle(backbone).tokenizer)
    ids = token_ids(TokenShard(tmp_path / "shard.bin").tokens).tolist()
    assert ids == tokenizer.encode([text]).ids.tolist()
    assert [tokenizer.id_to_token[index] for index in ids[-2:]] == ["hello", "."]
