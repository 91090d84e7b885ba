"""Inference operations whose numpy and torch APIs differ. Importing this module does not import torch.

An ONNX model returns numpy arrays. Other models return tensors on their device.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any
"""A numpy array or a tensor."""
Layer = Callable[[Array], Array]


def to_numpy(x: Array) -> NDArray:
    """Return `x` as a numpy array in host memory."""
    return x if isinstance(x, np.ndarray) else x.detach().cpu().numpy()


def gelu(x: Array) -> Array:
    """Return the exact GELU of `x`, elementwise."""
    if isinstance(x, np.ndarray):
        return x / 2 * (1 + np.vectorize(math.erf, [x.dtype])(x / math.sqrt(2)))
    from torch.nn import functional

    return functional.gelu(x)


def log_softmax(x: Array) -> Array:
    """Return the log-softmax of each row of the [rows, columns] array `x`."""
    if not isinstance(x, np.ndarray):
        return x.log_softmax(1)
    x = x - x.max(1, keepdims=True)
    x -= np.log(np.exp(x).sum(1, keepdims=True))
    return x


def select_top_k(x: Array, count: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return the [rows, count] largest values of each row, in descending order, and their column indices.

    `x` is [rows, columns], and may be overwritten.
    """
    if not isinstance(x, np.ndarray):
        largest = x.topk(count)
        return to_numpy(largest.values), to_numpy(largest.indices)
    # For a small `count` and thousands of columns, repeated argmax is ten times as fast as a partition.
    rows = np.arange(len(x))
    values, columns = np.empty((count, len(x)), np.float32), np.empty((count, len(x)), np.int64)
    for rank in range(count):
        columns[rank] = x.argmax(1)
        values[rank], x[rows, columns[rank]] = x[rows, columns[rank]], -np.inf
    return values.T, columns.T
