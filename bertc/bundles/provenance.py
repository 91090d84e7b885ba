"""A model's data sources and their licence terms. No credit has a local name, and torch is not imported."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import yaml

from bertc.settings import Settings, Source
from bertc.settings.data import get_public_names
from bertc.settings.task import get_unlabelled_sources

CARD = "README.md"
BASE_MODEL, TEACHER, TEST = "Base model", "Teacher", "Test"
CORPUS_USES = PRETRAINING, FINE_TUNING_TEXT = "Pretraining", "Fine-tuning text"
HUB_DATA, HUB_MODEL, LOCAL = "Hugging Face data set ", "Hugging Face model ", "Local files"
NOT_STATED = "Not stated"


class DataUse(NamedTuple):
    use: str
    name: str
    """A name that is safe to publish."""
    source: Source
    test: str | None = None
    """The name in the config, if the source is a test."""


class Credit(NamedTuple):
    """A row of a card's "Data and terms" table, stored in the manifest's `provenance`."""

    use: str
    name: str
    origin: str
    terms: str
    inherited: bool = False
    """Whether it comes from an ancestor of this model."""


def list_data_uses(settings: Settings, task: str | None) -> list[DataUse]:
    """Return the training and test sources of `task`, or of the backbone if `task` is None."""
    task_settings = settings.tasks[task] if task is not None else None
    # One rate for each pretraining stage on the corpus.
    error_rates = [] if settings.backbone.start_from else [settings.pretrain.error_rate]
    error_rates += [settings.further.error_rate] if settings.further.tokens else []
    # A corrector trains on corrupted copies of the corpus, regardless of its backbone.
    uses_corpus = task_settings is not None and task_settings.uses_corpus
    sources_by_use: dict[str, Sequence[Source]] = {}
    if error_rates or uses_corpus:
        sources_by_use[PRETRAINING if error_rates else FINE_TUNING_TEXT] = settings.corpus.sources
    uses_synthetic_errors = (
        uses_corpus
        or any(error_rates)
        or (task_settings and task_settings.further_epochs and settings.further.error_rate)
    )
    if uses_synthetic_errors and settings.errors.shape and settings.errors.strokes:
        sources_by_use["Look-alike characters"] = [settings.errors.strokes]
    if task_settings is not None:
        sources_by_use |= {
            "Fine-tuning": task_settings.train,
            "Unlabelled text": get_unlabelled_sources(task_settings),
            "Development": task_settings.dev,
        }
        sources_by_use["Built-in terms"] = settings.terms if task_settings.uses_terms else []
        sources_by_use |= {
            f"The task's {name}": [value] for name, value in task_settings if isinstance(value, Source)
        }
    data_uses = [
        DataUse(use, name, source)
        for use, sources in sources_by_use.items()
        for name, source in zip(get_public_names(sources), sources, strict=True)
    ]
    tests = task_settings.tests if task_settings else {}
    return data_uses + [
        DataUse(TEST, get_public_names([source])[0], source, test) for test, source in tests.items()
    ]


def build_data_credits(data_uses: Sequence[DataUse]) -> list[Credit]:
    return [
        Credit(use, source.name or test or name, _describe_origin(source), source.terms or NOT_STATED)
        for use, name, source, test in data_uses
    ]


def build_base_model_credit(hub_id: str | None, terms: str = "Its own data and terms also apply") -> Credit:
    """Return the credit of a base model. Without `hub_id` it is a local directory, which is not named."""
    return Credit(
        BASE_MODEL, hub_id or "an existing backbone", HUB_MODEL + hub_id if hub_id else LOCAL, terms
    )


def build_teacher_credits(settings: Settings, task: str, hub_id: str | None) -> list[Credit]:
    """Return the credits of the teacher of `task`, and of its data if it is a task of this config.

    `hub_id` identifies an external teacher.
    """
    terms, teachers = "Its own data and terms also apply", settings.get_teacher_chain(task)
    if not teachers:
        return [
            Credit(TEACHER, hub_id or "an existing model", HUB_MODEL + hub_id if hub_id else LOCAL, terms)
        ]
    student_credits = build_data_credits(list_data_uses(settings, task))
    teacher_data_credits = build_data_credits(
        [data_use for data_use in list_data_uses(settings, teachers[0]) if data_use.use != TEST]
    )
    return [
        Credit(TEACHER, teachers[0], "Trained with it", terms),
        *(
            credit._replace(inherited=True)
            for credit in teacher_data_credits
            if credit not in student_credits
        ),
    ]


def _describe_origin(source: Source) -> str:
    if source.hub:
        return HUB_DATA + source.hub
    if source.package:
        return f"Python package {source.package} {source.version}"
    if source.url:
        url = urlsplit(source.url)
        return f"{url.hostname}{url.path}"
    return LOCAL


def parse_card_credits(directory: Path, hub_id: str | None) -> list[Credit]:
    """Return the credits in a model card, for models of bertc 0.2.0 or earlier and third-party models."""
    if not (directory / CARD).is_file():
        return []
    text = (directory / CARD).read_text("utf-8-sig", errors="replace")
    section = text.partition("\n## Data and terms\n")[2]
    if section and "Made with bertc." in text:
        return _parse_credit_table(section)
    metadata = None
    with suppress(yaml.YAMLError):
        metadata = (header := re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)) and yaml.safe_load(header[1])
    if not isinstance(metadata, dict):
        return []
    licences = ", ".join(_get_strings(metadata.get("license")) + _get_strings(metadata.get("license_name")))
    credits = [build_base_model_credit(hub_id, f"The licence on its card is {licences}")] if licences else []
    names = _get_strings(metadata.get("datasets"))
    return credits + [Credit(PRETRAINING, name, HUB_DATA + name, NOT_STATED) for name in names]


def _get_strings(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _parse_credit_table(section: str) -> list[Credit]:
    """Parse the card of an old bundle. It names local sources by path, so those names are replaced."""

    def unescape_markdown(text: str) -> str:
        return re.sub(r"\\(.)", r"\1", text.strip())

    credits: list[Credit] = []
    if base := re.search("^It starts from (.*), whose own", section, re.MULTILINE):
        credits.append(build_base_model_credit(unescape_markdown(base[1]) if "/" in base[1] else None))
    rows = [re.findall(r"((?:\\.|[^|\\])*)\|", line[1:]) for line in section.split("\n") if line[:1] == "|"]
    for use, name, origin, terms in (map(unescape_markdown, row) for row in rows[2:] if len(row) == 4):
        source_number = 1 + sum(credit.use == use for credit in credits)
        credits.append(Credit(use, f"local data {source_number}" if origin == LOCAL else name, origin, terms))
    return credits
