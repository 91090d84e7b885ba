"""Bundles with random weights that edit and tag about as often as trained ones, and so cost as much."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from harness import TINY, save_random_bert
from torch import Tensor

from bertc.bundles.bundle import Bundle, load_bundle
from bertc.bundles.derived import prune_layers
from bertc.bundles.released import get_released_info
from bertc.corpus.vocab import learn_tokenizer
from bertc.model.base import BaseEncoder
from bertc.model.encoder import Encoder, EncoderShape
from bertc.settings.load import load_settings
from bertc.tasks.tagger.train import TaggingObjective
from bertc.text.tokenizer import Tokenizer

PUBLISHED_165M = EncoderShape(
    vocabulary=12_536, layers=12, hidden=1024, heads=16, geglu=2752, positions="rotary"
)
BERT_HAN = 7_322
"""The number of Han characters in bert-base-chinese's vocabulary."""
STUDENT_LAYERS = 3
CANDIDATE_FRACTION = 0.04
SOURCE_LOGIT = 15.0
CONFUSIONS_PER_CHARACTER = 40


def build_random_bundles(size: str, text: list[str]) -> dict[str, Bundle]:
    """Return a corrector and a tagger of the size `default`, `165m`, `bert`, or `student` (pruned BERT)."""
    torch.manual_seed(0)
    encoder, tokenizer, gain = (
        _build_bert_encoder(size) if size in ("bert", "student") else _build_bertc_encoder(size, text)
    )
    infos = {kind: get_released_info(kind) for kind in ("corrector", "tagger")}
    infos["tagger"]["constrained"] = True
    if size == "default":
        infos = {kind: info | {"window": load_settings().tasks[kind].length} for kind, info in infos.items()}
    confusions = _plant_candidates(encoder, gain, tokenizer, tokenizer.encode(text).ids)
    by_character = Tokenizer(tokenizer.backend, by_character=True)
    head = _build_tagger_head(
        encoder, infos["tagger"], float(gain.mean()) if isinstance(encoder, Encoder) else 1
    )
    return {
        "corrector": Bundle("corrector", encoder, tokenizer, {"confusions": confusions}, infos["corrector"]),
        "tagger": Bundle("tagger", encoder, by_character, head, infos["tagger"]),
    }


def _build_bertc_encoder(size: str, text: list[str]) -> tuple[BaseEncoder, Tokenizer, Tensor]:
    """Return the encoder, tokenizer and logit gain. Positions are rotary, as transformers requires."""
    settings = load_settings()
    shape = (
        EncoderShape.from_backbone(settings.backbone, settings.vocab.size)
        if size == "default"
        else PUBLISHED_165M
    )
    if TINY:
        shape = replace(shape, vocabulary=1024, layers=1, hidden=32, heads=2, geglu=64)
    size_limit = shape.vocabulary
    # Padding characters bring a small sample's vocabulary, and so the head's cost, up to the real size.
    spare = "".join(map(chr, range(0x4E00, 0x4E00 + size_limit)))
    tokenizer = learn_tokenizer(
        [*text, *text, *(spare[start : start + 50] for start in range(0, size_limit, 50))], size_limit
    )
    encoder = Encoder(replace(shape, vocabulary=tokenizer.size, positions="rotary")).requires_grad_(False)
    return encoder, tokenizer, encoder.get_parameter(f"blocks.{shape.layers - 1}.output_norm.weight")


def _build_bert_encoder(size: str) -> tuple[BaseEncoder, Tokenizer, Tensor]:
    """Return the same for BERT-base, with its blocks, positions and head scaled to a near-identity."""
    with tempfile.TemporaryDirectory() as scratch:
        bundle = load_bundle(save_random_bert(Path(scratch), han=BERT_HAN))
    if size == "student" and not TINY:
        bundle = prune_layers(bundle, STUDENT_LAYERS, "the student")
    for name, weight in bundle.encoder.requires_grad_(False).named_parameters():
        if name.endswith(("output.dense.weight", "position_embeddings.weight", "type_embeddings.weight")):
            weight.div_(20)
    head = "model.cls.predictions.transform"
    bundle.encoder.get_parameter(f"{head}.dense.weight").copy_(torch.eye(bundle.encoder.width))
    return bundle.encoder, bundle.tokenizer, bundle.encoder.get_parameter(f"{head}.LayerNorm.weight")


def _plant_candidates(encoder: BaseEncoder, gain: Tensor, tokenizer: Tokenizer, ids: np.ndarray) -> Tensor:
    """Make `encoder` propose edits on 4% of the text, and return [pairs, 2] random confusions.

    A random encoder is a near-identity, so a token with a slightly longer copy of the source's embedding
    outscores it. About half of the edits reach the threshold.
    """
    rng, han = np.random.default_rng(0), np.asarray(tokenizer.han_ids, np.int64)
    counts = np.bincount(ids, minlength=tokenizer.size)
    by_count = han[counts[han].argsort(kind="stable")]
    shuffled = rng.permutation(by_count[len(han) // 2 : -100])
    source_ids = shuffled[counts[shuffled].cumsum() <= CANDIDATE_FRACTION * len(ids)]
    lengths = 1 + 2 * torch.rand(len(source_ids), 1) / SOURCE_LOGIT
    target_ids = by_count[: len(source_ids)]
    encoder.embedding[target_ids.tolist()] = encoder.embedding[source_ids.tolist()] * lengths
    sample = torch.from_numpy(ids[:40].astype(np.int64))
    hidden = encoder(sample[None], torch.arange(len(sample))[None])[0]
    gain.mul_(SOURCE_LOGIT / encoder.compute_logits(hidden).gather(1, sample[:, None]).median())
    pairs = [han.repeat(CONFUSIONS_PER_CHARACTER), rng.choice(han, len(han) * CONFUSIONS_PER_CHARACTER)]
    return torch.from_numpy(np.stack(pairs, 1)).int()


def _build_tagger_head(encoder: BaseEncoder, info: dict, gain: float) -> dict[str, Tensor]:
    tagging = TaggingObjective(encoder, len(info["pos_tags"]), len(info["entity_types"]), dropout=0)
    head = tagging.get_head_state()
    for name in ("cws", "ner"):
        # With invalid transitions penalised, pytorch-crf decodes as bertc does.
        penalties = tagging.get_buffer(f"{name}_crf.barred") * -1e4
        for part, penalty in {
            "start": penalties[0],
            "end": penalties[1],
            "transitions": penalties[2:],
        }.items():
            head[f"{name}_crf.{part}"].copy_(penalty)
    head["ner.bias"][0] += 1.2 * gain  # Most characters are in no entity.
    return head
