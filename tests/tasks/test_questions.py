import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from task_samples import RUN, filler, questions, settings_with, trained, write_json, write_table

import bertc
from bertc.errors import UserError
from bertc.readers.questions import read_questions
from bertc.settings import Source
from bertc.tasks.questions.data import read_data
from bertc.tasks.questions.predict import find_best_span
from bertc.tasks.questions.score import evaluate, score_answer

CONTEXT = "他在公园，她也在公园。"
property_settings = settings(derandomize=True, deadline=None, max_examples=60)


def read_question_fields(path, **source):
    return [entry[:4] for entry in read_questions(Source(path=str(path), **source))]


def make_squad(*entries, context=CONTEXT):
    return {"version": "1", "data": [{"paragraphs": [{"context": context, "qas": list(entries)}]}]}


@pytest.mark.parametrize("outside", [False, True])
def test_answers_are_found_in_passages_of_many_windows(tmp_path, outside):
    train = [{"path": write_json(tmp_path / "a.json", questions(150, 0))}]
    model = trained(tmp_path, "questions", outside, train=train, other_windows=0.5)
    scores = evaluate(model, Source(path=write_json(tmp_path / "b.json", questions(30, 1))), RUN).scores
    assert scores["exact_match"] > 0.9 and scores["character_f1_ci95"][0] > scores["baseline"]["character_f1"]
    answerer, rng = bertc.Answerer.from_pretrained(model), random.Random(0)
    before = f"{filler(rng, 500, 500)} hello\n{filler(rng, 500, 500)}"
    actual = answerer.predict("什么", [before + "图书馆" + filler(rng, 300, 300), "", " ", filler(rng, 9, 9)])
    assert actual[0][:3] == ("图书馆", len(before), len(before) + 3)
    assert [bool(answer.text) for answer in actual] == [True, False, False, True]
    assert actual[3].probability < actual[0].probability <= 1


def test_model_trained_on_unanswerable_questions_abstains(tmp_path):
    data, rng = questions(80, 0), random.Random(0)
    for _ in range(30):
        entry = {"question": filler(rng, 3, 5), "answers": [], "is_impossible": True}
        data["data"][0]["paragraphs"].append({"context": filler(rng, 5, 50), "qas": [entry]})
    model = trained(tmp_path, "questions", train=[{"path": write_json(tmp_path / "a.json", data)}])
    passage = filler(rng, 60, 60)
    actual = bertc.Answerer.from_pretrained(model).predict(filler(rng, 4, 4), [passage, passage + "老师"])
    assert [answer.text for answer in actual] == ["", "老师"]


@property_settings
@given(st.integers(1, 12), st.integers(1, 15), st.integers(0, 99))
def test_best_span_matches_exhaustive_search(token_count, max_length, seed):
    scores = -np.random.default_rng(seed).random((token_count, 2))
    spans = [
        (first, last)
        for first in range(token_count)
        for last in range(first, min(token_count, first + max_length))
    ]
    assert find_best_span(scores, max_length)[:2] == max(
        spans, key=lambda span: scores[span[0], 0] + scores[span[1], 1]
    )


@pytest.mark.parametrize(
    ("output", "answers", "expected"),
    [
        ("《Force》。", ["别的", "force"], (1, 1)),
        ("北京大学", ["在北京", "上海"], (0, 4 / 7)),
        ("京北", ["北京"], (0, 0.5)),
        ("", ["北京"], (0, 0)),
        ("", [], (1, 1)),
        ("。", [], (0, 0)),
    ],
)
def test_answer_scores(output, answers, expected):
    assert tuple(score_answer(output, answers).values()) == pytest.approx(expected)


def test_every_layout_gives_the_same_question(tmp_path):
    flat = {"question": "谁在哪", "context": CONTEXT}
    (tmp_path / "a.jsonl").write_text(
        "\ufeff\r\n" + json.dumps(flat | {"answers": {"text": ["公园"], "answer_start": [2]}}),
        encoding="utf-8",
    )
    files = [
        tmp_path / "a.jsonl",
        write_json(tmp_path / "a.json", make_squad({"question": "谁在哪", "answers": [{"text": "公园"}]})),
        write_json(tmp_path / "b.json", [flat | {"answer": "公园"}]),
        write_table(tmp_path / "a.csv", ("Context", "Question", "Answer"), [(CONTEXT, "谁在哪", "公园")]),
    ]
    assert [read_question_fields(file) for file in files] == [[("谁在哪", CONTEXT, ["公园"], (2, 4))]] * 4


@pytest.mark.parametrize(("stated", "start"), [(8, 8), ("8", 8), (8.0, 8), (7, 8), (3, 2), (-1, 2), (99, 8)])
def test_incorrect_offset_moves_to_nearest_occurrence(tmp_path, stated, start):
    entry = {"question": "哪", "answers": [{"text": "公园", "answer_start": stated}]}
    assert read_question_fields(write_json(tmp_path / "a.json", make_squad(entry)))[0][3] == (
        start,
        start + 2,
    )


def test_lines_counts_passages(tmp_path):
    path = write_json(tmp_path / "a.json", questions(5, 0))
    assert read_question_fields(path, lines=(-2, None)) == read_question_fields(path)[3:]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"question": "谁", "answers": ["图书馆"]}, "line 16: the answer 图书馆 is not in the passage"),
        ({"question": "谁"}, "line 16: expected a question with a list of `answers`"),
        ({"question": None, "answers": ["他"]}, "line 16: the `question` is missing"),
    ],
)
def test_errors_report_their_line(tmp_path, entry, message):
    train = [
        {"path": write_json(tmp_path / "a.json", make_squad({"question": "哪", "answers": ["公园"]}, entry))}
    ]
    assert '"question"' in (tmp_path / "a.json").read_text("utf-8").splitlines()[15]
    with pytest.raises(UserError, match=message):
        read_data(settings_with(tmp_path, questions={"train": train}).tasks["questions"])


keys = st.sampled_from(
    ["data", "paragraphs", "qas", "question", "context", "answers", "text", "answer_start"]
)
values = st.recursive(
    st.none() | st.integers() | st.text("公园 ", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=8,
)


@property_settings
@given(values, values, st.none() | st.integers(0, 99))
def test_any_file_is_read_or_rejected_by_name(tmp_path_factory, answers, other, length):
    path = tmp_path_factory.mktemp("squad") / "a.json"
    for value in (other, make_squad(other), make_squad({"question": "哪", "answers": [answers, "公园"]})):
        path.write_text(json.dumps(value)[:length], encoding="utf-8")
        try:
            actual = read_question_fields(path)
        except UserError as error:
            assert "a.json" in str(error)
        else:
            assert all(context[slice(*span)] in references for _, context, references, span in actual if span)
