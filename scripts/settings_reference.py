"""Regenerate the reference in docs/configuration.md from the schema and config.yaml's effective values."""

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from bertc.settings import Backbone, Corpus, Errors, Noise, Pretrain, Run, Settings, Source, Training, Vocab
from bertc.settings.data import Ngrams, read_catalog
from bertc.settings.load import HOME, load_settings
from bertc.settings.pretraining import Denoising
from bertc.settings.task import ExampleTask, OnlineStudent, Student, Task, TextStudent
from bertc.tasks.classification.settings import LabelledSource, SentencePairsTask
from bertc.tasks.cloze.settings import ClozeTask
from bertc.tasks.corrector.settings import CorrectorTask, DevSource
from bertc.tasks.questions.settings import QuestionsTask
from bertc.tasks.tagger.settings import TaggedSource, TaggedTest, TaggerTask

PAGE = HOME / "docs" / "configuration.md"
MARKER = "<!-- scripts/settings_reference.py generates the rest of this page. -->\n"

# Each table's class, heading and introduction.
SECTIONS: list[tuple[type[BaseModel], str, str]] = [
    (Settings, "Top level", "The other top-level keys are the sections below with lower-case headings."),
    (Source, "Source", "A source has `catalog` or one of the first four settings. See [data.md](data.md)."),
    (Corpus, "corpus", "With `backbone.start_from` and no `further.tokens`, "
     "every corrector's `tests` and `dev` are always excluded."),
    (Vocab, "vocab", ""),
    (Ngrams, "ngrams", "These configure a corrector's [n-gram counts](corrector.md#n-gram-counts)."),
    (Errors, "errors", "Pretraining and correctors use these synthetic spelling errors."),
    (Backbone, "backbone", ""),
    (Training, "Training", "`pretrain`, `further` and every task have these. "
     "`auto` [depends on the backbone](training.md#learning-rates)."),
    (Noise, "Noise", "`pretrain`, `further` and correctors have these."),
    (Denoising, "pretrain and further",
     "`further` configures [continued pretraining](pretraining.md#continued-pretraining)."),
    (Pretrain, "pretrain", ""),
    (Task, "Task", "Every task has these."),
    (Student, "Distillation",
     "Correctors, taggers and classifiers can [have a teacher](training.md#distillation)."),
    (OnlineStudent, "A corrector's teacher", ""),
    (TextStudent, "Unlabelled text", "Taggers and classifiers have these. A corrector uses the corpus."),
    (CorrectorTask, "Corrector", "Its thresholds are calibrated on `dev`. A `dev` source without a correct "
     "sentence is checked for false positives on its targets. See [corrector.md](corrector.md)."),
    (DevSource, "A corrector's dev source", ""),
    (TaggerTask, "Tagger", "See [tagger.md](tagger.md)."),
    (TaggedSource, "A tagger's source", ""),
    (TaggedTest, "A tagger's test", ""),
    (ExampleTask, "Other tasks", "Classifiers, question answering and cloze have this."),
    (LabelledSource, "A classifier's source", ""),
    (SentencePairsTask, "Sentence pairs", ""),
    (QuestionsTask, "Questions", ""),
    (ClozeTask, "Cloze", ""),
    (Run, "run", "Changing these resumes the same training."),
]  # fmt: skip


def read_descriptions(section: type[BaseModel]) -> dict[str, str]:
    """Return the docstring of each field that `section` declares, or else the one that it inherits."""
    (class_node,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(class_node, ast.ClassDef)
    bases = [base for base in section.__bases__ if issubclass(base, Training)]
    descriptions = {}
    for node, next_node in pairwise([*class_node.body, None]):
        if isinstance(node, ast.AnnAssign) and (name := ast.unparse(node.target)) in section.model_fields:
            if isinstance(next_node, ast.Expr):
                descriptions[name] = " ".join(ast.literal_eval(next_node.value).split())
            else:
                descriptions[name] = read_descriptions(Training).get(name, "") if bases else ""
    return descriptions


def list_setting_names(section: type[BaseModel]) -> list[str]:
    """Return the fields that `section` declares, without subsections and narrowed types of task data."""
    names = list(read_descriptions(section))
    if section is Settings:
        return ["seed", "terms", "tasks"]
    if Task in section.__mro__[1:]:
        return [name for name in names if name not in ("kind", "train", "dev", "tests")]
    return names


def iter_choices(annotation: Any) -> Iterator[str]:
    """Yield the values of each `Literal` in a type annotation."""
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else iter_choices(argument)


def format_value(value: Any) -> str:
    """Return a table cell with `value` as YAML. It is empty for an unset value, and `set` for data."""
    if value is None or value is PydanticUndefined or value in ([], {}):
        return ""
    if isinstance(value, BaseModel | dict | list):
        return "set"
    if isinstance(value, float) or (isinstance(value, int) and value >= 10**6):
        return "`" + re.sub(r"e\+?(-?)0*", r"e\1", f"{value:g}") + "`"
    return f"`{list(value) if isinstance(value, tuple) else str(value).lower()}`"


def format_table(section: type[BaseModel], settings: Settings) -> str:
    """Return a Markdown table of defaults, with a column for each part of `settings` that differs."""
    names, descriptions = list_setting_names(section), read_descriptions(section)
    fields = section.model_fields
    defaults = {name: fields[name].get_default(call_default_factory=True) for name in names}
    parts = {"": settings} | dict(settings) | settings.tasks
    columns = {
        "Setting": [f"`{name}`" for name in names],
        "Default": list(map(format_value, defaults.values())),
    }
    for part_name, part in parts.items():
        if isinstance(part, section):
            values = {name: getattr(part, name) for name in names if name != "kind"}
            cells = [
                format_value(values[n]) if values.get(n, defaults[n]) != defaults[n] else "" for n in names
            ]
            if any(cells):
                columns[f"Recipe `{part_name}`" if part_name else "Recipe"] = cells
    columns["Meaning"] = []
    for name in names:
        choices = [f"`{choice}`" for choice in iter_choices(fields[name].annotation)]
        suffix = f" Choices: {', '.join(choices)}." if len(choices) > 1 else ""
        columns["Meaning"].append(descriptions[name] + suffix)
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    header, *lines = ["|" + "|".join(f" {cell} " if cell else " " for cell in row) + "|" for row in rows]
    return "\n".join([header, "|---" * len(columns) + "|", *lines])


def generate_reference() -> str:
    """Return the text of the page after `MARKER`."""
    settings, blocks = load_settings(), []
    for section, heading, introduction in SECTIONS:
        blocks += [f"## {heading}", introduction, format_table(section, settings)]
    blocks += ["## Catalogue entries", ", ".join(f"`{name}`" for name in read_catalog()) + "."]
    return "\n" + "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER + generate_reference(), "utf-8")
