"""`bertc init --hours`."""

import math
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner
from workflow_samples import copy_data_stages

from bertc.cli import app
from bertc.errors import UserError
from bertc.model.encoder import Encoder, EncoderShape
from bertc.pretraining.coverage import check_corpus_coverage
from bertc.settings import Backbone
from bertc.settings.load import load_settings
from bertc.workflow import sizing
from bertc.workflow.duration import Speed, estimate_pretraining_work


def run_init(options):
    Path("config.yaml").unlink(missing_ok=True)
    CliRunner().invoke(app, ["init", *options.split()], catch_exceptions=False)
    return load_settings(Path("config.yaml"))


def test_tokens_follow_the_measured_speed_up_to_the_pass_limit(smoke_results, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    copy_data_stages(smoke_results, tmp_path / "results")
    monkeypatch.setattr(sizing, "measure_speed", lambda run: Speed())
    monkeypatch.setattr(sizing, "MEASUREMENT_SECONDS", 0)
    # The one measured step has 256 tokens, and takes 2 seconds on this clock.
    monkeypatch.setattr(sizing, "time", SimpleNamespace(perf_counter=count().__next__))
    settings = run_init("--preset smoke --hours 0.25")
    assert settings.pretrain.tokens == pytest.approx(900 * 128, 0.01) and not settings.tasks
    assert "max_passes" not in caplog.text

    settings = run_init("--preset smoke --hours 100")
    assert "run.max_passes (100) limits this corpus" in caplog.text
    monkeypatch.setattr("bertc.pretraining.coverage.MIN_LIMITED_TOKEN_COUNT", 0)
    (tokens,), step_count = Path("results").glob("tokens/*/data"), settings.pretrain.tokens // 256
    check_corpus_coverage(settings, "pretrain", tokens, step_count)
    with pytest.raises(UserError, match="max_passes"):
        check_corpus_coverage(settings, "pretrain", tokens, step_count + 1)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("seconds", "max_tokens"), [(3600, 1e12), (1e6, 1e12), (1e6, 5e7)])
def test_shape_is_nearer_to_the_target_ratio_than_its_neighbours(seconds, max_tokens):
    def compute_tokens_per_parameter(layers):
        settings = load_settings({"backbone": {"layers": layers, "hidden": 64 * layers}})
        with torch.device("meta"):
            encoder = Encoder(EncoderShape.from_backbone(settings.backbone, settings.vocab.size))
        tokens = (
            1e12 * seconds / estimate_pretraining_work(settings, 1e12).estimate_seconds(Speed(), settings.run)
        )
        return min(tokens, max_tokens) / sum(weight.numel() for weight in encoder.parameters())

    layers = Backbone(**sizing.choose_shape(load_settings(), Speed(), seconds, max_tokens)).layers
    smaller, chosen, larger = (
        abs(math.log(compute_tokens_per_parameter(layers + offset) / sizing.TOKENS_PER_PARAMETER))
        for offset in (-1, 0, 1)
    )
    assert chosen < min(smaller, larger)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hours 0", "must be above 0"),
        ("--hours nan", "must be above 0"),
        ("--corpus text", "--corpus goes with --hours"),
        ("--hours 1 --preset adapt", "has backbone.start_from"),
        ("--hours 1 --preset smoke --corpus missing", "No file matches path: missing"),
    ],
)
def test_invalid_options_write_no_config(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sizing, "measure_speed", lambda run: Speed())
    with pytest.raises(UserError, match=message):
        run_init(options)
    assert not Path("config.yaml").exists()
