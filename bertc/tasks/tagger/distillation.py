"""Transfer from a trained tagger: by copying its heads' weights, or by training on its predictions."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from bertc.bundles.bundle import Bundle
from bertc.errors import UserError
from bertc.readers.tagged import TaggedLine
from bertc.settings import Run
from bertc.tasks.finetune import get_previous_head_info, load_matching_head
from bertc.tasks.tagger.gold import Analysis, Entity, Gold, Passage
from bertc.tasks.tagger.predict import Tagger
from bertc.tasks.tagger.settings import TaggerTask
from bertc.tasks.tagger.tags import LAYERS, TagSet
from bertc.text.windows import Texts, split_sentences
from bertc.training.objective import Objective

logger = logging.getLogger(__name__)


def select_compatible_heads(tags: TagSet, model: Bundle, info: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of those heads of `model` that have `tags`, reordered to match `tags`."""
    model_tags, indices_by_head = TagSet.from_info(dict(info)), {}
    if tags.words and model_tags.words:
        indices_by_head["cws"] = [0, 1, 2, 3]
    if tags.pos_tags and {*tags.pos_tags} <= {*model_tags.pos_tags}:
        indices_by_head["pos"] = list(map(model_tags.pos_tags.index, tags.pos_tags))
    # The types must be equal: entities of a removed type would be assigned the remaining types.
    if tags.entity_types and {*tags.entity_types} == {*model_tags.entity_types}:
        first_tags = (1 + 4 * model_tags.entity_types.index(entity_type) for entity_type in tags.entity_types)
        indices_by_head["ner"] = [0, *(first + role for first in first_tags for role in range(4))]
    return {
        name: value[indices][:, indices] if name.endswith("transitions") else value[indices]
        for name, value in model.head.items()
        if (indices := indices_by_head.get(name.partition(".")[0].removesuffix("_crf")))
    }


def load_backbone_heads(
    objective: Objective, backbone: Bundle, task: TaggerTask, task_name: str, tags: TagSet
) -> None:
    """Load into `objective` the heads of `backbone` that have `tags`, if it was a tagger."""
    if backbone_info := get_previous_head_info(backbone, task):
        head = select_compatible_heads(tags, backbone, backbone_info)
        load_matching_head(objective, head, task_name)
        if missing_heads := _format_missing_heads(tags, head):
            logger.warning(f"backbone.start_from has other tags for {missing_heads}, which is reinitialised.")


def predict_teacher_analyses(
    teacher: Bundle, run: Run, tags: TagSet, task_name: str, inputs: Sequence[Texts]
) -> Iterator[dict[str, Any]]:
    """Yield the teacher's analysis of each of `inputs`, with the `heads` whose labels are among `tags`."""
    head = select_compatible_heads(tags, teacher, teacher.info)
    if missing_heads := _format_missing_heads(tags, head):
        message = f"The teacher of tasks.{task_name} has other tags for {missing_heads}"
        if not head:
            raise UserError(f"{message}, so it has no head to distil. Choose one with the same tags.")
        logger.warning(f"{message}, which uses labels only.")
    heads = [name for name in tags.heads if f"{LAYERS[name]}.bias" in head]
    for analysis in Tagger(teacher, run).predict([text for (text,) in inputs]):
        has_known_pos = {*analysis.pos} <= {*tags.pos_tags}
        yield asdict(analysis) | {"heads": [name for name in heads if name != "pos" or has_known_pos]}


def parse_pseudo_label(record: Mapping[str, Any]) -> Passage:
    """Return the training sentence for a record whose `output` is from `predict_teacher_analyses`."""
    (text,), output = record["texts"], record["output"]
    entities = [Entity(*fields) for fields in output["entities"]]
    analysis = Analysis(output["words"], output["spans"], output["pos"], entities)
    line = Gold(text, analysis, TaggedLine([text], None, [], Path(), 0), frozenset(output["heads"]), False)
    return Passage(line, 0, len(text))


def _format_missing_heads(tags: TagSet, head: Mapping[str, Tensor]) -> str:
    return " and ".join(f"`{name}`" for name in tags.heads if f"{LAYERS[name]}.bias" not in head)


def split_example(example: Texts) -> Iterator[Texts]:
    """Yield each sentence of an unlabelled text, without white space."""
    return (["".join(example[0][start:end].split())] for start, end in split_sentences(example[0]))
