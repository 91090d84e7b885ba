"""Synthetic spelling errors: phonetic, visual, input method homophones, and errors observed in real pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bertc.corpus.tokens import TokenSource
from bertc.pretraining.rows import CorpusRowSampler, count_source_tokens
from bertc.pretraining.similarity import (
    compute_shape_similarity,
    compute_sound_similarity,
    list_fuzzy_pinyin,
    read_strokes,
)
from bertc.settings import Errors
from bertc.text.tokenizer import Tokenizer

Ids = NDArray[np.int64]

# The exponents and the boost were fitted to the errors in the SIGHAN and CSCD-NS development pairs.
# Errors favour frequent characters, but sublinearly in their frequency.
FREQUENCY_EXPONENT = 0.85
# Characters that share a sound and a component, such as 请 and 情, are confused most often.
SOUND_AND_SHAPE_BOOST = 15
# A character with more frequent confusable characters, such as 地 with 的, is misspelt more often.
CONFUSABILITY_EXPONENT = 0.35
MAX_CONFUSABILITY = 100
MIN_CONFUSION_PROBABILITY = 1e-3
# The probability assumed for a confusion that occurs only in a whole-word substitution.
WORD_SUBSTITUTION_PROBABILITY = 3e-4
WORD_SAMPLE_TOKENS = 4_000_000
MIN_WORD_COUNT = 2
# A character's observed error rate is smoothed with this many correct occurrences.
SMOOTHING_COUNT = 20
# Pairs of a correct character and its common misspelling, by weight. The list is model-written.
COMMON_CONFUSIONS = {
    1.0: "得的 再在 哪那 账帐 坐座",
    0.5: "地的 做作 像象 须需 既即 幅副 己已 已己 辨辩 候后 吗嘛 啊阿 嘛吗 戴带 练炼 绝决 径经 唯惟",
    0.1: "作做 那哪 象像 需须 即既 副幅 座坐 辩辨 地得 得地 它他 至致 致至 份分 历厉 意义 带戴",
    0.02: "在再 的得 的地",
}


@dataclass(frozen=True)
class Confusions:
    """Weighted substitutions of a correct item by an incorrect one. Items are ids or encoded id pairs."""

    correct: Ids
    incorrect: Ids
    weight: NDArray[np.floating]

    def scale_to_rate(self, error_rate: float, id_counts: NDArray) -> "Confusions":
        """Return a copy whose expected error rate is `error_rate` on text with these `id_counts`."""
        expected = (self.weight * id_counts[self.correct]).sum() / max(id_counts.sum(), 1)
        return Confusions(
            self.correct, self.incorrect, self.weight * (error_rate / expected if expected else 0)
        )


class ConfusionSampler:
    """Samples an incorrect item for a correct one, from the union of several confusion sets."""

    def __init__(self, confusion_sets: Sequence[Confusions]) -> None:
        correct, incorrect, weight = (
            np.concatenate(part) for part in zip(*(vars(k).values() for k in confusion_sets), strict=True)
        )
        order = np.flatnonzero(weight)[np.argsort(correct[weight > 0], kind="stable")]
        self.correct, self.incorrect = correct[order], incorrect[order]
        self.cumulative_weights = np.concatenate([[0], np.cumsum(weight[order])])

    def get_weight_range(self, items: Ids) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each item's offset in the cumulative weights, and the total weight of its confusions."""
        start, end = (
            self.cumulative_weights[self.correct.searchsorted(items, side)] for side in ("left", "right")
        )
        return start, end - start

    def sample_errors(self, items: Ids, rng: np.random.Generator) -> Ids:
        """Return a sampled incorrect item for each of `items`."""
        start, weight = self.get_weight_range(items)
        return self.incorrect[
            self.cumulative_weights.searchsorted(start + weight * rng.uniform(0.001, 0.999, len(items))) - 1
        ]


class Misspeller:
    """Adds spelling errors to token ids. It only replaces Han characters with other Han characters."""

    def __init__(
        self,
        errors: Errors,
        tokenizer: Tokenizer,
        id_counts: NDArray[np.int64],
        sources: Sequence[TokenSource],
        observed: Confusions | None = None,
        observed_fraction: float = 0.0,
    ) -> None:
        self.vocabulary_size, han_ids = tokenizer.size, np.asarray(tokenizer.han_ids, np.int64)
        self.is_han = np.isin(np.arange(self.vocabulary_size), han_ids)
        characters, han_counts = [tokenizer.id_to_token[id_] for id_ in han_ids], id_counts * self.is_han
        prior = (id_counts[han_ids] + 1.0).astype(np.float32) ** FREQUENCY_EXPONENT
        sound_similarity = compute_sound_similarity(characters, errors.all_readings)
        shape_similarity = compute_shape_similarity(
            characters, read_strokes(errors.strokes) if errors.strokes else {}
        )
        sound_similarity *= 1 + SOUND_AND_SHAPE_BOOST * shape_similarity
        observed_fraction = observed_fraction if observed is not None and len(observed.correct) else 0.0
        weight_scale = (1 - observed_fraction) / (
            errors.sound + errors.shape + errors.word + (errors.usual or 0)
        )
        confusion_sets = [
            _build_similarity_confusions(sound_similarity, prior, han_ids).scale_to_rate(
                weight_scale * errors.sound, han_counts
            ),
            _build_similarity_confusions(shape_similarity, np.sqrt(prior), han_ids).scale_to_rate(
                weight_scale * errors.shape, han_counts
            ),
            _build_common_confusions(tokenizer).scale_to_rate(weight_scale * (errors.usual or 0), han_counts),
            *([observed.scale_to_rate(observed_fraction, han_counts)] if observed is not None else []),
        ]
        self.character_sampler = ConfusionSampler(confusion_sets)
        self.error_propensity = self.character_sampler.get_weight_range(np.arange(self.vocabulary_size))[1]
        syllable_ids = np.full(self.vocabulary_size, -1)
        syllable_ids[han_ids] = np.unique(list_fuzzy_pinyin(characters), return_inverse=True)[1]
        self.word_sampler, self.word_error_propensity = self._build_homophone_sampler(
            sources, syllable_ids, weight_scale * errors.word
        )

    def list_confusions(self) -> NDArray[np.int32]:
        """Return the sorted [pairs, 2] (incorrect id, correct id) pairs that `misspell` can generate."""
        words = self.word_sampler.incorrect, self.word_sampler.correct
        incorrect = np.concatenate(
            [self.character_sampler.incorrect, *np.divmod(words[0], self.vocabulary_size)]
        )
        correct = np.concatenate([self.character_sampler.correct, *np.divmod(words[1], self.vocabulary_size)])
        pairs = np.unique((incorrect * self.vocabulary_size + correct)[incorrect != correct])
        return np.stack(np.divmod(pairs, self.vocabulary_size), 1).astype(np.int32)

    def compute_probabilities(self, confusions: NDArray[np.int32]) -> NDArray[np.floating]:
        """Return the [pairs] probabilities of the sorted [pairs, 2] `confusions`, at an error rate of 1."""
        pairs = confusions[:, 0].astype(np.int64) * self.vocabulary_size + confusions[:, 1]
        generated_pairs = (
            self.character_sampler.incorrect * self.vocabulary_size + self.character_sampler.correct
        )
        is_requested = np.isin(generated_pairs, pairs)
        probabilities = np.diff(self.character_sampler.cumulative_weights)
        return (
            np.bincount(
                pairs.searchsorted(generated_pairs[is_requested]), probabilities[is_requested], len(pairs)
            )
            + WORD_SUBSTITUTION_PROBABILITY
        )

    def misspell(
        self,
        ids: Ids,
        continues_word: NDArray[np.bool_],
        error_rate: float | NDArray,
        rng: np.random.Generator,
    ) -> Ids:
        """Return a copy of [rows, length] `ids` with about `error_rate` of the Han characters replaced."""
        noisy_ids = ids.copy()
        is_misspelt = rng.random(ids.shape, np.float32) < error_rate * self.error_propensity[ids]
        noisy_ids[is_misspelt] = self.character_sampler.sample_errors(ids[is_misspelt], rng)
        is_selected = rng.random(ids.shape, np.float32) < error_rate * self.word_error_propensity
        row, column = np.nonzero((is_selected & continues_word)[:, 1:])
        words = ids[row, column] * self.vocabulary_size + ids[row, column + 1]
        has_homophone = self.word_sampler.get_weight_range(words)[1] > 0
        row, column = row[has_homophone], column[has_homophone]
        noisy_ids[row, column], noisy_ids[row, column + 1] = np.divmod(
            self.word_sampler.sample_errors(words[has_homophone], rng), self.vocabulary_size
        )
        return noisy_ids

    def _build_homophone_sampler(
        self, sources: Sequence[TokenSource], syllable_ids: Ids, error_fraction: float
    ) -> tuple[ConfusionSampler, float]:
        """Return a sampler over the corpus's two-character homophones, and a word's relative error rate."""
        token_count = min(WORD_SAMPLE_TOKENS, count_source_tokens(sources))
        sample = CorpusRowSampler(sources, 1024, seed=0).sample_rows(0, -(-token_count // 1024))
        ids, continues = sample.ids.ravel(), sample.continues_word.ravel()
        is_han_pair = self.is_han[ids[:-2]] & self.is_han[ids[1:-1]] & continues[1:-1]
        is_whole_word = is_han_pair & ~continues[:-2] & ~continues[2:]
        words, word_counts = np.unique(
            ids[:-2][is_whole_word] * self.vocabulary_size + ids[1:-1][is_whole_word], return_counts=True
        )
        words, word_counts = words[word_counts >= MIN_WORD_COUNT], word_counts[word_counts >= MIN_WORD_COUNT]
        pinyin_keys = (
            syllable_ids[words // self.vocabulary_size] * self.vocabulary_size
            + syllable_ids[words % self.vocabulary_size]
        )
        order = np.argsort(pinyin_keys, kind="stable")
        groups = [
            group
            for group in np.split(order, np.flatnonzero(np.diff(pinyin_keys[order])) + 1)
            if len(group) > 1
        ]
        swaps = [(one, other) for group in groups for one in group for other in group if one != other]
        correct, incorrect = np.array(swaps, np.int64).reshape(-1, 2).T
        sampler = ConfusionSampler(
            [Confusions(words[correct], words[incorrect], word_counts[incorrect] ** FREQUENCY_EXPONENT)]
        )
        substitutable_count = word_counts[np.unique(correct)].sum()
        if not substitutable_count:
            return sampler, 0.0
        # A word substitution changes 1.5 characters on average.
        return sampler, error_fraction * self.is_han[ids].sum() / (1.5 * substitutable_count)


def count_observed_confusions(source_ids: Ids, target_ids: Ids, vocabulary_size: int) -> Confusions:
    """Return the confusions in aligned source and target ids, weighted by their smoothed error rates."""
    is_error = source_ids != target_ids
    pairs, pair_counts = np.unique(
        target_ids[is_error] * vocabulary_size + source_ids[is_error], return_counts=True
    )
    correct, incorrect = np.divmod(pairs, vocabulary_size)
    return Confusions(
        correct,
        incorrect,
        pair_counts / (np.bincount(target_ids, minlength=vocabulary_size)[correct] + SMOOTHING_COUNT),
    )


def _build_common_confusions(tokenizer: Tokenizer) -> Confusions:
    ids = {tokenizer.id_to_token[id_]: id_ for id_ in tokenizer.han_ids}
    entries = [
        (ids[correct], ids[incorrect], weight)
        for weight, pairs in COMMON_CONFUSIONS.items()
        for correct, incorrect in map(tuple, pairs.split())
        if correct in ids and incorrect in ids
    ]
    correct, incorrect, weight = np.array(entries).reshape(-1, 3).T
    return Confusions(correct.astype(np.int64), incorrect.astype(np.int64), weight)


def _build_similarity_confusions(
    similarity: NDArray[np.float32], prior: NDArray[np.float32], han_ids: Ids
) -> Confusions:
    np.fill_diagonal(similarity, 0)
    correct, incorrect = np.nonzero(similarity)
    weight = (similarity[correct, incorrect] * prior[incorrect]).astype(np.float64)
    total_weight = np.bincount(correct, weight)[correct]
    probability = weight / total_weight
    error_propensity = np.minimum(total_weight / prior[correct], MAX_CONFUSABILITY) ** CONFUSABILITY_EXPONENT
    is_kept = probability >= MIN_CONFUSION_PROBABILITY
    return Confusions(
        han_ids[correct[is_kept]], han_ids[incorrect[is_kept]], (probability * error_propensity)[is_kept]
    )
