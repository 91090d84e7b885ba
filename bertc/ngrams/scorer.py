"""Scoring replacements from n-gram counts alone."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from bertc.errors import UserError
from bertc.ngrams.features import Confusions, Context, Indices, NgramFeatureExtractor
from bertc.ngrams.network import NETWORKS_FILE, Network
from bertc.ngrams.table import BUCKET_SIZE, TABLE_FILE
from bertc.text.tokenizer import EncodedTexts, Tokenizer

MIN_LOGIT = -9.0
"""The logit of a replacement that the counts do not propose."""
MIN_PROPOSAL_LOGIT = -2.5
RIVAL_DISTANCE = 2
MAX_RARE_LEVEL_SUM = 11
"""With 74M counted characters, the two bigrams of about 3% of tokens have levels that sum to no more."""
# The candidates of a token take several kilobytes, so a block bounds the memory and stays in the cache.
BLOCK_TOKENS = 1024
DENSITY_TOKENS = 20
"""A density is the expected number of other errors in this many tokens."""


class NgramScores:
    """The logits of the replacements in some sentences."""

    def __init__(
        self,
        tokens: EncodedTexts,
        context: Context,
        token_indices: Indices,
        target_ids: Indices,
        logits: NDArray[np.float64],
    ) -> None:
        self._context = context
        order = np.lexsort((-logits, token_indices))
        order = order[logits[order] > MIN_LOGIT]
        self._token_indices, self._target_ids = token_indices[order], target_ids[order]
        self._tokens, self._logits = tokens, logits[order]
        best = np.flatnonzero(np.diff(self._token_indices, prepend=-1))
        self.best_logits, best_ids = np.full(len(tokens.ids), MIN_LOGIT), np.full(len(tokens.ids), -1)
        self.best_logits[self._token_indices[best]] = self._logits[best]
        best_ids[self._token_indices[best]] = self._target_ids[best]
        self._probabilities = 1 / (1 + np.exp(-self.best_logits))
        self.proposed_ids = np.where(self.best_logits >= MIN_PROPOSAL_LOGIT, best_ids, -1)
        """Each token's best replacement, or -1 if it has no plausible one."""

    def find_rare_tokens(self) -> NDArray[np.bool_]:
        """Return a [tokens] mask of the Han tokens that are rare beside both neighbours."""
        columns, bigram_levels = self._context.columns, self._context.levels[1]
        return (columns > 0) & (bigram_levels[columns - 1] + bigram_levels[columns] <= MAX_RARE_LEVEL_SUM)

    def get_features(self, sentence_index: int, start: int, target_id: int) -> dict[str, float]:
        """Return the reranker's features for replacing the character at `start` with `target_id`."""
        first, last = self._tokens.bounds[sentence_index : sentence_index + 2].tolist()
        token = first + int(self._tokens.starts[first:last].searchsorted(start))
        rows = slice(*self._token_indices.searchsorted([token, token + 1]))
        logits = dict(zip(self._target_ids[rows].tolist(), self._logits[rows].tolist(), strict=True))
        logit = logits.pop(target_id, MIN_LOGIT)
        before = self.best_logits[max(first, token - RIVAL_DISTANCE) : token].tolist()
        after = self.best_logits[token + 1 : min(last, token + 1 + RIVAL_DISTANCE)].tolist()
        others = self._probabilities[first:last].sum() - self._probabilities[token]
        return {
            "ngram_logit": logit,
            "ngram_absent": logit == MIN_LOGIT,
            # One error disturbs the n-grams of its neighbours, whose replacements then compete with its own.
            "ngram_rival": min(3, max(0, max([logit, *logits.values()]) - logit)),
            "ngram_neighbour": min(3, max(-3, max([MIN_LOGIT, *before, *after]) - logit)),
            # Text that is unlike the corpus has many plausible replacements, most of them false positives.
            "ngram_density": DENSITY_TOKENS * float(others) / (last - first),
        }


class NgramScorer:
    def __init__(
        self, files: Mapping[str, Path], tokenizer: Tokenizer, confusions: Confusions, uses_encoder: bool
    ) -> None:
        """`files` has the paths of TABLE_FILE, which is memory-mapped, and of NETWORKS_FILE."""
        try:
            table = np.asarray(np.load(files[TABLE_FILE], "r")).reshape(-1, BUCKET_SIZE)
            tensors = safetensors.numpy.load_file(files[NETWORKS_FILE])
        except (KeyError, OSError, ValueError, EOFError, safetensors.SafetensorError):
            raise UserError(
                f"The corrector's {TABLE_FILE} or {NETWORKS_FILE} is missing or damaged. "
                "Fetch or export it again."
            ) from None
        self.extractor = NgramFeatureExtractor(table, tokenizer, confusions)
        self.network = Network(tensors, "counts")
        self.reranker_network = Network(tensors, "reranker" if uses_encoder else "baseline")
        """It combines these scores with a candidate's other features."""

    def score_tokens(self, tokens: EncodedTexts) -> NgramScores:
        """Return the logit that each plausible replacement in `tokens` is a correction."""
        context, blocks = self.extractor.build_context(tokens), []
        for start in range(0, max(1, len(tokens.ids)), BLOCK_TOKENS):
            block = slice(start, start + BLOCK_TOKENS)
            block_context = context._replace(columns=context.columns[block])
            replacements = self.extractor.propose_replacements(tokens.ids[block], block_context)
            logits = self.network.compute_logits(self.extractor.extract_features(block_context, replacements))
            blocks.append((replacements.token_indices + start, replacements.target_ids, logits))
        return NgramScores(tokens, context, *map(np.concatenate, zip(*blocks, strict=True)))
