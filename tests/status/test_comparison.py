import numpy as np
import pytest
from scipy import stats

from bertc.errors import UserError
from bertc.metrics import Evaluation, compute_mean_scores
from bertc.status import comparison
from bertc.status.comparison import compute_paired_scores, measure_speeds


def create_evaluation(outcomes):
    scores = compute_mean_scores([{"accuracy": outcome} for outcome in outcomes])
    return Evaluation(scores | {"baseline": scores}, [{}] * len(outcomes))


def test_paired_interval_matches_paired_t_test():
    rng = np.random.default_rng(1)
    a = rng.random(1000) < 0.6
    b = a | (rng.random(1000) < 0.05)
    first, second = create_evaluation(a), create_evaluation(b)
    ((name, result),) = compute_paired_scores(first, second).items()
    expected = stats.ttest_rel(b * 1.0, a * 1.0).confidence_interval()
    assert (name, result["difference"]) == ("accuracy", pytest.approx(b.mean() - a.mean()))
    assert result["difference_ci95"] == pytest.approx(list(expected), abs=0.002)
    # The unpaired intervals overlap, so they would not show the difference.
    assert (
        result["difference_ci95"][0]
        > 0
        > second.scores["accuracy_ci95"][0] - first.scores["accuracy_ci95"][1]
    )
    with pytest.raises(UserError, match="1,000 of the examples and the other on 999"):
        compute_paired_scores(first, create_evaluation(b[1:]))


def test_speed_measurement_excludes_warm_up_and_uses_one_sample(monkeypatch):
    clock, calls_by_latency = [0.0], {0.001: [], 0.01: []}
    monkeypatch.setattr(comparison.time, "perf_counter", lambda: clock[0])

    def create_predictor(seconds_per_character):
        def predict(first_texts, second_texts):
            calls = calls_by_latency[seconds_per_character]
            clock[0] += seconds_per_character * len("".join(first_texts + second_texts)) + 100 * (
                first_texts not in calls
            )
            calls.append(first_texts)

        return predict

    fast, slow = measure_speeds(
        list(map(create_predictor, calls_by_latency)), [(f"{index:06}", "甲乙丙丁") for index in range(5000)]
    )
    assert fast == pytest.approx({"characters_per_second": 1000, "milliseconds_for_one": 10})
    assert slow == pytest.approx({"characters_per_second": 100, "milliseconds_for_one": 100})
    assert (
        calls_by_latency[0.001] == calls_by_latency[0.01]
        and 50 <= max(map(len, calls_by_latency[0.01])) <= 51
    )
