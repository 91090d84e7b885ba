"""Entities as annotation tools and data sets export them."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from seqeval.metrics.sequence_labeling import get_entities

from bertc.errors import UserError
from bertc.settings import Source
from bertc.tasks.tagger.gold import read_gold

TEXT = "林小满住在苏州。"
SPANS = [[0, 3, "PER"], [5, 7, "LOC"]]
TAGS = ["B-PER", "I-PER", "I-PER", "O", "O", "B-LOC", "I-LOC", "O"]
EXPECTED = [("PER", 0, 3, "林小满"), ("LOC", 5, 7, "苏州")]
LABEL_STUDIO_SPANS = [
    {"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in SPANS
]
RECORDS = {
    "doccano": {"id": 1, "text": TEXT, "label": SPANS, "Comments": []},
    "doccano relations": {
        "text": TEXT,
        "entities": [
            {"id": 1, "label": label, "start_offset": start, "end_offset": end} for start, end, label in SPANS
        ],
        "relations": [],
    },
    "cluener": {"text": TEXT, "label": {"LOC": {"苏州": [[5, 6]]}, "PER": {"林小满": [[0, 2]]}}},
    "cmeee": {
        "text": TEXT,
        "entities": [
            {"start_idx": start, "end_idx": end - 1, "type": entity_type, "entity": TEXT[start:end]}
            for start, end, entity_type in SPANS
        ],
    },
    "label studio": {
        "data": {"text": TEXT},
        "annotations": [{"result": [{"type": "labels", "value": span} for span in LABEL_STUDIO_SPANS]}],
    },
    "label studio minimal": {"text": TEXT, "label": LABEL_STUDIO_SPANS},
    "spacy": [TEXT, {"entities": SPANS}],
    "characters": {"id": "0", "tokens": list(TEXT), "ner_tags": TAGS},
    "words": {"tokens": ["林小满", "住在", "苏州", "。"], "ner_tags": ["B-PER", "O", "B-LOC", "O"]},
    "text and tags": {"text": TEXT, "labels": TAGS},
}


def read_records(directory, records, name="a.jsonl", **settings):
    lines = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (directory / name).write_text(json.dumps(records, indent=2) if name == "a.json" else lines, "utf-8")
    return read_gold(Source(path=str(directory / name), **settings))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize("layout", RECORDS)
def test_layouts_give_the_same_entities(tmp_path, layout, name):
    (line,) = read_records(tmp_path, [RECORDS[layout]], name)
    assert (line.text, line.analysis.entities) == (TEXT, EXPECTED)
    assert line.heads == ({"entities", "words"} if layout == "words" else {"entities"})


def test_random_spans_agree_with_seqeval(tmp_path):
    generator, records, expected = random.Random(0), [], []
    for _ in range(100):
        text = "".join(generator.choices("山水aB7𠮷", k=generator.randint(2, 12)))
        tags = generator.choices(["O", "B-X", "I-X", "B-药 品"], k=len(text))
        spans = [[start, last + 1, entity_type] for entity_type, start, last in get_entities(tags)]
        records.append({"text": text, "label": generator.sample(spans, len(spans))})
        expected.append(
            (text, [(entity_type, start, end, text[start:end]) for start, end, entity_type in spans])
        )
    assert [(line.text, line.analysis.entities) for line in read_records(tmp_path, records)] == expected


def test_white_space_and_utf16_offsets(tmp_path):
    records = [
        {"text": " 去\n New York 了", "label": [[3, 13, "LOC"]]},
        {"text": "😀去苏州了", "label": [{"start": 3, "end": 5, "text": "苏州", "label": "LOC"}]},
    ]
    assert [line.analysis.entities[0].text for line in read_records(tmp_path, records)] == [
        "New York",
        "苏州",
    ]


def test_the_longest_of_overlapping_entities_is_kept_and_the_others_are_counted(tmp_path, caplog):
    (line,) = read_records(tmp_path, [{"text": "苏州大学", "label": [[0, 2, "LOC"], [0, 4, "ORG"]]}])
    assert line.analysis.entities == [("ORG", 0, 4, "苏州大学")]
    assert "overlap a longer one: 1, the first on line 1" in caplog.text


def test_parquet_class_indices_take_their_names_from_the_metadata(tmp_path):
    names = sorted(set(TAGS))
    features = {"ner_tags": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "Sequence"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"tokens": [list(TEXT)], "ner_tags": [list(map(names.index, TAGS))]}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    assert read_gold(Source(path=str(tmp_path / "a.parquet")))[0].analysis.entities == EXPECTED


def test_two_label_fields_need_a_choice(tmp_path):
    records = [{"text": TEXT, "entities": SPANS, "label": SPANS[:1]}]
    with pytest.raises(UserError, match="could be in entities or label"):
        read_records(tmp_path, records)
    assert read_records(tmp_path, records, column=["text", "entities"])[0].analysis.entities == EXPECTED


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": TEXT, "label": [[5, 9, "LOC"]]}, r"offsets \[5, 9\] are not a span"),
        ({"text": TEXT, "label": {"LOC": {"苏州": [[1, 2]]}}}, "are not '苏州'"),
        ({"text": TEXT, "label": [[0, 3]]}, "expected an entity with offsets and a type"),
        ({"text": TEXT, "label": {"LOC": ["苏州"]}}, "expected an entity with offsets and a type"),
        ({"text": TEXT, "label": "新闻"}, "expected the fields"),
        ({"tokens": ["苏", "州"], "ner_tags": [1, 2]}, "Class indices are ambiguous"),
        ({"tokens": ["苏", "州"], "ner_tags": ["O"]}, "1 tags for 2"),
        ({"tokens": ["苏", "州"], "ner_tags": []}, "0 tags for 2"),
        ("苏州", "expected an object"),
    ],
)
def test_an_invalid_record_is_rejected_with_its_line(tmp_path, record, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        read_records(tmp_path, [RECORDS["doccano"], record])
