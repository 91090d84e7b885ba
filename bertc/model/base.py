"""The encoder interface for tasks, training and inference, shared by native and transformers models."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Linear = Callable[[Tensor], Tensor]


class BaseEncoder(nn.Module):
    """Maps [rows, length] `ids` and `positions` to [rows, length, width] hidden states.

    A row packs several documents, without [CLS] or [SEP] around them. Positions restart from 0 in each
    document, and its hidden states are independent of the other documents. If `positions` is None, each row
    is one document.
    """

    static_shapes: ClassVar[bool]
    """Whether all shapes depend only on the input shape, as compilation and CUDA graphs require."""
    width: int
    vocabulary: int
    max_length: int
    """The maximum length of a document, in tokens."""
    embedding: nn.Parameter
    blocks: nn.ModuleList
    activation_dtype: torch.dtype = torch.float32
    is_packing_invariant = False
    """Whether documents packed into a single row get bit-identical hidden states to unpacked ones."""

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the masked-LM head's [..., vocabulary] logits for [..., width] `hidden_states`."""
        raise NotImplementedError

    def get_embedding_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the embeddings and their normalization layer."""
        raise NotImplementedError

    def copy_for_inference(self, device: torch.device, dtype: torch.dtype) -> "BaseEncoder":
        """Return an inference-only copy on `device` in `dtype`. The original remains trainable."""
        raise NotImplementedError

    def build_inference_head(
        self, device: torch.device, dtype: torch.dtype, token_ids: NDArray[np.int64] | None = None
    ) -> Linear:
        """Return an inference-only masked-LM head in `dtype`, restricted to `token_ids` if given."""
        raise NotImplementedError
