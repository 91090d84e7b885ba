"""Ambiguous files: each is parsed correctly, or rejected with a message that says what to do."""

import csv
import io
import logging
import subprocess
import sys
import tracemalloc
from datetime import datetime
from itertools import accumulate

import openpyxl
import pytest
from corpus_samples import encode_json_lines, write_file
from hypothesis import given, settings
from hypothesis import strategies as st

from bertc.errors import UserError
from bertc.readers import cells
from bertc.readers.documents import check_files_readable, describe_documents, read_documents
from bertc.readers.labelled import describe_rows, read_rows
from bertc.readers.pairs import describe_pairs, read_pairs
from bertc.readers.questions import describe_questions, read_questions
from bertc.readers.tagged import describe_tagged, read_tagged
from bertc.readers.terms import describe_terms, read_terms
from bertc.settings import Source
from bertc.tasks.classification.settings import LabelledSource


@pytest.fixture
def make_source(tmp_path):
    def write_source(name, content, **fields):
        return (LabelledSource if "label" in fields else Source)(
            path=write_file(tmp_path / name, content), **fields
        )

    return write_source


def build_workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def read_pair_texts(source):
    return [pair[:2] for pair in read_pairs(source)]


def read_labelled_tuples(source):
    return [(*row.texts, row.label) for row in read_rows(source, 1)]


def read_entities(source):
    return [(line.text, line.entities) for line in read_tagged(source)]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.lists(st.text('字a,;"\n ', max_size=4).map("始{}终".format), max_size=4), min_size=1),
)
def test_csv_rows_round_trip_with_their_line_numbers(tmp_path_factory, rows):
    rows = [["a", "b"]] * 200 + rows
    csv.writer(content := io.StringIO(), lineterminator="\n").writerows(rows)
    line_numbers = accumulate((1 + "".join(row).count("\n") for row in rows), initial=1)
    path = tmp_path_factory.getbasetemp() / "rows.csv"
    table = cells.read_table_rows(Source(path=write_file(path, content.getvalue())), path)
    assert list(table.items) == list(zip(line_numbers, rows, strict=False))


def test_csv_cell_may_exceed_the_default_field_size_limit(make_source):
    assert list(read_documents(make_source("a.csv", f'id,text\n1,"{"好" * 200_000}"\n'))) == ["好" * 200_000]


def test_unpaired_quote_is_rejected_with_its_line(make_source):
    with pytest.raises(UserError, match="line 3003: a cell's quotes don't pair up"):
        list(read_documents(make_source("a.csv", "id,text\n" + "0,好\n" * 3001 + '1,"好\n2,"坏"\n')))


def test_a_large_table_is_streamed(make_source, tmp_path):
    list(read_documents(make_source("warm.csv", "id,text\n1,好\n")))
    large_source = make_source("a.csv", "id,text\n" + f'1,"{"word, " * 50}"\n' * 150_000)
    tracemalloc.start()
    count = sum(1 for _ in read_documents(large_source))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 150_000 and peak < (tmp_path / "a.csv").stat().st_size / 4


def test_text_json_lines_and_term_lists_need_no_pandas(make_source):
    paths = [
        make_source("a.txt", "山水\n").path,
        make_source("a.jsonl", encode_json_lines([{"text": "山"}])).path,
    ]
    program = (
        "import sys; from bertc.settings import Source; from bertc.readers import documents, terms\n"
        "for path in sys.argv[1:]: assert [*documents.read_documents(Source(path=path))] == "
        "[*terms.read_terms(Source(path=path))]\n"
        "assert not {'pandas', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *paths], check=True)


def test_a_workbook_is_a_table_for_every_use(make_source):
    def write_workbook(*rows):
        return make_source("a.xlsx", build_workbook(表=rows))

    reviews = write_workbook(
        ["酒店评论"], [], [None, "评论", "标签"], [None, "干净\n安静", 1], [], [None, "太吵", 0.0]
    )
    assert [row[:2] + row[3:] for row in read_rows(reviews, 1)] == [
        (("干净\n安静",), "1", 4),
        (("太吵",), "0", 6),
    ]
    assert list(read_documents(write_workbook(["text"], [datetime(2020, 1, 2)], ["00123"]))) == [
        "2020-01-02",
        "00123",
    ]
    assert read_pair_texts(write_workbook(["因该", "应该"], ["帐号", "账号"])) == [
        ("因该", "应该"),
        ("帐号", "账号"),
    ]
    assert read_terms(write_workbook(["序号", "术语", "英文"], [1, "留置权", "lien"])) == {"留置权": None}
    assert read_entities(write_workbook(["字", "标签"], ["杭", "B-LOC"], ["州", "I-LOC"], [], [3, "O"])) == [
        ("杭州", [(0, 2, "LOC")]), ("3", []),
    ]  # fmt: skip
    (question,) = read_questions(write_workbook(["问题", "文章", "答案"], ["几点", "9点开门", 9]))
    assert question.span == (0, 1)


def test_one_of_several_sheets_must_be_named(make_source):
    content = build_workbook(一月=[["text"], ["甲"]], 二月=[["text"], ["乙"]])
    with pytest.raises(UserError, match=r"has the sheets 一月, 二月.*the source's sheet"):
        list(read_documents(make_source("a.xlsx", content)))
    assert list(read_documents(make_source("a.xlsx", content, sheet="二月"))) == ["乙"]
    with pytest.raises(UserError, match="can't be read as an Excel workbook"):
        list(read_documents(make_source("a.xlsx", content[:-30])))


@pytest.mark.parametrize(
    "header",
    [
        "正确写法,错误写法",
        "定稿,原稿",
        "修改后,原文",
        "改后,改前",
        "正字,错别字",
        "规范用法,不规范用法",
        "Correct,Typo",
    ],
)
def test_header_determines_pair_column_order(make_source, header):
    assert read_pair_texts(make_source("a.csv", f"{header}\n应该,因该\n")) == [("因该", "应该")]
    assert read_pair_texts(make_source("a.csv", f"{','.join(header.split(',')[::-1])}\n因该,应该\n")) == [
        ("因该", "应该")
    ]


@pytest.mark.parametrize(
    "header", ["推荐,避免", "新,旧", "老师,学生", "乙稿,甲稿", "经老师批改之后的作文,学生最初交上来的句子"]
)
@pytest.mark.parametrize("row", ["应该,因该", "我们明天再去图书馆吧。,我们明天在去图书馆吧。"])
def test_unknown_header_is_rejected_until_columns_are_named(make_source, header, row):
    with pytest.raises(
        UserError, match=f"line 1: this looks like a header.*It has: {header.replace(',', ', ')}"
    ):
        read_pair_texts(make_source("a.csv", f"{header}\n{row}\n"))
    assert read_pair_texts(make_source("a.csv", f"{header}\n{row}\n", column=header.split(",")[::-1])) == [
        (*row.split(",")[::-1],)
    ]


@pytest.mark.parametrize(
    "first", ["做文,作文", "以候,以后", "己经,已经", "内荣,内容", "再那,在哪", "错务,错误"]
)
def test_first_pair_is_not_detected_as_header(make_source, first):
    assert read_pair_texts(make_source("a.csv", f"{first}\n因该,应该\n")) == [
        (*first.split(","),),
        ("因该", "应该"),
    ]


def test_letters_name_the_columns_of_a_table_with_no_header(make_source):
    assert read_pair_texts(make_source("a.csv", "7,Wi-Fi,wifu\n", column=["C", "B"])) == [("wifu", "Wi-Fi")]
    assert read_labelled_tuples(make_source("a.tsv", "好\tA\n坏\tB\n", text="A", label="B")) == [
        ("好", "A"),
        ("坏", "B"),
    ]
    assert read_labelled_tuples(make_source("a.csv", "B,A\n1,好\n", text="A", label="B")) == [("好", "1")]


def test_rows_above_a_header_are_never_dropped(make_source):
    content = "房间很干净。\t好评\n隔音太差了。\t差评\n内容\t类别\n位置方便。\t好评\n"
    with pytest.raises(
        UserError, match="line 3: this looks like a header, but line 1 above it looks like data"
    ):
        read_labelled_tuples(make_source("a.tsv", content))
    assert len(read_labelled_tuples(make_source("a.tsv", content, text="A", label="B"))) == 4
    with pytest.raises(UserError, match="line 1 above it looks like data"):
        read_pair_texts(make_source("a.csv", "因该,应该\n错误,正确\n帐号,账号\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("review,content,label\n好,坏,1\n", "could be review and label, or content and label"),
        ("text,text,label\n好,坏,1\n", "two columns are named text"),
        ("点评,星级\n好,1\n坏,0\n", "line 1: this looks like a header"),
    ],
)
def test_ambiguous_columns_are_rejected(make_source, content, message):
    with pytest.raises(UserError, match=message):
        read_labelled_tuples(make_source("a.csv", content))


TAGGED = [("青山学院招生。", "B-ORG I-ORG I-ORG I-ORG O O O"), ("他去了杭州，1。", "O O O B-LOC I-LOC O O O")]
ENTITIES = [("青山学院招生。", [(0, 4, "ORG")]), ("他去了杭州，1。", [(3, 5, "LOC")])]


def format_tagged_rows(row, sentence_separator=""):
    return sentence_separator.join(
        "".join(
            row.format(
                c=c,
                t=t,
                s=s,
                p=p,
                n=10 * s + p,
                once=f"Sentence: {s}" * (p == 1),
                r="-".join(t.split("-")[::-1]),
            )
            + "\n"
            for p, (c, t) in enumerate(zip(text, tags.split(), strict=True), 1)
        )
        for s, (text, tags) in enumerate(TAGGED, 1)
    )


ENTITY_FILES = {
    "ids.csv": "句号,序号,字,标签\n" + format_tagged_rows("{s},{p},{c},{t}"),
    "kaggle.csv": "Sentence #,Word,POS,Tag\n" + format_tagged_rows("{once},{c},n,{t}"),
    "sparse_id_last.csv": "Word,Tag,Sentence #\n"
    + format_tagged_rows("{c},{t},{once}").replace("\n山", "\n,,\n山"),
    "kaggle.tsv": format_tagged_rows("{once}\t{c}\t{t}"),
    "pandas.csv": ",sentence_id,words,labels\n" + format_tagged_rows("{n},{s},{c},{t}"),
    "named_ids.csv": "句子编号,字,标签\n" + format_tagged_rows("s{s},{c},{t}", "\n"),
    "no_header.txt": format_tagged_rows("doc 句{s} {p} {c} {t}"),
    "id_last.csv": format_tagged_rows("{c},{t},{s}"),
    "positions.tsv": format_tagged_rows("{p}\t{c}\t{t}"),
    "suffix.txt": format_tagged_rows("{c} {r}", "\n"),
    "wide_comma.txt": format_tagged_rows("{c}，{t}", "\n"),
    "slash.txt": "".join(" ".join(map("{}/{}".format, text, tags.split())) + "\n" for text, tags in TAGGED),
    "beside.txt": "".join(f"{' '.join(text)}\t{tags}\n" for text, tags in TAGGED),
    "whole.tsv": "text\tlabel\n" + "".join(f"{text}\t{tags}\n" for text, tags in TAGGED),
}


@pytest.mark.parametrize("name", ENTITY_FILES)
def test_entities_are_parsed_with_id_columns_and_inline_layouts(make_source, name):
    assert read_entities(make_source(name, ENTITY_FILES[name])) == ENTITIES


def test_named_entity_columns_override_detection(make_source):
    content = "篇,原字,甲,乙\n" + format_tagged_rows("{s},某,{c},{t}")
    assert read_entities(make_source("a.csv", content, column=["甲", "乙", "篇"])) == ENTITIES


@pytest.mark.parametrize(
    "content",
    [
        format_tagged_rows("{c} {t}", "\n").replace(" O", " 0"),
        format_tagged_rows("{c} {p}", "\n"),
        format_tagged_rows("{c} 机构", "\n"),
        format_tagged_rows("{c}={t}", "\n"),
        "".join(f"{' '.join(text)}\n{tags}\n" for text, tags in TAGGED),
        "青山 ns\n学院 n\n招生 v\n",
    ],
    ids=["zero", "numbers", "chinese", "equals", "alternating", "parts of speech"],
)
def test_tags_are_never_read_as_words(make_source, content):
    with pytest.raises(UserError, match=r"'0' is not O|seems to hold tags"):
        read_entities(make_source("a.txt", content))


@pytest.mark.parametrize("suffixes", ["SML", ["S-170", "M-175", "L-180"], "BO", "B"])
@pytest.mark.parametrize("line", ["纯棉圆领短袖上衣第{}款 白色 {}", "短袖{}号 {}", "连衣裙{}/{}"])
def test_text_that_ends_in_a_letter_is_still_text(make_source, line, suffixes):
    lines = [line.format(index, suffixes[index % len(suffixes)]) for index in range(12)]
    fields = {"format": "text"} if "/" in line and len(suffixes[0]) == 1 else {}  # It is also word/tag.
    assert list(read_documents(make_source("a.txt", "\n".join(lines), **fields))) == lines


@pytest.mark.parametrize(
    ("content", "terms"),
    [
        ("冷萃咖啡，nz\n留置权；3；n\n云栖/ns", {"冷萃咖啡": "nz", "留置权": "n", "云栖": "ns"}),
        (
            "1、冷萃咖啡\n2. 留置权\n（3）5G基站\n1.5倍",
            dict.fromkeys(["冷萃咖啡", "留置权", "5G基站", "1.5倍"]),
        ),
        ("1 冷萃咖啡\n2 留置权 n", {"冷萃咖啡": None, "留置权": "n"}),
        ("# 我的 词表\n- 冷萃咖啡\n- 留置权", dict.fromkeys(["冷萃咖啡", "留置权"])),
        (
            "machine learning\ndeep learning\nNew York ns",
            {"machine learning": None, "deep learning": None, "New York": "ns"},
        ),
        ("阿司匹林\tdrug\n布洛芬\tdrug", {"阿司匹林": "drug", "布洛芬": "drug"}),
        ("走私、贩卖毒品罪 1\n阿司匹林 3 drug", {"走私、贩卖毒品罪": None, "阿司匹林": "drug"}),
        ("词语，词性\n留置权，n", {"留置权": "n"}),
        ("词性 词语\nn 留置权", None),
        ("冷萃咖啡、留置权", None),
        ("冷萃咖啡，留置权", None),
        ("冷萃咖啡 cold brew", None),
        ("冷萃咖啡：一种咖啡", None),
        ("留置权,lien", None),
        ("人工智能\tAI\n世界卫生组织\tWHO", None),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_term_list_is_parsed_or_rejected(make_source, name, content, terms):
    if terms:
        assert read_terms(make_source(name, content)) == terms
    else:
        with pytest.raises(UserError, match=rf"{name}, line \d: .*frequency"):
            read_terms(make_source(name, content))


def test_one_error_lists_every_unreadable_file_with_its_format(make_source, tmp_path):
    files = {
        "a.rtf": (b"{\\rtf1\\ansi \\'ce\\'d2}", "is an RTF document"),
        "b.txt": (b"%PDF-1.7\n", "is a PDF document"),
        "c.docx": (build_workbook(), "can't be read as a Word document"),
        "d.doc": (b"\xd0\xcf\x11\xe0\xa1\xb1", "is an old or encrypted Office"),
        "e.png": (b"\x89PNG\r\n", "is an image"),
        "f.htm": (b"<!DOCTYPE html><p>a", "is a web page"),
        "g.txt": ("很快".encode("gbk"), "is not utf-8 text"),
        "h.xlsx": (b"text", "can't be read as an Excel workbook"),
    }
    valid_source = make_source("good.txt", "山水\n")
    check_files_readable(valid_source)
    for name, (content, kind) in files.items():
        with pytest.raises(UserError, match=kind):
            list(read_documents(make_source(name, content)))
    with pytest.raises(UserError, match="8 files") as error:
        check_files_readable(Source(path=str(tmp_path)))
    assert all(f"{name} {kind}" in str(error.value) for name, (_, kind) in files.items())
    assert "good.txt" not in str(error.value)


@pytest.mark.parametrize(
    ("describe", "name", "content", "expected_log"),
    [
        (
            describe_pairs,
            "a.csv",
            "定稿;原稿\n应该;因该\n账号;帐号\n",
            "CSV with ;, header on line 1, source in column 原稿, target in column 定稿; pairs: 2"
            "|因该 → 应该",
        ),
        (
            lambda source: describe_rows(source, 1),
            "a.tsv",
            "1\t干净\n1\t安静\n",
            "TSV, no header, label in the first column; labelled rows: 2|干净 → 1",
        ),
        (
            describe_tagged,
            "a.csv",
            ENTITY_FILES["ids.csv"],
            "tag columns, text in column 字, tags in column 标签, a sentence for each 句号; sentences: 2"
            "|青山学院招生。 → 青山学院/ORG",
        ),
        (describe_terms, "a.txt", "云栖 3 ns\n", "plain text, a term a line; terms: 1|云栖 (ns)"),
        (
            describe_questions,
            "a.jsonl",
            encode_json_lines([{"question": "几点", "context": "九点开门", "answer": "九点"}]),
            "JSON questions; questions: 1|几点 → 九点, in 九点开门",
        ),
        (
            describe_documents,
            "a.jsonl",
            encode_json_lines([{"text": "山\n\x1b水"}] * 1001) + b"not parsed",
            "JSON Lines, text in column text; documents: over 1,000|山  水",
        ),
    ],
    ids=["pairs", "rows", "tagged", "terms", "questions", "documents"],
)
def test_each_reader_logs_the_detected_layout(make_source, caplog, describe, name, content, expected_log):
    with caplog.at_level(logging.INFO, "bertc"):
        describe(source := make_source(name, content))
    summary, first = expected_log.split("|")
    assert caplog.messages == [f"{source.path}: {summary}", f"  first: {first}"]
