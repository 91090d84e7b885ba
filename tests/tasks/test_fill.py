import pytest
import torch
from predict_bundles import TEXT, wild_bundle

from bertc import Filler
from bertc.errors import UserError
from bertc.settings import Run


@pytest.fixture(scope="module")
def filler():
    return Filler(wild_bundle("backbone"), Run(device="cpu", precision="fp32"))


def test_predictions_are_most_probable_text_tokens(filler):
    bundle = wild_bundle("backbone")
    pieces = bundle.tokenizer.id_to_token
    ids = torch.tensor([[pieces.index(token) for token in ["[MASK]", "天", "。", "[MASK]", "[MASK]"]]])
    probabilities = bundle.encoder.compute_logits(bundle.encoder(ids, torch.arange(5)[None]))[0].softmax(1)
    blanks = filler.predict("[MASK]天。[MASK][MASK]", top=20)
    assert [blank[:2] for blank in blanks] == [(0, 6), (8, 14), (14, 20)]
    for blank, row in zip(blanks, probabilities[[0, 3, 4]].tolist(), strict=True):
        ranked = sorted(zip(row, pieces, strict=True), reverse=True)
        text = [
            (token, probability)
            for probability, token in ranked
            if len(token) == 1 or token.strip().isalpha()
        ]
        assert blank.guesses == [
            (token, pytest.approx(probability, abs=1e-4)) for token, probability in text[:20]
        ]


def test_a_batch_of_any_lengths_equals_single_calls(filler):
    texts = ["", "[MASK]", "没有", "𠮷 the [MASK] tea[mask]", "".join(TEXT[:9]) + "[MASK]", "[[MASK]]"]
    blanks = filler.predict(texts)
    assert blanks == [filler.predict(text) for text in texts]
    masked_spans = [
        [text[start:end] for start, end, _ in text_blanks]
        for text, text_blanks in zip(texts, blanks, strict=True)
    ]
    assert masked_spans == [["[MASK]"] * text.count("[MASK]") for text in texts]


@pytest.mark.parametrize("top", [0, 10**6])
def test_top_out_of_range_is_rejected(filler, top):
    with pytest.raises(UserError, match="number of predictions"):
        filler.predict("[MASK]", top)
