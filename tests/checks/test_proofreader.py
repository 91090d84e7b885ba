"""`Proofreader` with a corrector, the user's lists, and documents."""

from io import BytesIO

import docx
import pytest
from document_samples import (
    build_content_control,
    build_insertion,
    build_manuscript,
    build_minimal_docx,
    build_run,
    build_text_box,
    extract_text_versions,
    read_zip_members,
    save_to_bytes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from predict_bundles import rigged_corrector

from bertc import Corrector, Finding, Proofreader
from bertc.checks.findings import STYLE_CHECKS
from bertc.documents.document import Comment
from bertc.documents.formats import open_document
from bertc.errors import UserError
from bertc.tasks.corrector.edits import Edit, apply_edits

TEXT = "味道很不措,帐号约20人左右。"


@pytest.fixture(scope="module")
def corrector():
    return Corrector(rigged_corrector())


def summarize_findings(findings):
    return [(finding.check, finding.text, finding.replacement) for finding in findings]


def proofread_document(name, data, **options):
    document = open_document(name, data, **options)
    results = Proofreader().check_passages(document.passages)
    edits = [[item.to_edit() for item in findings if item.replacement is not None] for findings in results]
    comments = [
        [Comment.from_query(item) for item in findings if item.replacement is None] for findings in results
    ]
    return document.write(edits, comments)


def test_findings_include_the_corrector_edits(corrector):
    findings = Proofreader(corrector).check(TEXT)
    assert summarize_findings(findings) == [
        ("spelling", "措", "错"), ("punctuation", ",", "，"), ("word_forms", "帐号", "账号"),
        ("numbers", "约20人左右", None),
    ]  # fmt: skip
    assert isinstance(findings[0], Finding) and [findings[0].to_edit()] == corrector.check(TEXT)
    assert Proofreader(corrector, disable="Spelling, word-forms").check(TEXT) == findings[1::2]


def test_edit_below_the_threshold_is_a_query_on_request(corrector):
    assert Proofreader(corrector, threshold=1).check("很不措") == []
    [query] = Proofreader(corrector, threshold=1, query_threshold=0.5).check("很不措")
    assert (query.text, query.replacement, query.alternatives[0].right) == ("措", None, "错")
    assert Proofreader(corrector, query_threshold=0.5).check("很不措") == Proofreader(corrector).check(
        "很不措"
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"protect": iter(["帐号"])}, [("repetition", "的的", "的")]),
        ({"terms": ["帐号", "我的的"]}, []),
        ({"replace": {"账号": "帐号"}}, [("repetition", "的的", "的")]),
        ({"replace": {"帐号": "户名"}}, [("repetition", "的的", "的"), ("spelling", "帐号", "户名")]),
        ({"kinds": ["replace"]}, [("repetition", "的的", None), ("word_forms", "帐号", "账号")]),
    ],
)
def test_user_options_have_priority_over_rules(corrector, options, expected):
    assert summarize_findings(Proofreader(corrector, **options).check("这是我的的帐号")) == expected


def test_repeated_character_is_deleted_once_if_the_corrector_deletes_it_too():
    passages = open_document("a.txt", "这是他的的书".encode()).passages
    [findings] = Proofreader().merge_findings(passages, [[Edit(3, 4, "的", "", 0.9)]])
    assert apply_edits(passages[0].text, map(Finding.to_edit, findings)) == "这是他的书"


@pytest.mark.parametrize("options", [{"disable": ["grammar"]}, {"enable": "x"}, {"query_threshold": 2}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(UserError, match=r"The checks are spelling|from 0 to 1"):
        Proofreader(**options)


FRAGMENTS = [
    *"，。,.:!?…—-、“”‘’\"()（）《》`$ \t\n\r\ud800\ufffc𠮷１²①的和月日a0", "我们",
    "帐号", "2月30日", "1、", "十、", "3KM", "林小满", "林晓满",
    "http://a.cn/", "约5人左右", "<<书>>", "0000年", "{0}",
]  # fmt: skip


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), max_size=3))
def test_findings_are_sorted_disjoint_and_within_their_text(texts):
    for text, findings in zip(texts, Proofreader(enable=STYLE_CHECKS).check(texts), strict=True):
        offsets = [0, *(offset for finding in findings for offset in finding[:2]), len(text)]
        assert offsets == sorted(offsets)
        for finding in findings:
            assert finding.replacement != finding.text == text[finding.start : finding.end]


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\n等等... 我们\n我们的帐号呢?\n", {"帐": "账"}),
        ("a.csv", 'text\n"红色,蓝色(大)"\n"很好,我们去公园玩."\n', {"好,": "好，", "玩.": "玩。"}),
        (
            "a.md",
            "# 概述.\n\n用`甲,乙`和`(`,见[文档](a,b.md).\n\n    缩进,代码\n",
            {"`,": "`，", ").": ")。"},
        ),
        ("a.md", "**注意:** 看![图片](a.png)![图片](b.png)吧。\n\n| 甲,乙 |\n|-|\n", {"意:": "意："}),
    ],
)
def test_formats_keep_their_conventions(name, source, expected):
    result = proofread_document(name, source.encode()).decode()
    for old, new in expected.items():
        source = source.replace(old, new)
    assert result == source


def test_word_styles_select_the_conventions():
    document, text = docx.Document(), "今天下雨了。我们只好留在家里看书"
    document.styles.add_style("Source Code", 1)
    for style in ("Normal", "Heading 1", "List Bullet", "Caption"):
        document.add_paragraph(text, style)
    document.add_paragraph("你好,世界", "Source Code")
    passages = open_document("a.docx", save_to_bytes(document)).passages
    assert list(map(len, Proofreader().check_passages(passages))) == [1, 0, 0, 0, 0]


def read_comments(data):
    """Return each comment's author, anchored text and own text, as python-docx reads them."""
    document = docx.Document(BytesIO(data))
    return [
        (comment.author, "".join(document.element.xpath(
            f"//w:t[preceding::w:commentRangeStart[@w:id={comment.comment_id}]"
            f" and following::w:commentRangeEnd[@w:id={comment.comment_id}]"
            f" and following::w:commentReference[@w:id={comment.comment_id}]]/text()"
        )), comment.text)
        for comment in document.comments
    ]  # fmt: skip


@pytest.mark.parametrize("has_comments", [False, True])
def test_queries_become_word_comments_once(has_comments):
    document = docx.Document(BytesIO(build_manuscript()) if has_comments else None)
    paragraph = document.add_paragraph("来了,约2")
    paragraph.add_run("0人左右,他说“好。").bold = True
    source = save_to_bytes(document)
    result = proofread_document("a.docx", source)
    comments = read_comments(result)
    assert comments[:-2] == read_comments(source)
    assert [comment[:2] for comment in comments[-2:]] == [("bertc", "约20人左右"), ("bertc", "“")]
    assert comments[-1][2].endswith("\n“ is not closed (pairs)")
    rejected, accepted = extract_text_versions(read_zip_members(result)["word/document.xml"])
    assert rejected.endswith("来了,约20人左右,他说“好。") and accepted.endswith("来了，约20人左右，他说“好。")
    assert proofread_document("a.docx", result) == result


def test_comments_are_omitted_where_word_has_none():
    text = "约20人左右"
    source = build_minimal_docx(build_text_box(text), build_content_control("<w:text/>", text))
    assert proofread_document("a.docx", source) == source
    members = read_zip_members(proofread_document("a.docx", build_minimal_docx(build_insertion(text))))
    assert text in members["word/comments.xml"].decode() and b"comments" in members["[Content_Types].xml"]


def test_comment_that_overlaps_an_edit_loses_no_text():
    document = open_document("a.docx", build_minimal_docx(build_run("甲乙丙丁戊")))
    result = document.write([[Edit(1, 4, "乙丙丁", "一", 1)]], [[Comment(2, 3, "\0<b>"), Comment(0, 5, "")]])
    assert extract_text_versions(read_zip_members(result)["word/document.xml"]) == ("甲乙丙丁戊", "甲一戊")
    with pytest.raises(UserError, match="comment at 4"):
        document.write([[]], [[Comment(4, 9, "")]])


def test_replacement_pairs_apply_without_the_spelling_check():
    options = {"replace": {"wifu": "Wi-Fi", "味道": "口味"}, "protect": ["味道"]}
    disabled = Proofreader(Corrector(rigged_corrector()), disable=["spelling"], **options)
    for proofreader in (disabled, Proofreader(**options)):
        findings = proofreader.check("味道很不措，还有wifu。")
        assert [(finding.text, finding.replacement) for finding in findings] == [("wifu", "Wi-Fi")]
