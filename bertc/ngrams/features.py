"""Candidate replacements from a table of n-grams, and the counts around each as features."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertc.ngrams.table import (
    BOUNDARY,
    CLASSES,
    LEVEL_BITS,
    LEVEL_STEP,
    MAX_ORDER,
    POSITION_MULTIPLIERS,
    Symbols,
    build_symbol_table,
    compute_keys,
    join_sequences,
    look_up_levels,
)
from bertc.text.han import ragged_arange
from bertc.text.tokenizer import EncodedTexts, Tokenizer

MAX_CONFUSIONS = 64
"""The number of a character's confusions that bigrams rank."""
# A floor on the log-likelihood ratio plus the confusion's logit bias. About 5 candidates per token pass it.
MIN_BIGRAM_SCORE = 5.0
# The most frequent sources and targets of errors. Each has its own feature.
FLAGGED_SYMBOLS = np.array([[ord(character)] for character in "的地得他她它在再"], np.uint64)
_FREQUENT_CHARACTER_COUNT = 500
_BUCKET_SAMPLE_SIZE = 4096
# The windows that cover a token: each one's order less 1, and the token's offset in it.
_WINDOWS = [(order, offset) for order in range(MAX_ORDER) for offset in range(order + 1)]

Indices = NDArray[np.int64]
Confusions = tuple[NDArray[np.integer], NDArray[np.integer], NDArray[np.floating]]
"""The source id, the target id and the logit bias of each known confusion."""


class Replacements(NamedTuple):
    """Parallel arrays of single-token replacements, sorted by token."""

    token_indices: Indices
    target_ids: Indices
    confusion_biases: NDArray[np.floating]


class Context(NamedTuple):
    """The n-grams of some sentences, with a column for each symbol."""

    symbols: Symbols
    columns: Indices
    """The [tokens] column of each Han token, and 0 for other tokens."""
    keys: Symbols
    """The [MAX_ORDER, columns] key of the n-gram of each order that starts at a column."""
    is_valid: NDArray[np.bool_]
    levels: NDArray[np.uint16]


class NgramFeatureExtractor:
    """A sentence's candidates and features are independent of the other sentences."""

    def __init__(self, table: NDArray[np.uint16], tokenizer: Tokenizer, confusions: Confusions) -> None:
        self.table, self.symbol_table = table, build_symbol_table(tokenizer)
        self.unigram_levels = look_up_levels(table, compute_keys(self.symbol_table, 1)[0]).astype(np.float32)
        han_levels = np.sort(self.unigram_levels[tokenizer.han_ids])
        self.total_level = np.logaddexp.reduce(han_levels * LEVEL_STEP) / LEVEL_STEP
        sample = table[:_BUCKET_SAMPLE_SIZE] % 2**LEVEL_BITS
        self.table_features = np.array(
            [[han_levels[-_FREQUENT_CHARACTER_COUNT:].mean()], [sample.min(1).mean()], [(sample == 1).mean()]]
        )
        """The corpus's size, and how far the table is pruned. They give a count its meaning."""
        source_ids, target_ids, biases = confusions
        order = np.lexsort((-biases - LEVEL_STEP * self.unigram_levels[target_ids], source_ids))
        self.target_ids, self.biases = target_ids[order].astype(np.int64), biases[order]
        self.confusion_starts = source_ids[order].searchsorted(np.arange(tokenizer.size + 1))

    def build_context(self, tokens: EncodedTexts) -> Context:
        """Return the n-grams of `tokens`, with their levels."""
        symbols, token_indices = join_sequences(self.symbol_table[tokens.ids], tokens.bounds)
        # Repeated boundaries keep every window around a token from reaching another sentence.
        repeats = np.where(symbols == BOUNDARY, MAX_ORDER, 1)
        symbols, token_indices = symbols.repeat(repeats), token_indices.repeat(repeats)
        columns, is_han = np.zeros(len(tokens.ids), np.int64), symbols >= len(CLASSES)
        columns[token_indices[is_han]] = np.flatnonzero(is_han)
        symbols = np.append(symbols, np.full(MAX_ORDER, BOUNDARY, np.uint64))
        keys, is_valid = (
            np.stack([row[: len(symbols) - MAX_ORDER] for row in rows])
            for rows in zip(*(compute_keys(symbols, order + 1) for order in range(MAX_ORDER)), strict=True)
        )
        return Context(symbols, columns, keys, is_valid, look_up_levels(self.table, keys) * is_valid)

    def propose_replacements(self, ids: Indices, context: Context) -> Replacements:
        """Return the confusions of the Han tokens in `ids` that are plausible under a bigram model."""
        starts, columns = self.confusion_starts[ids], context.columns
        counts = np.minimum(self.confusion_starts[ids + 1] - starts, MAX_CONFUSIONS) * (columns > 0)
        rows = ragged_arange(starts, counts)
        target_ids, biases = self.target_ids[rows], self.biases[rows]
        changes = self.symbol_table[target_ids] - context.symbols[columns].repeat(counts)
        source_unigrams, target_unigrams = self.unigram_levels[ids], self.unigram_levels[target_ids]
        source_scores, target_scores = -source_unigrams, -target_unigrams
        for offset, neighbours in enumerate((columns + 1, columns - 1)):
            keys = context.keys[1, columns - offset].repeat(counts) + changes * POSITION_MULTIPLIERS[offset]
            backoff = (context.levels[0, neighbours] - self.total_level).astype(np.float32)
            source_scores += _smooth_levels(context.levels[1, columns - offset], source_unigrams + backoff)
            target_scores += _smooth_levels(
                look_up_levels(self.table, keys), target_unigrams + backoff.repeat(counts)
            )
        is_kept = LEVEL_STEP * (target_scores - source_scores.repeat(counts)) + biases >= MIN_BIGRAM_SCORE
        return Replacements(np.arange(len(ids)).repeat(counts)[is_kept], target_ids[is_kept], biases[is_kept])

    def extract_features(self, context: Context, replacements: Replacements) -> NDArray[np.float32]:
        """Return [replacements, features] values. Stored networks depend on their order."""
        columns = context.columns[replacements.token_indices]
        sources, targets = context.symbols[columns], self.symbol_table[replacements.target_ids]
        orders, offsets = np.array(_WINDOWS).T[..., None]
        windows = orders, columns - offsets
        target_keys = context.keys[windows] + (targets - sources) * POSITION_MULTIPLIERS[offsets]
        target_levels = look_up_levels(self.table, target_keys) * context.is_valid[windows]
        # An n-gram is no more frequent than its parts, which undoes most fingerprint collisions.
        for levels, (order, offset) in zip(target_levels, _WINDOWS, strict=True):
            for part in {(order - 1, offset - 1), (order - 1, offset)}.intersection(_WINDOWS):
                np.minimum(levels, target_levels[_WINDOWS.index(part)], out=levels)
        context_orders = np.arange(MAX_ORDER - 1)[:, None]
        levels = np.concatenate(
            [
                target_levels,
                context.levels[windows],
                context.levels[context_orders, columns - context_orders - 1],
                context.levels[context_orders, columns + 1],
            ]
        )
        neighbours = context.symbols[columns + np.array([[-2], [-1], [1], [2]])]
        rows = [
            levels,
            levels > 0,
            neighbours == BOUNDARY,
            neighbours < len(CLASSES),
            sources == FLAGGED_SYMBOLS,
            targets == FLAGGED_SYMBOLS,
            replacements.confusion_biases[None],
            self.table_features.repeat(len(columns), 1),
        ]
        return np.concatenate(rows, dtype=np.float32).T


def _smooth_levels(levels: NDArray[np.uint16], expected_levels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `levels`, where an absent bigram has the level of independent characters, up to 0."""
    return np.where(levels > 0, levels, np.minimum(expected_levels, 0)).astype(np.float32, copy=False)
