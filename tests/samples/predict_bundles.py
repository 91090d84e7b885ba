"""Small bundles whose behaviour is known without training."""

from functools import cache
from pathlib import Path

import torch

from bertc.bundles.bundle import Bundle
from bertc.corpus.vocab import learn_tokenizer
from bertc.model.encoder import Encoder, EncoderShape

TEXT = (Path(__file__).parents[1] / "data" / "everyday.txt").read_text(encoding="utf-8").splitlines()
MISTAKES = [
    "官馆",
    "措错",
    "果裹",
    "衣一",
    "蓝兰",
    "著着",
    "乾干",
    "髮发",
    "裡里",
    "這这",
    "妳你",
    "們門",
    "在再",
]


@cache
def tokenizer():
    more = "周末图书店名叫味道仓库照常货请及时查收包故事船长青见钟情部談到坤與頭杯 the tea and the rest"
    return learn_tokenizer([*TEXT, more, more, *MISTAKES], 1024)


def rigged_corrector():
    """Makes each change of MISTAKES wherever it can. It would also like to change T to B.

    A new encoder passes its input on, so a piece whose embedding is a longer copy of the written one wins.
    """
    torch.manual_seed(0)
    encoder = Encoder(EncoderShape(tokenizer().size, 1, 128, 2, 64, "rotary")).requires_grad_(False)
    encoder.embedding /= encoder.embedding.norm(dim=1, keepdim=True) / 2
    for pair in [*MISTAKES, "TB"]:
        wrong, right = map(tokenizer().id_to_token.index, pair)
        encoder.embedding[right] = 1.1 * encoder.embedding[wrong]
    return Bundle(
        "corrector", encoder, tokenizer(), {}, {"window": 64, "threshold": 0.7, "unrelated_penalty": 0}
    )


def wild_bundle(kind="corrector", positions="rotary", window=64):
    """Large random weights: it wants to change much, and what it wants depends on all that it sees."""
    torch.manual_seed(0)
    encoder = Encoder(EncoderShape(tokenizer().size, 2, 64, 2, 192, positions)).requires_grad_(False)
    for weight in encoder.parameters():
        if weight.ndim == 2:
            weight.normal_(std=0.5 if weight is encoder.embedding else 0.15)
    han = torch.from_numpy(tokenizer().han_ids)
    head = {"confusions": han[torch.randint(len(han), (20_000, 2))].int()}
    return Bundle(
        kind, encoder, tokenizer(), head, {"window": window, "threshold": 0.3, "unrelated_penalty": 2.0}
    )
