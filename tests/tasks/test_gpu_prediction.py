from dataclasses import replace

import pytest
import torch
from bundle_samples import make_random_bundle
from hf_samples import save_tiny_bert
from predict_bundles import TEXT, wild_bundle

from bertc import Corrector, Filler, Tagger
from bertc.bundles.bundle import load_bundle
from bertc.settings import Run

CPU = Run(device="cpu", precision="fp32")
MIN_EDIT_COUNT = 5
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
both_batch_sizes = pytest.mark.parametrize("texts", [TEXT[:1], [*TEXT, "山水" * 99]], ids=["one", "many"])
both_precisions = pytest.mark.parametrize(("precision", "min_similarity"), [("fp32", 0.97), ("auto", 0.7)])


@pytest.fixture(params=["ours", "bert"])
def corrector_bundle(request, tmp_path):
    bundle = wild_bundle()
    if request.param == "bert":
        backbone = load_bundle(save_tiny_bert(tmp_path, "bert", initializer_range=0.3))
        # Unscaled, the softmax is too flat for any replacement to reach the candidate threshold.
        for name, parameter in backbone.encoder.named_parameters():
            if name.endswith("transform.LayerNorm.weight"):
                parameter.data *= 3
        bundle = replace(backbone, kind="corrector", info=bundle.info | {"window": 16})
    bundle.info |= {"second_pass": True}
    return bundle


def compute_jaccard_similarity(actual, expected):
    pairs = [(set(first), set(second)) for first, second in zip(actual, expected, strict=True)]
    intersection_size = sum(len(first & second) for first, second in pairs)
    return intersection_size / sum(len(first | second) for first, second in pairs)


def get_candidate_edits(bundle, run, texts):
    corrector = Corrector(replace(bundle, info=bundle.info | {"judge": {}}), run)
    candidates_by_text = corrector.generate_candidates(texts, {"replace": 0})
    return [[candidate.edit[:4] for candidate in candidates] for candidates in candidates_by_text]


def get_final_edits(bundle, run, texts):
    return [[edit[:4] for edit in edits] for edits in Corrector(bundle, run).check(texts, 0)]


def test_comparison_input_produces_edits_on_cpu(corrector_bundle):
    for get_edits in (get_candidate_edits, get_final_edits):
        assert len(get_edits(corrector_bundle, CPU, TEXT[:1])[0]) >= MIN_EDIT_COUNT


@requires_gpu
@both_batch_sizes
@both_precisions
def test_corrector_on_gpu_matches_cpu(texts, precision, min_similarity, corrector_bundle):
    for get_edits in (get_candidate_edits, get_final_edits):
        expected = get_edits(corrector_bundle, CPU, texts)
        actual = get_edits(corrector_bundle, Run(device="cuda", precision=precision), texts)
        assert len(expected[0]) >= MIN_EDIT_COUNT
        assert compute_jaccard_similarity(actual, expected) >= min_similarity


@requires_gpu
@both_batch_sizes
@both_precisions
def test_tagger_and_filler_on_gpu_match_cpu(texts, precision, min_similarity):
    runs, tagger = (Run(device="cuda", precision=precision), CPU), make_random_bundle("tagger")
    spans = ([analysis.spans for analysis in Tagger(tagger, run).predict(texts)] for run in runs)
    assert compute_jaccard_similarity(*spans) >= min_similarity
    masked_texts = [text[:3] + "[MASK]" + text[4:] for text in texts]
    results = (Filler(wild_bundle("backbone"), run).predict(masked_texts, 20) for run in runs)
    tokens = ([[guess.text for guess in blanks[0].guesses] for blanks in result] for result in results)
    assert compute_jaccard_similarity(*tokens) >= min_similarity
