"""Entity columns, CoNLL-U and term lists in common layouts."""

import csv
import io
import json

import pytest
from corpus_samples import generate_sentences, write_file
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from bertc.errors import UserError
from bertc.readers.documents import read_documents
from bertc.readers.tables import ColumnSpec, build_column_matcher, read_table
from bertc.readers.tagged import read_tagged
from bertc.readers.terms import read_terms
from bertc.settings import Source

FAST_SETTINGS = settings(derandomize=True, max_examples=50, deadline=None)
SCHEMES = {"bio": "BIIB", "bioes": "BIES", "bmes": "BMES", "bilou": "BILU"}
"""The tags of a span's first, inner and last token, and of a single-token span."""
ROWS = [("王", "B-PER"), ("红", "I-PER"), (",", "O"), ('"', "O"), (), ("#", "O"), ("京", "B-LOC"), (";", "O")]
SENTENCES = [('王红,"', [(0, 2, "PER")]), ("#京;", [(1, 2, "LOC")])]


def make_source(directory, name, content, **fields):
    return Source(path=write_file(directory / name, content), **fields)


def join_rows(rows, separator=" ", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def format_csv(rows, separator=",", **options):
    content = io.StringIO()
    csv.writer(content, delimiter=separator, **options).writerows(rows)
    return content.getvalue()


PADDED = [row or ("", "") for row in ROWS]
ENTITY_FILES = {
    "a.bio": join_rows(ROWS),
    "found.txt": join_rows(ROWS, "\t"),
    "windows.bio": "\ufeff\r\n" + join_rows(ROWS, "  ", " \r\n") + "\r\n\r\n",
    "excel.csv": format_csv([("My entities", ""), ("", ""), ("字", "标签"), *PADDED]),
    "european.csv": "sep=;\r\n" + format_csv([("Char", "Tag"), *PADDED], ";", quoting=csv.QUOTE_ALL),
    "excel.tsv": format_csv(PADDED, "\t"),
    "unquoted.csv": join_rows(ROWS, ",").replace('",', '"""",'),
    "conll.txt": "-DOCSTART- -X- O\n\n# id 1 of 2\n"
    + join_rows(row and (row[0], "n", row[1]) for row in ROWS),
    "numbered.tsv": join_rows((row and (str(index), *row) for index, row in enumerate(ROWS)), "\t"),
    "notes.csv": format_csv(row and (*row, "checked") for row in ROWS),
    "reversed.tsv": join_rows((row[::-1] for row in ROWS), "\t"),
    "small.bio": join_rows(
        row and (row[0], row[1][0].lower() + row[1][1:].replace("-", "_")) for row in ROWS
    ),
}


@pytest.mark.parametrize("name", ENTITY_FILES)
def test_common_entity_column_layouts_give_the_same_sentences(tmp_path, name):
    lines = list(read_tagged(make_source(tmp_path, name, ENTITY_FILES[name])))
    assert [(line.text, line.entities) for line in lines] == SENTENCES
    assert not any(line.is_segmented for line in lines)


spans = st.tuples(st.text("山水aB1，#O", min_size=1, max_size=4), st.sampled_from([None, "X", "PER.NAM"]))


@FAST_SETTINGS
@given(
    st.lists(st.lists(spans, min_size=2, max_size=5), min_size=1, max_size=4),
    st.sampled_from(list(SCHEMES.values())),
    st.sampled_from([" ", "\t", ","]),
)
def test_spans_round_trip_in_every_scheme(tmp_path_factory, expected_lines, roles, separator):
    rows = []
    for line in expected_lines:
        for text, entity_type in line:
            token_roles = roles[3] if len(text) == 1 else roles[0] + roles[1] * (len(text) - 2) + roles[2]
            rows += [
                (character, f"{role}-{entity_type}" if entity_type else "O")
                for character, role in zip(text, token_roles, strict=True)
            ]
        rows.append(())
    file_source = make_source(tmp_path_factory.getbasetemp(), "spans.bio", join_rows(rows, separator))
    for line, expected in zip(read_tagged(file_source), expected_lines, strict=True):
        assert line.text == "".join(text for text, _ in expected)
        assert [(line.text[first:end], entity_type) for first, end, entity_type in line.entities] == [
            (text, entity_type) for text, entity_type in expected if entity_type
        ]


@FAST_SETTINGS
@given(st.lists(st.sampled_from(["O", "B-X", "I-X", "B-Y", "I-Y"]), min_size=1, max_size=12))
def test_bio_decoding_matches_seqeval(tmp_path_factory, tags):
    (line,) = read_tagged(
        make_source(tmp_path_factory.getbasetemp(), "any.bio", join_rows(("字", t) for t in tags))
    )
    assert line.entities == [
        (first, last + 1, entity_type) for entity_type, first, last in get_entities(tags)
    ]


def test_rows_of_words_also_give_words(tmp_path):
    content = "我们 O\n去 O\nNew B-LOC\nYork I-LOC\n"
    (line,) = read_tagged(make_source(tmp_path, "a.bio", content))
    assert (line.words, line.text, line.entities) == (
        ["我们", "去", "New", "York"], "我们去New York", [(2, 4, "LOC")],
    )  # fmt: skip
    assert line.is_segmented


def test_a_tagged_space_stays_a_space(tmp_path):
    (line,) = read_tagged(make_source(tmp_path, "a.bio", "a B-X\n  I-X\nb I-X\n\u3000 O\n山 O\n  B-X\n"))
    assert (line.text, line.entities) == ("a b 山", [(0, 2, "X")])


def test_untyped_tags_without_o_are_word_segmentation(tmp_path):
    (line,) = read_tagged(make_source(tmp_path, "a.bmes", "我 B\n们 E\n去 S\n博 B\n物 M\n馆 E\n"))
    assert (line.words, line.entities, line.is_segmented) == (["我们", "去", "博物馆"], None, True)


def test_weibo_character_index_suffix_is_removed(tmp_path):
    (line,) = read_tagged(make_source(tmp_path, "weibo.conll", "科0\tO\n技1\tO\n30\tB-PER.NOM\n" * 20))
    assert line.text == "科技3" * 20


def test_rare_invalid_span_is_logged_and_skipped(tmp_path, caplog):
    content = "王 B-PER\n红 E-PER\n\n" * 200 + "王 B-PER\n说 O\n"
    assert len(list(read_tagged(make_source(tmp_path, "a.bmes", content)))) == 200
    assert "a.bmes, line 602" in caplog.text


def build_conllu_rows(words, misc="_"):
    return [
        (str(word_id), word, "_", tag, "x" + tag, *"_0__", misc)
        for word_id, (word, tag) in enumerate(words, 1)
    ]


INVALID_FILES = {
    "tag.bio": ("王 B-PER\n红 X-PER\n", "line 2: 'X-PER' is not O"),
    "zero.bio": ("说 0\n" + "王 B-PER\n" * 9, "line 1: '0' is not O"),
    "unopened.bmes": ("\n说 O\n红 E-PER\n", "line 3: 'E-PER' continues a span that no B"),
    "unclosed.bmes": ("王 B-PER\n红 E-ORG\n", "line 2: 'E-ORG' follows 'B-PER'"),
    "cut.bmes": ("王 S-PER\n李 B-PER\n红 E-PER\n张 B-PER\n", "line 4: 'B-PER' ends the sentence"),
    "doubled.bio": ("王 B-PER\r\r\n红 I-PER\r\r\n说 O\r\r\n", "a blank line after every row"),
    "short.conllu": (join_rows(build_conllu_rows([("山", "N")]), "\t") + "2\t水\t_\n", "line 2: 3 non-empty"),
    "gap.conllu": (join_rows(build_conllu_rows([("山", "N")] * 3)[::2], "\t"), "line 2: the id is '3'"),
    "plain.txt": ("\n".join(generate_sentences(5)), "not words with spaces between them"),
    "underscores.txt": ("我们_PN 去_VV\n", "look like word_tag"),
    "reviews.csv": ("text,label\n很好,1\n", "no column of tags"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_the_file_and_line(tmp_path, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read_tagged(make_source(tmp_path, name, content)))


def test_plain_text_is_not_detected_as_tag_columns(tmp_path):
    lines = ["I see", "I agree", "I will go", "I know", "I left", "维生素 B"]
    for part in (lines[:5], lines[5:]):
        assert list(read_documents(make_source(tmp_path, "a.txt", "\n".join(part)))) == part


tagged_words = st.tuples(st.text('山水，,;"#/_', min_size=1, max_size=3), st.sampled_from(["NOUN", "VERB"]))


@FAST_SETTINGS
@given(
    st.lists(st.lists(tagged_words, min_size=1, max_size=5), min_size=1, max_size=4),
    st.sampled_from(["a.conllu", "a.txt", "a.csv"]),
    st.booleans(),
)
def test_conllu_round_trips_with_or_without_blank_rows(
    tmp_path_factory, expected_lines, name, has_blank_rows
):
    rows = [
        row
        for line in expected_lines
        for row in [("# text = 山",), *build_conllu_rows(line), *[()] * has_blank_rows]
    ]
    file_source = make_source(
        tmp_path_factory.getbasetemp(), name, format_csv(rows, "," if name == "a.csv" else "\t")
    )
    assert [
        list(zip(line.words, line.tags, strict=True)) for line in read_tagged(file_source)
    ] == expected_lines


def test_separators_inside_quoted_cells_are_not_counted(tmp_path):
    words = [";", ";,", ";,,"]
    content = format_csv(build_conllu_rows([(word, "PUNCT") for word in words]))
    content = content.replace("1,;,", '1,";",')
    assert [line.words for line in read_tagged(make_source(tmp_path, "a.csv", content))] == [words]


def test_conllu_has_two_columns_of_tags_and_spaces_only_where_words_would_merge(tmp_path):
    rows = build_conllu_rows([("去", "VERB"), ("New", "PROPN"), ("York", "PROPN"), ("100 000", "NUM")])
    rows[1:1] = [("2-3", "NewYork", *"_" * 8), ("1.1", "是", *"_" * 8)]
    content = join_rows([*rows, (), *build_conllu_rows([("i", "_"), ("Pad", "_")], "SpaceAfter=No")], "\t")
    first, second = read_tagged(make_source(tmp_path, "a.conllu", content))
    assert (first.text, first.tags) == ("去New York100 000", ["VERB", "PROPN", "PROPN", "NUM", "NUM"])
    assert (second.text, second.tags, second.line) == ("iPad", None, 8)
    assert next(read_tagged(make_source(tmp_path, "a.conllu", content, column="xpos"))).tags[0] == "xVERB"
    assert list(read_documents(make_source(tmp_path, "a.conllu", content, lines=(-1, None)))) == ["iPad"]


TERMS = {"冷萃咖啡": "nz", "术语": None, "New York": "ns"}
TERM_FILES = {
    "jieba.txt": "冷萃咖啡 3 nz\n术语\nNew York 5 ns\n",
    "bare.csv": '\ufeff"冷萃咖啡",3,nz\r\n,,\r\n术语,,\r\nNew York,"1,200",ns\r\n',
    "bare.tsv": "冷萃咖啡\tnz\n术语\t4\nNew York\tns\n",
    "header.csv": "My terms;;\n序号;词语;词性\n1;冷萃咖啡;nz\n2;术语;\n3;New York;ns\n",
    "header.txt": "Word\tPOS\n冷萃咖啡\tnz\n术语\nNew York\tns\n",
    "a.json": json.dumps([{"term": word, "pos": pos} for word, pos in TERMS.items()]),
}


@pytest.mark.parametrize("name", TERM_FILES)
def test_common_term_list_layouts_give_the_same_terms(tmp_path, name):
    assert read_terms(make_source(tmp_path, name, TERM_FILES[name])) == TERMS


def test_column_name_is_a_term_unless_it_is_a_table_header(tmp_path):
    assert list(read_terms(make_source(tmp_path, "a.txt", "术语\n名称\n"))) == ["术语", "名称"]
    assert list(read_terms(make_source(tmp_path, "a.csv", "术语\n名称\n"))) == ["名称"]
    assert list(read_terms(make_source(tmp_path, "a.json", '["术语", "名称"]'))) == ["术语", "名称"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_glossary_needs_its_column_named(tmp_path, name):
    content = "药品,说明\n阿司匹林,解热镇痛\n"
    with pytest.raises(UserError, match=f"{name}, line 1: .*source's column"):
        read_terms(make_source(tmp_path, name, content))
    assert read_terms(make_source(tmp_path, name, content, column="药品")) == {"阿司匹林": None}


@FAST_SETTINGS
@given(
    st.dictionaries(st.text("山水咖啡（", min_size=1), st.sampled_from([None, "n", "Vg"]), min_size=1),
    st.sampled_from([("txt", "\t"), ("csv", ","), ("csv", ";"), ("tsv", "\t")]),
    st.sampled_from([[], ["7"]]),
)
def test_terms_round_trip(tmp_path_factory, terms, layout, frequency):
    content = join_rows(([word, *frequency, pos or ""] for word, pos in terms.items()), layout[1])
    assert read_terms(make_source(tmp_path_factory.getbasetemp(), f"terms.{layout[0]}", content)) == terms


def test_labels_may_be_numbers_or_booleans(tmp_path):
    file_source = make_source(
        tmp_path, "a.json", json.dumps([{"y": y} for y in (1, 1.0, 2.5, True, None, float("nan"))])
    )
    rows = read_table(file_source, tmp_path / "a.json", ColumnSpec(["y"], build_column_matcher(["y"]))).items
    assert [label for _, (label,) in rows] == ["1", "1", "2.5", "true", "", ""]


def test_public_tagged_data_sets_have_the_expected_counts(shared_data):
    def read_lines(name):
        return list(read_tagged(Source(path=str(shared_data / "labelled" / name))))

    resume, treebank = (
        read_lines("ner_resume/test.char.bmes"),
        read_lines("ud_gsdsimp/zh_gsdsimp-ud-dev.conllu"),
    )
    assert (len(resume), sum(len(line.entities) for line in resume)) == (477, 1630)
    assert (len(treebank), sum(len(line.words) for line in treebank)) == (500, 12_663)
    assert sum(len(line.words) for line in read_lines("sighan2005/pku_test_gold.utf8")) == 104_372
