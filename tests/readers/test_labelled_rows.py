import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from task_samples import reviews, settings_with, write_table

from bertc.errors import UserError
from bertc.readers.labelled import read_rows
from bertc.tasks.classification.data import check, read_data, training_texts
from bertc.tasks.classification.settings import LabelledSource

ROWS = [("房间大，很干净", "1"), ("太吵了", "0"), ("服务好", "1"), ("不会再来", "0")]


def read_tuples(path, text_count=1, **source):
    return [
        (*row.texts, row.label) for row in read_rows(LabelledSource(path=str(path), **source), text_count)
    ]


def write_file(directory, name, text):
    (directory / name).write_bytes(text.encode())
    return directory / name


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [
        ("a.csv", "text,label\n", "{0},{1}\n"),
        ("a.csv", "\ufeff酒店评论;;\r\n\r\nid;Label;REVIEW\r\n", '7;{1}.0;"{0}"\r\n;;\r\n'),
        ("a.tsv", "label\ttext_a\n", "{1}\t{0}\n"),
        ("a.csv", "评论,标签\n", "{0}, {1} \n"),
        ("a.txt", "", "{0}\t{1}\n"),
        ("a.csv", "", "{1},{0}\n"),
        ("a.jsonl", "", '{{"sentence": "{0}", "label": {1}}}\n'),
    ],
)
def test_common_file_layouts_give_the_same_rows(tmp_path, name, head, row):
    assert (
        read_tuples(write_file(tmp_path, name, head + "".join(row.format(*values) for values in ROWS)))
        == ROWS
    )


def test_named_columns_of_parquet_are_joined_and_booleans_are_labels(tmp_path):
    table = {"title": ["好", None], "body": ["很干净", "太吵"], "liked": [True, False]}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    rows = read_tuples(tmp_path / "a.parquet", text=["title", "body"], label="liked")
    assert rows == [("好\n很干净", "true"), ("太吵", "false")]


def test_pairs_with_and_without_a_header(tmp_path):
    pairs = [(text, text[::-1], label) for text, label in ROWS]
    lines = [json.dumps(dict(zip(["sentence1", "sentence2", "label"], pair, strict=True))) for pair in pairs]
    assert read_tuples(write_file(tmp_path, "a.json", "\n".join(lines)), 2) == pairs
    assert (
        read_tuples(write_file(tmp_path, "a.tsv", "\n".join(map("\t".join, pairs))), 2, lines=(1, None))
        == pairs[1:]
    )


def test_numeric_labels_are_normalized(tmp_path):
    labels = ["10", "10.0", "1.0E+01", "１０", "010", "1.10"]
    rows = read_tuples(
        write_table(tmp_path / "a.csv", ("text", "label"), [("好", label) for label in labels])
    )
    assert [label for _, label in rows] == ["10", "10", "10", "10", "010", "1.10"]


cells = st.text('好坏 ,;"\nab', min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(cells, st.sampled_from(["是", "no", "3"])), min_size=1, max_size=6))
def test_csv_writer_output_round_trips(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    assert read_tuples(path) == rows


@pytest.mark.parametrize(
    ("text", "source", "message"),
    [
        ("text,label\n好,1\n坏,\n", {}, "line 3: the label is missing"),
        ("text,label\n好,#N/A\n", {}, "line 2: the label is missing"),
        ("text,label\n,1\n", {}, "line 2: the text is missing"),
        ("text,label\n好,很好,1\n", {}, "line 2: 3 cells"),
        ("text,label\n", {}, "no labelled rows"),
        ("text,stars\n好,1\n", {"label": "star"}, "no column star. It has: text, stars"),
        ("点评,星级\n" + "好,1\n坏,0\n" * 4, {}, "line 1: this looks like a header"),
        ("1,好,1\n", {}, "line 1: expected a text and a label"),
        ("text_a,text_b,label\n好,坏,1\n", {}, "no column text and label"),
        ("a,b,label\n好,坏,1\n", {"text_count": 2, "text": "a"}, "pairs need two names"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, text, source, message):
    with pytest.raises(UserError, match=message):
        read_tuples(write_file(tmp_path, "a.csv", text), **source)


def build_task(directory, train, test, kind="classification", header=("text", "label")):
    train, test = (
        {"path": write_table(directory / n, header, r)} for n, r in (("a.csv", train), ("b.csv", test))
    )
    return settings_with(directory, mine={"kind": kind, "train": [train], "tests": {"t": test}}).tasks["mine"]


def test_contaminated_rows_are_excluded_and_duplicates_stay_in_one_split(tmp_path):
    rows = reviews(100, 0)
    test = [(f"{rows[0][0]}！", "blame"), rows[1], *reviews(5, 1)]
    task = build_task(tmp_path, rows + rows, test)
    data = read_data(task)
    train, dev = ({row.texts[0] for row in part} for part in (data.train, data.dev))
    assert (len(data.excluded_train), len(dev)) == (4, 10)
    assert not train & dev and train | dev == {text for text, _ in rows[2:]}
    assert set(training_texts(task)) == train


def test_check_warns_about_a_label_with_one_row(tmp_path, caplog):
    check(build_task(tmp_path, [*ROWS, ("合计", "2")], [("还行", "1")]))
    assert "The first is 2, in" in caplog.text and "a.csv, line 6" in caplog.text


def test_pair_contamination_ignores_order(tmp_path):
    train, test = [("甲", "乙", "1"), ("甲", "丙", "0")], [("乙", "甲", "1")]
    task = build_task(tmp_path, train, test, "sentence_pairs", ("text_a", "text_b", "label"))
    assert [row.texts for row in read_data(task).train] == [("甲", "丙")]


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (ROWS, ROWS, "also in `dev` or `tests`"),
        (ROWS[::2], ROWS[1::2], "Two are needed"),
        (ROWS, reviews(4, 0), r"b\.csv, line 2: the label \w+ is not in the training data.*: 0, 1"),
        ([(f"{n}{b}", a) for n, (a, b) in enumerate(reviews(30, 0))], ROWS, "the right column"),
    ],
)
def test_check_rejects_unusable_training_or_test_data(tmp_path, train, test, message):
    with pytest.raises(UserError, match=message):
        check(build_task(tmp_path, train, test))
