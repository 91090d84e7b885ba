"""Checksums and commits for the remote files that released presets name without one.

A source's settings enter its stage's key, so adding these to the catalogue would repeat users' finished
pretraining. Add no source here: a new catalogue entry states its own `sha256` or `revision`.
"""

GITHUB = "https://raw.githubusercontent.com"
_SIGHAN = f"{GITHUB}/zejunwang1/CTCDataset/a98f11bf8a0250ea24b6032692d8b727dce25201/sighan"
_PEOPLES_DAILY = f"{GITHUB}/chenhui-bupt/PeopleDaily1998/4020ecc558c554c6f3c9bd81a606d2197e28e628"
_WIKIPEDIA_CN = "wikipedia-cn-20230720-filtered"

CHECKSUMS = {
    f"{_SIGHAN}/sighan13_train.jsonl": "2f49a602919dad8ce6f8c1f81c1a4f9d77ed8d54f6f36fdd453d7efb4fcc121c",
    f"{_SIGHAN}/sighan14_train.jsonl": "5afe83c24821a4bcece7693b6cf6572c5a3a01775cb3884cf3c9d91899b1266f",
    f"{_SIGHAN}/sighan15_train.jsonl": "a117287c4b9a497f8413bfa71f9c41d025f0194659196c8f85655cdce3108c32",
    f"{_SIGHAN}/sighan14_test.jsonl": "b5e54536ea33ad4d34a39ef5feb05f7ac32e1d3f1edcab5f24ff0757517fa5b3",
    f"{_PEOPLES_DAILY}/199801.zip": "17474bbf2b360921f2eae0089fd83e22601e5a0649943c3f59403650997b4ed2",
}
"""The sha256 of a `url`."""

FULL_COMMITS = {
    f"{GITHUB}/aopolin-lv/ECSpell/025bf43f/": "025bf43f1ea5d84a3f0163d1eb79c79e00ff0a74",
    f"{GITHUB}/yuikns/icwb2-data/873a51fa/": "873a51fa6234c644126d2f2c5c603a97809d2e49",
}
"""GitHub rejects a short commit id once it is ambiguous among forks, and some mirrors always do."""

REVISIONS = {
    (f"pleisto/{_WIKIPEDIA_CN}", f"{_WIKIPEDIA_CN}.json"): "4cef256a3f426ae1d3f6930c8cd59a32d785d99d",
    ("HuggingFaceFW/finewiki", "data/zhwiki/*.parquet"): "8bd13e72e6a002407649b3e898535f42ceb1aeb9",
    ("HuggingFaceFW/finewiki", "data/enwiki/*.parquet"): "8bd13e72e6a002407649b3e898535f42ceb1aeb9",
    ("abisee/cnn_dailymail", "3.0.0/*.parquet"): "96df5e686bee6baa90b8bee7c28b81fa3fa6223d",
}
"""The commit for a source with this `hub` and `files`, and no `revision`."""

MOVED_DATA_SETS = {f"pleisto/{_WIKIPEDIA_CN}": f"0xDing/{_WIKIPEDIA_CN}"}
"""The current id of a `hub` that has moved with its commits. Mirrors may not follow the hub's redirect."""

MODELS = {"google-bert/bert-base-chinese": "8f23c25b06e129b6c986331a13d8d025a92cf0ea"}
"""The commit of a model that a preset starts from."""


def expand_short_commit(url: str) -> str:
    """Return `url` with a short commit id from `FULL_COMMITS` replaced by the full id."""
    for short_prefix, commit in FULL_COMMITS.items():
        if url.startswith(short_prefix):
            return f"{short_prefix.rsplit('/', 2)[0]}/{commit}/{url.removeprefix(short_prefix)}"
    return url
