import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from predict_bundles import tokenizer
from task_samples import FILLERS

from bertc.text import windows as module
from bertc.text.windows import SEPARATOR, Windows, batch_inputs

texts = st.text(FILLERS, max_size=60)
property_settings = settings(derandomize=True, deadline=None, max_examples=100)


@property_settings
@given(st.lists(st.tuples(texts) | st.tuples(texts, texts), max_size=4), st.integers(8, 40))
def test_windows_cover_every_token_in_order_within_size_limit(inputs, size):
    windows = Windows.from_inputs(tokenizer(), inputs, size, 0.25)
    assert set(windows.tokens.tolist()) - {SEPARATOR} == set(range(len(windows.encoded.ids)))
    for input_index, window in windows.iter_slices():
        assert 0 < window.stop - window.start <= size
        decoded = "".join(tokenizer().id_to_token[index] for index in windows.ids[window]).split("[SEP]")
        assert all(part in text for part, text in zip(decoded, inputs[input_index], strict=True))
    for input_index, input_texts in enumerate(inputs):
        if 0 < sum(map(len, input_texts)) < size:
            assert (windows.input_indices == input_index).sum() == 1


@property_settings
@given(st.integers(1, 200), st.integers(16, 64))
def test_span_within_overlap_length_fits_in_one_window(length, size):
    windows = Windows.from_inputs(tokenizer(), [(FILLERS[0] * 3, FILLERS[1] * length)], size, 0.25)
    span_length = min(length, (size - 4) // 4 + 1)
    second_texts = [windows.tokens[window][4:] for _, window in windows.iter_slices()]
    starts = np.concatenate([window[: len(window) - span_length + 1] for window in second_texts])
    assert set(starts.tolist()) == set(range(3, 3 + length - span_length + 1))


def test_batches_contain_every_input_once(monkeypatch):
    monkeypatch.setattr(module, "INPUT_CHARACTERS", 10)
    inputs = [("a" * size,) for size in (3, 20, 0, 4, 4, 1)]
    assert list(batch_inputs(inputs)) == [inputs[:2], inputs[2:5], inputs[5:]]
