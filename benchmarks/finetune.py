"""Fine-tuning speed: the real loop beside transformers' ModernBERT, which pads the same sentences.

`classifier-trainer` fine-tunes a BERT-base beside transformers' Trainer.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import finetune_tagger
import finetune_trainer
import numpy as np
import torch
from harness import generate_text, report_case
from training_speed import (
    build_modernbert,
    build_offline_layer,
    build_parser,
    load_size_settings,
    make_peer_step,
    measure_steps_per_second,
    prepare_tokens,
    release_memory,
)

from bertc.model.encoder import Encoder, EncoderShape
from bertc.readers.pairs import Pair, read_pairs
from bertc.settings import Run, Settings, Source
from bertc.tasks.corrector.batches import CorrectorBatches
from bertc.tasks.corrector.settings import CorrectorTask
from bertc.tasks.corrector.train import CorrectionObjective
from bertc.text.tokenizer import Tokenizer
from bertc.text.windows import split_sentences
from bertc.training.objective import Batch
from bertc.training.step import Trainer

CASES = [
    *(f"{task}-{size}" for task in ("corrector", "tagger") for size in ("default", "sprint", "315m")),
    "classifier-trainer",
]
BATCH_SENTENCES = 32
LENGTH = 128
IGNORE_INDEX = -100
# The published configuration, at any size: real pairs only, a loss on every character, and the detection
# loss.
TRAINING_CONFIG = {
    "batch_sentences": BATCH_SENTENCES, "length": LENGTH, "optimizer": "adamw", "rate": 3e-5, "pair_share": 1,
    "mask_rate": 0, "error_rate": 0, "scored": 1, "sentence_breaks": 0, "detection_weight": 0.3,
    "train": [{"path": "pairs"}],
}  # fmt: skip


def time_corrector(size: str, settings: Settings, pairs: list[Pair], directory: Path, seconds: float) -> None:
    (tokenizer, tokens), task = (
        prepare_tokens(settings, directory),
        settings.tasks["corrector"].resolve_auto_for_small_backbone(),
    )
    assert isinstance(task, CorrectorTask)
    shape = EncoderShape.from_backbone(settings.backbone, settings.vocab.size)
    batches = CorrectorBatches(settings, task, tokenizer, tokens, [pairs])
    stepper = Trainer(
        CorrectionObjective(Encoder(shape), task, tokenizer.mask_id), task, settings.run, batches.steps
    )
    sentences_per_step = batches.rows * len(pairs) / len(batches.pairs["ids"])
    ours = sentences_per_step * measure_steps_per_second(stepper.step, batches, seconds)
    details = {"hardware": stepper.hardware.describe(), "sentences_a_step": round(sentences_per_step, 1)}
    details["mean_characters"] = round(np.mean([len(pair.target_text) for pair in pairs]), 1)
    del stepper
    details |= release_memory()

    def get_padded_batch(step: int) -> Batch:
        batch_pairs = [
            pairs[index] for index in np.random.default_rng(step).choice(len(pairs), BATCH_SENTENCES)
        ]
        ids = _encode_padded(tokenizer, [pair.source_text for pair in batch_pairs])
        target_ids = _encode_padded(tokenizer, [pair.target_text for pair in batch_pairs])
        attention_mask = ids != tokenizer.pad_id
        return {
            "input_ids": ids,
            "attention_mask": attention_mask,
            "labels": np.where(attention_mask, target_ids, IGNORE_INDEX),
        }

    update = make_peer_step(
        build_modernbert(replace(shape, positions="rotary"), tokenizer.pad_id, compiled=False)
    )
    peer_steps_per_second = measure_steps_per_second(
        lambda _, batch: update([{name: torch.from_numpy(values) for name, values in batch.items()}]),
        get_padded_batch,
        seconds,
    )
    report_case(f"corrector {size}", ours, BATCH_SENTENCES * peer_steps_per_second, "sentences/s", **details)


def _encode_padded(tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    tokens = tokenizer.encode(texts)
    sizes = np.diff(tokens.bounds)
    ids = np.full((len(texts), sizes.max()), tokenizer.pad_id)
    ids[np.arange(sizes.max()) < sizes[:, None]] = tokens.ids
    return ids[:, :LENGTH]


def _load_clean_pairs(pairs: str | None) -> list[Pair]:
    """Return pairs with equal sides. A clean sentence costs as much as one with errors."""
    if pairs:
        return [pair._replace(source_text=pair.target_text) for pair in read_pairs(Source(path=pairs))]
    texts = [
        text[start:end] for text in generate_text(400_000, seed=1) for start, end in split_sentences(text)
    ]
    return [Pair(text, text, Path("generated"), line) for line, text in enumerate(texts)]


def main() -> None:
    parser = build_parser(__doc__, CASES)
    parser.add_argument("--model", help="a BERT for classifier-trainer, in place of one with random weights")
    parser.add_argument("--labelled", help="a file of labelled texts for it, in place of generated ones")
    parser.add_argument("--pairs", help="a file of real spelling pairs, in place of generated sentences")
    options = parser.parse_args()
    sizes = ("default", "315m" if torch.cuda.is_available() else "sprint", "trainer")
    with tempfile.TemporaryDirectory() as name:
        data = build_offline_layer(options.text, Path(name)) | {
            "run": {"gpu_memory_gb": options.gpu_memory_gb}
        }
        for case in options.cases or [case for case in CASES if case.endswith(sizes)]:
            task, size = case.split("-")
            if task == "corrector":
                settings = load_size_settings(size, data, {"tasks": {"corrector": TRAINING_CONFIG}})
                time_corrector(size, settings, _load_clean_pairs(options.pairs), Path(name), options.seconds)
            elif task == "classifier":
                run = Run(gpu_memory_gb=options.gpu_memory_gb)
                finetune_trainer.time_classifier(
                    options.model, options.labelled, run, Path(name), options.seconds
                )
            else:
                finetune_tagger.time_tagger(size, load_size_settings(size, data), options.seconds)
            release_memory()


if __name__ == "__main__":
    main()
