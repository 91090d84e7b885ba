"""Fine-tuning a backbone into a tagger: its packed examples, its heads and their loss."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from bertc.bundles.bundle import Bundle
from bertc.metrics import Evaluation
from bertc.model.base import BaseEncoder
from bertc.model.crf import CRF
from bertc.model.packing import Packing
from bertc.settings import Run, Settings
from bertc.tasks.distillation import TrainingPlan, add_pseudo_labelled_rows, load_teacher
from bertc.tasks.finetune import start_finetuning, train_and_save
from bertc.tasks.tagger.data import read_data
from bertc.tasks.tagger.decode import Scheme
from bertc.tasks.tagger.distillation import (
    load_backbone_heads,
    parse_pseudo_label,
    predict_teacher_analyses,
    split_example,
)
from bertc.tasks.tagger.gold import Gold, Passage
from bertc.tasks.tagger.predict import Tagger
from bertc.tasks.tagger.score import score_lines
from bertc.tasks.tagger.settings import TaggerTask
from bertc.tasks.tagger.substitution import WordSubstituter
from bertc.tasks.tagger.tags import LAYERS, normalize_pfr_punctuation
from bertc.text.han import normalize_homoglyphs, ragged_arange, to_code_points
from bertc.text.scripts import is_mostly_traditional
from bertc.text.tokenizer import Tokenizer
from bertc.training.objective import Batch, Objective
from bertc.training.sampling import estimate_packed_row_count, hash_with_key, sample_packed_rows

DROPOUT_MASK_COUNT = 1024

MIN_RECOMMENDED_STEPS = 100
DEFAULT_EPOCHS = 5
MIN_DEFAULT_STEPS = 200

logger = logging.getLogger(__name__)


class TaggerBatches:
    """A callable that maps a step to its batch of packed training sentences."""

    def __init__(
        self,
        sentences: Sequence[Passage],
        tokenizer: Tokenizer,
        pos_tags: list[str],
        entity_types: list[str],
        task: TaggerTask,
        seed: int,
    ) -> None:
        segments = [segment for sentence in sentences for segment in _split_to_length(sentence, task.length)]
        texts = [
            "".join(normalize_pfr_punctuation(normalize_homoglyphs(segment.text), pos_tags).split())
            for segment in segments
        ]
        packing = Packing.from_lengths(np.array([len(text) for text in texts if text]), task.length)
        ids = tokenizer.encode(texts).ids
        tags = encode_character_tags(segments, pos_tags, entity_types)
        self._substitutes, self._substitution = WordSubstituter(ids, tags), task.substitution
        tags |= {"groups": self._substitutes.groups, "offsets": self._substitutes.offsets}
        self._rows = {name: packing.scatter_values(values) for name, values in tags.items()}
        self._rows["ids"] = packing.scatter_values(ids.astype(np.int32), tokenizer.pad_id)
        self._rows["positions"] = packing.positions.astype(np.int16)
        self._seed = seed
        packed_row_count = len(packing.positions)
        line_count = len({id(sentence.line) for sentence in sentences})
        self.batch_size = (
            estimate_packed_row_count(task.batch_sentences, line_count, packed_row_count)
            if task.batch_sentences
            else task.rows
        )
        min_steps = 1 if task.epochs else MIN_DEFAULT_STEPS
        self.step_count = max(
            min_steps, round((task.epochs or DEFAULT_EPOCHS) * packed_row_count / self.batch_size)
        )
        self.lines_per_step = line_count * self.batch_size / packed_row_count
        # The CRFs' losses are means over lines, and that on parts of speech is a mean over characters.
        self._weights = {
            "cws": 1 / self.lines_per_step,
            "pos": task.pos_weight * packed_row_count / (len(ids) * self.batch_size),
            "ner": task.entity_weight / self.lines_per_step,
        }

    def __call__(self, step: int) -> Batch:
        rows = sample_packed_rows(self._rows, step, self.batch_size, self._seed)
        random_values = hash_with_key(np.arange(rows["ids"].size) + step * rows["ids"].size, self._seed)
        random_values = random_values.reshape(rows["ids"].shape)
        rows["ids"] = self._substitutes.substitute(
            rows, hash_with_key(random_values, self._seed), self._substitution
        )
        batch: Batch = {name: rows[name].astype(np.int64) for name in ("ids", "positions", *self._weights)}
        for name, weight in self._weights.items():
            batch[f"{name}_weights"] = rows[f"{name}_supervised"] * np.float32(weight)
        batch["dropout"] = (random_values % DROPOUT_MASK_COUNT).astype(np.int64)
        return batch


def _split_to_length(sentence: Passage, length: int) -> Iterator[Passage]:
    """Yield segments of at most `length` characters.

    Split after a comma if possible, else between words outside entities, else at any character.
    """
    line, start = sentence.line, sentence.start
    if sentence.end - start > length:
        split_priority = np.zeros(len(line.text) + 1, np.int8)
        words = line.analysis.words or list(line.text)
        ends = [end for _, end in line.analysis.spans] or range(1, len(split_priority))
        split_priority[ends] = [1 + (word in "，；：,;") for word in words]
        for entity in line.analysis.entities:
            split_priority[entity.start + 1 : entity.end] = 0
        while sentence.end - start > length:
            end = start + length - int(split_priority[start + length : start : -1].argmax())
            yield Passage(line, start, end)
            start = end
    yield Passage(line, start, sentence.end)


def encode_character_tags(
    segments: list[Passage], pos_tags: list[str], entity_types: list[str]
) -> dict[str, NDArray]:
    """Return each head's target tag and supervision mask for every non-space character of `segments`.

    A word that crosses a segment boundary becomes two words, and such an entity is dropped.
    """
    lines = list({id(segment.line): segment.line for segment in segments}.values())
    sizes = np.array([len(line.text) for line in lines])
    line_offsets = dict(zip(map(id, lines), (np.cumsum(sizes) - sizes).tolist(), strict=True))
    starts = np.array([line_offsets[id(segment.line)] + segment.start for segment in segments])
    ends = starts + [segment.end - segment.start for segment in segments]
    size, split_points = int(sizes.sum()), np.union1d(starts, ends)

    spans = np.concatenate(
        [np.array(line.analysis.spans, np.int64).reshape(-1, 2) + line_offsets[id(line)] for line in lines]
    )
    word_boundaries = np.union1d(spans, np.r_[0, split_points, size])
    pos_indices = {tag: index for index, tag in enumerate(pos_tags)}
    pos = np.array([0, *(tag for line in lines for tag in _encode_pos_tags(line, pos_indices))], np.int16)
    entity_spans = [
        (
            line_offsets[id(line)] + entity.start,
            line_offsets[id(line)] + entity.end,
            entity_types.index(entity.type),
        )
        for line in lines
        if "entities" in line.heads
        for entity in line.analysis.entities
    ]
    entities = np.array(entity_spans, np.int64).reshape(-1, 3)
    entities = entities[
        split_points.searchsorted(entities[:, 0], "right") == split_points.searchsorted(entities[:, 1])
    ]

    character_indices = ragged_arange(starts, ends - starts)
    character_indices = character_indices[
        to_code_points("".join(line.text for line in lines))[character_indices] != ord(" ")
    ]
    word_tags = Scheme.for_words().encode(size, word_boundaries[:-1], word_boundaries[1:])
    entity_tags = Scheme.for_entities(len(entity_types)).encode(size, *entities.T)
    tags: dict[str, NDArray] = {
        "cws": word_tags[character_indices].astype(np.int8),
        "pos": pos[spans[:, 0].searchsorted(character_indices, "right")],
        "ner": entity_tags[character_indices].astype(np.int16),
    }
    return tags | {
        f"{layer}_supervised": np.repeat([head in line.heads for line in lines], sizes)[character_indices]
        for head, layer in LAYERS.items()
    }


def _encode_pos_tags(line: Gold, pos_indices: dict[str, int]) -> list[int]:
    if "pos" not in line.heads:
        return [0] * len(line.analysis.words)
    return [pos_indices[tag] for tag in line.analysis.pos]


class TaggingObjective(Objective):
    def __init__(
        self,
        encoder: BaseEncoder,
        pos_count: int,
        entity_type_count: int,
        dropout: float,
        has_word_head: bool = True,
    ) -> None:
        """Create the heads, omitting any that has no tags."""
        super().__init__(encoder)
        hidden_size = encoder.width
        if has_word_head:
            scheme = Scheme.for_words()
            self.cws = nn.Linear(hidden_size, len(scheme))
            self.cws_crf = CRF(scheme.get_allowed_transitions())
        if pos_count:
            self.pos = nn.Linear(hidden_size, pos_count)
        if entity_type_count:
            scheme = Scheme.for_entities(entity_type_count)
            self.ner = nn.Linear(hidden_size, len(scheme))
            self.ner_crf = CRF(scheme.get_allowed_transitions())
        # The batch selects a mask for each token, so that a step doesn't depend on torch's random state.
        self.masks: Tensor
        masks = (torch.rand(DROPOUT_MASK_COUNT, hidden_size) >= dropout) / (1 - dropout)
        self.register_buffer("masks", masks, persistent=False)

    def compute_loss(self, hidden: Tensor, batch: dict[str, Tensor]) -> Tensor:
        hidden = hidden * functional.embedding(batch["dropout"], self.masks)
        loss, layers = hidden.new_zeros((), dtype=torch.float32), dict(self.named_children())
        if "pos" in layers:
            logits = self.pos(hidden).flatten(0, 1)
            pos_losses = functional.cross_entropy(logits, batch["pos"].flatten(), reduction="none")
            loss = (pos_losses * batch["pos_weights"].flatten()).sum()
        for name in ("cws", "ner"):
            if name in layers:
                weights = batch[f"{name}_weights"]
                row_losses = layers[f"{name}_crf"](
                    layers[name](hidden), batch[name], batch["positions"], weights > 0
                )
                loss = loss + (row_losses * weights.amax(1)).sum()
        return loss


def train(
    settings: Settings,
    name: str,
    backbone: str | Path,
    folder: Path,
    teacher: Path | None = None,
    splits: Path | None = None,
) -> None:
    """Train a tagger and save it in `folder`/model. `teacher` is the teacher's bundle directory."""
    task, backbone_bundle = start_finetuning(settings, name, backbone, TaggerTask)
    data = read_data(task, splits)
    # A tag belongs to a character, so each character is a token.
    tokenizer = Tokenizer(backbone_bundle.tokenizer.backend, by_character=True)
    tags, seed = data.tags, settings.get_task_seed(task)
    examples = TaggerBatches(data.epoch_sentences, tokenizer, tags.pos_tags, tags.entity_types, task, seed)
    if examples.step_count < MIN_RECOMMENDED_STEPS:
        logger.warning(
            f"tasks.{name} has only {examples.step_count} training steps. "
            "Decrease `rows` or increase `epochs`."
        )
    objective = TaggingObjective(
        backbone_bundle.encoder, len(tags.pos_tags), len(tags.entity_types), task.dropout, tags.words
    )
    load_backbone_heads(objective, backbone_bundle, task, name, tags)
    plan = TrainingPlan(objective, examples, examples.step_count)
    if teacher_bundle := load_teacher(task, name, teacher, backbone_bundle, settings.run):

        def build_batches(records: Sequence[dict[str, Any]], batch_size: int) -> TaggerBatches:
            sentences = list(map(parse_pseudo_label, records))
            resized_task = task.model_copy(update={"rows": batch_size, "batch_sentences": None})
            return TaggerBatches(sentences, tokenizer, tags.pos_tags, tags.entity_types, resized_task, seed)

        predict = partial(predict_teacher_analyses, teacher_bundle, settings.run, tags, name)
        plan = add_pseudo_labelled_rows(plan, task, data, seed, folder, predict, build_batches, split_example)
    info = tags.to_info() | {"constrained": True}
    info["traditional"] = is_mostly_traditional(sentence.text for sentence in data.epoch_sentences)
    bundle = replace(backbone_bundle, tokenizer=tokenizer, info=info)
    train_and_save(plan, bundle, task, name, data, _score_passages, settings.run, folder)


def _score_passages(bundle: Bundle, passages: list[Passage], run: Run) -> Evaluation:
    lines = [passage.line for passage in passages]
    predicted = Tagger(bundle, run).predict([line.text for line in lines])
    return Evaluation(score_lines(lines, predicted, interval=False), [])
