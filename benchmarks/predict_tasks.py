"""Classification, pair classification, question answering and cloze, against transformers' pipelines.

Both sides use the same encoder. `peer` is the pipeline with its defaults. `tuned_peer` is its fastest variant
of fp32 or bf16, unbatched or in length-sorted batches. transformers 5 has no question answering pipeline, so
that peer is a standard loop. Heads are random. It runs offline, with a random BERT-base and generated text,
unless options give real ones.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import generate_text, report_case, save_random_bert

import bertc
from bertc.bundles.bundle import load_bundle
from bertc.kinds import get_task_kinds
from bertc.model.hardware import Hardware
from bertc.readers.labelled import read_rows
from bertc.readers.questions import read_questions
from bertc.settings import Run, Source
from bertc.tasks.cloze.score import mask_one_token
from bertc.tasks.questions.predict import OVERLAP
from bertc.text.windows import split_sentences

KINDS = ["classification", "sentence_pairs", "questions", "cloze"]
MAX_TEXT_LENGTH = 126
"""Both sides then encode a text in one window."""
QUESTION_WINDOW = 384
MAX_ANSWER_LENGTH = 50
TUNED_BATCH_SIZE = 16
ROUNDS = 2

Inputs = Sequence[tuple[str, ...]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"some of {', '.join(KINDS)}")
    parser.add_argument("--model", help="a BERT's directory or hub id")
    parser.add_argument("--labelled", help="a file of labelled texts, for classification and cloze")
    parser.add_argument("--pairs", help="a file of labelled pairs")
    parser.add_argument("--questions", help="a SQuAD file")
    parser.add_argument(
        "--characters", type=int, help="how much to time; by default 5,000, or 500,000 on a GPU"
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    hardware = Hardware.choose(Run())
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or save_random_bert(Path(scratch))
        backbone = load_bundle(model)
        for kind in options.kinds:
            inputs, remaining = [], options.characters or (500_000 if hardware.is_gpu else 5_000)
            for texts in _load_inputs(kind, options):
                if kind == "cloze" and (masked_line := mask_one_token(texts[0], backbone.tokenizer)):
                    texts = (masked_line.text,)
                inputs.append(texts)
                if (remaining := remaining - sum(map(len, texts))) <= 0:
                    break
            compare_predictors(kind, model, _build_predictor(kind, backbone), inputs, hardware)


def compare_predictors(
    kind: str, model: str, ours: Callable[[Inputs], Any], inputs: Inputs, hardware: Hardware
) -> None:
    throughput, peer_throughputs = _measure_throughput(ours, inputs), {}
    for dtype in dict.fromkeys([torch.float32, hardware.dtype]):
        peer = _build_peer(kind, model, hardware.device, dtype)
        for batch_size in (1, TUNED_BATCH_SIZE):
            ordered_inputs = (
                inputs if batch_size == 1 else sorted(inputs, key=lambda texts: sum(map(len, texts)))
            )
            peer_throughputs[f"{str(dtype).removeprefix('torch.')}, batches of {batch_size}"] = (
                _measure_throughput(partial(peer, batch_size), ordered_inputs)
            )
    tuned = max(peer_throughputs, key=peer_throughputs.__getitem__)
    details = {
        "tuned_peer": round(peer_throughputs[tuned], 2),
        "tuned_ratio": round(throughput / peer_throughputs[tuned], 2),
        "tuned": tuned,
    }
    default_peer = peer_throughputs["float32, batches of 1"]
    report_case(
        kind,
        throughput,
        default_peer,
        "inputs/s",
        **details,
        inputs=len(inputs),
        hardware=hardware.describe(),
    )


def _measure_throughput(predict: Callable[[Inputs], Any], inputs: Inputs) -> float:
    """Return the inputs per second of the fastest round. The first round also builds kernels."""
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        assert len(predict(inputs)) == len(inputs)
        seconds.append(time.perf_counter() - start)
    return len(inputs) / min(seconds)


def _load_inputs(kind: str, options: argparse.Namespace) -> Inputs:
    if kind == "questions" and options.questions:
        return [
            (question.question, question.context)
            for question in read_questions(Source(path=options.questions))
        ]
    if kind == "sentence_pairs" and options.pairs:
        return [row.texts for row in read_rows(Source(path=options.pairs), text_count=2)]
    if kind in ("classification", "cloze") and options.labelled:
        return [
            (row.texts[0][:MAX_TEXT_LENGTH],)
            for row in read_rows(Source(path=options.labelled), text_count=1)
        ]
    documents = generate_text(1_000_000)
    sentences = [text[start:end][:60] for text in documents for start, end in split_sentences(text)]
    if kind == "questions":
        return list(zip(sentences, documents, strict=False))
    if kind == "sentence_pairs":
        return list(zip(sentences[::2], sentences[1::2], strict=False))
    return [(text[:MAX_TEXT_LENGTH],) for text in documents]


def _build_predictor(kind: str, backbone: Any) -> Callable[[Inputs], Any]:
    two_rows = torch.randn(2, backbone.encoder.width)
    head = {"labels.weight": two_rows, "labels.bias": torch.zeros(2), "ends.weight": two_rows}
    info = {
        "window": get_task_kinds()[kind].model_fields["length"].default, "labels": ["0", "1"],
        "label_counts": [1, 1], "abstains": False, "longest_answer": MAX_ANSWER_LENGTH,
    }  # fmt: skip
    bundle = replace(backbone, kind=kind, head=head | {"blank": backbone.encoder.embedding}, info=info)
    predictor = getattr(bertc, get_task_kinds()[kind].predictor)(bundle)
    return lambda inputs: predictor.predict(*zip(*inputs, strict=True))


def _build_peer(
    kind: str, model: str, device: torch.device, dtype: torch.dtype
) -> Callable[[int, Inputs], Any]:
    if kind == "questions":
        network = transformers.AutoModelForQuestionAnswering.from_pretrained(model, dtype=dtype).to(device)
        return partial(_answer_questions, network, transformers.AutoTokenizer.from_pretrained(model))
    task: Any = "fill-mask" if kind == "cloze" else "text-classification"
    pipeline = transformers.pipeline(task, model, device=device, dtype=dtype)
    return lambda batch_size, inputs: pipeline(
        [texts[0] if len(texts) == 1 else {"text": texts[0], "text_pair": texts[1]} for texts in inputs],
        batch_size=batch_size,
    )


@torch.inference_mode()
def _answer_questions(network: Any, tokenizer: Any, batch_size: int, inputs: Inputs) -> list[str]:
    """Return answers by the loop of transformers' guide, with bertc's window size and overlap."""
    encoded = tokenizer(
        *map(list, zip(*inputs, strict=True)), truncation="only_second", max_length=QUESTION_WINDOW,
        stride=int(OVERLAP * QUESTION_WINDOW), return_overflowing_tokens=True, return_offsets_mapping=True,
    )  # fmt: skip
    input_indices, best = encoded["overflow_to_sample_mapping"], [(-torch.inf, "")] * len(inputs)
    order = sorted(range(len(input_indices)), key=lambda window: len(encoded["input_ids"][window]))
    for first in range(0, len(order), batch_size):
        windows = order[first : first + batch_size]
        rows = {name: [encoded[name][window] for window in windows] for name in tokenizer.model_input_names}
        output = network(**tokenizer.pad(rows, return_tensors="pt").to(network.device))
        for window, starts, ends in zip(
            windows, output.start_logits.cpu(), output.end_logits.cpu(), strict=True
        ):
            context_indices = [
                position for position, side in enumerate(encoded.sequence_ids(window)) if side == 1
            ]
            spans = (
                (starts[context_indices, None] + ends[context_indices])
                .float()
                .exp()
                .triu()
                .tril(MAX_ANSWER_LENGTH - 1)
            )
            offsets = encoded["offset_mapping"][window]
            start, end = (
                offsets[context_indices[index]] for index in divmod(int(spans.argmax()), len(context_indices))
            )
            input_index = input_indices[window]
            best[input_index] = max(
                best[input_index], (float(spans.max()), inputs[input_index][1][start[0] : end[1]])
            )
    return [text for _, text in best]


if __name__ == "__main__":
    main()
