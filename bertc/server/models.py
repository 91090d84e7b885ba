"""Served models: their names, input validation, and results as JSON."""

from collections.abc import Sequence
from functools import lru_cache
from os.path import abspath
from pathlib import Path
from typing import Any

from fastapi import Request

from bertc.errors import UserError
from bertc.files import to_json_value
from bertc.kinds import get_predictor_class
from bertc.server.batching import Batcher, Options, count_characters
from bertc.server.errors import RequestError, build_limit_error
from bertc.server.responses import encode_json
from bertc.server.schemas import MAX_CHARACTERS
from bertc.text.windows import Texts

MAX_SMALL_REQUEST_SIZE = 1_000
"""In characters, plus one for each entry of the request's word lists."""
LONG_TEXT_CHARACTERS = 5_000
"""A text is never split across batches, so a longer one would block the other requests in its queue."""
INLINE_SECONDS = 0.05


class ServedModel:
    """A predictor with separate queues for small requests, large requests and long texts."""

    def __init__(self, name: str, predictor: Any) -> None:
        self.name, self.predictor, self.kind = name, predictor, predictor.kind
        self.inputs, self.options = predictor.get_argument_names()
        self._small_batcher = Batcher(self._predict_batch, INLINE_SECONDS)
        self._large_batcher, self._long_text_batcher = (
            Batcher(self._predict_batch),
            Batcher(self._predict_batch),
        )
        self._predict_batch(
            [["你好。"] * len(self.inputs)], {}
        )  # Warm up: the first call triggers lazy loading.

    async def predict(
        self, texts: Sequence[str | list[str]], options: Options, request: Request
    ) -> list[bytes]:
        """Return one JSON-encoded result for each text or pair."""
        if unknown_options := options.keys() - self.options:
            raise UserError(f"{min(unknown_options)}: the model {self.name} has no such option.")
        inputs: list[Texts] = [
            [model_input] if isinstance(model_input, str) else model_input for model_input in texts
        ]
        for index, model_input in enumerate(inputs):
            if len(model_input) != len(self.inputs):
                expected = f"a list, [{', '.join(self.inputs)}]" if self.inputs[1:] else "a string"
                raise UserError(f"texts[{index}]: the model {self.name} needs {expected}.")
        if (size := count_characters(inputs)) > MAX_CHARACTERS:
            raise build_limit_error(f"texts: a total of {size:,}", MAX_CHARACTERS, "characters")
        size += sum(len(words) for words in options.values() if isinstance(words, list | dict))
        is_long = any(sum(map(len, model_input)) > LONG_TEXT_CHARACTERS for model_input in inputs)
        batcher = (
            self._small_batcher
            if size <= MAX_SMALL_REQUEST_SIZE
            else self._long_text_batcher
            if is_long
            else self._large_batcher
        )
        return await batcher.submit(inputs, options, request.is_disconnected) if inputs else []

    def _predict_batch(self, inputs: list[Texts], options: Options) -> list[bytes]:
        for name in ("dictionary", "force"):
            if words := options.get(name):
                entries = tuple(words.items() if isinstance(words, dict) else words)
                options = options | {name: _build_dictionary(entries)}
        results = self.predictor.predict(*map(list, zip(*inputs, strict=True)), **options)
        if self.kind == "corrector":
            results = [
                {"corrected": self.predictor.line(edits, text), "edits": edits}
                for (text,), edits in zip(inputs, results, strict=True)
            ]
        return [encode_json(to_json_value(result)) for result in results]


@lru_cache(maxsize=4)
def _build_dictionary(entries: tuple[Any, ...]) -> Any:
    """Return the tagger dictionary of `entries`, cached across a request's batches."""
    from bertc.tasks.tagger.dictionary import Dictionary

    return Dictionary(entries)


def load_models(bundles: Sequence[str], device: str = "auto", precision: str = "auto") -> list[ServedModel]:
    """Return the models, each named by its path's last component, or by the full path if that is shared."""
    from bertc.bundles.bundle import get_bundle_kind

    kinds = {bundle: get_bundle_kind(bundle) for bundle in bundles}
    names = [Path(abspath(bundle)).name for bundle in kinds]  # noqa: PTH100  # Keeps a symlink's name.
    return [
        ServedModel(
            name if names.count(name) == 1 else bundle,
            get_predictor_class(kind).from_pretrained(bundle, device, precision),
        )
        for name, (bundle, kind) in zip(names, kinds.items(), strict=True)
    ]


def select_model(models: Sequence[ServedModel], name: str | None, kind: str | None) -> ServedModel:
    """Return the only model that matches `name` and `kind`. None matches any value."""
    matching = [model for model in models if kind in (None, model.kind) and name in (None, model.name)]
    if not kind:
        matching = [model for model in matching if model.kind not in ("corrector", "tagger")] or matching
    if len(matching) > 1:
        raise UserError(f"model: give one of {', '.join(model.name for model in matching)}.")
    if not matching:
        served = ", ".join(f"{model.name} ({model.kind})" for model in models)
        detail = f"No {kind or 'model'}{' of that name' if name else ''} is here, only {served}."
        raise RequestError(404, "model_not_found", detail)
    return matching[0]
