import numpy as np
import pytest
from corpus_samples import run_data_stages
from hypothesis import given, settings
from hypothesis import strategies as st
from predict_bundles import rigged_corrector
from sklearn.linear_model import LogisticRegression

from bertc import Corrector
from bertc.bundles.bundle import Bundle, load_bundle, save_bundle
from bertc.errors import UserError
from bertc.model.encoder import Encoder, EncoderShape
from bertc.settings.load import load_settings
from bertc.tasks.corrector.calibrate import _label_candidates, calibrate, choose_thresholds
from bertc.tasks.corrector.edits import (
    Alternative,
    Edit,
    apply_edits,
    compute_edits,
    is_correct_edit,
    select_confident_edits,
)
from bertc.tasks.corrector.reranker import (
    PRETRAINED_REPLACEMENT_WEIGHTS,
    PRIOR_STRENGTH,
    CandidateEdit,
    Reranker,
    extract_features,
)
from bertc.tasks.corrector.score import score_edits
from bertc.tasks.corrector.train import train
from bertc.text.tokenizer import Tokenizer


def choose_for_texts(sources, targets, clean=(), **task):
    """Return the thresholds for a model that edits each text's first character, replacing it by 对.

    A 多 is deleted instead. The number in the text is the edit's confidence.
    """
    task = load_settings({"tasks": {"corrector": {"max_false_alarms": 1} | task}}).tasks["corrector"]
    edits = {
        text: [Edit(0, 1, text[0], "" if text[0] == "多" else "对", float(text[1:]))]
        for text in [*sources, *clean]
    }
    return choose_thresholds(task, edits, sources, targets, [(clean, task.max_false_alarms)])


@pytest.mark.parametrize(("cap", "low", "high"), [(1.0, 0.3, 0.5), (0.25, 0.6, 0.9)])
def test_threshold_maximizes_f1_under_false_positive_cap(cap, low, high):
    sources, targets = ["错0.9", "错0.5", "好0.3"], ["对0.9", "对0.5", "好0.3"]
    assert (
        low
        < choose_for_texts(sources, targets, ["好0.95", "好0.6", "好0", "好0"], max_false_alarms=cap)[
            "replace"
        ]
        <= high
    )
    assert choose_for_texts(sources, targets, ["好0.95"], max_false_alarms=0) == {}


@pytest.fixture(scope="module")
def calibrate_on_files(tmp_path_factory):
    """Return a function that calibrates a model which always replaces 措 with 错, and returns its recall."""
    directory = tmp_path_factory.mktemp("calibration")
    suffixes = {
        "false_positives": ("措", "措"),
        "errors": ("措", "错"),
        "clean": ("好", "好"),
        "edited_targets": ("措了坏", "措了好"),
    }
    for name, (source, target) in suffixes.items():
        rows = "".join(f"{name}第{n}个味道不{source}\t{name}第{n}个味道不{target}\n" for n in range(9))
        (directory / f"{name}.tsv").write_text(rows, encoding="utf-8")
    bundle = rigged_corrector()
    bundle.info["training"] = {}
    save_bundle(bundle, directory / "model")
    corpus, _, tokens = run_data_stages(load_settings({"preset": "smoke"}), directory)

    def compute_recall(names, cap, source_caps):
        dev = [
            {"path": f"{directory / name}.tsv", "max_false_alarms": source_caps.get(name)} for name in names
        ]
        task = {"dev": dev, "threshold": None, "max_false_alarms": 1, "max_dev_false_alarms": cap}
        settings = load_settings({"preset": "smoke", "tasks": {"corrector": task}})
        output_directory = tmp_path_factory.mktemp("calibrated") / "model"
        calibrate(settings, "corrector", directory / "model", corpus, tokens, output_directory)
        return load_bundle(output_directory).info["training"]["development_pairs"]["recall"]

    return compute_recall


@pytest.mark.parametrize(
    ("names", "violating_name"),
    [
        (["false_positives", "errors", "clean"], "false_positives"),
        (["errors", "clean", "false_positives"], "false_positives"),
        (["edited_targets", "errors"], "edited_targets"),
    ],
)
def test_max_dev_false_alarms_caps_every_dev_source(calibrate_on_files, names, violating_name):
    assert calibrate_on_files(names, 1, {}) == calibrate_on_files(names, 0.6, {violating_name: 1}) > 0
    # The rate over all files is only 0.5.
    with pytest.raises(UserError, match=r"max_dev_false_alarms \(0\.6\)"):
        calibrate_on_files(names, 0.6, {})


def test_reranker_features_exclude_overlapping_candidates():
    edit, overlapping, distant = (
        Edit(2, 3, "官", "馆", 0.6),
        Edit(3, 3, "", "", 0.9),
        Edit(8, 9, "措", "错", 0.4),
    )
    assert (
        extract_features("图书官的味道很不措", edit, None, 0, [edit, overlapping, distant])["other_doubt"]
        == 0.4
    )


def test_only_strict_f1_penalizes_incorrect_edits():
    sources, targets = ["错0.9"] * 4 + ["错0.5"] + ["错0.6"] * 9, ["对0.9"] * 4 + ["对0.5"] + ["好0.6"] * 9
    strict, lenient = (
        choose_for_texts(sources, targets, choose_by=metric)["replace"] for metric in ("strict_f1", "f1")
    )
    assert lenient <= 0.5 < 0.6 < strict


def test_thresholds_are_per_kind_and_useless_kinds_are_disabled():
    sources, targets = ["错0.4", "好0.2", "多0.9", "多0.7"], ["对0.4", "好0.2", "0.9", "多0.7"]
    thresholds = choose_for_texts(sources, targets, missing_rate=0.1, extra_rate=0.1)
    assert set(thresholds) == {"replace", "delete"}
    assert 0.2 < thresholds["replace"] <= 0.4 and 0.7 < thresholds["delete"] <= 0.9


def test_reranker_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 2))
    labels = rng.random(300) < 1 / (1 + np.exp(-features @ [2, -1]))
    candidates = [CandidateEdit(Edit(0, 1, "错", "对", 0.5), {"a": a, "b": b}) for a, b in features]
    reranker = Reranker.fit_candidates(zip(candidates, labels, strict=True))
    reference = LogisticRegression(C=1 / PRIOR_STRENGTH, fit_intercept=False, tol=1e-8).fit(features, labels)
    assert [reranker(candidate).confidence for candidate in candidates] == pytest.approx(
        reference.predict_proba(features)[:, 1], abs=1e-3
    )


def test_unfitted_kind_keeps_probability_and_alternatives_rank_lower():
    edit = Edit(2, 3, "官", "馆", 0.6, [Alternative("管", 0.3)])
    candidate = CandidateEdit(edit, extract_features("图书官", edit, None, 0, [edit]))
    assert Reranker({})(candidate).confidence == pytest.approx(0.6)
    for weights in ({"right_in_word": 3}, {"constant": -3}):
        reranked = Reranker({"replace": weights})(candidate)
        assert 0 < reranked.alternatives[0].confidence < min(reranked.confidence, 1 - reranked.confidence)
    assert (candidate.features["wrong_in_word"], candidate.features["right_in_word"]) == (0, 1)


def test_most_confident_of_conflicting_edits_is_selected():
    adjacent = [Edit(0, 1, "急", "激", 0.7), Edit(1, 2, "速", "素", 0.6)]
    conflicting = [Edit(4, 5, "的", "地", 0.6), Edit(4, 5, "的", "", 0.9), Edit(5, 5, "", "确", 0.8)]
    assert select_confident_edits(adjacent + conflicting, {"replace": 0.5, "insert": 0.5, "delete": 0.5}) == [
        *adjacent,
        conflicting[1],
    ]
    assert select_confident_edits(adjacent + conflicting, {"replace": 0.65, "insert": 0.5}) == [
        adjacent[0],
        conflicting[2],
    ]


@settings(derandomize=True, deadline=None)
@given(st.text("天地人的", max_size=8), st.text("天地人的", max_size=8))
def test_computed_edits_transform_source_into_target(source, target):
    edits = compute_edits(source, target)
    assert apply_edits(source, edits) == target
    assert all(is_correct_edit(edit, source, target) for edit in edits)


def test_scores_by_character_by_kind_and_by_confidence():
    sources = ["人民的的生活", "九点举。", "味道不措", "图书官"]
    targets = ["人民的生活", "九点举行。", "味道不错", "图书馆"]
    edits = [[Edit(2, 3, "的", "", 0.95)], [], [Edit(3, 4, "措", "错", 0.92)], [Edit(2, 3, "官", "管", 0.55)]]
    scores = score_edits(sources, targets, edits)
    detection, correction = (scores["characters"][name] for name in ("detection", "correction"))
    assert (detection["precision"], detection["recall"]) == (1, 0.75)
    assert (correction["precision"], correction["recall"]) == (2 / 3, 0.5)
    assert {kind: item["f1"] for kind, item in scores["kinds"].items()} == {
        "replace": 0.5,
        "insert": 0,
        "delete": 1,
    }
    assert scores["unequal_length"] == {"sentences": 2, "mended": 0.5}
    assert scores["by_confidence"] == {"0.5-0.6": {"edits": 1, "right": 0}, "0.9-1": {"edits": 2, "right": 1}}


def test_datasets_without_length_errors_do_not_label_deletions():
    deletion, replacement = (
        CandidateEdit(Edit(0, 1, "的", "", 0.9), {}),
        CandidateEdit(Edit(1, 2, "措", "错", 0.9), {}),
    )
    spelling, any_kind = [("的措", "的错")], [("的书", "书")]
    candidates = {"的措": [deletion, replacement], "的书": [deletion]}
    assert list(_label_candidates([spelling, any_kind], candidates)) == [
        (replacement, True),
        (deletion, True),
    ]
    assert list(_label_candidates([spelling], candidates)) == [(deletion, False), (replacement, True)]


def test_masked_features_require_masked_pass():
    bundle = rigged_corrector()
    for uses_masked_pass in (True, False):
        bundle.info |= {"judge": {}, "masked_reading": uses_masked_pass}
        ((candidate,),) = Corrector(bundle).generate_candidates(["味道很不措"], {"replace": 0.5})
        assert (
            "words_saved" in candidate.features and ("masked_right" in candidate.features) == uses_masked_pass
        )


def test_word_reranker_uses_confusion_biases_and_fits_only_real_errors(tmp_path):
    def build_settings(pair_count):
        rows = "".join(f"第{n}个味道不措\t第{n}个味道不{'错措'[n % 2]}\n" for n in range(pair_count))
        (tmp_path / "dev.tsv").write_text(rows, encoding="utf-8")
        dev = [{"path": str(tmp_path / "dev.tsv")}] * bool(pair_count)
        task = {"second_look": "words", "threshold": 0.0, "train": [], "dev": dev}
        return load_settings({"preset": "smoke", "tasks": {"corrector": task}})

    corpus, vocab, tokens = run_data_stages(build_settings(0), tmp_path)
    tokenizer = Tokenizer.load(vocab)
    encoder = Encoder(EncoderShape(tokenizer.size, 1, 32, 1, 64, "rotary"))
    save_bundle(Bundle("backbone", encoder, tokenizer, {}, {"window": 32}), tmp_path / "backbone")
    train(build_settings(0), "corrector", tmp_path / "backbone", tmp_path, tokens)
    trained_head = (tmp_path / "model/head.safetensors").read_bytes()
    for pair_count in (0, 20):
        calibrate(
            build_settings(pair_count),
            "corrector",
            tmp_path / "model",
            corpus,
            tokens,
            tmp_path / str(pair_count),
        )
        corrector = Corrector.from_pretrained(tmp_path / str(pair_count))
        assert (corrector.reranker.weights.get("replace") == PRETRAINED_REPLACEMENT_WEIGHTS) == (
            not pair_count
        )
    confusions = corrector._decoder.get_confusions("在")
    assert confusions["再"] == max(confusions.values()) > min(confusions.values()) > 0
    assert (tmp_path / "model/head.safetensors").read_bytes() == trained_head
