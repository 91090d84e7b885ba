"""Fit the networks of bertc/ngrams/ngrams.safetensors to real pairs, and write that file.

benchmarks/README.md lists the pairs and tables of the shipped networks.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import nn

from bertc.bundles.bundle import Bundle, load_bundle
from bertc.ngrams.features import Confusions, NgramFeatureExtractor, Replacements
from bertc.ngrams.network import DEFAULT_NETWORKS, NETWORKS_FILE
from bertc.pretraining import misspelling
from bertc.readers.pairs import Pair, read_pairs
from bertc.settings import Source
from bertc.tasks.corrector.decode import Decoder
from bertc.tasks.corrector.edits import is_correct_edit
from bertc.tasks.corrector.predict import Corrector
from bertc.tasks.corrector.reranker import NETWORK_INPUTS
from bertc.tasks.predict import Runner

COUNTS_WIDTHS, RERANKER_WIDTHS = (64, 32, 16), (32,)
BATCH_SIZE, WEIGHT_DECAY = 1024, 0.2
SYNTHETIC_ERROR_RATE = 0.04
# Over 99% of the candidates are incorrect, so only a weighted sample of those is kept.
NEGATIVE_SAMPLE_RATE = 0.1
MIN_FEATURE_SCALE = 0.2

Examples = tuple[NDArray, NDArray, NDArray]
"""[candidates, inputs] features, with [candidates] labels and loss weights."""


class Phase(NamedTuple):
    examples: Sequence[Examples]
    epoch_count: int
    learning_rate: float


def create_synthetic_pairs(
    confusions: Confusions, bundle: Bundle, pairs: Sequence[Pair], rng: np.random.Generator
) -> list[Pair]:
    """Return `pairs` whose sources are their targets with errors from the bundle's `confusions`."""
    source_ids, target_ids, biases = confusions
    sampler = misspelling.ConfusionSampler(
        [misspelling.Confusions(target_ids.astype(np.int64), source_ids.astype(np.int64), np.expm1(biases))]
    )
    texts = [pair.target_text for pair in pairs]
    tokens = bundle.tokenizer.encode(texts)
    weights = sampler.get_weight_range(tokens.ids)[1]
    indices = np.flatnonzero(rng.random(len(weights)) < SYNTHETIC_ERROR_RATE * weights / weights.mean())
    characters = [list(text) for text in texts]
    for index, id_ in zip(indices, sampler.sample_errors(tokens.ids[indices], rng), strict=True):
        text_index = tokens.bounds.searchsorted(index, "right") - 1
        characters[text_index][tokens.starts[index]] = bundle.tokenizer.id_to_token[id_]
    return [pair._replace(source_text="".join(text)) for pair, text in zip(pairs, characters, strict=True)]


def sample_count_examples(
    extractor: NgramFeatureExtractor, bundle: Bundle, pairs: Sequence[Pair], rng: np.random.Generator
) -> Iterator[Examples]:
    """Yield examples for the network that scores counts, from equal-length `pairs`."""
    id_to_token = np.array(bundle.tokenizer.id_to_token, object)
    for batch in batched(pairs, 500):
        tokens = bundle.tokenizer.encode([pair.source_text for pair in batch])
        targets = np.array(
            [
                pair.target_text[start]
                for pair, bounds in zip(batch, pairwise(tokens.bounds), strict=True)
                for start in tokens.starts[slice(*bounds)]
            ]
        )
        context = extractor.build_context(tokens)
        replacements = extractor.propose_replacements(tokens.ids, context)
        labels = id_to_token[replacements.target_ids] == targets[replacements.token_indices]
        is_kept = labels | (rng.random(len(labels)) < NEGATIVE_SAMPLE_RATE)
        features = extractor.extract_features(
            context, Replacements(*(part[is_kept] for part in replacements))
        )
        yield (
            features.astype(np.float16),
            labels[is_kept],
            np.where(labels[is_kept], 1, 1 / NEGATIVE_SAMPLE_RATE),
        )


def collect_reranker_examples(bundle: Bundle, pairs: Sequence[Pair], uses_encoder: bool) -> Examples:
    """Return examples for the reranker's network, or for the baseline's without `uses_encoder`."""
    corrector = Corrector(replace(bundle, info=bundle.info | {"uses_encoder": uses_encoder}))
    candidates = corrector.generate_candidates([pair.source_text for pair in pairs], {"replace": 0})
    rows = np.array(
        [
            [*map(features.get, NETWORK_INPUTS), is_correct_edit(edit, pair.source_text, pair.target_text)]
            for pair, pair_candidates in zip(pairs, candidates, strict=True)
            for edit, features in pair_candidates
        ]
    )
    return rows[:, :-1], rows[:, -1], np.ones(len(rows))


def fit_network(name: str, phases: Sequence[Phase], widths: Sequence[int]) -> None:
    """Fit a ReLU network with these hidden `widths`, and store it as `name` in DEFAULT_NETWORKS."""
    torch.manual_seed(0)
    inputs = torch.from_numpy(np.concatenate([part[0] for part in phases[-1].examples])).float()
    mean, scale = inputs.mean(0), inputs.std(0).clamp(min=MIN_FEATURE_SCALE)
    layers = [nn.Linear(*sizes) for sizes in pairwise((len(mean), *widths, 1))]
    network = nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())))[:-1]
    for examples, epoch_count, learning_rate in phases:
        features, labels, weights = (
            torch.from_numpy(np.concatenate(part)) for part in zip(*examples, strict=True)
        )
        batches = [
            batch for _ in range(epoch_count) for batch in torch.randperm(len(labels)).split(BATCH_SIZE)
        ]
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, len(batches), pct_start=0.1)
        for batch in batches:
            logits = network((features[batch].float() - mean) / scale)[:, 0]
            nn.functional.binary_cross_entropy_with_logits(
                logits, labels[batch].float(), weights[batch].float()
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.no_grad():  # The first layer absorbs the standardisation.
        layers[0].weight.div_(scale)
        layers[0].bias.sub_(layers[0].weight @ mean)
    stored = safetensors.torch.load(DEFAULT_NETWORKS.read_bytes())
    others = {key: tensor for key, tensor in stored.items() if not key.startswith(f"{name}.")}
    safetensors.torch.save_file(
        others | nn.ModuleList(layers).state_dict(prefix=f"{name}."), DEFAULT_NETWORKS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a corrector with n-grams that is not trained on the pairs")
    parser.add_argument("--pairs", nargs="+", required=True, help="files of real pairs")
    parser.add_argument(
        "--tables",
        nargs="*",
        type=Path,
        help="tables of several sizes; without any, the network that scores counts is kept",
    )
    options = parser.parse_args()
    bundle = load_bundle(options.bundle, Corrector.kind)
    pairs = [pair for path in options.pairs for pair in read_pairs(Source(path=path))]
    pairs = [pair for pair in pairs if len(pair.source_text) == len(pair.target_text)]
    if options.tables:
        rng, confusions = np.random.default_rng(0), Decoder(bundle, Runner(bundle)).confusions
        synthetic_examples: list[Examples] = []
        real_examples: list[Examples] = []
        for path in options.tables:
            extractor = NgramFeatureExtractor(np.load(path), bundle.tokenizer, confusions)
            synthetic_pairs = create_synthetic_pairs(confusions, bundle, pairs, rng)
            synthetic_examples += sample_count_examples(extractor, bundle, synthetic_pairs, rng)
            real_examples += sample_count_examples(extractor, bundle, pairs, rng)
        # The real errors alone are too few to learn the counts' interactions from.
        fit_network(
            "counts", [Phase(synthetic_examples, 4, 1e-2), Phase(real_examples, 4, 4e-3)], COUNTS_WIDTHS
        )
    bundle.attachments[NETWORKS_FILE] = DEFAULT_NETWORKS
    for name, uses_encoder in {"reranker": True, "baseline": False}.items():
        examples = collect_reranker_examples(bundle, pairs, uses_encoder)
        fit_network(name, [Phase([examples], 30, 1e-2)], RERANKER_WIDTHS)


if __name__ == "__main__":
    main()
