"""Makes onnx-VERSION.tar.xz: tiny ONNX bundles, and in `answers.json` what that release said with each.

Run it with that release of bertc and its tests/samples on the path.
"""

import json
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from bundle_samples import TEXTS, random_bundle
from hf_samples import tiny_bert

from bertc import Corrector, Tagger
from bertc.bundles.bundle import load_bundle, save_bundle
from bertc.bundles.onnx import export_onnx
from bertc.tasks.corrector.head import EditHead

with tempfile.TemporaryDirectory() as scratch:
    made, corrector = Path(scratch, "made"), random_bundle("corrector")
    corrector.head |= {
        f"edits.{name}": torch.randn(t.shape) / 4 for name, t in EditHead(32).state_dict().items()
    }
    corrector.info |= {"changes_length": True, "thresholds": {"replace": 0.002, "delete": 0.5}}
    bert = load_bundle(tiny_bert(Path(scratch, "bert"), hidden_size=8, initializer_range=0.3))
    bundles = {
        "corrector": corrector,
        "tagger": random_bundle("tagger"),
        "bert": replace(bert, kind="corrector", info={"window": 64, "threshold": 0, "unrelated_penalty": 0}),
    }
    answers = {}
    for name, bundle in bundles.items():
        save_bundle(bundle, Path(scratch, "model"))
        export_onnx(Path(scratch, "model"), made / name, int8=name == "tagger")
        if name == "tagger":
            answers[name] = [each.words for each in Tagger.from_pretrained(made / name).predict(TEXTS)]
        else:
            answers[name] = Corrector.from_pretrained(made / name).correct(TEXTS)
    (made / "answers.json").write_text(json.dumps(answers), "utf-8")
    with tarfile.open(Path(__file__).with_name(f"onnx-{sys.argv[1]}.tar.xz"), "w:xz") as archive:
        archive.add(made, ".")
