"""The keys that name result directories. The paths and the job graph are in rules/.

A key hashes everything that can change a stage's result, and nothing else. An existing directory is therefore
valid without another record, and reverting a setting reuses its earlier results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from bertc.errors import remove_credentials
from bertc.kinds import get_task_kinds
from bertc.settings import Settings, Source, Task
from bertc.settings.task import ExampleTask, OnlineStudent, TextStudent, get_teacher, get_unlabelled_sources
from bertc.tasks.corpus_exclusion import list_exclusion_inputs
from bertc.workflow.digests import compute_digest
from bertc.workflow.inputs import describe_source

# Increment a version when its stage's behaviour changes. A task kind has its own, `Task.version`.
VERSIONS = {
    "fetch": 2, "check": 2, "corpus": 1, "overlap": 2, "vocab": 1, "tokens": 1, "pretrain": 1,
    "start_from": 1, "further": 1, "further_on_task": 1, "calibrate": 2, "terms": 1, "score": 2, "result": 2,
    "bundle": 3, "keep_layers": 1, "import_teacher": 1, "int8": 1, "splits": 1, "ngrams": 1,
}  # fmt: skip
HELD_OUT_SUFFIX = ".held_out"
"""Appended to a model's name, it names the scores on held-out data. Test names contain no dot."""
_DISTILLATION_FIELDS = (
    OnlineStudent.model_fields | TextStudent.model_fields
).keys() - Task.model_fields.keys()


@dataclass(frozen=True, eq=False)
class Key:
    """The settings and inputs that one job's key covers. `str` returns the digest."""

    stage: str
    name: str
    """The name of the job's task, test or bundle, or otherwise of its stage."""
    settings: dict[str, Any]
    inputs: dict[str, "Key"]
    """The keys of the results that it reads, by the names that its rule gives them."""

    @property
    def version(self) -> int:
        return VERSIONS.get(self.stage) or get_task_kinds()[self.stage].version

    @cached_property
    def digest(self) -> str:
        return compute_digest(
            [self.version, self.settings, {name: str(key) for name, key in self.inputs.items()}]
        )

    @property
    def title(self) -> str:
        """The job's display name."""
        omits_stage = self.stage in (self.name, "start_from") or self.stage not in VERSIONS
        return self.name if omits_stage else f"{self.stage} {self.name}"

    def __str__(self) -> str:
        return self.digest


class Keys:
    """The key of every job that a config requires. `contents` is the result of `hash_local_inputs`."""

    def __init__(self, settings: Settings, contents: Mapping[str, str]) -> None:
        self._settings, self._contents = settings, contents
        self._describe_source = partial(describe_source, contents=contents)
        self.all: list[Key] = []
        """In topological order: each key follows its inputs."""
        self.keep_layers: Key | None = None
        self.further: Key | None = None
        # Indexed by task name.
        self.check: dict[str, Key] = {}
        self.splits: dict[str, Key] = {}
        """No other key has these as inputs, because each covers the task's data itself."""
        self.overlap: dict[str, Key] = {}
        self.seen: dict[str, Key] = {}
        """The subset of `overlap` for tasks whose scores exclude the rows that overlap the corpus."""
        self.further_on_task: dict[str, Key] = {}
        self.import_teacher: dict[str, Key] = {}
        self.task: dict[str, Key] = {}
        self.calibrate: dict[str, Key] = {}
        self.terms: dict[str, Key] = {}
        # Indexed by test name.
        self.score: dict[str, Key] = {}
        self.result: dict[str, Key] = {}
        # Indexed by task name or `backbone`.
        self.bundle: dict[str, Key] = {}
        self.int8: dict[str, Key] = {}
        """These are built only on request, so they are not in `all`."""
        self._add_corpus()
        self._add_backbone()
        backbone = self.further or self.keep_layers or self.pretrain
        if backbone.stage in ("pretrain", "further"):
            self._add_score(f"backbone{HELD_OUT_SUFFIX}", None, {}, model=backbone)
        self._add_bundle("backbone", backbone, [])
        for name in sorted(settings.tasks, key=lambda name: len(settings.get_teacher_chain(name))):
            task = settings.tasks[name]
            model = self._add_task(name, task, backbone)
            self._add_bundle(name, model, self._add_scores(name, task, model))

    def get_test_id(self, source: Source) -> str:
        """Return a digest of a test's data, which is independent of the test's name."""
        return compute_digest(self._describe_source(source))

    def get_test_ids(self, task_name: str) -> dict[str, str]:
        """Return the `get_test_id` of each of a task's tests, by test name."""
        tests = self._settings.tasks[task_name].tests
        return {name: self.get_test_id(source) for name, source in tests.items()}

    def _add_corpus(self) -> None:
        settings = self._settings
        self._anonymised = {"anonymised": True} if settings.vocab.anonymised else {}
        excluded = [
            compute_digest([self._describe_source(source), task.kind])
            for source, task in list_exclusion_inputs(settings)
        ]
        corpus = settings.corpus.model_dump(exclude_none=True) | self._anonymised
        corpus |= {
            "sources": list(map(self._describe_source, settings.corpus.sources)),
            "exclude": sorted(excluded),
        }
        self.fetch = self._add_key(
            "fetch", corpus | {"errors": self._describe_noise()["errors"].get("strokes")}
        )
        self.corpus = self._add_key("corpus", corpus)

    def _add_backbone(self) -> None:
        settings, backbone = self._settings, self._settings.backbone
        # The continued run is identified by its content, not by its path.
        continued_run = settings.pretrain.continue_from
        continuation = {"continue_from": self._contents[continued_run]} if continued_run else {}
        if backbone.start_from:
            model = self._contents.get(backbone.start_from, backbone.start_from)
            self.pretrain = self._add_key("start_from", {"model": model}, "pretrain")
            corpus_input = {"corpus": self.corpus} if self._anonymised else {}
            self.vocab = self._add_key(
                "vocab", self._anonymised, "vocab", backbone=self.pretrain, **corpus_input
            )
        else:
            self.vocab = self._add_key(
                "vocab", settings.vocab.model_dump(exclude_none=True) | continuation, corpus=self.corpus
            )
        self.tokens = self._add_key("tokens", {}, corpus=self.corpus, vocab=self.vocab)
        ngrams = settings.ngrams.model_dump() | {"public": [s.is_public for s in settings.corpus.sources]}
        self.ngrams = self._add_key("ngrams", ngrams, tokens=self.tokens, vocab=self.vocab)
        if not backbone.start_from:
            shape: dict[str, Any] = {"heads": backbone.head_count, "geglu": backbone.geglu_width}
            # BERT's layout has a different default width, so an explicit `geglu` must change the key.
            if backbone.positions == "learned" and backbone.geglu:
                default_backbone = backbone.model_copy(update={"geglu": None})
                shape |= {"geglu_is_stated": True} if backbone.geglu == default_backbone.geglu_width else {}
            training_config = self._describe_noise() | {
                "seed": settings.seed,
                "backbone": backbone.model_dump(exclude={"keep_layers"}, exclude_none=True) | shape,
                "pretrain": settings.pretrain.model_dump(exclude_none=True) | continuation,
            }
            self.pretrain = self._add_key("pretrain", training_config, vocab=self.vocab, tokens=self.tokens)
        if backbone.keep_layers:
            self.keep_layers = self._add_key(
                "keep_layers", {"kept": backbone.keep_layers}, backbone=self.pretrain
            )
        if settings.further.tokens:
            training_config = self._describe_continued_pretraining() | {"tokens": settings.further.tokens}
            initial_backbone = self.keep_layers or self.pretrain
            self.further = self._add_key(
                "further", training_config, backbone=initial_backbone, vocab=self.vocab, tokens=self.tokens
            )

    def _add_task(self, name: str, task: Task, backbone: Key) -> Key:
        """Add the keys of a task's stages, and return that of the model which is scored and exported."""
        settings = self._settings
        # The key covers the tests, because training excludes the examples that overlap them.
        data = {
            "train": list(map(self._describe_source, task.train)),
            "train_shares": _normalize_sampling_weights(task.train),
            "dev": list(map(self._describe_source, task.dev)),
            "tests": sorted(set(map(self.get_test_id, task.tests.values()))),
        }
        # For an imported backbone, `auto` is resolved only after the model is loaded.
        resolved_task = task if settings.backbone.start_from else task.resolve_auto_for_small_backbone()
        # The teacher is covered as an input. Without one, the distillation settings have no effect.
        excluded_fields = (
            {"teacher", "unlabelled"} if (teacher := get_teacher(task)) else _DISTILLATION_FIELDS
        )
        task_settings = (
            resolved_task.model_dump(exclude={"seed", *task.decoding, *excluded_fields}, exclude_none=True)
            | data
        )
        if isinstance(task, ExampleTask) and data["train_shares"]:
            # Stored models without this field were trained on unmixed sources.
            task_settings["applies_shares"] = True
        if unlabelled := get_unlabelled_sources(task):
            task_settings["unlabelled"] = list(map(self._describe_source, unlabelled))
        decoding = task.model_dump(include=set(task.decoding) - {"ngrams"})  # An input covers that setting.
        decoding |= {
            name: self._describe_source(value)
            for name, value in task
            if name in decoding and isinstance(value, Source)
        }
        source_caps = [getattr(source, "max_false_alarms", None) for source in task.dev]
        if any(cap is not None for cap in source_caps):
            decoding["dev_source_max_false_alarms"] = source_caps
        terms = (
            {"terms": list(map(self._describe_source, settings.terms))}
            if settings.terms and task.uses_terms
            else {}
        )
        teacher_check = {"teacher_check": str(self.check[teacher])} if teacher in settings.tasks else {}
        self.check[name] = self._add_key("check", task_settings | terms | teacher_check, name)
        split_settings = {part: data[part] for part in ("train", "dev", "tests")}
        split_settings |= {"kind": task.kind, "version": task.version, "split": task.get_split_settings()}
        self.splits[name] = self._add_key("splits", split_settings, name)
        self._add_overlap(name, task, data)
        if task.further_epochs:
            pretraining_settings = data | {"kind": task.kind, "recipe": 1, "epochs": task.further_epochs}
            pretraining_settings |= task.get_split_settings()
            # The stored keys of these two kinds include this field, and must remain valid.
            if task.kind in ("corrector", "tagger") and not task.dev:
                pretraining_settings["splits_dev"] = True
            backbone = self._add_key(
                "further_on_task",
                self._describe_continued_pretraining() | pretraining_settings,
                name,
                backbone=backbone,
            )
            self.further_on_task[name] = backbone
        training_config = {"seed": settings.get_task_seed(task), "task": task_settings}
        inputs = {"backbone": backbone}
        if task.uses_corpus:
            training_config, inputs = (
                training_config | self._describe_noise(),
                inputs | {"tokens": self.tokens},
            )
        if name in self.seen and (task.keep_best or not decoding):
            inputs["seen"] = self.seen[name]  # Training then computes development scores.
        if teacher in settings.tasks:
            inputs["teacher"] = self.task[teacher]
        elif teacher:
            import_settings = {"model": self._contents.get(teacher, teacher), "kind": task.kind}
            inputs["teacher"] = self.import_teacher[name] = self._add_key(
                "import_teacher", import_settings, name
            )
        model = self.task[name] = self._add_key(task.kind, training_config, name, **inputs)
        if decoding:
            inputs = {
                "model": model,
                "corpus": self.corpus,
                "tokens": self.tokens,
                "seen": self.seen[name],
            } | ({"ngrams": self.ngrams} if task.uses_ngrams else {})
            model = self.calibrate[name] = self._add_key("calibrate", decoding, name, **inputs)
        if terms:
            model = self.terms[name] = self._add_key("terms", terms, name, model=model)
        return model

    def _add_overlap(self, name: str, task: Task, data: dict[str, Any]) -> None:
        """Add the key of the corpus scan. It covers the task's data and none of its hyperparameters."""
        inputs = {"corpus": self.corpus} if is_trained_on_corpus(self._settings, task) else {}
        excludes_rows = task.scores_unseen_only and bool(inputs)
        if not (task.tests or excludes_rows):
            return
        settings = {part: data[part] for part in ("train", "dev", "tests")}
        settings |= {"kind": task.kind, "version": task.version}
        if not task.dev:  # The development rows are then split off `train`.
            settings |= task.get_split_settings()
        self.overlap[name] = self._add_key("overlap", settings, name, **inputs)
        if excludes_rows:
            self.seen[name] = self.overlap[name]

    def _add_scores(self, name: str, task: Task, model: Key) -> list[Key]:
        """Add the keys of a model's scores, and return those that go on its card."""
        inputs = {"model": model}
        if name in self.further_on_task:
            inputs["further"] = self.further_on_task[name]
        corpus = {"corpus": self.corpus} if is_trained_on_corpus(self._settings, task) else {}
        overlap = {"overlap": self.overlap[name]} if task.tests else {}
        overlap |= {"seen": self.seen[name]} if name in self.seen else {}
        test_results = [
            self._add_score(test, name, self._describe_source(source), **inputs, **corpus, **overlap)
            for test, source in task.tests.items()
        ]
        if task.uses_corpus:
            return [
                *test_results,
                self._add_score(name + HELD_OUT_SUFFIX, name, {}, **inputs, **corpus, tokens=self.tokens),
            ]
        self._add_score(name + HELD_OUT_SUFFIX, name, {}, **inputs)
        return test_results

    def _add_score(self, name: str, task: str | None, test_settings: dict[str, Any], **inputs: Key) -> Key:
        self.score[name] = self._add_key("score", test_settings, name, **inputs)
        described = describe_settings(self._settings, task) | {"name": task}
        self.result[name] = self._add_key("result", described, name, score=self.score[name])
        return self.result[name]

    def _add_bundle(self, name: str, model: Key, scores: list[Key]) -> None:
        described = describe_settings(self._settings, name if name in self._settings.tasks else None)
        if name in self._settings.tasks and (teachers := self._settings.get_teacher_chain(name)):
            described["teachers"] = [describe_settings(self._settings, teacher) for teacher in teachers]
        inputs = {f"scores of {score.name}": score for score in scores}
        self.bundle[name] = self._add_key("bundle", described, name, model=model, **inputs)
        self.int8[name] = Key("int8", name, {}, {"bundle": self.bundle[name]})

    def _add_key(self, stage: str, settings: dict[str, Any], name: str = "", /, **inputs: Key) -> Key:
        self.all.append(Key(stage, name or stage, settings, inputs))
        return self.all[-1]

    def _describe_continued_pretraining(self) -> dict[str, Any]:
        further = self._settings.further.model_dump(exclude={"tokens"}, exclude_none=True)
        return self._describe_noise() | {"seed": self._settings.seed, "further": further}

    def _describe_noise(self) -> dict[str, Any]:
        """Return the settings that determine the sampled and corrupted text, apart from the token shards."""
        errors = self._settings.errors
        files = {name: self._describe_source(value) for name, value in errors if isinstance(value, Source)}
        sampling_weights = _normalize_sampling_weights(self._settings.corpus.sources)
        return {"errors": errors.model_dump(exclude_none=True) | files, "shares": sampling_weights}


def is_trained_on_corpus(settings: Settings, task: Task) -> bool:
    """Return whether the task's model is trained on the cleaned corpus at any stage."""
    return task.uses_corpus or not settings.backbone.start_from or bool(settings.further.tokens)


def describe_settings(settings: Settings, name: str | None) -> dict[str, Any]:
    """Return the settings of task `name`, or of the backbone, with the names and terms that keys omit."""
    described = settings.model_dump(mode="json", exclude={"run", "tasks", "removed"}, exclude_none=True)
    task = settings.tasks[name] if name else None
    if settings.backbone.start_from:
        described["backbone"] = settings.backbone.model_dump(
            include={"start_from", "keep_layers"}, exclude_none=True
        )
        del described["vocab"], described["pretrain"]
    if not settings.further.tokens and not (task and task.further_epochs):
        del described["further"]
    if not (task and task.uses_ngrams):
        del described["ngrams"]
    if not (settings.terms and task and task.uses_terms):
        del described["terms"]
    if task:
        unused = set() if get_teacher(task) else _DISTILLATION_FIELDS
        described["task"] = task.model_dump(mode="json", exclude=unused, exclude_none=True)
    return remove_credentials(described)


def _normalize_sampling_weights(sources: Sequence[Source]) -> list[float | None]:
    """Return each source's `share`. If all are set, they are normalised to sum to 1."""
    weights = [source.share for source in sources if source.share]
    if len(sources) == 1 or not weights:
        return []
    total = sum(weights) if len(weights) == len(sources) else 1
    return [source.share and round(source.share / total, 12) for source in sources]
