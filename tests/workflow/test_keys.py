import hashlib
import os
import shutil

import pytest
from workflow_samples import load_smoke_settings

from bertc.errors import UserError
from bertc.settings.load import HOME, load_settings, preset_path
from bertc.workflow import digests
from bertc.workflow.run import WorkflowRun

DATA = HOME / "tests" / "data"
TRAININGS = {"pretrain", "corrector", "tagger"}
ALL_STAGES = {"corpus", "vocab", "tokens", *TRAININGS}
PAIRS = str(DATA / "pairs_train.tsv")

# The keys that 0.4.0 computed.
# The changelog's values that keep the default recipe of 0.4.0.
RELEASED_RECIPE = {
    "backbone": {"layers": 4},
    "pretrain": {"tokens": 19e6},
    "tasks": {"corrector": {"tokens": 4e6, "max_false_alarms": 0.02, "ngrams": False}},
}
RELEASED_KEYS = [
    ([RELEASED_RECIPE], "pretrain", "01d32652c30d"),
    ([RELEASED_RECIPE], "corrector", "9f8355661827"),
    ([RELEASED_RECIPE], "tagger", "d825a621da88"),
    ([{"preset": "classic"}], "pretrain", "d313f32ce484"),
    (
        [{"preset": "proofread", "tasks": {"corrector": {"tokens": 1.4e6, "rows": 24}}}],
        "corrector",
        "c6751deeb72a",
    ),
    ([{"preset": "bertc-315m"}], "pretrain", "216dc13f123d"),
    ([{"preset": "adapt", "further": {"tokens": 1000}}], "further", "1f6efd1955b1"),
    (
        [RELEASED_RECIPE, {"tasks": {"tagger": {"further_epochs": 1, "dev": []}}}],
        "further_on_task tagger",
        "04f36d52bf69",
    ),
]


@pytest.fixture
def compute_keys(tmp_path):
    def compute_stage_keys(*layers):
        all_keys = WorkflowRun.from_settings(load_smoke_settings(*layers), tmp_path / "results").keys.all
        return {key.title: str(key) for key in all_keys if key.title in ALL_STAGES}

    return compute_stage_keys


def find_changed_stages(before, after):
    return {name for name in before if before[name] != after[name]}


def build_sources_layer(*changes):
    default_sources = load_smoke_settings().corpus.sources
    sources = [source.model_dump() | change for source, change in zip(default_sources, changes, strict=True)]
    return {"corpus": {"sources": sources}}


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"run": {"threads": 1, "compile": True, "save_every_seconds": 5}}, set()),
        (build_sources_layer({"name": "diary", "terms": "mine"}, {}, {}), set()),
        ({"corpus": {"exclude": ["pd1998", "sighan15"]}}, set()),
        ({"backbone": {"heads": 1}}, set()),
        ({"terms": [{"path": str(DATA / "strokes.txt")}]}, set()),
        ({"further": {"rate": 1e-4}}, set()),
        ({"further": {"tokens": 1000}}, {"corrector", "tagger"}),
        ({"tasks": {"tagger": {"further_epochs": 1}}}, {"tagger"}),
        ({"tasks": {"tagger": {"rate": 1e-2, "optimizer": "muon"}}}, set()),
        ({"tasks": {"corrector": {"train": [{"path": PAIRS, "share": 0.4}]}}}, set()),
        ({"tasks": {"legal": {"kind": "corrector", "tests": {"law": {"path": PAIRS}}}}}, set()),
        ({"tasks": {"corrector": {"tests": {"more": {"path": PAIRS}}}}}, {"corrector"}),
        ({"tasks": {"corrector": {"dev": [{"path": PAIRS}]}}}, {"corrector"}),
        ({"tasks": {"tagger": {"epochs": 1}}}, {"tagger"}),
        ({"tasks": {"corrector": {"threshold": 0.9, "max_false_alarms": 0.5, "second_pass": True}}}, set()),
        ({"seed": 1}, TRAININGS),
        ({"tasks": {"tagger": {"seed": 1}}}, {"tagger"}),
        ({"tasks": {"tagger": {"seed": 0}}}, set()),
        ({"errors": {"sound": 0.123}}, TRAININGS),
        ({"pretrain": {"rate": 0.123}}, TRAININGS),
        (build_sources_layer({"share": 0.5}, {}, {}), TRAININGS),
        ({"vocab": {"size": 512}}, ALL_STAGES - {"corpus"}),
        ({"corpus": {"exclude": ["pd1998"]}}, ALL_STAGES),
        ({"tasks": {"corrector": {"tests": {"sighan15": {"path": PAIRS}}}}}, ALL_STAGES),
        (build_sources_layer({"lines": [1, None]}, {}, {}), ALL_STAGES),
    ],
)
def test_setting_changes_only_the_keys_of_dependent_stages(compute_keys, layer, expected):
    assert find_changed_stages(compute_keys(), compute_keys(layer)) == expected


def get_corrector_key(tmp_path, stage, *layers):
    settings = load_smoke_settings(*({"tasks": {"corrector": layer}} for layer in layers))
    return str(getattr(WorkflowRun.from_settings(settings, tmp_path).keys, stage)["corrector"])


@pytest.mark.parametrize(
    "hyperparameters",
    [{"tokens": 9999}, {"rate": 0.1}, {"threshold": None}, {"keep_best": True}, {"missing_rate": 0.01}],
)
def test_overlap_key_is_independent_of_hyperparameters(tmp_path, hyperparameters):
    data = {"dev": [{"path": PAIRS, "lines": [0, 5]}]}
    expected = get_corrector_key(tmp_path, "overlap", data)
    assert get_corrector_key(tmp_path, "overlap", data, hyperparameters) == expected
    assert get_corrector_key(tmp_path, "overlap", hyperparameters) != expected


@pytest.mark.parametrize("stage", ["overlap", "further_on_task"])
def test_key_covers_the_settings_that_determine_the_development_split(tmp_path, stage):
    default, missing, extra = (
        get_corrector_key(tmp_path, stage, {"further_epochs": 1}, layer)
        for layer in ({}, {"missing_rate": 0.01}, {"extra_rate": 0.02})
    )
    assert default != missing == extra


def test_url_credentials_do_not_affect_keys(compute_keys):
    def get_keys(login, query, **fields):
        source = {"url": f"https://{login}example.org/{'a' * 40}/pairs.tsv{query}", **fields}
        return compute_keys({"tasks": {"corrector": {"train": [source]}}, "corpus": {"sources": [source]}})

    expected = get_keys("", "", sha256="0" * 64)
    assert get_keys("me:password@", "?token=1", sha256="0" * 64) == expected
    assert get_keys("", "?token=2", sha256="0" * 64) == expected != get_keys("", "", sha256="1" * 64)
    assert get_keys("me:old@", "?part=1") == get_keys("me:new@", "?part=1") != get_keys("me:new@", "?part=2")


def test_dev_source_cap_changes_only_the_calibration_key(tmp_path):
    layers = [{"dev": [{"path": PAIRS, "max_false_alarms": cap}]} for cap in (None, 0, 0.5)]
    for stage, expected_count in {"overlap": 1, "task": 1, "calibrate": 3}.items():
        assert len({get_corrector_key(tmp_path, stage, layer) for layer in layers}) == expected_count


def test_sampling_weights_are_normalised_in_keys(compute_keys):
    def compute_weighted_keys(*sampling_weights):
        return compute_keys(build_sources_layer(*({"share": weight} for weight in sampling_weights)))

    assert (
        compute_weighted_keys(1, 2, 7)
        == compute_weighted_keys(0.1, 0.2, 0.7)
        != compute_weighted_keys(2, 1, 7)
    )


def test_local_file_is_keyed_by_content(compute_keys, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MIN_CACHEABLE_AGE_NS", -1)
    copy = tmp_path / "text" / "moved.txt"
    copy.parent.mkdir()
    shutil.copy(DATA / "everyday.txt", copy)
    layer = build_sources_layer({"path": str(copy.parent)}, {}, {})
    assert compute_keys(layer) == compute_keys()

    original_stat = copy.stat()
    while copy.stat().st_ctime_ns == original_stat.st_ctime_ns:
        copy.write_text(copy.read_text("utf-8").replace("妹妹", "姐姐"), "utf-8")
        os.utime(copy, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert copy.stat().st_size == original_stat.st_size
    edited = compute_keys(layer)
    assert find_changed_stages(compute_keys(), edited) == ALL_STAGES

    (copy.parent / "more.txt").write_text("又多了一个文件。\n", "utf-8")
    assert find_changed_stages(edited, compute_keys(layer)) == ALL_STAGES


def test_digest_is_cached_only_after_the_minimum_file_age(tmp_path, monkeypatch):
    file, cache = tmp_path / "a.txt", tmp_path / "cache" / "digests.json"
    file.write_bytes(b"text")
    expected = [hashlib.sha256(b"text").hexdigest()]
    monkeypatch.setattr(digests, "MIN_CACHEABLE_AGE_NS", 10**12)
    assert digests.compute_file_digests([file], cache) == expected
    assert not cache.exists()

    monkeypatch.setattr(digests, "MIN_CACHEABLE_AGE_NS", -(10**12))
    digests.compute_file_digests([file], cache)
    monkeypatch.delattr(hashlib, "file_digest")
    assert digests.compute_file_digests([file], cache) == expected


def test_start_from_is_keyed_by_content_and_replaces_pretraining_settings(compute_keys, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").write_text("one")
    start_layer = {"backbone": {"start_from": str(tmp_path / "model")}}
    before = compute_keys(start_layer)
    assert before == compute_keys(
        start_layer, {"backbone": {"layers": 9}, "pretrain": {"rows": 9}, "vocab": {"size": 512}}
    )
    assert find_changed_stages(before, compute_keys(start_layer, {"corpus": {"exclude": []}})) == {
        "corpus",
        "tokens",
        "corrector",
    }
    (tmp_path / "model" / "model.safetensors").write_text("two")
    assert find_changed_stages(before, compute_keys(start_layer)) == ALL_STAGES - {"corpus"}


def test_missing_task_file_raises_user_error(compute_keys):
    with pytest.raises(UserError, match=r"nowhere\.tsv"):
        compute_keys({"tasks": {"corrector": {"dev": [{"path": "nowhere.tsv"}]}}})


@pytest.mark.parametrize(("layers", "stage", "key"), RELEASED_KEYS)
def test_training_keys_match_the_released_keys(tmp_path, layers, stage, key):
    all_keys = WorkflowRun.from_settings(load_settings(*layers), tmp_path).keys.all
    assert [str(stage_key) for stage_key in all_keys if stage_key.title == stage] == [key]


def test_feed_forward_width_changes_the_key_of_the_original_bert(tmp_path):
    def compute_pretrain_key(**backbone):
        settings = load_settings(preset_path("classic"), {"backbone": backbone})
        return str(WorkflowRun.from_settings(settings, tmp_path).keys.pretrain)

    assert (
        len({compute_pretrain_key(), compute_pretrain_key(geglu=384), compute_pretrain_key(geglu=448)}) == 3
    )
