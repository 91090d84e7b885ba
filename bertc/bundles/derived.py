"""Backbones derived from trained models: from a task's bundle, or by removing layers."""

from dataclasses import replace

from torch import nn

from bertc.bundles.bundle import Bundle
from bertc.errors import UserError
from bertc.model.encoder import Encoder
from bertc.model.hf_encoder import HFEncoder
from bertc.text.tokenizer import Tokenizer

_HEAD_INFO_KEYS = ("labels", "pos_tags", "entity_types", "words", "changes_length", "pools_cls")
"""The keys of a task's `info` that describe its head."""


def convert_to_backbone(model: Bundle) -> Bundle:
    """Return `model` as a backbone. The head is kept, to initialise a task of the same kind.

    Its encoder is modified in place.
    """
    if model.kind == "backbone":
        return model
    head_info = {"kind": model.kind} | {
        name: model.info[name] for name in _HEAD_INFO_KEYS if name in model.info
    }
    if isinstance(model.encoder, HFEncoder):
        model.encoder.repeats_cls = False
    # Only a tagger needs character-level tokenization, and a new tagger enables that itself.
    tokenizer = Tokenizer(model.tokenizer.backend) if model.kind == "tagger" else model.tokenizer
    info = {"window": model.info["window"], "head_of": head_info}
    return replace(model, kind="backbone", tokenizer=tokenizer, info=info, terms={}, attachments={})


def select_block_indices(layers: int | list[int], block_count: int) -> list[int]:
    """Return the indices of the blocks to keep.

    An integer selects that many evenly spaced blocks, including the first and the last, which feeds the
    heads.
    """
    if isinstance(layers, list):
        return layers
    return [round(step * (block_count - 1) / max(layers - 1, 1)) for step in range(layers)]


def prune_layers(backbone: Bundle, layers: int | list[int], setting: str) -> Bundle:
    """Return `backbone` with only `layers`. Its encoder is modified in place.

    `setting` is the name of `layers` in error messages.
    """
    encoder = backbone.encoder
    block_count = (
        encoder.model.config.num_hidden_layers if isinstance(encoder, HFEncoder) else len(encoder.blocks)
    )
    if (layers[-1] + 1 if isinstance(layers, list) else layers) > block_count:
        raise UserError(f"{setting} is {layers}, and the backbone has {block_count} blocks, counted from 0.")
    kept_indices = select_block_indices(layers, block_count)
    if isinstance(encoder, HFEncoder):
        config = encoder.model.config
        # Per-layer config lists, such as ModernBERT's attention types.
        for name, value in list(vars(config).items()):
            if isinstance(value, list) and len(value) == block_count and name != "architectures":
                setattr(config, name, [value[index] for index in kept_indices])
        config.num_hidden_layers = len(kept_indices)
    else:
        assert isinstance(encoder, Encoder)
        encoder.shape = replace(encoder.shape, layers=len(kept_indices))
        # A block ends with the next block's input norm, or with the final norm.
        norms = [
            encoder.blocks[next_index - 1].output_norm for next_index in [*kept_indices[1:], block_count]
        ]
        for index, norm in zip(kept_indices, norms, strict=True):
            encoder.blocks[index].output_norm = norm
    _retain_blocks(encoder.blocks, kept_indices)
    # The training metrics no longer apply to the pruned encoder.
    return replace(
        backbone, info={name: value for name, value in backbone.info.items() if name != "training"}
    )


def _retain_blocks(blocks: nn.ModuleList, kept_indices: list[int]) -> None:
    for index in sorted(set(range(len(blocks))).difference(kept_indices), reverse=True):
        del blocks[index]
