"""Batches for pretraining and continued pretraining: corpus rows with the configured noise."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bertc.corpus.tokens import TokenSource, load_token_counts, open_tokens
from bertc.pretraining.misspelling import Misspeller
from bertc.pretraining.noise import Noiser
from bertc.pretraining.rows import CorpusRowSampler, SentencePairSampler, count_source_tokens
from bertc.settings import Settings
from bertc.settings.pretraining import Denoising, Pretrain
from bertc.text.tokenizer import Tokenizer
from bertc.training.objective import Batch, BatchFunction
from bertc.training.optimizers import count_steps_for_tokens

DEFAULT_MAX_NGRAM_LENGTH = 3


def create_corpus_batches(
    settings: Settings, training_config: Denoising, tokenizer: Tokenizer, tokens_directory: Path
) -> tuple[BatchFunction, int]:
    """Return the batch function and the step count for `settings.pretrain` or `settings.further`."""
    sources = open_tokens(tokens_directory, settings.corpus.shares)
    if isinstance(training_config, Pretrain) and training_config.epochs:
        step_count = count_steps_for_epochs(training_config, sources, training_config.epochs)
    else:
        step_count = count_steps_for_tokens(
            training_config, training_config.tokens or 0, training_config.rows
        )
    return create_denoising_batches(
        settings, training_config, tokenizer, sources, load_token_counts(tokens_directory), step_count
    ), step_count


def count_steps_for_epochs(training_config: Denoising, sources: Sequence[TokenSource], epochs: float) -> int:
    """Return the step count for `epochs`. An epoch has every window once, so a smaller stride adds steps."""
    window_count = count_source_tokens(sources) / (training_config.stride or training_config.length)
    return count_steps_for_tokens(
        training_config, round(epochs * window_count * training_config.length), training_config.rows
    )


def create_denoising_batches(
    settings: Settings,
    training_config: Denoising,
    tokenizer: Tokenizer,
    sources: Sequence[TokenSource],
    id_counts: NDArray[np.int64],
    step_count: int,
) -> BatchFunction:
    """Return a function from a step to its batch: rows of `sources` with masks and spelling errors."""
    # With the same seed, continued pretraining on the same corpus would repeat the rows of pretraining.
    seed = settings.seed if isinstance(training_config, Pretrain) else settings.seed + 2
    can_misspell = training_config.error_rate and id_counts[tokenizer.han_ids].any()
    late_mask_rate = (
        training_config.mask_rate
        if training_config.late_mask_rate is None
        else training_config.late_mask_rate
    )
    noiser = Noiser(
        training_config,
        tokenizer,
        Misspeller(settings.errors, tokenizer, id_counts, sources) if can_misspell else None,
        whole_words=training_config.masking == "word",
        max_ngram_length=(training_config.longest_ngram or DEFAULT_MAX_NGRAM_LENGTH)
        if training_config.masking == "ngram"
        else 1,
        max_mask_rate=late_mask_rate,
        candidate_count=training_config.candidates,
    )
    if isinstance(training_config, Pretrain) and training_config.next_sentence:
        row_sampler: CorpusRowSampler | SentencePairSampler = SentencePairSampler(
            sources, tokenizer, training_config.length, seed, stride=training_config.stride
        )
    else:
        sentence_detector = noiser.sentence_detector if training_config.sentence_breaks else None
        row_sampler = CorpusRowSampler(
            sources, training_config.length, seed, sentence_detector, stride=training_config.stride
        )

    def get_batch(step: int) -> Batch:
        mask_rate = (
            late_mask_rate if step >= training_config.late_from * step_count else training_config.mask_rate
        )
        return noiser.build_batch(
            row_sampler.sample_rows(step, training_config.rows),
            np.random.default_rng([seed, step]),
            mask_rate=mask_rate,
        )

    return get_batch
