"""Add int8 graphs to a bundle, beside its weights. `int8_selection` decides when they predict."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from bertc.bundles.bundle import load_bundle
from bertc.bundles.int8_selection import INT8_GRAPHS, INT8_RECORD, read_int8_record
from bertc.bundles.model_files import HEAD, WEIGHTS, compute_checksum
from bertc.bundles.onnx_encoder import MAX_PARAMETERS
from bertc.files import write_atomically, write_json

log = logging.getLogger(__name__)

MIN_PARAMETERS = 1_000_000
"""A smaller model spends most of its time outside the matrix products."""
MAX_ERROR = 0.1
UNCALIBRATED_INFO = {"threshold": 1.0, "unrelated_penalty": 0.0}
"""Lets a corrector load before its calibration, which runs on the graphs. No graph depends on these."""


def add_int8_graphs(directory: Path) -> None:
    """Write int8 graphs to the bundle in `directory`, if they stay within `MAX_ERROR` of its weights.

    Nothing is written for current graphs, for a model of unsuitable size, or without the `onnx` extra.
    """
    parameter_count = (directory / WEIGHTS).stat().st_size // 4
    if not MIN_PARAMETERS <= parameter_count <= MAX_PARAMETERS or read_int8_record(directory):
        return
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        return
    from bertc.bundles.onnx_graphs import convert_to_graphs  # It imports torch.

    bundle = load_bundle(directory)
    bundle = replace(bundle, info=UNCALIBRATED_INFO | bundle.info)
    try:
        graphs, _, error = convert_to_graphs(bundle, int8=True)
    except Exception as cause:  # The exporter and onnxruntime support only some transformers models.
        log.warning("The model can't be converted to int8, so it predicts with torch: %.200s", cause)
        return
    if not error <= MAX_ERROR:
        log.warning("int8 changes the model's outputs by %.1f%%, so it predicts with torch.", 100 * error)
        graphs = {}
    for name, graph in graphs.items():
        with write_atomically(directory / INT8_GRAPHS[name]) as temporary_path:
            temporary_path.write_bytes(graph)
    checksum = compute_checksum(directory / WEIGHTS, directory / HEAD)
    write_json(
        directory / INT8_RECORD, {"graphs": list(graphs), "error": round(error, 4), "checksum": checksum}
    )
