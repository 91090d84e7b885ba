"""Attention within documents that are packed into rows.

`positions` fully describes the layout: it restarts from 0 at each document and at each row.
"""

from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# Excluding the math kernel makes an input that no fused kernel supports an error instead of a slow run.
# The selection is process-wide, so inference threads do not change it.
FUSED_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

LengthGroups = list[tuple[int, int]]
"""(document count, document length) for each group of consecutive equal-length documents in a row."""


def compute_document_bounds(positions: Tensor) -> Tensor:
    """Return the start offset of each document in the flattened [rows, length] `positions`.

    The result is padded with the end offset to a power of two, to limit the number of distinct shapes.
    """
    starts = (positions.flatten() == 0).nonzero().flatten().int()
    padded_size = 1 << len(starts).bit_length()
    return functional.pad(starts, (0, padded_size - len(starts)), value=positions.numel())


def build_attention_scope(positions: Tensor, bounds: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the tensor that restricts attention to each document of the [rows, length] `positions`.

    That is the document bounds for the flash kernel, or else an additive [rows, 1, length, length] mask.
    """
    if positions.is_cuda and dtype == torch.bfloat16:
        bounds = compute_document_bounds(positions) if bounds is None else bounds
        torch._dynamo.maybe_mark_dynamic(bounds, 0)
        return bounds
    document_indices = (positions == 0).cumsum(1)
    is_cross_document = document_indices[:, None, :, None] != document_indices[:, None, None, :]
    return torch.zeros_like(is_cross_document, dtype=dtype).masked_fill(is_cross_document, -torch.inf)


def group_equal_lengths(positions: Tensor) -> LengthGroups:
    """Return the groups of consecutive equal-length documents in the [1, length] `positions`."""
    starts = (positions[0] == 0).nonzero().flatten().tolist()
    lengths = (end - start for start, end in pairwise([*starts, positions.shape[1]]))
    return [(len(list(group)), length) for length, group in groupby(lengths)]


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, scope: Tensor | LengthGroups | None
) -> Tensor:
    """Return the [rows, length, heads * channels] attention output within `scope`.

    `query`, `key` and `value` are [rows, length, heads, channels].
    """
    row_count, length = query.shape[:2]
    if isinstance(scope, list):
        # Each document's reductions then have the same shape and rounding as without packing.
        parts = (part[0].split([count * size for count, size in scope]) for part in (query, key, value))
        group_outputs = [
            compute_attention(
                q.unflatten(0, group_shape), k.unflatten(0, group_shape), v.unflatten(0, group_shape), None
            ).flatten(0, 1)
            for group_shape, q, k, v in zip(scope, *parts, strict=True)
        ]
        return torch.cat(group_outputs)[None]
    if scope is not None and scope.ndim == 1:
        # Imported lazily: it imports the compiler, which would double the startup time on a CPU.
        from torch.nn.attention.varlen import varlen_attn

        query, key, value = (part.flatten(0, 1) for part in (query, key, value))
        output = varlen_attn(query, key, value, scope, scope, length, length)
        assert isinstance(output, Tensor)
        return output.reshape(row_count, length, -1)
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    if not torch.is_grad_enabled():
        output = functional.scaled_dot_product_attention(query, key, value, scope)
    elif query.is_cuda:
        with sdpa_kernel(FUSED_KERNELS):
            output = functional.scaled_dot_product_attention(query, key, value, scope)
    else:
        # The backward pass of the fused CPU kernel takes five times as long as this implementation's.
        scores = (query @ key.mT).float() * query.shape[-1] ** -0.5 + (0 if scope is None else scope)
        output = scores.softmax(-1).to(value.dtype) @ value
    return output.transpose(1, 2).reshape(row_count, length, -1)
