import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.tasks.corrector.decode import run_two_passes


def test_second_pass_finds_error_hidden_by_adjacent_error():
    def run_model(ids, bounds, threshold):
        """Replace 1 by 2 always, and 3 by 4 only after a 2."""
        after_two = np.append(False, ids[:-1] == 2)
        return np.stack([ids + 1, np.select([ids == 1, (ids == 3) & after_two], [0.8, 0.9], 0.01)], 1)

    rows = run_two_passes(run_model, np.array([7, 3, 1, 3]), np.array([0, 2, 4]), 0.6)
    assert rows[rows[:, 1] >= 0.6].tolist() == [[2, 0.8], [4, 0.8]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1), min_size=1), st.floats(0.05, 1), st.floats(0.05, 1))
def test_higher_threshold_only_removes_edits_and_sentences_are_independent(sentences, first, second):
    def run_model(ids, bounds, threshold):
        sums = np.add.reduceat(ids, bounds[:-1]).repeat(np.diff(bounds))
        confidences = (ids * 7 + sums) % 11 / 11
        return np.stack([(ids + sums) % 10, np.where(confidences >= threshold, confidences, -1)], 1)

    def get_edits(sentences, threshold):
        bounds = np.cumsum([0, *map(len, sentences)])
        rows = run_two_passes(run_model, np.concatenate(sentences), bounds, threshold).tolist()
        return [row if row[1] >= max(first, second) else None for row in rows]

    batched = get_edits(sentences, max(first, second))
    assert batched == get_edits(sentences, min(first, second))
    assert batched == [edit for sentence in sentences for edit in get_edits([sentence], max(first, second))]
