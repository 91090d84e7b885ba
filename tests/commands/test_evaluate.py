import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hf_samples import save_tiny_bert
from predict_bundles import TEXT, rigged_corrector, wild_bundle
from typer.testing import CliRunner

from bertc.bundles.bundle import save_bundle
from bertc.cli import app
from bertc.errors import UserError
from bertc.settings import Run, Source
from bertc.tasks import masked_characters
from bertc.tasks.masked_characters import evaluate, read_masked_sample
from bertc.text.han import is_han

# The last line's Han characters are in neither vocabulary.
LINES = [*TEXT[:30], "龘靐齉 hello 2024 爩鱻麤"]
HAN_COUNT = 1 + 6592 + 20992 + 512 + 131070

pytestmark = pytest.mark.usefixtures("in_directory_with_models")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    save_bundle(wild_bundle("backbone", window=16), directory / "native")
    save_bundle(rigged_corrector(), directory / "corrector")
    save_tiny_bert(directory / "bert", initializer_range=0.3)
    (directory / "text.txt").write_text("\n".join(LINES), "utf-8")
    return directory


def run_cli(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def compute_smoothed_loss(probability):
    return -math.log(0.99 * probability + 0.01 / HAN_COUNT)


def test_losses_match_transformers_and_unmasked_character_counts():
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    model, tokenizer = AutoModelForMaskedLM.from_pretrained("bert"), AutoTokenizer.from_pretrained("bert")
    han_ids = {token: index for token, index in tokenizer.get_vocab().items() if is_han(token)}
    source = Source(path="text.txt")
    sample, distributions = read_masked_sample(source), []
    for passage in sample.masked_passages:
        ids = tokenizer(passage, return_tensors="pt").input_ids
        with torch.no_grad():
            logits = model(ids).logits[ids == tokenizer.mask_token_id][:, list(han_ids.values())]
        distributions += [dict(zip(han_ids, row, strict=True)) for row in logits.softmax(1).tolist()]
    evaluation = evaluate("bert", source, Run(device="cpu", precision="fp32"))
    scores, targets = evaluation.scores, [row["right"] for row in evaluation.predictions]
    losses = [compute_smoothed_loss(row.get(key, 0)) for row, key in zip(distributions, targets, strict=True)]
    assert [row["loss"] for row in evaluation.predictions] == pytest.approx(losses, abs=1e-3)
    assert [row["output"] for row in evaluation.predictions] == [max(r, key=r.get) for r in distributions]
    assert scores["loss"] == pytest.approx(np.mean(losses), abs=1e-3)
    assert scores["out_of_vocabulary"] == pytest.approx(1 / len(targets))

    counts = Counter(filter(is_han, "".join(sample.masked_passages)))
    assert counts + Counter(targets) == Counter(filter(is_han, "".join(set(LINES))))
    baseline_losses = [compute_smoothed_loss(counts[target] / counts.total()) for target in targets]
    assert scores["baseline"]["loss"] == pytest.approx(np.mean(baseline_losses))
    assert scores["baseline"]["accuracy"] == pytest.approx(
        targets.count(max(counts, key=counts.get)) / len(targets)
    )


def test_sample_is_bounded_and_independent_of_line_order_duplicates_and_bom(monkeypatch):
    monkeypatch.setattr(masked_characters, "SAMPLE_CHARACTERS", 1500)
    lines = [*LINES, "".join(TEXT) * 2, "文字[MASK]", "no Han characters"]
    Path("a.txt").write_text("\n".join(lines), "utf-8")
    Path("b.txt").write_bytes("\r\n\r\n".join(lines[::-1] * 2).encode("utf-8-sig"))
    first, second = (read_masked_sample(Source(path=path)) for path in ("a.txt", "b.txt"))
    assert first.masked_passages == second.masked_passages
    assert "".join(first.masked_passages).count("[MASK]") == len(first.targets)
    assert max(map(len, first.passages)) <= 128 and 1300 < sum(map(len, first.passages)) < 1500 + 128


def test_evaluate_score_and_compare_report_the_same_scores():
    table = run_cli("evaluate native bert native --text text.txt").splitlines()
    report = json.loads(Path("evaluation/backbones.json").read_text("utf-8"))
    native, bert, native_again = report["backbones"]
    assert [line.split()[0] for line in table[1:5]] == ["native", "bert", "native", "character"]
    assert f"{bert['loss']:.3f}" in table[2] and "*" not in table[3]
    assert native_again["versus_first"]["loss"]["difference_ci95"] == [0, 0]
    assert native["parameters"] == sum(weight.numel() for weight in wild_bundle().encoder.parameters())
    assert Path("evaluation/backbones.png").read_bytes().startswith(b"\x89PNG")

    scores = json.loads(run_cli("score bert text.txt"))
    assert scores.pop("baseline")["loss"] == report["baseline"]["loss"]
    assert "loss_ci95" in scores and scores.items() <= bert.items()
    comparison = json.loads(run_cli("compare native bert text.txt --json"))
    assert comparison["scores"] == bert["versus_first"] and "characters_per_second" in comparison["speed"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate native corrector --text text.txt", "corrector is a corrector, not a backbone"),
        ("evaluate native", "Give --text FILE, --suite or both"),
        ("evaluate native --text missing.txt", "missing.txt"),
        ("evaluate native --text english.txt", "passages with Han characters, and english.txt has 0"),
        ("evaluate native --text text.txt --out english.txt", "can't be written"),
        ("score native text.txt --label a", "--label: it doesn't apply"),
    ],
)
def test_invalid_input_error_names_the_cause(command, message):
    Path("english.txt").write_text("This line has no Han characters.\n")
    with pytest.raises(UserError, match=message):
        run_cli(command)
