"""Tiny transformers models with random weights, saved in the Hugging Face Hub layout."""

import string
from pathlib import Path

import torch
from safetensors.torch import load_file

DATA = Path(__file__).parents[1] / "data"


def save_tiny_bert(directory, model_type="bert", **config):
    """Save a model in `directory`, and return its path.

    The vocabulary has the Han characters of tests/data and lower-case tokens, but no curly quotes or
    upper-case letters.
    """
    from transformers import AutoConfig, AutoModelForMaskedLM, BertTokenizer

    text = "".join(path.read_text("utf-8") for path in sorted(DATA.glob("*.t[xs][tv]")))
    alphanumerics = string.ascii_lowercase + string.digits
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"，。！？、：；,.!?",
        *alphanumerics,
        "hello",
        "##ing",
    ]
    tokens += [f"##{letter}" for letter in alphanumerics] + sorted(
        {c for c in text if "\u4e00" <= c <= "\u9fff"}
    )
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    sizes |= {"vocab_size": len(tokens), "pad_token_id": 0, "max_position_embeddings": 512}
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(model_type, **sizes | config))
    model.save_pretrained(directory)
    BertTokenizer({token: index for index, token in enumerate(tokens)}, do_lower_case=False).save_pretrained(
        directory
    )
    return Path(directory)


def convert_weights_to_pickle(directory, extra=(), zipped=False):
    """Replace model.safetensors with pytorch_model.bin, by default in the format before torch 1.6."""
    state = {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}
    torch.save(state | dict(extra), directory / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (directory / "model.safetensors").unlink()
    return directory
