"""An adapter from a transformers masked language model to the `BaseEncoder` interface.

These models expect [CLS] and [SEP] around each text. The adapter inserts them and removes them from the
output, so a task gets one hidden state per input token with any backbone.
"""

import copy
import inspect
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from bertc.model.attention import LengthGroups, compute_attention, group_equal_lengths
from bertc.model.base import BaseEncoder, Linear
from bertc.model.inference import InferenceLinear
from bertc.settings.training import MAX_POSITIONS

PACKABLE_MODEL_TYPES = frozenset(
    {"albert", "bert", "distilbert", "electra", "ernie", "roberta", "xlm-roberta"}
)
"""These accept position ids and a 4D attention mask, which packing needs. Others get one row per document."""


class SpecialIds(Protocol):
    """The tokenizer attributes that `HFEncoder` needs."""

    @property
    def pad_id(self) -> int: ...
    @property
    def cls_id(self) -> int: ...
    @property
    def sep_id(self) -> int: ...


class HFEncoder(BaseEncoder):
    static_shapes = False

    def __init__(self, model: Any, tokenizer: SpecialIds) -> None:
        super().__init__()
        config, base_model = model.config, model.base_model
        self.embedding = model.get_input_embeddings().weight
        module_lists = (module for module in base_model.modules() if isinstance(module, nn.ModuleList))
        # ALBERT repeats one shared block.
        self.blocks = next(
            (module for module in module_lists if len(module) == config.num_hidden_layers), nn.ModuleList()
        )
        self.model = model.eval()
        self.pad_id, self.cls_id, self.sep_id = tokenizer.pad_id, tokenizer.cls_id, tokenizer.sep_id
        self.repeats_cls = False
        """Whether every token gets the state of its [CLS], so that a mean over tokens pools as BERT does."""
        self.supports_packing = config.model_type in PACKABLE_MODEL_TYPES
        self.has_segments = getattr(config, "type_vocab_size", 1) > 1 and (
            "token_type_ids" in inspect.signature(base_model.forward).parameters
        )
        # RoBERTa-style models number positions from `padding_idx + 1`.
        padding_index = getattr(getattr(base_model, "embeddings", None), "padding_idx", None)
        self.first_position = 0 if padding_index is None else padding_index + 1
        self.width, self.vocabulary = config.hidden_size, len(self.embedding)
        self.max_length = min(MAX_POSITIONS, config.max_position_embeddings - self.first_position - 2)

    def train(self, mode: bool = True) -> "HFEncoder":
        """Set the mode but keep dropout disabled, since checkpoints do not store its random state."""
        self.training = mode
        return self

    def forward(self, ids: Tensor, positions: Tensor | None, bounds: Tensor | None = None) -> Tensor:
        if positions is None:
            with _create_autocast(ids.device, self.activation_dtype):
                return self.encode_unpacked(ids).to(self.activation_dtype)
        hidden_states, slots = self.encode_with_special_tokens(ids, positions)
        if self.repeats_cls:
            slots = slots - positions - 1
        return hidden_states.index_select(0, slots.flatten()).unflatten(0, ids.shape)

    def encode_with_special_tokens(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [tokens, width] hidden states, including those of special tokens, and their indices.

        The indices are [rows, length], one for each element of `ids`. A document's [CLS] directly precedes
        its first token.
        """
        is_start = positions == 0
        document_indices = is_start.flatten().cumsum(0).view_as(ids) - 1
        if self.supports_packing:
            row_indices = torch.arange(len(ids), device=ids.device)[:, None]
            column_indices = torch.arange(ids.shape[1], device=ids.device) + 2 * is_start.cumsum(1) - 1
        else:
            row_indices, column_indices = document_indices, positions + 1
        row_count, length = int(row_indices.max()) + 1, int(column_indices.max()) + 2
        slots, is_end = row_indices * length + column_indices, is_start.roll(-1, 1)
        cls_slots, sep_slots = slots[is_start] - 1, slots[is_end] + 1

        def scatter_values(
            values: Tensor, cls_value: Tensor | int, sep_value: Tensor | int, padding_value: int
        ) -> Tensor:
            grid = values.new_full((row_count * length,), padding_value)
            grid[slots], grid[cls_slots], grid[sep_slots] = values, cls_value, sep_value
            return grid.view(row_count, length)

        inputs: dict[str, Any] = {"input_ids": scatter_values(ids, self.cls_id, self.sep_id, self.pad_id)}
        if self.has_segments:
            is_sep = ids == self.sep_id
            preceding_sep_count = is_sep.cumsum(1) - is_sep.long()
            segments = (preceding_sep_count > preceding_sep_count[is_start][document_indices]).long()
            inputs["token_type_ids"] = scatter_values(segments, 0, (segments | is_sep)[is_end], 0)
        slot_documents = scatter_values(
            document_indices, document_indices[is_start], document_indices[is_end], -1
        )
        if not self.supports_packing:
            inputs["attention_mask"] = (slot_documents >= 0).long()
        elif length > ids.shape[1] + 2:
            inputs["position_ids"] = (
                scatter_values(positions + 1, 0, positions[is_end] + 2, 0) + self.first_position
            )
            if self.is_packing_invariant and row_count == 1:
                inputs["length_groups"] = [
                    (count, size + 2) for count, size in group_equal_lengths(positions)
                ]
            else:
                is_cross_document = slot_documents[:, None, :, None] != slot_documents[:, None, None, :]
                mask = torch.zeros_like(is_cross_document, dtype=self.activation_dtype)
                inputs["attention_mask"] = mask.masked_fill_(is_cross_document, torch.finfo(mask.dtype).min)
        if self.supports_packing and self.training:
            # On a CPU, the backward pass of fused attention is slower than the eager one.
            self.model.config._attn_implementation = "sdpa" if ids.is_cuda else "eager"
        with _create_autocast(ids.device, self.activation_dtype):
            hidden_states = self.model.base_model(**inputs)[0]
        return hidden_states.flatten(0, 1).to(self.activation_dtype), slots

    def encode_unpacked(self, ids: Tensor) -> Tensor:
        """Return [rows, length, width] hidden states for [rows, length] `ids` with one document per row.

        No shape depends on the data, so this method can be exported to ONNX.
        """
        input_ids = functional.pad(functional.pad(ids, (1, 0), value=self.cls_id), (0, 1), value=self.sep_id)
        is_sep = (input_ids == self.sep_id).long()
        segments = {"token_type_ids": (is_sep.cumsum(1) > is_sep).long()} if self.has_segments else {}
        hidden_states = self.model.base_model(input_ids=input_ids, **segments)[0]
        return hidden_states[:, :1].repeat(1, ids.shape[1], 1) if self.repeats_cls else hidden_states[:, 1:-1]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return MaskedLMHead(self.model, self.activation_dtype)(hidden_states)

    def get_embedding_parameters(self) -> list[nn.Parameter]:
        embeddings = getattr(self.model.base_model, "embeddings", None)
        return [self.embedding] if embeddings is None else list(embeddings.parameters())

    def copy_for_inference(self, device: torch.device, dtype: torch.dtype) -> "HFEncoder":
        base_model = self.model.base_model if self.supports_packing else nn.Module()
        inference_encoder = _copy_for_inference(self, base_model, device, dtype)
        inference_encoder.activation_dtype, inference_encoder.training = dtype, False
        if self.supports_packing:
            inference_encoder.model.config._attn_implementation = "sdpa"
        if device.type == "cpu" and self.model.config.model_type == "bert":
            from transformers import AttentionInterface

            AttentionInterface.register("bertc", _forward_attention)
            inference_encoder.model.config._attn_implementation = "bertc"
            inference_encoder.is_packing_invariant = True
        return inference_encoder

    def build_inference_head(
        self, device: torch.device, dtype: torch.dtype, token_ids: NDArray[np.int64] | None = None
    ) -> Linear:
        head = self.extract_head(dtype, token_ids)
        return _copy_for_inference(head, head if self.supports_packing else nn.Module(), device, dtype)

    def extract_head(self, dtype: torch.dtype, token_ids: NDArray[np.int64] | None = None) -> "MaskedLMHead":
        """Return the masked-LM head as a module, restricted to `token_ids` if given."""
        head = MaskedLMHead(self.model, dtype)
        if token_ids is None:
            return head
        # Some of these heads apply more operations after their last linear layer.
        if not self.supports_packing:
            head.token_ids = torch.from_numpy(token_ids)
            return head
        full_decoder = self.model.get_output_embeddings()
        subset_decoder = nn.Linear(full_decoder.in_features, len(token_ids), device="meta")
        subset_decoder.load_state_dict(
            {name: tensor[token_ids] for name, tensor in full_decoder.state_dict().items()}, assign=True
        )
        return copy.deepcopy(head, {id(full_decoder): subset_decoder})


def _forward_attention(
    _: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    length_groups: LengthGroups | None = None,
    **__: Any,
) -> tuple[Tensor, None]:
    """Adapt `compute_attention` to the attention interface of transformers."""
    return compute_attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), length_groups or mask
    ), None


class _IdentityBaseModel(nn.Module):
    """A replacement for the base model that returns `inputs_embeds` as its hidden states."""

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

        return BaseModelOutputWithPoolingAndCrossAttentions(inputs_embeds, inputs_embeds[:, 0])


class MaskedLMHead(nn.Module):
    """Maps [..., width] hidden states to [..., vocabulary] logits.

    Each architecture names its head differently, so this runs the model's `forward` with the base model
    replaced by an identity.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = copy.copy(model), dtype
        self.model._modules = model._modules | {model.base_model_prefix: _IdentityBaseModel()}
        self.token_ids: Tensor | None
        self.register_buffer("token_ids", None)

    def forward(self, hidden_states: Tensor) -> Tensor:
        with _create_autocast(hidden_states.device, self.dtype):
            logits = self.model(
                inputs_embeds=hidden_states.to(self.dtype).reshape(-1, 1, hidden_states.shape[-1])
            )[0]
        logits = logits if self.token_ids is None else logits[..., self.token_ids]
        return logits.view(*hidden_states.shape[:-1], logits.shape[-1])


def _create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # FGM modifies a weight between two forward passes, so a cached cast would be stale.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def _copy_for_inference(module: Any, scope: nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
    """Return a deep copy of `module` with `InferenceLinear` in place of the linear layers in `scope`."""
    replacements = {
        id(layer): InferenceLinear(layer.weight, layer.bias, device, dtype)
        for layer in scope.modules()
        if isinstance(layer, nn.Linear)
    }
    return copy.deepcopy(module, replacements).to(device).requires_grad_(False)
