"""Properties of every reader: valid input round-trips, and invalid input raises `UserError`."""

import csv
import gzip
import io
import json
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_samples import create_zip, encode_json_lines, write_file
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.errors import UserError
from bertc.readers import conllu, tables, tag_columns
from bertc.readers.documents import read_documents
from bertc.readers.pairs import read_pairs
from bertc.readers.tagged import read_tagged
from bertc.readers.terms import read_terms
from bertc.settings import Source
from bertc.sources import archives
from bertc.sources.globs import filter_names

FAST_SETTINGS = settings(derandomize=True, max_examples=50, deadline=None)
READERS = (read_documents, read_pairs, read_tagged, read_terms)


@pytest.fixture(scope="module")
def make_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    return lambda name, content, **fields: Source(path=write_file(directory / name, content), **fields)


def encode_records(suffix, rows):
    if suffix in ("csv", "tsv"):
        content = io.StringIO()
        csv.writer(content, delimiter="," if suffix == "csv" else "\t").writerows(
            [rows[0], *map(dict.values, rows)]
        )
        return content.getvalue().encode()
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        return buffer.getvalue()
    return encode_json_lines(rows) if suffix == "jsonl" else json.dumps(rows, indent=1).encode()


def build_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


cells = st.text('字a,;"\n 1').map(lambda text: f"始{text}终")
slice_bounds = st.none() | st.integers(-4, 4)


@FAST_SETTINGS
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    st.sampled_from(["csv", "tsv", "json", "jsonl", "parquet"]),
)
def test_pairs_round_trip_in_every_format(make_source, pairs, suffix):
    content = encode_records(
        suffix, [{"target": target_text, "n": 1, "source": source_text} for source_text, target_text in pairs]
    )
    assert [pair[:2] for pair in read_pairs(make_source(f"a.{suffix}", content))] == pairs


@FAST_SETTINGS
@given(st.lists(st.tuples(*[st.text('字",', min_size=1).map(lambda text: text + "好。")] * 2), min_size=1))
def test_quotes_in_plain_tsv_are_text(make_source, pairs):
    actual = read_pairs(
        make_source("a.tsv", "".join(f"{source_text}\t{target_text}\n" for source_text, target_text in pairs))
    )
    assert [(*pair[:2], pair.line) for pair in actual] == [
        (*pair, index) for index, pair in enumerate(pairs, 1)
    ]


@FAST_SETTINGS
@given(
    st.lists(st.text("山水 ，a", max_size=4)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
    st.tuples(slice_bounds, slice_bounds),
)
def test_lines_round_trip_in_any_encoding_and_slice(make_source, lines, end, encoding, line_slice):
    source = make_source(
        "a.txt.gz", gzip.compress(end.join(lines).encode(encoding)), encoding=encoding, lines=line_slice
    )
    assert (
        list(read_documents(source)) == [line.strip() for line in lines if line.strip()][slice(*line_slice)]
    )


words = st.tuples(st.text("山水，1a", min_size=1, max_size=3), st.sampled_from(["n", "Vg", "nr"]))


@FAST_SETTINGS
@given(st.lists(words, min_size=2, max_size=8), st.data())
def test_pfr_and_words_round_trip(make_source, items, data):
    first = data.draw(st.integers(0, len(items) - 2))
    last = data.draw(st.integers(first + 1, len(items) - 1))
    parts = [
        "[" * (index == first) + "/".join(item) + "]nt" * (index == last) for index, item in enumerate(items)
    ]
    (line,) = read_tagged(make_source("a.pfr", "19980101-01-001-001/m  " + "  ".join(parts)))
    assert (list(zip(line.words, line.tags, strict=True)), line.brackets) == (
        items,
        [(first, last + 1, "nt")],
    )
    (untagged_line,) = read_tagged(make_source("a.txt", " ".join(line.words), format="words"))
    assert (untagged_line.words, untagged_line.tags) == (line.words, None)


RECORDS = [{"text": "山水", "source": "在见", "target": "再见"}] * 3
VALID_FILES = {
    **{
        f"a.{suffix}": encode_records(suffix, RECORDS)
        for suffix in ("csv", "tsv", "json", "jsonl", "parquet")
    },
    "a.bmes": "王 B-PER\n红 E-PER\n说 O\n\n京 S-LOC\n好 O\n".encode(),
    "a.conllu": ("# 山\n1\t山\t_\tNOUN" + "\t_" * 6 + "\n2\t高\t_\tADJ" + "\t_" * 6 + "\n").encode(),
    "a.txt": "[青山/ns 学院/n]nt 招生/v\n山/n 高/a\n".encode(),
    "a.jsonl.gz": gzip.compress(encode_json_lines(RECORDS), mtime=0),
    "a.zip": create_zip({"山/a.txt": "山 水\n"}),
    "a.tgz": build_tar({"山/a.txt": "山 水\n".encode()}),
}
patches = st.binary(max_size=2) | st.text('\t\n ",;/#[{0OB-山', max_size=3).map(str.encode)


@pytest.mark.parametrize("name", VALID_FILES)
@settings(FAST_SETTINGS, max_examples=30)
@given(edits=st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 3), patches), min_size=1, max_size=3))
def test_corrupted_file_is_parsed_or_named_in_the_error(make_source, name, edits):
    content = bytearray(VALID_FILES[name])
    for offset, size, patch in edits:
        start = offset % len(content)
        content[start : start + size] = patch
    with tempfile.TemporaryDirectory() as cache, pytest.MonkeyPatch.context() as environment:
        environment.setenv("BERTC_CACHE", cache)
        for reader in READERS:
            try:
                list(reader(make_source(name, bytes(content))))
            except UserError as error:
                assert name in str(error) or cache in str(error)


names = st.lists(st.sampled_from(["..", ".", "", "a", "C:", "山\\..", "b.txt"]), min_size=1, max_size=4).map(
    "/".join
)


@FAST_SETTINGS
@given(
    st.lists(names.map(lambda name: name + "x"), min_size=1, max_size=3),
    st.sampled_from([create_zip, build_tar]),
)
def test_archive_members_stay_inside_the_output_directory(members, pack):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        archive, directory = root / "archive", root / "1/2/3/4/5/6/members"
        # Absolute member names also point into the temporary directory, in case they are followed.
        members = [f"{root}/1/2/3/4/5{name}" if name.startswith("/") else name for name in members]
        archive.write_bytes(pack(dict.fromkeys([*members, "plain.txt"], b"text")))
        unpacked = archives.extract_members(archive, "**", directory, "archive")
        files = {path for path in root.rglob("*") if path.is_file() and path.suffix != ".lock"}
        assert files == {archive, *unpacked}
        assert unpacked and all(directory in path.resolve().parents for path in unpacked)


TREE = ["a.txt", "b.csv", "x/a.txt", "x/y/b.txt", "x/y/z/a.csv", "y/ab.txt"]


@FAST_SETTINGS
@given(
    st.lists(st.sampled_from(["*", "**", "x", "y", "[xz]"]), max_size=3),
    st.sampled_from(["*", "*.txt", "a.*", "?b.txt"]),
)
def test_globs_match_what_pathlib_finds(tmp_path_factory, directories, file):
    root, pattern = tmp_path_factory.getbasetemp() / "tree", "/".join([*directories, file])
    for name in TREE:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    actual = {path.relative_to(root).as_posix() for path in root.glob(pattern) if path.is_file()}
    assert filter_names(TREE, pattern) == sorted(actual)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt.gz", "山水\n"), ("blank.txt.gz", "\n"), ("a.json.gz", '{"text": "山"}'), ("blank.json.gz", " ")],
)
def test_compressed_file_over_the_expansion_limit_is_rejected(make_source, monkeypatch, name, content):
    monkeypatch.setattr(archives, "EXPANSION_ALLOWANCE_BYTES", 1000)
    assert len(list(read_documents(make_source(name, gzip.compress(content.encode() * 50))))) in (0, 50)
    with pytest.raises(UserError, match=f"{name} expands over 200 times"):
        list(read_documents(make_source(name, gzip.compress(content.encode() * 100_000))))


def test_oversized_sentence_or_cell_is_rejected(make_source, monkeypatch):
    monkeypatch.setattr(tag_columns, "MAX_SENTENCE_ROWS", 10)
    monkeypatch.setattr(conllu, "MAX_WORDS", 10)
    monkeypatch.setattr(tables, "MAX_LINE_CHARACTERS", 10)
    with pytest.raises(UserError, match="line 11: no blank line in 10 rows"):
        list(read_documents(make_source("a.bio", "山 O\n" * 20)))
    with pytest.raises(UserError, match="line 11: a sentence of over 10 words"):
        list(
            read_documents(
                make_source("a.conllu", "".join(f"{index}\t山" + "\t_" * 8 + "\n" for index in range(1, 20)))
            )
        )
    with pytest.raises(UserError, match="line 1: text is over 10 characters"):
        list(read_documents(make_source("a.parquet", encode_records("parquet", [{"text": "山" * 11}]))))
