import hashlib
import json
import time

import pytest
from corpus_samples import COMMIT, TREE_PAGE, compute_sha256, serve_mock_site
from huggingface_hub import constants, hf_hub_download

from bertc.errors import UserError
from bertc.settings import Source
from bertc.sources.cache import fetch_source_files, get_hub_listing
from bertc.sources.pins import REVISIONS

SOURCE = Source(hub="some/set", files="*.txt")
HTML_PAGE = b"<!DOCTYPE html><title>Please log in</title>"


@pytest.fixture
def site(tmp_path, monkeypatch):
    with serve_mock_site(tmp_path) as site:
        site.add_data_set("some/set", {"a.txt": b"inside"})
        site.waits = []
        monkeypatch.setattr(time, "sleep", site.waits.append)
        yield site


def read_contents(source):
    return [path.read_bytes() for path in fetch_source_files(source)]


def test_only_matching_files_are_downloaded_once(site):
    names = ["data/c.txt", "data/a.txt", "data/b.txt", "data/deeper/0.txt", "README.md"]
    site.add_data_set("some/set", {name: name.encode() for name in names})
    source = Source(hub="some/set", files="data/*.txt", max_files=2)
    assert read_contents(source) == [b"data/a.txt", b"data/b.txt"]
    assert {path.rpartition("/")[2] for path, _ in site.requests if "/resolve/" in path} == {"a.txt", "b.txt"}
    site.requests.clear()
    assert read_contents(source) == [b"data/a.txt", b"data/b.txt"] and not site.requests


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"files": "*.json"}, r"No file of some/set matches files: \*\.json\. It has a\.txt"),
        ({"files": "data/*"}, "It has no directory data"),
        ({"revision": "v9"}, r"HTTP 404\)\. Check the source's hub and revision"),
    ],
)
def test_error_names_the_invalid_setting(site, changes, message):
    with pytest.raises(UserError, match=message):
        fetch_source_files(SOURCE.model_copy(update=changes))


def test_paginated_listing_uses_the_mirror(site):
    names = [f"data/{index:04}.txt" for index in range(2 * TREE_PAGE + 1)]
    site.add_data_set("some/set", dict.fromkeys(reversed(names), b"text"))
    assert [
        file["path"] for file in get_hub_listing(Source(hub="some/set", files="data/*"))["files"]
    ] == names
    assert all(path.startswith("/api/datasets/some/set/") for path, _ in site.requests)


def test_large_files_use_the_mirror(site, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    xet = {"X-Xet-Hash": "0" * 64, "X-Xet-Refresh-Route": f"{site.url}/xet"}
    site.headers[f"/datasets/some/set/resolve/{COMMIT}/a.txt"] |= xet
    assert read_contents(SOURCE) == [b"inside"]
    assert "/xet" not in dict(site.requests)


def test_gated_data_set_fails_at_listing_with_a_hint(site, monkeypatch):
    site.add_data_set("some/set", {"a.txt": b"inside"}, gated=True)
    with pytest.raises(UserError, match=r"gated.*accept its terms.*HF_TOKEN") as error:
        get_hub_listing(SOURCE)
    assert "not-accepted" not in str(error.value)
    monkeypatch.setenv("HF_TOKEN", "let-me-in")
    assert read_contents(SOURCE) == [b"inside"]


@pytest.mark.parametrize("successful_request_count", range(4), ids=["commit", "tree", "head", "file"])
def test_rate_limited_request_is_retried(site, successful_request_count):
    site.faults = [None] * successful_request_count + [(429, {"RateLimit": '"api";r=0;t=240'})] * 2
    assert read_contents(SOURCE) == [b"inside"]
    assert max(site.waits) >= 240 and not site.faults


def test_persistent_rate_limit_is_reported(site):
    site.faults = [429] * 10
    with pytest.raises(UserError, match=r"HTTP 429\)\. The server's rate limit"):
        fetch_source_files(SOURCE)


@pytest.mark.parametrize("successful_request_count", range(4), ids=["commit", "tree", "head", "file"])
def test_html_page_is_not_cached(site, successful_request_count):
    site.faults = [None] * successful_request_count + [HTML_PAGE]
    with pytest.raises(UserError, match="set HF_ENDPOINT"):
        fetch_source_files(SOURCE)
    assert read_contents(SOURCE) == [b"inside"]


def test_corrupt_file_of_the_expected_size_is_not_cached(site):
    site.faults = [None, None, None, b"insidE"]
    with pytest.raises(UserError, match="has sha256"):
        fetch_source_files(SOURCE)
    assert read_contents(SOURCE) == [b"inside"]


def test_hugging_face_cache_is_reused(site, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hugging face"))
    hf_hub_download("some/set", "a.txt", repo_type="dataset", revision=COMMIT, endpoint=site.url)
    site.faults = [None, None, None, 500]
    assert read_contents(SOURCE) == [b"inside"] and site.faults == [500]


def test_preset_data_set_is_pinned_unless_revision_is_set(site):
    source = Source(hub="abisee/cnn_dailymail", files="3.0.0/*.parquet")
    site.add_data_set(source.hub, {"3.0.0/a.parquet": b"pinned"}, commit=REVISIONS[source.hub, source.files])
    site.add_data_set(source.hub, {"3.0.0/a.parquet": b"newest"})
    assert read_contents(source) == [b"pinned"]
    assert read_contents(source.model_copy(update={"revision": "main"})) == [b"newest"]


def test_moved_data_set_is_requested_by_its_current_id(site):
    name = "wikipedia-cn-20230720-filtered"
    source = Source(hub=f"pleisto/{name}", files=f"{name}.json")
    site.add_data_set(f"0xDing/{name}", {source.files: b"[]"}, commit=REVISIONS[source.hub, source.files])
    assert read_contents(source) == [b"[]"]


def test_cache_of_release_0_2_0_is_reused(site, tmp_path):
    def hash_values(*values):
        return hashlib.sha256(repr(values).encode()).hexdigest()[:32]

    source, commit = Source(hub="abisee/cnn_dailymail", files="3.0.0/*.parquet"), "01d" + "0" * 37
    files = [
        {"path": "3.0.0/a.parquet", "size": 5, "sha256": compute_sha256(b"large")},
        {"path": "3.0.0/b.parquet", "size": 5, "sha256": None},
    ]
    for name, content in {
        f"listings/{hash_values(source.hub, None, source.files, None)}.json": json.dumps(
            {"commit": commit, "files": files}
        ),
        f"downloads/{hash_values(compute_sha256(b'large'))}/a.parquet": "large",
        f"downloads/{hash_values((source.hub, commit, '3.0.0/b.parquet'))}/b.parquet": "small",
    }.items():
        (tmp_path / "cache" / name).parent.mkdir(parents=True)
        (tmp_path / "cache" / name).write_text(content)
    assert read_contents(source) == [b"large", b"small"]
    assert get_hub_listing(source)["commit"] == commit and not site.requests
