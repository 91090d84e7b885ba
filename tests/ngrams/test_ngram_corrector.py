import json
import shutil
from itertools import groupby, pairwise
from unittest.mock import Mock

import numpy as np
import pytest

from bertc import Corrector
from bertc.bundles.bundle import load_bundle
from bertc.errors import UserError
from bertc.files import read_json
from bertc.ngrams.table import compute_keys, look_up_levels
from bertc.settings import Run, Source
from bertc.settings.load import HOME, load_settings
from bertc.tasks.corrector import screening
from bertc.workflow.direct import run_stages
from bertc.workflow.keys import Keys

PHRASE, MISSPELT_PHRASE = "我们明天去图书馆看书", "我们明天去图书官看书"
SECRET = "王老师欠张医生很多钱"


@pytest.fixture(scope="module")
def ngram_results(tmp_path_factory):
    """The smoke preset's corrector with counts, on a corpus in which PHRASE is frequent."""
    directory, rng = tmp_path_factory.mktemp("ngrams"), np.random.default_rng(0)
    characters = sorted(set((HOME / "tests/data/everyday.txt").read_text("utf-8")) - set("\n") | {"官"})
    lines = ["".join(rng.choice(characters, 60)) + f"。{PHRASE}。" * (index < 400) for index in range(1500)]
    (directory / "corpus.txt").write_text("\n".join([*lines, f"{SECRET}。"]), "utf-8")
    task = {"second_look": "words", "ngrams": True, "threshold": 0.5, "train": []}
    settings = load_settings(
        {
            "preset": "smoke",
            "corpus": {"sources": [{"path": str(directory / "corpus.txt")}], "exclude": []},
            "tasks": {"tagger": None, "corrector": task},
        }
    )
    run_stages(settings, ["results/bundles/corrector"], directory / "results", 1)
    return directory / "results"


def test_counts_correct_an_error_that_an_untrained_encoder_cannot(ngram_results):
    corrector = Corrector.from_pretrained(ngram_results / "bundles/corrector")
    edits = corrector.check(MISSPELT_PHRASE, threshold=0.05)
    assert max(edits, key=lambda edit: edit.confidence)[:4] == (7, 8, "官", "馆")
    assert corrector.correct(PHRASE) == PHRASE


def test_a_sentence_is_scored_independently_of_its_batch(ngram_results):
    corrector = Corrector.from_pretrained(ngram_results / "bundles/corrector")
    texts = ["", "图书", MISSPELT_PHRASE, "abc 12", f"好。{MISSPELT_PHRASE}" * 100, "馆"]
    assert corrector.check(texts, 0) == [corrector.check(text, 0) for text in texts]


def test_the_encoder_skips_sentences_without_a_plausible_replacement(ngram_results, monkeypatch):
    bundle = load_bundle(ngram_results / "bundles/corrector")
    bundle.info |= {"thresholds": {"replace": 0.05}, "min_ngram_logit": None}
    corrector, texts = Corrector(bundle), [PHRASE, MISSPELT_PHRASE, "", f"{PHRASE}。{MISSPELT_PHRASE}"]
    expected = corrector.check(texts)
    edits = dict(zip(texts, expected, strict=True))
    arguments = corrector.ngram_scorer, corrector.tokenizer, edits, corrector.thresholds
    assert screening.choose_min_logit(*arguments) is None
    monkeypatch.setattr(screening, "MIN_SENTENCE_COUNT", 1)
    bundle.info["min_ngram_logit"] = screening.choose_min_logit(*arguments)
    assert Corrector(bundle).check(texts) == expected

    def uses_encoder(precision, threshold):
        corrector = Corrector(bundle, Run(device="cpu", precision=precision))
        corrector.runner._encode = encode = Mock(wraps=corrector.runner._encode)
        corrector.check(PHRASE, threshold)
        return encode.called

    assert not uses_encoder("auto", None) and not uses_encoder("auto", 0.5)
    assert uses_encoder("fp32", None) and uses_encoder("auto", 0.01)


def test_span_screening_encodes_only_the_context_of_a_plausible_replacement(ngram_results):
    bundle = load_bundle(ngram_results / "bundles/corrector")
    bundle.info |= {"min_ngram_logit": -2.5, "screens_spans": True}
    corrector = Corrector(bundle, Run(device="cpu"))
    corrector.runner._encode = encode = Mock(wraps=corrector.runner._encode)
    text = f"{'1，' * 20}{MISSPELT_PHRASE}{'，1' * 20}"
    edits = corrector.check(text, 0.05)
    assert max(edits, key=lambda edit: edit.confidence)[:4] == (47, 48, "官", "馆")
    token_count = sum(np.prod(call.args[0].shape) for call in encode.call_args_list)
    assert 0 < token_count <= len(MISSPELT_PHRASE) + 2 * screening.CONTEXT_TOKENS
    assert corrector.check([PHRASE, text, ""], 0.05)[1] == edits


def test_a_token_is_rare_only_if_both_its_bigrams_are(ngram_results):
    corrector = Corrector.from_pretrained(ngram_results / "bundles/corrector")
    tokens = corrector.tokenizer.encode([PHRASE, "我们明天官图书馆，12"])
    is_rare = corrector.ngram_scorer.score_tokens(tokens).find_rare_tokens()
    assert np.flatnonzero(is_rare).tolist() == [len(PHRASE) + 4]


@pytest.mark.parametrize("uses_spans", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_screening_matches_a_loop_over_sentences(uses_spans, seed):
    rng = np.random.default_rng(seed)
    bounds = np.append(0, rng.integers(0, 40, 8).cumsum())
    ids, is_flagged = np.arange(bounds[-1]), rng.random(bounds[-1]) < 0.05
    expected, radius = {}, screening.CONTEXT_TOKENS if uses_spans else len(ids)
    for start, end in pairwise(bounds):
        flagged = np.flatnonzero(is_flagged[start:end]) + start
        is_near = [any(abs(index - flagged) <= radius) for index in range(start, end)]
        for is_encoded, group in groupby(range(start, end), lambda index: is_near[index - start]):  # noqa: B023
            span, edge = list(group), screening.EDGE_TOKENS
            outputs = span[edge * (span[0] > start) : len(span) - edge * (span[-1] < end - 1)]
            expected |= {index: [span[0], span[-1]] for index in outputs if is_encoded}

    def iter_span_limits(span_ids, span_bounds):
        for start, end in pairwise(span_bounds):
            yield np.arange(start, end), np.tile(span_ids[[start, end - 1]], (end - start, 1))

    runner = Mock(iter_hidden_states=iter_span_limits, to_device=np.asarray)
    batches = screening.iter_screened_states(runner, Mock(ids=ids, bounds=bounds), is_flagged, uses_spans)
    assert {index: row.tolist() for batch in batches for index, row in zip(*batch, strict=True)} == expected


def test_scores_have_the_counts_alone_as_a_baseline(ngram_results):
    scores = read_json(ngram_results / "sighan15.json")
    assert sum(scores["counts_alone"]["outcomes"].values()) == scores["sentences"] > 0


def test_a_bundle_has_the_frequent_ngrams_and_no_rare_sentence(ngram_results):
    table = np.load(ngram_results / "bundles/corrector/ngrams.npy")
    phrase_levels, secret_levels = (
        look_up_levels(table, compute_keys(np.array(list(map(ord, text)), np.uint64), 3)[0])
        for text in (PHRASE, SECRET)
    )
    assert phrase_levels.all() and not secret_levels.any()
    assert json.loads((ngram_results / "bundles/corrector/bertc.json").read_text("utf-8"))["format"] == 4


@pytest.mark.parametrize("size", [None, 0, 200])
def test_a_missing_or_truncated_table_is_an_error(ngram_results, tmp_path, size):
    table = shutil.copytree(ngram_results / "bundles/corrector", tmp_path / "copy") / "ngrams.npy"
    table.unlink() if size is None else table.write_bytes(table.read_bytes()[:size])
    with pytest.raises(UserError, match=r"ngrams\.npy"):
        Corrector.from_pretrained(table.parent)


def test_only_the_catalogue_is_public():
    assert Source(catalog="reviews").is_public
    assert not Source(catalog="reviews", path="copy.tar.gz").is_public
    assert not Source(hub="company/private", files="*.json").is_public
    assert not Source(url="https://intranet.example/a.txt", sha256="0" * 64).is_public


def test_count_settings_repeat_calibration_but_no_training():
    default, smaller, without = (
        Keys(load_settings(layer), {})
        for layer in ({}, {"ngrams": {"megabytes": 1}}, {"tasks": {"corrector": {"ngrams": False}}})
    )
    assert len({str(keys.task["corrector"]) for keys in (default, smaller, without)}) == 1
    assert len({str(keys.calibrate["corrector"]) for keys in (default, smaller, without)}) == 3
