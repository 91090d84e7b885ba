"""Normalizers for characters that an external backbone's vocabulary lacks."""

import tokenizers
from tokenizers import normalizers

from bertc.text.tokenizer import Tokenizer

ASCII_FALLBACKS = {"“": '"', "”": '"', "‘": "'", "’": "'", "—": "-", "…": "."}


def add_ascii_fallbacks(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer that maps unknown upper-case letters and punctuation to known ASCII characters.

    bert-base-chinese lacks upper-case letters and curly quotes. Token shards and a corrector must be encoded
    with the same fallbacks.
    """

    def is_unknown(text: str) -> bool:
        return bool(set(tokenizer.encode([text]).ids.tolist()) & set(tokenizer.special_ids))

    steps: list[normalizers.Normalizer] = [
        normalizers.Replace(character, fallback)
        for character, fallback in ASCII_FALLBACKS.items()
        if is_unknown(character) and not is_unknown(fallback)
    ]
    if is_unknown("A") and not is_unknown("a"):
        steps.append(normalizers.Lowercase())
    if not steps:
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    return Tokenizer(backend, by_character=tokenizer.by_character)
