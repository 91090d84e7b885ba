"""Mixing a task's training sources according to their `share` settings."""

from collections.abc import Callable, Sequence
from itertools import chain, cycle, islice

from bertc.corpus.tokens import compute_sampling_weights
from bertc.errors import UserError
from bertc.settings import Source

MAX_EPOCH_EXPANSION = 100
"""The maximum ratio of an epoch's size to the training data's size. An epoch is held in memory."""


def mix_sources[Example](
    sources: Sequence[Source],
    examples_by_source: Sequence[Sequence[Example]],
    get_size: Callable[[Example], int] = lambda _: 1,
) -> list[Example]:
    """Return one epoch, in which each source's examples are repeated until it has its `share` of the size."""
    shares = [source.share for source, examples in zip(sources, examples_by_source, strict=True) if examples]
    groups = list(filter(None, examples_by_source))
    if not any(shares):
        return list(chain.from_iterable(groups))
    sizes = [sum(map(get_size, examples)) for examples in groups]
    weights = [
        share / size for share, size in zip(compute_sampling_weights(shares, sizes), sizes, strict=True)
    ]
    if (expansion := 1 / min(weights) / sum(sizes)) > MAX_EPOCH_EXPANSION:
        raise UserError(
            f"The `share` values in `train` make an epoch {expansion:,.0f} times the size of the data, and "
            f"the limit is {MAX_EPOCH_EXPANSION}. Increase the largest source's `share` or limit `lines`."
        )
    return repeat_examples(groups, weights)


def repeat_examples[Example](groups: Sequence[Sequence[Example]], weights: Sequence[float]) -> list[Example]:
    """Repeat each group in proportion to its weight. The group with the lowest weight occurs once."""
    return [
        example
        for examples, weight in zip(groups, weights, strict=True)
        for example in islice(cycle(examples), round(len(examples) * weight / min(weights)))
    ]
