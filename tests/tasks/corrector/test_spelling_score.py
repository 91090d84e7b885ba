import numpy as np
import pytest
from predict_bundles import TEXT, rigged_corrector, wild_bundle

from bertc.bundles.bundle import save_bundle
from bertc.metrics import compute_bootstrap_interval
from bertc.settings import Run, Source
from bertc.tasks.corrector.analysis import analyse_errors
from bertc.tasks.corrector.score import evaluate, score_pairs

# Source, target, output.
CASES = [
    *[("甲乙", "甲丙", "甲丙")] * 3,
    ("甲乙", "甲丙", "甲乙"),
    ("甲乙", "丁丙", "甲丙"),
    ("明天开", "明天开会", "明天开"),
    ("甲乙", "甲乙", "甲丙"),
    *[("甲乙", "甲乙", "甲乙")] * 4,
]


def test_scores_match_worked_example():
    scores = score_pairs(*zip(*CASES, strict=True), interval=False)
    assert scores == {
        "precision": 3 / 4,
        "recall": 3 / 6,
        "f1": pytest.approx(0.6),
        "strict": {"precision": 3 / 5, "recall": 3 / 6, "f1": pytest.approx(6 / 11)},
        "false_alarm_rate": 1 / 5,
        "sentences": 11,
        "outcomes": {"hit": 3, "miss": 2, "wrong_edit": 1, "false_alarm": 1, "clean": 4},
    }


@pytest.mark.parametrize("case", [("甲", "甲", "甲"), ("甲", "乙", "甲")])
def test_zero_denominator_gives_zero(case):
    scores = score_pairs(*zip(case, strict=True))
    assert [scores[name] for name in ("f1", "precision", "recall", "false_alarm_rate")] == [0] * 4
    assert scores["f1_ci95"] == [0, 0]


def test_interval_is_deterministic_and_contains_score():
    scores = score_pairs(*zip(*CASES * 30, strict=True))
    assert scores == score_pairs(*zip(*CASES * 30, strict=True))
    assert 0.5 < scores["f1_ci95"][0] < scores["f1"] < scores["f1_ci95"][1] < 0.7


def test_interval_of_mean_matches_normal_approximation():
    counts = np.array([[1, 1]] * 300 + [[0, 1]] * 700)
    half_width = 1.96 * (0.3 * 0.7 / 1000) ** 0.5
    interval = compute_bootstrap_interval(counts, lambda totals: totals[:, 0] / totals[:, 1])
    assert interval == pytest.approx([0.3 - half_width, 0.3 + half_width], abs=0.003)


def test_evaluation_returns_each_sentences_prediction(tmp_path):
    save_bundle(rigged_corrector(), tmp_path / "model")
    (tmp_path / "pairs.tsv").write_text("图书官\t图书馆\n水果\t水果\n\n明天开\t明天开会\n", encoding="utf-8")
    evaluation = evaluate(tmp_path / "model", Source(path=str(tmp_path / "pairs.tsv")), Run())
    rows = [(row["line"], row["output"], row["outcome"], len(row["edits"])) for row in evaluation.predictions]
    assert rows == [(1, "图书馆", "hit", 1), (2, "水裹", "false_alarm", 1), (4, "明天开", "miss", 0)]
    assert (evaluation.scores["f1"], evaluation.scores["threshold"]) == (0.5, 0.7)


def write_pairs(path, pairs):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return Source(path=str(path))


def test_analysis_classifies_errors_and_counts_false_edits(tmp_path):
    save_bundle(rigged_corrector(), tmp_path / "model")
    pairs = zip(
        "图书官 很块 刘奶 末来 跑的快 明天开 天天气好 书图馆 好, 蓝天 水果 苹果".split(),  # noqa: SIM905
        "图书馆 很快 牛奶 未来 跑得快 明天开会 天气好 图书馆 好， 蓝天 水果 苹果".split(),  # noqa: SIM905
        strict=True,
    )
    scores = analyse_errors(tmp_path / "model", write_pairs(tmp_path / "a.tsv", pairs), Run()).scores
    missed = ("near_sound", "other_sound", "de", "missing", "extra", "not_han")
    assert scores["errors"] == {kind: {"recall": 0, "needed": 1} for kind in missed} | {
        "same_sound": {"recall": 0.5, "needed": 2},
        "swapped": {"recall": 0, "needed": 2},
    }
    assert [tuple(row.values()) for row in scores["false_edits"]] == [
        ("果", "裹", 2, 11, "水果"),
        ("蓝", "兰", 1, 10, "蓝天"),
    ]


def test_sweep_matches_evaluation_at_each_threshold(tmp_path):
    save_bundle(wild_bundle(), tmp_path / "model")
    phrases = sorted({line[start : start + 3] for line in TEXT for start in (0, 3)})
    source = write_pairs(tmp_path / "a.tsv", zip(phrases, phrases, strict=True))
    sweep_rows = analyse_errors(tmp_path / "model", source, Run()).scores["sweep"][::3]
    rates = [row["false_alarm_rate"] for row in sweep_rows]
    assert len(set(rates)) > 2
    evaluations = (
        evaluate(tmp_path / "model", source, Run(), threshold=row["threshold"]) for row in sweep_rows
    )
    assert rates == [evaluation.scores["false_alarm_rate"] for evaluation in evaluations]
