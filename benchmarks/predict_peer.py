"""The peers of predict.py: transformers on padded batches, untuned and tuned.

As a script, `predict_peer.py corrector|tagger BUNDLE DEVICE FILE` prints one line per line of the file.
"""

import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torchcrf import CRF
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

BATCH_SIZE = 32
TUNED_CHARACTERS = {"cpu": 512, "cuda": 8192}
"""The size of a tuned batch, including padding."""
HAN = re.compile("[\u4e00-\u9fff]")


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def quantize_with_onnxruntime(model: FirstOutput) -> Any:
    """Return `model` after onnxruntime's dynamic quantisation, with as many threads as torch uses."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    example = torch.zeros(2, 8, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    with torch.no_grad():
        program = torch.onnx.export(
            model, example, dynamic_shapes=({0: "rows", 1: "length"},) * 2, verbose=False
        )
    assert program
    graph: onnx.ModelProto = program.model_proto
    del graph.graph.value_info[:]  # The quantiser fails on the exporter's shape annotations.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as scratch:
        quantize_dynamic(graph, Path(scratch, "model.onnx"), per_channel=True)
        session = onnxruntime.InferenceSession(Path(scratch, "model.onnx"), options)
    return lambda ids, mask: torch.from_numpy(
        session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})[0]
    )


class Peer:
    model_class: Any

    def __init__(self, directory: Path, device: str, variant: str = "plain") -> None:
        """`plain` is fp32 in input order. `fp32`, `bf16` and `int8` are tuned, and sort by length."""
        self.info = json.loads((directory / "bertc.json").read_text(encoding="utf-8"))["info"]
        self.tokenizer: Any = AutoTokenizer.from_pretrained(directory)
        dtype = torch.bfloat16 if variant == "bf16" else torch.float32
        model = FirstOutput(self.model_class.from_pretrained(directory, dtype=dtype)).to(device).eval()
        self.model = quantize_with_onnxruntime(model) if variant == "int8" else model
        self.device, self.is_tuned = device, variant != "plain"
        self.sentence = re.compile(f"[^。！？\n]{{0,{self.info['window'] - 1}}}.", re.DOTALL)

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> list[list[Any]]:
        """Return each text's list of sentence results. A sentence longer than the window is split."""
        parts = list(map(self.sentence.findall, texts))
        sentences = [sentence for text_sentences in parts for sentence in text_sentences]
        result_by_index: dict[int, Any] = {}
        for indices in self.make_batches(list(map(len, sentences))):
            result_by_index.update(
                zip(indices, self.predict([sentences[index] for index in indices]), strict=True)
            )
        results = map(result_by_index.get, range(len(sentences)))
        return [[next(results) for _ in text_sentences] for text_sentences in parts]

    def make_batches(self, lengths: list[int]) -> Iterator[list[int]]:
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index] * self.is_tuned)
        first, max_characters = 0, TUNED_CHARACTERS[torch.device(self.device).type]
        while first < len(order):
            size = max(1, max_characters // lengths[order[first]]) if self.is_tuned else BATCH_SIZE
            yield order[first : (first := first + size)]

    def predict(self, sentences: list[str]) -> list[Any]:
        raise NotImplementedError


class PeerCorrector(Peer):
    """Applies the top token where it reaches the threshold, without a penalty for unrelated tokens."""

    model_class = AutoModelForMaskedLM

    def predict(self, sentences: list[str]) -> list[str]:
        inputs = self.tokenizer(sentences, padding=True, return_offsets_mapping=True)
        ids, mask = (
            torch.tensor(inputs[name], device=self.device) for name in ("input_ids", "attention_mask")
        )
        logits = self.model(ids, mask)
        if self.is_tuned:  # A softmax only where the top token differs from the input.
            top = logits.max(-1).indices
            changed = (top != ids) & mask.bool()
            changed[changed.clone()] = logits[changed].float().softmax(-1).amax(-1) >= self.info["threshold"]
        else:
            confidence, top = logits.softmax(-1).max(-1)
            changed = (top != ids) & (confidence >= self.info["threshold"]) & mask.bool()
        outputs = [list(sentence) for sentence in sentences]
        tokens = self.tokenizer.convert_ids_to_tokens(top[changed].tolist())
        for (row, column), token in zip(changed.nonzero().tolist(), tokens, strict=True):
            start, end = inputs["offset_mapping"][row][column]
            if HAN.fullmatch(token) and HAN.fullmatch(sentences[row][start:end]):
                outputs[row][start] = token
        return ["".join(output) for output in outputs]


class PeerTagger(Peer):
    model_class = AutoModel

    def __init__(self, directory: Path, device: str, variant: str = "plain") -> None:
        super().__init__(directory, device, variant)
        self.head = load_file(directory / "head.safetensors", device)
        self.ids = self.tokenizer.get_vocab()
        self.crfs = {}
        for name in ("cws", "ner"):
            start, end, steps = (self.head[f"{name}_crf.{part}"] for part in ("start", "end", "transitions"))
            self.crfs[name] = CRF(len(start), batch_first=True).to(device)
            state = {"start_transitions": start, "end_transitions": end, "transitions": steps}
            self.crfs[name].load_state_dict(state)

    def predict(self, sentences: list[str]) -> list[dict[str, list[Any]]]:
        max_length = max(map(len, sentences))
        rows = [
            [self.ids.get(character, 0) for character in text] + [0] * (max_length - len(text))
            for text in sentences
        ]
        mask = (torch.arange(max_length) < torch.tensor(list(map(len, sentences)))[:, None]).to(self.device)
        ids = torch.tensor(rows, device=self.device)
        hidden = self.model(ids, mask.long()).float()
        cws, pos, ner = (
            torch.nn.functional.linear(hidden, self.head[f"{name}.weight"], self.head[f"{name}.bias"])
            for name in ("cws", "pos", "ner")
        )
        paths = (
            self.crfs["cws"].decode(cws, mask),
            pos.argmax(-1).tolist(),
            self.crfs["ner"].decode(ner, mask),
        )
        return list(map(self._decode_spans, sentences, *paths))

    def _decode_spans(
        self, text: str, cws: list[int], pos: list[int], ner: list[int]
    ) -> dict[str, list[Any]]:
        starts = [offset for offset, tag in enumerate(cws) if offset == 0 or tag in (0, 3)]
        entities, entity_start = [], 0
        for offset, tag in enumerate(ner):
            kind, role = divmod(tag - 1, 4)
            if role in (0, 3):
                entity_start = offset
            if tag and role in (2, 3):
                entities.append((self.info["entity_types"][kind], text[entity_start : offset + 1]))
        return {
            "words": [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)],
            "pos": [self.info["pos_tags"][pos[start]] for start in starts],
            "entities": entities,
        }


PEERS = {"corrector": PeerCorrector, "tagger": PeerTagger}

if __name__ == "__main__":
    kind, model, device, file = sys.argv[1:]
    for parts in PEERS[kind](Path(model), device)(Path(file).read_text(encoding="utf-8").splitlines()):
        print("".join(parts) if kind == "corrector" else json.dumps(parts, ensure_ascii=False))
