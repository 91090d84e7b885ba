"""Bundles: a trained model as one self-contained directory, whose encoder transformers can also load.

Modules that need torch are imported lazily, because an ONNX bundle runs without torch.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import safetensors.numpy
from pydantic import TypeAdapter, ValidationError
from tokenizers import pre_tokenizers

from bertc.bundles.int8_selection import (
    INT8_FILES,
    INT8_GRAPHS,
    INT8_RECORD,
    read_int8_record,
    select_int8_graphs,
)
from bertc.bundles.model_files import (
    CONFIG,
    HEAD,
    REIMPORT_HINT,
    RELEASED_FILES,
    RELEASED_TOKENIZER,
    WEIGHTS,
    check_tensors,
    compute_checksum,
    detect_released_kind,
    locate_model,
    read_json_object,
    resolve_hub_id,
    wrap_tensor_read_errors,
)
from bertc.bundles.onnx_encoder import GRAPHS, OnnxEncoder
from bertc.bundles.provenance import CARD, Credit, parse_card_credits
from bertc.errors import UserError
from bertc.files import link_tree, write_atomically, write_json
from bertc.kinds import get_task_kinds
from bertc.model.arrays import Array
from bertc.settings import Run
from bertc.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bertc.model.base import BaseEncoder

FORMAT = 4
"""The latest, for attachments or a task's transformers layout. `graphs` needs 3, `terms` or `outside` 2."""
MANIFEST = "bertc.json"
TERMS = "terms.json"
ATTACHMENTS = "ngrams*"
"""The pattern of the files that a task reads itself. Every copy and export of a bundle includes them."""
LOADED_FILES = [
    MANIFEST,
    WEIGHTS,
    *GRAPHS.values(),
    *INT8_FILES,
    HEAD,
    TERMS,
    CONFIG,
    "tokenizer.json",
    "tokenizer_options.json",
]
SAVED_FILES = [*LOADED_FILES, CARD, "tokenizer_config.json"]


@dataclass
class Bundle:
    kind: str
    """`backbone`, or a task kind."""
    encoder: "BaseEncoder"
    """In an ONNX bundle, an `OnnxEncoder` with the same call signature."""
    tokenizer: Tokenizer
    head: dict[str, Array]
    """The task head's tensors. In an ONNX bundle, numpy arrays of those that are not in its graphs."""
    info: dict[str, Any]
    """The task's settings and training metadata. It must be JSON-serialisable."""
    terms: dict[str, str | None] = field(default_factory=dict)
    """The user's domain terms, each mapped to its part of speech or None."""
    provenance: list[Credit] = field(default_factory=list)
    """Data sources and their licence terms. Before export, those of the base model."""
    attachments: dict[str, Path] = field(default_factory=dict)
    """Maps each file name that matches `ATTACHMENTS` to the file's current path."""


@dataclass(frozen=True)
class Card:
    """The part of a model card that is specific to a task kind."""

    title: str
    hub_task: str
    example: str
    """Imports, a blank line, then code that may use `model`, the bundle's name."""
    limits: Sequence[str]
    metrics: Mapping[str, str] = field(default_factory=dict)
    """Maps a field of the score file to its display name."""


def save_bundle(bundle: Bundle, folder: Path) -> None:
    """Write `bundle` to the directory `folder`, which must be new, empty or an existing bundle."""
    from bertc.bundles import hf_backbone, hf_layout, weights
    from bertc.model.encoder import Encoder

    check_replaceable(folder)
    encoder: Any = bundle.encoder
    layout = hf_layout.build_layout(bundle.kind, encoder, bundle.head, bundle.info)
    with write_atomically(folder) as directory:
        save_bundle_without_encoder(bundle, directory)
        if isinstance(encoder, Encoder):
            weights.save_encoder(encoder, bundle.tokenizer.pad_id, layout, directory)
        else:
            hf_backbone.save_hf_encoder(encoder, layout, directory)
        hf_layout.save_hf_tokenizer(
            bundle.kind, encoder, bundle.tokenizer, bundle.info.get("window"), layout.task, directory
        )
        if layout.config:
            entries = {"format": 4, "hf_task": layout.task, "checksum": compute_checksum(directory / WEIGHTS)}
            write_json(directory / MANIFEST, _read_manifest(directory / MANIFEST) | entries)


def check_replaceable(directory: Path) -> None:
    """Raise UserError if `directory` holds anything but a bundle, because saving replaces all of it."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise UserError(f"{directory} is a file. Specify a new or empty directory.")
    other_names = sorted(path.name for path in directory.iterdir())
    if MANIFEST in other_names:
        patterns = [*SAVED_FILES, ATTACHMENTS, ".snakemake_timestamp"]
        other_names = [name for name in other_names if not any(fnmatchcase(name, item) for item in patterns)]
    if other_names:
        raise UserError(
            f"Saving into {directory} would delete {other_names[0]}. Specify a new or empty directory."
        )


def save_bundle_without_encoder(bundle: Bundle, directory: Path, graphs: Sequence[str] = ()) -> None:
    """Write every file but the encoder's and the card. `graphs` names the graphs of an ONNX export."""
    from bertc.model.encoder import Encoder

    directory.mkdir()
    encoder, tokenizer = bundle.encoder, bundle.tokenizer
    is_hf = not isinstance(encoder, Encoder)
    manifest: dict[str, Any] = {
        "format": 2 if is_hf else 1,
        "kind": bundle.kind,
        # In a manifest, `outside` denotes a transformers encoder, whose shape is in config.json.
        "shape": {"outside": True} if is_hf else asdict(cast(Encoder, encoder).shape),
        "info": bundle.info,
    }
    if graphs:
        manifest |= {"format": 3, "graphs": list(graphs)}
    if tokenizer.by_character:
        manifest["by_character"] = True
    if bundle.provenance:
        manifest["provenance"] = [credit._asdict() for credit in bundle.provenance]
    if bundle.head:
        manifest |= _write_head(bundle.head, directory)
    for name, path in bundle.attachments.items():
        shutil.copyfile(path, directory / name)
    _write_manifest(manifest, bundle.terms, directory)
    tokenizer.save(directory)


def copy_bundle(
    source_directory: Path,
    output_directory: Path,
    *,
    info: dict[str, Any] | None = None,
    terms: dict[str, str | None] | None = None,
    extra_tensors: Mapping[str, Array] | None = None,
    attachments: Mapping[str, Path] | None = None,
) -> None:
    """Copy a bundle with a new `info`, `terms` or `attachments`. The weights are linked.

    `extra_tensors` are added to the head. No graph may include them, because the int8 graphs are kept.
    """
    manifest = _read_manifest(source_directory / MANIFEST)
    with write_atomically(output_directory) as temporary_directory:
        link_tree(source_directory, temporary_directory)
        if extra_tensors:
            manifest |= _extend_head(extra_tensors, temporary_directory)
        for name, path in (attachments or {}).items():
            shutil.copyfile(path, temporary_directory / name)
        _write_manifest(manifest | {"info": info or manifest["info"]}, terms or {}, temporary_directory)


def _extend_head(tensors: Mapping[str, Array], directory: Path) -> dict[str, Any]:
    """Add `tensors` to the head in `directory`, and return the manifest entry that lists all shapes."""
    from bertc.bundles.weights import read_tensors

    path, int8_record = directory / HEAD, read_int8_record(directory)
    head = read_tensors(path) if path.exists() else {}
    path.unlink(missing_ok=True)  # It may be a link to another bundle's file.
    manifest_entry = _write_head(head | dict(tensors), directory)
    if int8_record:
        write_json(
            directory / INT8_RECORD, int8_record | {"checksum": compute_checksum(directory / WEIGHTS, path)}
        )
    return manifest_entry


def _write_head(head: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Write the head's tensors, and return the manifest entry that lists their shapes."""
    from bertc.bundles.weights import write_tensors

    write_tensors(head, directory / HEAD)
    return {"head": {name: list(tensor.shape) for name, tensor in sorted(head.items())}}


def _write_manifest(manifest: dict[str, Any], terms: dict[str, str | None], directory: Path) -> None:
    if terms:
        manifest = manifest | {"format": max(manifest["format"], 2), "terms": len(terms)}
        write_json(directory / TERMS, terms)
    if any(directory.glob(ATTACHMENTS)):
        manifest = manifest | {"format": 4}
    write_json(directory / MANIFEST, manifest)


def load_bundle(
    name: str | Path, kind: str | None = None, trainable: bool = False, run: Run | None = None
) -> Bundle:
    """Return the fp32 model in a directory or at a hub id. A `Path` is never treated as a hub id.

    The layout may be a bundle, a released BERTc model or a transformers model. Raises UserError if the model
    is not of `kind`, or if it is in ONNX and `trainable` is set. With `run`, the model only predicts, and its
    encoder is the bundle's int8 graphs if those are the fastest that `run` allows.
    """
    directory, actual_kind = _identify_model(name)
    if kind not in (None, actual_kind):
        raise UserError(f"{name} is a {actual_kind}, and a {kind} is needed here.")
    is_native = (directory / MANIFEST).exists()
    is_onnx = is_native and "onnx" in _read_manifest(directory / MANIFEST)["info"]
    if is_onnx and trainable:
        raise UserError(f"{name} is in ONNX, and only predicts. Use the model that it was exported from.")
    if is_native:
        directory = locate_model(name, [*LOADED_FILES, ATTACHMENTS])
    int8_graphs = select_int8_graphs(directory, run) if run else []
    if not is_onnx and not int8_graphs and find_spec("torch") is None:
        raise UserError(
            f"{name} is not in ONNX, the only format that this light install of bertc runs. Export it with "
            "`bertc onnx` in a full install."
        )
    if is_native:
        bundle = _load_native_bundle(directory, int8_graphs)
    else:
        bundle = (
            _load_released_bundle(name)
            if (directory / RELEASED_TOKENIZER).exists()
            else _load_hf_bundle(name)
        )
    if bundle.tokenizer.size != bundle.encoder.vocabulary:
        raise UserError(
            f"The tokenizer of {name} has {bundle.tokenizer.size} tokens, but its encoder has "
            f"{bundle.encoder.vocabulary}. They come from different models."
        )
    bundle.provenance = read_provenance(directory, resolve_hub_id(name))
    return bundle


def read_provenance(directory: Path, repository: str | None = None) -> list[Credit]:
    """Return the credits of the model in `directory`. `repository` is its hub id, if it has one."""
    manifest = _read_manifest(directory / MANIFEST) if (directory / MANIFEST).exists() else {}
    if "provenance" not in manifest:
        if repository:
            with suppress(UserError):  # A model whose other files are cached still loads offline.
                directory = locate_model(repository, [CARD])
        return parse_card_credits(directory, repository)
    try:
        return TypeAdapter(list[Credit]).validate_python(manifest["provenance"])
    except ValidationError:
        raise UserError(
            f"{directory / MANIFEST} has no valid `provenance`. Fetch or export it again."
        ) from None


def get_bundle_kind(name: str | Path) -> str:
    """Return `backbone` or the task kind of the model `name`, without loading its weights."""
    return _identify_model(name)[1]


def _identify_model(name: str | Path) -> tuple[Path, str]:
    """Return the directory and kind. Only small files are fetched, so a wrong kind fails quickly."""
    directory = locate_model(name, [MANIFEST, *RELEASED_FILES])
    if (directory / MANIFEST).exists():
        kind = _read_manifest(directory / MANIFEST)["kind"]
        if kind not in ("backbone", *get_task_kinds()):
            raise UserError(f"{name} is a {kind}, which this bertc has no task for. Upgrade bertc.")
        return directory, kind
    if (directory / RELEASED_TOKENIZER).exists():
        return directory, detect_released_kind(directory)
    if (directory / HEAD).exists():
        raise UserError(f"{name} has a task's {HEAD}, but no {MANIFEST}. Fetch or export it again.")
    if (directory / CONFIG).exists():
        return directory, "backbone"
    raise UserError(f"{name} is not a model: it has neither {MANIFEST} nor {CONFIG}.")


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json_object(path)
    format_version = manifest.get("format")
    if isinstance(format_version, int) and format_version > FORMAT:
        raise UserError(
            f"{path} has format {format_version}, and this bertc reads up to {FORMAT}. Upgrade bertc."
        )
    for key, expected_type in {"format": int, "kind": str, "shape": dict, "info": dict}.items():
        if not isinstance(manifest.get(key), expected_type):
            raise UserError(f"{path} has no valid `{key}`. Fetch or export it again.")
    return manifest


def _load_native_bundle(directory: Path, int8_graphs: Sequence[str]) -> Bundle:
    manifest, tokenizer = _read_manifest(directory / MANIFEST), Tokenizer.load(directory)
    if manifest.get("by_character") and not tokenizer.by_character:
        raise UserError(f"{directory} lacks tokenizer_options.json. Fetch or export it again.")
    if manifest.get("hf_task") == "TokenClassification":  # The first step is for transformers alone.
        _, *steps = tokenizer.backend.pre_tokenizer
        tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence(steps) if steps[1:] else steps[0]
        tokenizer = Tokenizer(tokenizer.backend, by_character=tokenizer.by_character)
    encoder: Any
    read_tensors: Callable[[Path], dict[str, Array]] = safetensors.numpy.load_file
    shape = manifest["shape"]
    if "onnx" in manifest["info"]:
        encoder = OnnxEncoder(directory, shape.get("vocabulary", tokenizer.size), manifest.get("graphs", []))
    elif int8_graphs:
        encoder = OnnxEncoder(directory, shape.get("vocabulary", tokenizer.size), int8_graphs, INT8_GRAPHS)
    else:
        from bertc.bundles import hf_backbone, weights

        if "checksum" in manifest and manifest["checksum"] != compute_checksum(directory / WEIGHTS):
            raise UserError(f"{directory / WEIGHTS} is missing or was changed after export. {REIMPORT_HINT}")
        read_tensors = weights.read_tensors
        if shape.get("outside"):
            encoder = hf_backbone.load_hf_encoder(directory, tokenizer)
            encoder.repeats_cls = manifest["info"].get("pools_cls", False)
        else:
            encoder = weights.load_encoder(
                weights.read_shape(shape, directory / MANIFEST), directory / WEIGHTS
            )
    with wrap_tensor_read_errors(directory / HEAD):
        head = read_tensors(directory / HEAD) if "head" in manifest else {}
    check_tensors(head, manifest.get("head", {}), directory / HEAD)
    terms = read_json_object(directory / TERMS) if "terms" in manifest else {}
    attachments = {path.name: path for path in sorted(directory.glob(ATTACHMENTS))}
    return Bundle(manifest["kind"], encoder, tokenizer, head, manifest["info"], terms, [], attachments)


def _load_hf_bundle(name: str | Path) -> Bundle:
    from bertc.bundles import hf_backbone

    encoder, tokenizer, window = hf_backbone.load_hf_backbone(resolve_hub_id(name) or Path(name).expanduser())
    return Bundle("backbone", encoder, tokenizer, {}, {"window": window})


def _load_released_bundle(name: str | Path) -> Bundle:
    from bertc.bundles import released

    directory = locate_model(name, [*RELEASED_FILES, WEIGHTS])
    kind = detect_released_kind(directory)
    encoder, head = released.load_released_weights(directory, kind)
    return Bundle(
        kind,
        encoder,
        released.load_released_tokenizer(directory, kind),
        head,
        released.get_released_info(kind),
    )
