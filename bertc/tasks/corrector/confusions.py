"""The edit head's output layout and the confusion table, shared by training and prediction."""

import numpy as np
from numpy.typing import NDArray

from bertc.model.arrays import Array

# Output indices of the head. COPY_BIAS raises the source character's logit. EXTRA and SWAPPED (with the next
# token) share a softmax with the class "unchanged position". BEFORE and AFTER predict a missing character on
# that side. EMPTY predicts that a mask has no target character.
COPY_BIAS, EXTRA, SWAPPED, BEFORE, AFTER, EMPTY = OUTPUTS = range(6)

# Lower than the prior implies, because a masked language model already tends to copy its input.
INITIAL_COPY_BIAS = 7.0
COPY_BIAS_SCALE = 2.0


def compute_copy_bias(head_outputs: Array) -> Array:
    """Return the [tokens] logit bias of each source character, from [tokens, outputs] `head_outputs`."""
    return INITIAL_COPY_BIAS + COPY_BIAS_SCALE * head_outputs[:, COPY_BIAS]


def build_confusion_table(
    vocabulary_size: int, pairs: NDArray[np.integer], prior: NDArray[np.float32] | None, penalty: float
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return two [vocabulary, width] tables: each source id's confusable ids, and their logit biases.

    `pairs` is [count, 2] source and target ids, and `prior` optionally has a logit bias for each pair. A row
    starts with the source id, and is padded with it at a bias of 0.
    """
    pair_biases = np.zeros(len(pairs), np.float32) if prior is None else prior
    keys, first_indices = np.unique(
        pairs[:, 0].astype(np.int64) * vocabulary_size + pairs[:, 1], return_index=True
    )
    source_ids, target_ids = np.divmod(keys, vocabulary_size)
    counts = np.bincount(source_ids, minlength=vocabulary_size)
    columns = np.arange(len(source_ids)) - (counts.cumsum() - counts)[source_ids] + 1
    confusable_ids = np.arange(vocabulary_size, dtype=np.int32)[:, None].repeat(counts.max(initial=0) + 1, 1)
    logit_biases = np.zeros(confusable_ids.shape, np.float32)
    # In a softmax, raising the confusable tokens by `penalty` equals lowering all other tokens by it.
    confusable_ids[source_ids, columns], logit_biases[:, 0] = target_ids, penalty
    logit_biases[source_ids, columns] = (pair_biases[first_indices] + penalty) * (source_ids != target_ids)
    return confusable_ids, logit_biases
