"""Fine-tuning the tagger with FGM, against transformers' ModernBERT with pytorch-crf. Run by finetune.py.

Both sides train on the same lines with the published configuration, in the same precision. The lines are as
long as PD-1998's truncated at 254 characters, about 90 on average. Each counts as one sentence.
"""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torchcrf
from harness import TINY, generate_text, report_case
from torch import Tensor, nn
from training_speed import build_modernbert, measure_steps_per_second, release_memory

from bertc.corpus.vocab import learn_tokenizer
from bertc.model.encoder import Encoder, EncoderShape
from bertc.model.hardware import Hardware
from bertc.readers.tagged import TaggedLine
from bertc.settings import Settings, Source
from bertc.tasks.tagger.gold import ENTITY_TYPES, POS_TAGS, Passage, build_gold
from bertc.tasks.tagger.settings import TaggerTask
from bertc.tasks.tagger.train import TaggerBatches, TaggingObjective, encode_character_tags
from bertc.text.tokenizer import Tokenizer
from bertc.training.objective import Batch, BatchFunction
from bertc.training.step import Trainer

LINE_COUNT = 64 if TINY else 2_048
MAX_LINE_LENGTH = 254
MEAN_LINE_LENGTH = 97
TRAINING_CONFIG = {
    "train": [Source(path="unread")], "epochs": 1000, "length": 256, "rows": 1, "optimizer": "adamw",
    "betas": (0.9, 0.999), "rate": 2e-5, "head_rate": 5e-4, "fgm": 1.0,
}  # fmt: skip


def time_tagger(size: str, settings: Settings, seconds: float) -> None:
    hardware, shape = (
        Hardware.choose(settings.run),
        EncoderShape.from_backbone(settings.backbone, settings.vocab.size),
    )
    # On a CPU, one of the peer's padded batches of 64 takes a larger model most of a minute.
    batch_size = 4 if TINY else 64 if hardware.is_gpu or size == "default" else 16
    task, lines = (
        TaggerTask.model_validate(TRAINING_CONFIG | {"batch_sentences": batch_size}),
        _generate_lines(),
    )
    vocabulary = learn_tokenizer((line.text for line in lines), shape.vocabulary)
    tokenizer = Tokenizer(vocabulary.backend, by_character=True)

    examples = TaggerBatches(lines, tokenizer, POS_TAGS, ENTITY_TYPES, task, settings.seed)
    objective = TaggingObjective(Encoder(shape), len(POS_TAGS), len(ENTITY_TYPES), task.dropout)
    stepper = Trainer(objective, task, settings.run, examples.step_count)
    ours = examples.lines_per_step * measure_steps_per_second(stepper.step, examples, seconds)
    del stepper, objective
    memory = release_memory()

    peer = Peer(replace(shape, positions="rotary"), tokenizer.pad_id, task, hardware)
    peer_throughput = batch_size * measure_steps_per_second(
        peer.step, _make_padded_batches(lines, tokenizer, batch_size), seconds
    )
    report_case(
        f"tagger {size}", ours, peer_throughput, "sentences/s", hardware=hardware.describe(),
        sentences_a_step=round(examples.lines_per_step, 1),
        mean_characters=round(sum(line.end for line in lines) / len(lines), 1), **memory,
    )  # fmt: skip


def _generate_lines() -> list[Passage]:
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.exponential(MEAN_LINE_LENGTH, LINE_COUNT)).clip(1, MAX_LINE_LENGTH).astype(int)
    text, lines = "".join(generate_text(2 * int(lengths.sum()))), []
    for index, (start, end) in enumerate(pairwise([0, *lengths.cumsum()])):
        edges = np.unique(np.r_[start, start + rng.integers(1, 3, end - start).cumsum()].clip(max=end))
        words = [text[first:last] for first, last in pairwise(edges)]
        tags = rng.choice(["n", "v", "u", "w", "nr", "ns", "nt"], len(words)).tolist()
        lines.append(Passage(build_gold(TaggedLine(words, tags, [], Path(), index)), 0, int(end - start)))
    return lines


def _make_padded_batches(lines: list[Passage], tokenizer: Tokenizer, batch_size: int) -> BatchFunction:
    """Return a batch function that samples lines and pads them to the longest."""
    columns = encode_character_tags(lines, POS_TAGS, ENTITY_TYPES)
    columns["ids"] = tokenizer.encode([line.text for line in lines]).ids
    sizes = np.array([line.end for line in lines])
    starts = sizes.cumsum() - sizes

    def get_batch(step: int) -> Batch:
        line_indices = np.random.default_rng(step).choice(len(lines), batch_size)[:, None]
        column = np.arange(sizes[line_indices].max())
        is_token = column < sizes[line_indices]
        token_indices = (starts[line_indices] + column) * is_token
        return {name: flat[token_indices].astype(np.int64) * is_token for name, flat in columns.items()} | {
            "real": is_token
        }

    return get_batch


class Peer(nn.Module):
    def __init__(self, shape: EncoderShape, pad_id: int, task: TaggerTask, hardware: Hardware) -> None:
        super().__init__()
        self.task, self.hardware, self.sizes = task, hardware, [4, len(POS_TAGS), 1 + 4 * len(ENTITY_TYPES)]
        self.encoder = build_modernbert(shape, pad_id, compiled=False).model
        self.heads = nn.Sequential(nn.Dropout(task.dropout), nn.Linear(shape.hidden, sum(self.sizes)))
        self.cws, self.ner = (torchcrf.CRF(size, batch_first=True) for size in self.sizes[::2])
        self.to(hardware.device)
        self.optimizer = torch.optim.AdamW(self.parameters(), float(task.rate), fused=True)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        is_token, dtype = batch["real"], self.hardware.dtype
        with torch.autocast(is_token.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            hidden = self.encoder(batch["ids"], attention_mask=is_token).last_hidden_state
        cws, pos, ner = self.heads(hidden.float()).split(self.sizes, -1)
        return (
            self.task.pos_weight * nn.functional.cross_entropy(pos[is_token], batch["pos"][is_token])
            - self.cws(cws, batch["cws"], is_token, "mean")
            - self.task.entity_weight * self.ner(ner, batch["ner"], is_token, "mean")
        )

    def step(self, _: int, arrays: Batch) -> None:
        batch = {name: torch.from_numpy(values).to(self.hardware.device) for name, values in arrays.items()}
        embedding = self.encoder.get_input_embeddings().weight
        self(batch).backward()
        original = embedding.data.clone()
        embedding.data += self.task.fgm * embedding.grad / embedding.grad.norm()
        self(batch).backward()
        embedding.data.copy_(original)
        nn.utils.clip_grad_norm_(self.parameters(), self.task.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
