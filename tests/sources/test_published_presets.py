import gzip
import io
import json
import logging
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from corpus_samples import (
    COMMIT,
    compute_sha256,
    create_zip,
    encode_json_lines,
    generate_sentences,
    run_data_stages,
    serve_mock_site,
)

from bertc.corpus.shards import read_held_out_documents, read_training_documents
from bertc.corpus.tokens import open_tokens
from bertc.errors import UserError
from bertc.model.encoder import Encoder, EncoderShape
from bertc.readers.pairs import read_pairs
from bertc.readers.tagged import read_tagged
from bertc.settings.load import PRESETS, load_settings, preset_path
from bertc.sources import download
from bertc.sources.pins import REVISIONS
from bertc.training.optimizers import count_steps_for_tokens
from bertc.workflow.preflight import check_disk, estimate_disk

MONTHS = {month: generate_sentences(1010, seed=month) for month in range(1, 7)}


@pytest.mark.parametrize(("name", "parameters"), [("bertc-165m", 164_643_841), ("bertc-315m", 316_449_793)])
def test_published_parameter_and_step_counts(name, parameters):
    settings = load_settings(preset_path(name))
    with torch.device("meta"):
        encoder = Encoder(EncoderShape.from_backbone(settings.backbone, settings.vocab.size))
    assert sum(weight.numel() for weight in encoder.parameters()) == parameters
    recipe = settings.pretrain
    assert (
        count_steps_for_tokens(recipe, recipe.tokens, recipe.rows) == 8500
        and round(recipe.warmup * 8500) == 510
    )


def test_the_presets_differ_only_where_the_published_models_do():
    differing_fields = {"backbone": {"layers"}, "tasks": {"corrector": {"epochs", "batch_sentences", "rate"}}}
    small, large = (load_settings(preset_path(name)) for name in ("bertc-165m", "bertc-315m"))
    assert small.model_dump(exclude=differing_fields) == large.model_dump(exclude=differing_fields)


@pytest.mark.parametrize("name", ["bertc-165m", "bertc-315m"])
def test_published_corrector_trains_on_pairs_without_noise(name):
    task = load_settings(preset_path(name)).tasks["corrector"]
    assert (task.pair_share, task.mask_rate, task.error_rate, task.sentence_breaks) == (1, 0, 0, 0)


def test_remote_sources_are_pinned_except_documented_data_sets():
    unpinned = set()
    for settings in map(load_settings, PRESETS.glob("*.yaml")):
        labelled = [
            s for task in settings.tasks.values() for s in (*task.train, *task.dev, *task.tests.values())
        ]
        for source in (*settings.corpus.sources, *labelled):
            if source.url:
                remote = download.build_url_remote(source.url, source.sha256)
                # GitHub generates a commit's archive on request, so its bytes have no stable checksum.
                is_commit_archive = re.match(r"https://github\.com/.*/archive/[0-9a-f]{40}/", remote.url)
                # A source has one checksum, so only the commit pins a url that names several files.
                assert remote.sha256 or is_commit_archive or len(source.list_urls()) > 1, source.url
                assert re.search("/[0-9a-f]{40}/", remote.url), source.url
            elif source.hub and not (source.revision or (source.hub, source.files) in REVISIONS):
                unpinned.add(source.hub)
    assert unpinned == {
        "BAAI/CCI3-HQ",
        "Papersnake/people_daily_news",
        "Skywork/SkyPile-150B",
        "opencsg/Fineweb-Edu-Chinese-V2.2",
        "shibing624/CSC",
    }


def test_catalog_names_are_unique():
    # A repeated key would silently replace the earlier entry.
    catalog = yaml.compose((PRESETS.parent / "bertc/settings/catalog.yaml").read_text("utf-8"))
    names = [key.value for key, _ in catalog.value]
    assert sorted(names) == sorted(set(names))


def populate_site(site):
    """Serve small files under the real names. A file that the preset must not request holds `UNEXPECTED`."""
    text = iter(generate_sentences(5000, seed=9, length=40))

    def generate_rows(column="text"):
        return [{column: next(text)} for _ in range(2)]

    def encode_parquet(column="text"):
        sink = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(generate_rows(column)), sink)
        return sink.getvalue()

    def make_numbered_files(pattern, count, make_content):
        return {pattern.format(n): make_content() for n in range(count)} | {
            pattern.format(count): b"UNEXPECTED"
        }

    contaminated_rows = [
        {"title": None, "text": next(text) + sentence}
        for sentence in (MONTHS[6][0], MONTHS[5][-1], MONTHS[1][0])
    ]
    for name, files in {
        "Skywork/SkyPile-150B": make_numbered_files(
            "data/2020-40_zh_head_{:04}.jsonl", 21, lambda: encode_json_lines(generate_rows())
        ),
        "BAAI/CCI3-HQ": make_numbered_files(
            "data/part_{:06}.jsonl", 5, lambda: encode_json_lines(generate_rows())
        ),
        "opencsg/Fineweb-Edu-Chinese-V2.2": make_numbered_files("4_5/{:06}.parquet", 500, encode_parquet)
        | {"3_4/0.parquet": b"UNEXPECTED"},
        "HuggingFaceFW/finewiki": {
            "data/zhwiki/000_00000.parquet": encode_parquet(),
            "data/enwiki/000_00000.parquet": encode_parquet(),
            "data/zh_yuewiki/000_00000.parquet": b"UNEXPECTED",
        },
        "Papersnake/people_daily_news": {
            "1998.jsonl.gz": gzip.compress(encode_json_lines(contaminated_rows))
        },
        "abisee/cnn_dailymail": {
            "3.0.0/train-00000-of-00003.parquet": encode_parquet("article"),
            "2.0.0/train-00000-of-00003.parquet": b"UNEXPECTED",
        },
        "shibing624/CSC": {
            "train.json": json.dumps([{"original_text": "我门", "correct_text": "我们"}]).encode(),
            "test.json": b"UNEXPECTED",
        },
    }.items():
        commit = next((commit for (hub, _), commit in REVISIONS.items() if hub == name), COMMIT)
        site.add_data_set(name, files | {"README.md": b"UNEXPECTED"}, commit=commit)
    for year in (13, 14, 15):
        directory = "/github/zejunwang1/CTCDataset/a98f11bf8a0250ea24b6032692d8b727dce25201/sighan"
        site.files[f"{directory}/sighan{year}_train.jsonl"] = encode_json_lines(
            [{"source": "在见", "target": "再见"}]
        )
    months = {
        f"199801/19980{month}.txt": "".join(
            f"19980101-01-001-001/m  {sentence[:-1]}/n  。/w\r\n" for sentence in lines
        )
        for month, lines in MONTHS.items()
    }
    site.files["/github/chenhui-bupt/PeopleDaily1998/4020ecc558c554c6f3c9bd81a606d2197e28e628/199801.zip"] = (
        create_zip(months)
    )
    wheel = create_zip({"test.tsv": "朋唷\t朋友\n"})
    site.add_package("pycorrector", "pycorrector-1.1.4-py3-none-any.whl", wheel)
    return {
        "package": "pycorrector",
        "version": "1.1.4",
        "sha256": compute_sha256(wheel),
        "member": "test.tsv",
    }


def test_preset_reads_sources_in_their_published_layouts(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # Over 500 tiny files would wait for the disk.
    monkeypatch.setattr(download, "CHECKSUMS", {})
    with serve_mock_site(tmp_path) as site:
        package = populate_site(site)
        settings = load_settings(
            preset_path("bertc-315m"),
            {
                "corpus": {"shards": 1},
                "errors": {"strokes": package},
                "tasks": {"corrector": {"tests": {"sighan15": package}}},
            },
        )
        expected_files = {
            p: b
            for p, b in site.files.items()
            if b != b"UNEXPECTED" and not p.startswith(("/api", "/simple"))
        }
        assert estimate_disk(settings).download_bytes == sum(map(len, expected_files.values()))

        corpus, _, tokens = run_data_stages(settings, tmp_path / "results", workers=1)
        corrector, tagger = settings.tasks["corrector"], settings.tasks["tagger"]
        assert [len(list(read_pairs(source))) for source in corrector.train] == [1, 1, 1, 1]
        counts = [
            len(list(read_tagged(source))) for source in (*tagger.train, *tagger.dev, *tagger.tests.values())
        ]
        assert counts == [4040, 10, 1000, 1010]
        assert {path for path, _ in site.requests if not path.startswith(("/api", "/simple"))} == set(
            expected_files
        )

        text = "".join(sum(read_held_out_documents(corpus).values(), list(read_training_documents(corpus))))
        assert MONTHS[1][0] in text and MONTHS[6][0] not in text and MONTHS[5][-1] not in text
        shares = {source.name: source.share for source in open_tokens(tokens, settings.corpus.shares)}
        assert len(shares) == 7 and shares["wikipedia_en"] + shares["cnn_dailymail"] == pytest.approx(0.4)

        site.requests.clear()
        caplog.set_level(logging.INFO)
        monkeypatch.setattr(
            shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=10**9)
        )
        with pytest.raises(UserError, match=r"has 1\.0 GB free, and this run needs about 19\.\d GB"):
            check_disk(settings, tmp_path / "results")
        assert not site.requests
        assert "To download: 0 MB" in caplog.text and "pretrain on: 17,380,147,200" in caplog.text
