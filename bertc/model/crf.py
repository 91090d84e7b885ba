"""A linear-chain CRF whose loss takes packed rows, with static shapes.

With the start and end scores added to the emissions, and zero-cost transitions between sentences, a row is a
single chain. Its partition function is then a product of matrices, which a tree reduction computes in
log2(length) rounds.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertc.model.viterbi import ChainParameters

MAX_TREE_TAGS_ON_CPU, MAX_TREE_TAGS_ON_GPU = 16, 64
"""The tree reduction costs tags³ operations per token. With more tags, a sequential scan is faster."""


class CRF(nn.Module):
    def __init__(self, allowed: ChainParameters) -> None:
        """`allowed` holds boolean masks of the valid start tags, end tags and transitions."""
        super().__init__()
        self.start, self.end, self.transitions = (nn.Parameter(torch.zeros(part.shape)) for part in allowed)
        self.barred: Tensor
        self.register_buffer("barred", ~torch.vstack(list(map(torch.as_tensor, allowed))), persistent=False)

    def forward(self, emissions: Tensor, tags: Tensor, positions: Tensor, labelled: Tensor) -> Tensor:
        """Return the [rows] negative log-likelihoods, each summed over the row's `labelled` sentences.

        `emissions` is [rows, length, tags]. The other arguments are [rows, length]. A sentence starts at
        position 0.
        """
        chain = torch.vstack([self.start, self.end, self.transitions]).double()
        chain = chain.masked_fill(self.barred, -torch.inf)
        is_start = (positions == 0) | ~labelled
        is_end = is_start.roll(-1, 1)
        scores = emissions.double() + torch.where(is_start[..., None], chain[0], 0)
        scores = scores + torch.where(is_end[..., None], chain[1], 0)
        # An unlabelled token is treated as a one-token sentence with a single valid tag, so its loss is 0.
        is_gold = tags[..., None] == torch.arange(emissions.shape[-1], device=tags.device)
        scores = torch.where(labelled[..., None], scores, is_gold.double().log())
        # Multiply by one-hot rows: the gradient of indexing would contend on a few atomic additions.
        previous_gold = (is_gold.roll(1, 1) & ~is_start[..., None]).double()
        gold_score = torch.where(is_gold, scores + previous_gold @ self.transitions.double(), 0).sum((1, 2))
        return (_compute_log_partition(scores, chain[2:], is_start) - gold_score).float()


def _compute_log_partition(scores: Tensor, transitions: Tensor, is_start: Tensor) -> Tensor:
    """Return the [rows] log partition functions of [rows, length, tags] `scores`.

    Working in probability space makes each step a matrix product. fp64 covers a range of 700 nats.
    """
    maxima = scores.detach().amax(-1, keepdim=True)
    max_tree_tags = MAX_TREE_TAGS_ON_CPU if scores.is_cpu else MAX_TREE_TAGS_ON_GPU
    reduce_chain = _reduce_by_tree if len(transitions) <= max_tree_tags else _reduce_by_scan
    return reduce_chain((scores - maxima).exp(), transitions.exp(), is_start, maxima.sum((1, 2)))


def _reduce_by_scan(potentials: Tensor, transitions: Tensor, is_start: Tensor, log_scale: Tensor) -> Tensor:
    probabilities, normalizers = potentials.new_ones(len(potentials), len(transitions)), []
    for step_potentials, step_is_start in zip(
        potentials.unbind(1), is_start[..., None].unbind(1), strict=True
    ):
        alpha = torch.where(step_is_start, 1, probabilities @ transitions) * step_potentials
        normalizers.append(alpha.sum(1, keepdim=True))
        probabilities = alpha / normalizers[-1]
    return log_scale + torch.cat(normalizers, 1).log().sum(1)


def _reduce_by_tree(potentials: Tensor, transitions: Tensor, is_start: Tensor, log_scale: Tensor) -> Tensor:
    padding = (1 << (potentials.shape[1] - 1).bit_length()) - potentials.shape[1]
    potentials = functional.pad(potentials, (0, 0, 0, padding), value=1 / potentials.shape[-1])
    is_start = functional.pad(is_start, (0, padding), value=True)
    matrices = torch.where(is_start[..., None, None], 1, transitions) * potentials[..., None, :]
    while matrices.shape[1] > 1:
        left, right = matrices.unflatten(1, (-1, 2)).unbind(2)
        matrices = left @ right
        maxima = matrices.detach().amax((2, 3), keepdim=True)
        matrices, log_scale = matrices * maxima.reciprocal(), log_scale + maxima.log().sum((1, 2, 3))
    return log_scale + matrices[:, 0, 0].sum(-1).log()
