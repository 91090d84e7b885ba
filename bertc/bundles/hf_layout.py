"""The config, head tensors and tokenizer that transformers reads from a bundle. It is not imported here."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import tokenizers
import torch
from tokenizers import Regex, pre_tokenizers, processors
from torch import Tensor

from bertc.bundles import modernbert
from bertc.files import write_json
from bertc.model.base import BaseEncoder
from bertc.model.encoder import Encoder
from bertc.model.hf_encoder import PACKABLE_MODEL_TYPES, HFEncoder
from bertc.settings.training import MAX_POSITIONS
from bertc.text.tokenizer import Tokenizer

HFTask = Literal["MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering"]

REJECTED_MODEL_TYPE = "bertc"
"""An unknown model type makes transformers reject a model instead of computing wrong results."""
ENCODER_MODEL_TYPE = "encoder_model_type"
"""The config key that then holds the actual model type."""
PAIR_KINDS = ("sentence_pairs", "questions")
NORM_OFFSET = 1e4
TANH_SCALE = 2**-10


class Layout(NamedTuple):
    task: HFTask | None
    """The suffix of the `AutoModelFor` class that runs the model. None if transformers must reject it."""
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    """`config` and `tensors` override those of the masked language model."""


def build_layout(kind: str, encoder: BaseEncoder, head: dict[str, Tensor], info: dict[str, Any]) -> Layout:
    """Return the layout in which transformers runs a bundle's own head."""
    is_native = isinstance(encoder, Encoder)
    if isinstance(encoder, Encoder) and encoder.shape.positions == "sinusoidal":
        return Layout(None, {}, {})
    if kind in ("backbone", "corrector") or (kind == "cloze" and "blank" not in head):
        return Layout("MaskedLM", {}, {})
    model_type = encoder.model.config.model_type if isinstance(encoder, HFEncoder) else "modernbert"
    architecture = "ModernBert" if is_native else type(encoder.model).__name__.partition("For")[0]

    def make_layout(task: HFTask, labels: list[str], tensors: dict[str, Tensor], **config: Any) -> Layout:
        config |= {"architectures": [f"{architecture}For{task}"], "id2label": dict(enumerate(labels))}
        return Layout(task, config | {"label2id": {name: labels.index(name) for name in labels}}, tensors)

    if kind in ("classification", "sentence_pairs") and len(info["labels"]) + 2 <= encoder.width:
        weight, bias = head["labels.weight"].detach(), head["labels.bias"].detach()
        if isinstance(encoder, Encoder):
            tensors = _build_pooled_head(encoder, weight, bias)
            return make_layout("SequenceClassification", info["labels"], tensors, classifier_bias=True)
        if info.get("pools_cls"):  # transformers' other architectures can't pool by the mean.
            return make_layout("SequenceClassification", info["labels"], _build_bert_head(weight, bias))
    if is_native or model_type in PACKABLE_MODEL_TYPES:
        if kind == "tagger" and "ner.weight" in head:
            # The pipeline only groups B- and I- tags, so the end tag becomes I- and the single tag B-.
            labels = ["O", *(f"{role}-{name}" for name in info["entity_types"] for role in "BIIB")]
            tensors = {f"classifier.{part}": head[f"ner.{part}"] for part in ("weight", "bias")}
            return make_layout("TokenClassification", labels, tensors)
        if kind == "questions":
            layer = "classifier" if is_native else "qa_outputs"
            tensors = {f"{layer}.weight": head["ends.weight"], f"{layer}.bias": torch.zeros(2)}
            return make_layout("QuestionAnswering", ["start", "end"], tensors)
    return Layout(None, {"model_type": REJECTED_MODEL_TYPE, ENCODER_MODEL_TYPE: model_type}, {})


def _build_pooled_head(encoder: Encoder, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Return ModernBERT's dense layer, norm and classifier that equal one [labels, hidden] linear layer.

    The dense layer computes the logits, and two constant channels of ±NORM_OFFSET. Those determine the
    variance, so the norm only scales the logits by a constant and shifts them equally.
    """
    label_count, width = weight.shape
    dense, dense_bias, gain = torch.zeros(width, width), torch.zeros(width), torch.zeros(width)
    dense[:label_count], dense_bias[:label_count] = weight, bias
    dense_bias[-2], dense_bias[-1], gain[:label_count] = NORM_OFFSET, -NORM_OFFSET, NORM_OFFSET
    return {
        modernbert.FINAL_NORM: encoder.get_parameter(modernbert.get_final_norm_name(encoder.shape)),
        modernbert.HEAD_DENSE: dense,
        modernbert.HEAD_BIAS: dense_bias,
        modernbert.HEAD_NORM: gain * (2 / width) ** 0.5,
        "classifier.weight": torch.eye(label_count, width),
        "classifier.bias": torch.zeros(label_count),
    }


def _build_bert_head(weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Return BERT's pooler and classifier that equal one [labels, hidden] linear layer.

    The pooler computes the logits, scaled into the range in which its tanh is the identity.
    """
    selection = torch.eye(*weight.shape)
    return {
        "bert.pooler.dense.weight": TANH_SCALE * selection.T @ weight.cpu(),
        "bert.pooler.dense.bias": torch.zeros(weight.shape[1]),
        "classifier.weight": selection / TANH_SCALE,
        "classifier.bias": bias,
    }


def save_hf_tokenizer(
    kind: str, encoder: BaseEncoder, tokenizer: Tokenizer, window: int | None, task: HFTask | None, path: Path
) -> None:
    """Write tokenizer.json and its config to the directory `path`, to encode text as training did."""
    backend, tokens = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str()), tokenizer.id_to_token
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": window or MAX_POSITIONS,
        "pad_token": tokens[tokenizer.pad_id],
        "mask_token": tokens[tokenizer.mask_id],
    }
    if task or isinstance(encoder, HFEncoder):
        config["sep_token"] = sep = tokens[tokenizer.sep_id]
        special_tokens = [(sep, tokenizer.sep_id)]
    if isinstance(encoder, HFEncoder):
        config["cls_token"] = cls = tokens[tokenizer.cls_id]
        config["model_max_length"] = min(config["model_max_length"], encoder.max_length) + 2
        config["model_input_names"][1:1] = ["token_type_ids"] * encoder.has_segments
        if kind in PAIR_KINDS:  # RoBERTa's own template has two separators.
            backend.post_processor = processors.TemplateProcessing(
                f"{cls} $A {sep}",
                f"{cls} $A {sep} $B:1 {sep}:1",
                [*special_tokens, (cls, tokenizer.cls_id)],
            )
    elif task:
        backend.post_processor = processors.TemplateProcessing("$A", f"$A {sep} $B", special_tokens)
    if task == "TokenClassification":  # `load_bundle` removes this step again.
        characters = pre_tokenizers.Split(Regex(r"\S"), "removed", invert=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([characters, backend.pre_tokenizer])
    backend.save(str(path / "tokenizer.json"))
    write_json(path / "tokenizer_config.json", config)
