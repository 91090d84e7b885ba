"""Weights prepared for inference: cast once, and prepacked in the layout of the CPU kernels."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class InferenceLinear(nn.Module):
    """An inference-only linear layer with a copy of `weight` and `bias` in `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix, self.dtype = prepare_inference_weight(weight, device, dtype), dtype
        self.bias_vector = None if bias is None else bias.detach().to(device, dtype, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        return apply_inference_linear(x.to(self.dtype), self.matrix, self.bias_vector)


def prepare_inference_weight(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a copy of `weight` for `apply_inference_linear`, prepacked for oneDNN where supported."""
    if device.type == "cpu" and _has_onednn(dtype):
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(device, dtype).contiguous(), 256)
    return weight.detach().to(device, dtype, copy=True)


def apply_inference_linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ matrix.T + bias` for [..., in_features] `x`, as [..., out_features].

    With a prepacked `matrix`, the summation order for a row is independent of the number of rows.
    """
    if not x.is_cpu:
        return functional.linear(x, matrix, bias)
    # Pad the rows: oneDNN caches a kernel per row count, and single-row kernels round differently.
    rows = x.flatten(0, -2)
    row_count = len(rows)
    if padding_count := -row_count % (8 if row_count <= 64 else 32):
        rows = functional.pad(rows, (0, 0, 0, padding_count))
    if matrix.is_mkldnn:
        output = torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")
    else:
        output = functional.linear(rows, matrix, bias)
    return output[:row_count].view(*x.shape[:-1], len(matrix))


def _has_onednn(dtype: torch.dtype) -> bool:
    """Return whether torch's private operators for prepacked weights exist, and support `dtype` here."""
    ones = torch.ones(8, 8, dtype=dtype)
    try:
        matrix = torch.ops.mkldnn._reorder_linear_weight(ones, 256)
        torch.ops.mkldnn._linear_pointwise(ones, matrix, None, "none", [], "")
    except (AttributeError, RuntimeError):
        return False
    return True
