import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_samples import encode_json_lines, generate_sentences, write_file
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.errors import UserError
from bertc.readers import lines
from bertc.readers.documents import read_documents
from bertc.readers.pairs import read_pairs
from bertc.readers.tagged import read_tagged
from bertc.settings import Source

TEXTS = ["今天下雨。", "他说：“好, 走吧。”", "明天放晴。"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
PAIRS = [("我门走吧", "我们走吧"), ("好，在见", "好，再见")]
FAST_SETTINGS = settings(derandomize=True, max_examples=60, deadline=None)


def make_source(tmp_path, name, content, **fields):
    return Source(path=write_file(tmp_path / name, content), **fields)


def encode_parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


DOCUMENT_FILES = {
    "a.txt": "\n".join(TEXTS),
    "windows.TXT": "\ufeff" + "\r\n \r\n".join(TEXTS),
    "a.jsonl": encode_json_lines(RECORDS),
    "a.jsonl.gz": gzip.compress(encode_json_lines(RECORDS)),
    "a.jsonl.bz2": bz2.compress(encode_json_lines(RECORDS)),
    "a.jsonl.xz": lzma.compress(encode_json_lines(RECORDS)),
    "a.jsonl.zst": pa.compress(encode_json_lines(RECORDS), "zstd", asbytes=True),
    "array.json": json.dumps(RECORDS, indent=2),
    "lines.json": encode_json_lines(RECORDS),
    "a.parquet": encode_parquet(RECORDS),
    "a.csv": "id,text\n" + "".join(f'0,"{text}"\n' for text in TEXTS),
    "excel.csv": "My texts;\r\n;\r\nID; Text \r\n" + "".join(f"0;{text}\r\n" for text in TEXTS),
    "a.tsv": "text\n" + "\n".join(TEXTS),
    "a.bmes": "\r\n\r\n".join("\r\n".join(f"{character} O" for character in text) for text in TEXTS),
}


@pytest.mark.parametrize("name", DOCUMENT_FILES)
def test_every_format_gives_the_same_documents_and_slices(tmp_path, name):
    for line_slice in (None, (1, None), (-2, -1), (0, -1), (1, None, 2), (-3, None, 2)):
        actual = read_documents(make_source(tmp_path, name, DOCUMENT_FILES[name], lines=line_slice))
        assert list(actual) == (TEXTS[slice(*line_slice)] if line_slice else TEXTS)


def test_columns_are_joined_and_a_null_is_empty(tmp_path):
    content = encode_json_lines([{"title": "标题", "text": "正文"}, {"title": None, "text": "无题"}])
    assert list(read_documents(make_source(tmp_path, "a.jsonl", content, column=["title", "text"]))) == [
        "标题\n正文",
        "\n无题",
    ]


def test_the_encoding_is_a_setting(tmp_path):
    content = "\n".join(TEXTS).encode("gb18030")
    assert list(read_documents(make_source(tmp_path, "a.txt", content, encoding="gb18030"))) == TEXTS
    with pytest.raises(UserError, match=r"a\.txt is not utf-8 text\. Set the source's encoding"):
        list(read_documents(make_source(tmp_path, "a.txt", content)))


INVALID_FILES = {
    "column.jsonl": ('{"text": "好"}\n\n{"body": "好"}', "line 3: no column text.*It has: body"),
    "column.parquet": (encode_parquet([{"body": "好"}]), "no column text.*It has: body"),
    "column.csv": ("id,body\n1,好", "no column text.*It has: id, body"),
    "number.jsonl": ('{"text": 3}', "line 1: text has the type int, not text"),
    "broken.jsonl": ('{"text": "好"}\n{"text": ', "line 2: not JSON"),
    "deep.jsonl": ("[" * 100_000, "line 1: not JSON"),
    "broken.json": ('[\n{"text": "好"},\n{"text": 好}]', "line 3: a record is not JSON"),
    "cut.json": ('[{"text": "好"},', "ends before its array does"),
    "strings.json": ('["好"]', "expected an object"),
    "cut.jsonl.gz": (gzip.compress(encode_json_lines(RECORDS))[:-12], "can't be read"),
    "cut.jsonl.zst": (DOCUMENT_FILES["a.jsonl.zst"][:-12], "can't be read"),
    "cut.parquet": (encode_parquet(RECORDS)[:-12], "can't be read as Parquet"),
    "comma.csv": ("id,text\n1,好\n2,好,的", "line 3: 3 cells under 2"),
    "quote.csv": ('id,text\n1,"好\n2,好', "line 2: a cell's quotes"),
    "untagged.bio": ("好 O\n的\n", "line 2: expected a character and its tag"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_the_file_and_line(tmp_path, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read_documents(make_source(tmp_path, name, content)))


def test_oversized_line_or_record_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 1000)
    for name in ("a.txt", "a.json"):
        with pytest.raises(UserError, match=r"line 1: .*over 1,000 characters"):
            list(read_documents(make_source(tmp_path, name, json.dumps([{"text": "a" * 300_000}]))))


def test_a_json_array_is_streamed(tmp_path):
    large_source = make_source(tmp_path, "a.json", json.dumps([{"text": "字" * 1000}] * 2000))
    tracemalloc.start()
    count = sum(1 for _ in read_documents(large_source))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000 and peak < (tmp_path / "a.json").stat().st_size / 10


@FAST_SETTINGS
@given(st.lists(st.text()), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 30))
def test_a_json_array_reads_the_same_in_any_chunks(tmp_path_factory, texts, indent, escaped, chunk_size):
    content = json.dumps([{"n": [1.5], "text": text} for text in texts], indent=indent, ensure_ascii=escaped)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "JSON_CHUNK_CHARACTERS", chunk_size)
        assert (
            list(read_documents(make_source(tmp_path_factory.getbasetemp(), "chunks.json", content))) == texts
        )


@FAST_SETTINGS
@given(st.lists(st.text('字a,;|"\n ').map(lambda text: f"始{text}终"), min_size=1), st.sampled_from(",;"))
def test_csv_writer_output_round_trips(tmp_path_factory, texts, separator):
    content = io.StringIO()
    csv.writer(content, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert (
        list(read_documents(make_source(tmp_path_factory.getbasetemp(), "back.csv", content.getvalue())))
        == texts
    )


@FAST_SETTINGS
@given(
    st.one_of(st.binary(), st.text('[]{}",:/\t\n 1n字text').map(str.encode)),
    st.sampled_from(["txt", "json", "jsonl", "csv", "tsv", "pfr", "bio", "parquet", "txt.gz", "txt.zst"]),
)
def test_arbitrary_bytes_are_parsed_or_raise_user_error(tmp_path_factory, content, suffix):
    for reader in (read_documents, read_pairs, read_tagged):
        try:
            list(reader(make_source(tmp_path_factory.getbasetemp(), f"any.{suffix}", content)))
        except UserError as error:
            assert f"any.{suffix}" in str(error)


PAIR_FILES = {
    "a.tsv": "我门走吧\t我们走吧\n好，在见\t好，再见\n",
    "law.train": "1\t我门走吧\t我们走吧\n1\t好，在见\t好，再见\n",
    "label.txt": "我门走吧\t我们走吧\t1\n好，在见\t好，再见\t1\n",
    "excel.tsv": '\ufeffTarget\tSource\t\r\n\t\t\r\n我们走吧\t我门走吧\t\r\n"好，再见"\t"好，在见"\t\r\n',
    "a.csv": "我门走吧,我们走吧\n好，在见,好，再见\n",
    "excel.csv": "sep=;\n错误;正确\n我门走吧;我们走吧\n好，在见;好，再见\n",
    "a.jsonl": encode_json_lines({"source": a, "target": b, "label": 1} for a, b in PAIRS),
    "a.json": json.dumps([{"original_text": a, "correct_text": b} for a, b in PAIRS]),
    "a.parquet": encode_parquet([{"wrong": a, "right": b} for a, b in PAIRS]),
}


@pytest.mark.parametrize("name", PAIR_FILES)
def test_common_pair_layouts_give_the_same_pairs(tmp_path, name):
    assert [pair[:2] for pair in read_pairs(make_source(tmp_path, name, PAIR_FILES[name]))] == PAIRS


def test_pairs_keep_their_line_and_may_differ_in_length(tmp_path):
    (pair,) = read_pairs(make_source(tmp_path, "a.tsv", 'x\ty\n\n"明天开\t"明天开会\n', column=["x", "y"]))
    assert pair == ('"明天开', '"明天开会', tmp_path / "a.tsv", 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("我门\t我们\n我门\t我们\n在见\n", "line 3: expected two texts"),
        ("我门\t我们\t你们\n", "line 1: expected two texts"),
        ("x\ty\n我门\t我们\n", "line 1: this looks like a header"),
        ("source\ttarget\n我门\t\n", "line 2: one side of the pair is empty"),
        ("\n", "has no pairs"),
    ],
)
def test_ambiguous_pairs_are_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        list(read_pairs(make_source(tmp_path, "a.tsv", content)))


@pytest.mark.parametrize(
    ("line", "words", "tags", "brackets"),
    [
        ("19980101-01-001-001/m  [中央/n  电台/n]nt  说/v", "中央 电台 说", "n n v", [(0, 2, "nt")]),
        ("[[香港/ns 特区/n]ns 政府/n]/nt", "香港 特区 政府", "ns n n", [(0, 2, "ns"), (0, 3, "nt")]),
        ("[/w 一/m //w 二/m ]/w 1/2/m 约/d 半/m", "[ 一 / 二 ] 1/2 约 半", "w m w m w m d m", []),
        ("明智之举/l/% 次/q/m 地{de5}/u", "明智之举 次 地", "l q u", []),
        ("电台/n]nt [中央/n", "电台 中央", "n n", []),
    ],
)
def test_pfr_lines(tmp_path, line, words, tags, brackets):
    pfr = make_source(tmp_path, "a.txt", f"\n{line}\r\n")
    assert [line[:5] for line in read_tagged(pfr)] == [
        (words.split(), tags.split(), brackets, tmp_path / "a.txt", 2)
    ]
    assert list(read_documents(pfr)) == ["".join(words.split())]


def test_words_without_tags(tmp_path):
    (line,) = read_tagged(make_source(tmp_path, "a.utf8", "时速  80  km/h　。 \r\n"))
    assert (line.words, line.tags) == (["时速", "80", "km/h", "。"], None)


def test_invalid_pfr_lines_are_logged_if_rare_and_rejected_if_frequent(tmp_path, caplog):
    valid_lines = [f"{sentence}/n" for sentence in generate_sentences(2000, length=2)]
    assert (
        len(list(read_tagged(make_source(tmp_path, "a.pfr", "\n".join([*valid_lines, "好/a /m"]))))) == 2000
    )
    assert "line 2001" in caplog.text
    with pytest.raises(UserError, match="line 11: '的' is not word/tag"):
        list(read_tagged(make_source(tmp_path, "a.pfr", "\n".join([*valid_lines[:10], "好/a 的"]))))


def test_public_data_sets_have_the_expected_counts(shared_data, tmp_path, monkeypatch):
    monkeypatch.setenv("BERTC_CACHE", str(tmp_path))
    labelled = shared_data / "labelled"
    pairs = list(read_pairs(Source(path=str(labelled / "sighan15_707/sighan2015_test.tsv"))))
    assert (len(pairs), sum(pair.source_text != pair.target_text for pair in pairs)) == (707, 373)
    january = list(read_tagged(Source(path=str(labelled / "pd1998/199801.zip"), encoding="gbk")))
    assert len(january) == 19_484 and january[5].brackets[0] == (10, 14, "nt")


@pytest.mark.parametrize("header", ["甲稿\t乙稿", "学生作文\t老师批改", "待检文本\t答案", "A列\tB列"])
def test_an_unknown_chinese_header_is_not_read_as_a_pair(tmp_path, header):
    content = f"{header}\n味道很不措\t味道很不错\n"
    with pytest.raises(UserError, match="line 1: this looks like a header"):
        list(read_pairs(make_source(tmp_path, "pairs.tsv", content)))
    (pair,) = read_pairs(make_source(tmp_path, "pairs.tsv", content, column=header.split("\t")))
    assert pair.target_text == "味道很不错"


def test_json_array_records_are_rows_without_a_header_and_lists_are_lines(tmp_path):
    path = tmp_path / "dialogues.json"
    path.write_text('[[["你好。", "再见。"], [{"id": 1}]], [["谢谢。"], []]]', "utf-8")
    assert list(read_documents(Source(path=str(path), column="A"))) == ["你好。\n再见。", "谢谢。"]
    with pytest.raises(UserError, match="B has the type list"):
        list(read_documents(Source(path=str(path), column="B")))
    with pytest.raises(UserError, match="expected an object"):
        list(read_documents(Source(path=str(path))))
