"""Shared by all benchmarks: the output format, and a default text and model."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

TINY = os.environ.get("BENCHMARK_TINY") == "1"
"""Shrinks every model and input, to check in seconds that a benchmark runs. Its results are then meaningless.
"""
HAN_CHARACTERS = 600 if TINY else 5_000
WORDS = 2_000 if TINY else 30_000
MEAN_DOCUMENT_SENTENCES = 12
BERT = {"vocab_size": 21_128}
TINY_BERT = {"vocab_size": 1024, "num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 32}


def report_case(case: str, ours: float, peer: float | None, unit: str, **details: Any) -> None:
    """Print one JSON line. With a peer both values are throughputs, so a ratio above 1 favours bertc."""
    line = {
        "case": case,
        "ours": _round_significant(ours),
        "peer": peer and _round_significant(peer),
        "ratio": peer and _round_significant(ours / peer),
        "unit": unit,
    }
    details |= {"tiny": True} if TINY else {}
    print(json.dumps(line | details, ensure_ascii=False), flush=True)


def _round_significant(value: float) -> float:
    return float(f"{value:.4g}")


def generate_text(characters: int, seed: int = 0) -> list[str]:
    """Return documents of random words, with Zipf frequencies and the sentence lengths of Chinese prose."""
    alphabet, characters = _get_alphabet(), min(characters, 40_000) if TINY else characters
    lexicon_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    letters = lexicon_rng.choice(
        lexicon_rng.permutation(alphabet), (WORDS, 4), p=_get_zipf_probabilities(len(alphabet))
    )
    sizes = lexicon_rng.choice([1, 2, 3, 4], WORDS, p=[0.4, 0.5, 0.07, 0.03])
    lexicon = np.array(["".join(word[:size]) for word, size in zip(letters, sizes, strict=True)], object)
    words = lexicon[rng.choice(WORDS, characters, p=_get_zipf_probabilities(WORDS))]
    punctuation = np.array(["", "，", "。", "。\n"], object)
    sentence_end_probability = 1 / 22
    probabilities = [
        6 / 7 - sentence_end_probability,
        1 / 7,
        sentence_end_probability * (1 - 1 / MEAN_DOCUMENT_SENTENCES),
        sentence_end_probability / MEAN_DOCUMENT_SENTENCES,
    ]
    return "".join(words + rng.choice(punctuation, characters, p=probabilities))[:characters].split()


def save_random_bert(directory: Path, han: int = 0) -> str:
    """Save a random model of bert-base-chinese's size, and return its path.

    Its vocabulary has the characters of `generate_text`, extended with rarer ones to `han` characters.
    """
    from transformers import BertConfig, BertForMaskedLM, BertTokenizer

    config = BertConfig.from_dict(TINY_BERT if TINY else BERT)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "，", "。", *_get_alphabet()]
    tokens += [chr(0x3400 + index) for index in range(0 if TINY else han - HAN_CHARACTERS)]
    tokens += [f"##{index}" for index in range(len(tokens), config.vocab_size)]
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    BertForMaskedLM(config).save_pretrained(directory)
    return str(directory)


def _get_alphabet() -> list[str]:
    common = [bytes([row, cell]) for row in range(0xB0, 0xF8) for cell in range(0xA1, 0xFF)]
    return list(b"".join(common).decode("gb2312", errors="ignore")[:HAN_CHARACTERS])


def _get_zipf_probabilities(size: int) -> np.ndarray:
    weights = 1 / (np.arange(size) + 5)
    return weights / weights.sum()
