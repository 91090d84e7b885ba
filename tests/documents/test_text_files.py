import re

import pytest
from document_samples import SOURCE_TEXT, TARGET_TEXT, find_edits, proofread_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from bertc.documents.formats import open_document
from bertc.errors import UserError
from bertc.tasks.corrector.edits import Edit

TIMING_LINE = "00:00:01,000 --> 00:00:03,000"


def parse_annotated_edits(annotated):
    """Return the source and the target text of `annotated`, in which each edit is ⟦source/target⟧."""
    return (re.sub("⟦(.*?)/(.*?)⟧", side, annotated) for side in (r"\1", r"\2"))


def read_passage_texts(name, text):
    return [passage.text for passage in open_document(name, text.encode()).passages]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("codec", "bom", "requested_encoding"),
    [
        ("utf-8", "", "utf-8-sig"), ("utf-8", "\ufeff", "gb18030"), ("gbk", "", "gbk"),
        ("utf-16-le", "\ufeff", "utf-8-sig"), ("utf-16-be", "\ufeff", "utf-16"), ("utf-16-le", "", "utf-16"),
    ],
)  # fmt: skip
def test_file_keeps_its_encoding_bom_and_line_endings(codec, bom, requested_encoding, line_ending):
    for name, template in {
        "a.TXT": "  {} \n\n{}", "a.md": "# {}\n\n- {}\n",
        "a.srt": f"1\n{TIMING_LINE}\n{{}}\n\n2\n{TIMING_LINE}\n{{}}\n\n",
        "a.csv": 'id,text\n1,{}\n\n2,"{}"',
    }.items():  # fmt: skip
        source, expected = (
            (bom + template.format(t, t).replace("\n", line_ending)).encode(codec)
            for t in (SOURCE_TEXT, TARGET_TEXT)
        )
        assert (
            proofread_bytes(name, source, encoding=requested_encoding)
            == expected
            == proofread_bytes(name, expected, encoding=requested_encoding)
        )
        assert proofread_bytes(name, b"") == b""


def test_wrong_encoding_and_unencodable_characters_are_rejected():
    for data, encoding, cause in [
        (SOURCE_TEXT.encode("gbk"), "utf-8", "is not utf-8"), ("习贯".encode(), "gb18030", "is utf-8 text"),
        ("abc".encode("utf-16-le"), "utf-8", "is not utf-8"), (b"%PDF-1", "utf-8", "is a PDF"),
    ]:  # fmt: skip
        with pytest.raises(UserError, match=f"a.txt {cause}"):
            open_document("a.txt", data, encoding)
    document = open_document("a.txt", "習貫".encode("big5"), "big5")
    assert (
        document.get_rejection_reason(document.passages[0], Edit(1, 2, "貫", "惯", 1))
        == "big5 lacks this character"
    )


@pytest.mark.parametrize(
    "annotated",
    [
        "这是一个被硬换行的段落，患者需要保持良好的生活|贯彻始终，并且要按时服药，不要随意停|下来。",
        "要保持良好的生活习|贯，并且要按时服药，不要随意停药或者更改剂量。",
        "这种药物的副作|用比较小，|可以放心。",
        "第一章 高血压的预防\n高血压是一种常见的慢性疾病，需要长期服用药物加以控制。\n第二章 治疗",
        "足协调查进入关键阶段各方都在等待结果\n本报记者报道\n" + "这是很长的一段正文。" * 5,
        "张三\n李四\n王五",
        "一、按时服用医生所开的各种药物不得随意停药\n二、定期到医院测量血压并且记录每次的结果",
        "床前明月光\n疑是地上霜",
        "这一段在这里结束，它的末尾没有句号而下一段有缩进\n　　下一段。\nan English\nline",
    ],
)
def test_only_wrapped_lines_are_joined(annotated):
    assert read_passage_texts("a.txt", annotated.replace("|", "\r\n")) == annotated.replace("|", "").split(
        "\n"
    )


def test_edit_across_a_line_wrap_keeps_the_wrap_and_reports_its_line():
    wrong, right = parse_annotated_edits("\n很多老年人都患有高⟦压/血⟧\n⟦血/压⟧，要养成好习⟦贯/惯⟧。")
    document = open_document("a.txt", wrong.encode())
    (passage,) = document.passages
    assert [document.describe_location(passage, edit) for edit in find_edits(passage.text)] == [
        "line 2",
        "line 3",
    ]
    assert proofread_bytes("a.txt", wrong.encode()).decode() == right


def test_only_subtitle_text_changes():
    wrong, right = parse_annotated_edits(
        f'1\n{TIMING_LINE} X1:5\n{{\\an8}}<font face="习贯">生活习</font>\n<i>⟦贯/惯⟧ 1<2</i>\nOK\n\n'
        f"2\n{TIMING_LINE}\n学习\n3\n{TIMING_LINE}\n贯彻 服药\n药\n续\n"
    )
    assert read_passage_texts("a.srt", wrong) == ["生活习贯 1<2 OK", "学习", "贯彻 服药药续"]
    assert proofread_bytes("a.srt", wrong.encode()).decode() == right
    with pytest.raises(UserError, match="no subtitle's times"):
        read_passage_texts("a.srt", SOURCE_TEXT)


@pytest.mark.parametrize(
    "annotated",
    [
        "---\n\ntitle: 习贯\n---\n# 习⟦贯/惯⟧ {#习贯}\n\n---\n习⟦贯/惯⟧\n---\n",
        "+++\ntitle = '习贯'\n+++\n习⟦贯/惯⟧",
        "title: 习贯\ntags:\n- 习贯\n---\n习⟦贯/惯⟧",
        '{\n"title": "习贯"\n}\n习⟦贯/惯⟧',
        "😀习**⟦贯/惯⟧**，身~~⟦休/体⟧~~检，高*⟦压/血⟧*⟦血/压⟧，服药⟦***药***/⟧，注意**休⟦/息⟧**",
        "> - 生活习\n>   ⟦贯/惯⟧。  \n>   习\n>\n> 贯",
        "`习贯` ``习`贯`` 习`贯` $习贯$\n\n$$\n习贯\n$$\n\n```习贯\n习贯\n```\n\n    习贯\n\n习⟦贯/惯⟧",
        '[习⟦贯/惯⟧](习贯.md "习贯") [![习⟦贯/惯⟧](习贯.png)](习贯)',
        "<http://a.cn/习贯> https://a.cn/习贯，习⟦贯/惯⟧",
        "[习贯] [习贯][] [习⟦贯/惯⟧][习贯] [甲][无习贯]\n\n[习贯]: /习贯",
        "[[习贯]] [[习贯|习⟦贯/惯⟧]] [甲](习贯 习贯.md)",
        "甲[^习贯][^无习贯][@习贯]\n\n[^习贯]: 习⟦贯/惯⟧",
        '<a title="习贯>习贯">习</a>⟦贯/惯⟧<code>习贯</code><!-- 习贯 --><ruby>习<rt>xi</rt></ruby>⟦贯/惯⟧',
        '> <div a="习贯"\n> b="习贯">习\n> <b>⟦贯/惯⟧</b><pre>习贯\n>\n> 习贯</pre></div>\n\n习⟦贯/惯⟧',
        "<script>\n习贯\n\n习贯\n</script>\n\n<!--\n习贯\n\n习贯\n-->\n<details>\n`习贯`\n```\n习贯\n```\n</details>",
        '{{< ref "习贯" >}} {% link 习贯 %} [甲]{title="习贯"} #习贯 &amp;习⟦贯/惯⟧\\*',
        "|习|贯|\n|-|-|\n|a\\|习⟦贯/惯⟧|`习贯`|\n\n- [x] 习\n- 贯",
        "服药\n药\n续，服药[药](a)",  # Deleting would split the paragraph, or leave an empty link.
    ],
    ids=range(18),
)
def test_only_markdown_prose_changes(annotated):
    wrong, right = parse_annotated_edits(annotated)
    assert proofread_bytes("a.md", wrong.encode()).decode() == right


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "annotated",
    [
        '!!! note "习⟦贯/惯⟧"\n\n    习⟦贯/惯⟧\n\n'
        '!!! example\n    ```py\n    "习贯"\n\n    习贯\n    ```\n\n习⟦贯/惯⟧',
        '???+ tip "习"\n    贯，习⟦贯/惯⟧\n\n    === "甲"\n\n        习⟦贯/惯⟧\n\n'
        "        ~~~\n        习贯\n        ~~~\n",
        "- 甲\n\n    !!! note\n\n        习⟦贯/惯⟧\n\n```\n!!! note\n\n    习贯\n```",
        '--8<-- "docs/习贯.md"\n\n--8<--\n习贯.md\n--8<--\n\n{!习贯.md!}\n\n习⟦贯/惯⟧',
        "术语\n:   甲\n    ```\n    习贯\n\n    习贯\n    ```\n\n习⟦贯/惯⟧",
        "放在<script>里，习⟦贯/惯⟧。\n\n习⟦贯/惯⟧\n\n<script>\n习贯\n\n习贯\n</script>\n\n习⟦贯/惯⟧",
        "<style>标签，习⟦贯/惯⟧。\n\n用 <code> 标签，习⟦贯/惯⟧\n\n## a <pre>\n\n习⟦贯/惯⟧",
        "<p>放在<textarea>里</p>\n\n习⟦贯/惯⟧\n\n<pre>习贯\n\n习贯</pre>",
        "价格$5，习⟦贯/惯⟧是$6。\n\n要5$，习**⟦贯/惯⟧**是6$，$2\\text{习贯}$1",
        "---\ntitle: 习贯\n---\n```\n习贯\n```\n习⟦贯/惯⟧",
        "<https://a.cn/x>习⟦贯/惯⟧ [https://a.cn/x](a)习⟦贯/惯⟧ `https://a.cn/x`习⟦贯/惯⟧",
        "**https://a.cn/x**习⟦贯/惯⟧ https://a.cn/x\n习⟦贯/惯⟧ `~~~`习⟦贯/惯⟧",
    ],
    ids=range(12),
)
def test_markdown_dialects_keep_code_and_lose_no_prose(annotated, line_ending):
    source, expected = parse_annotated_edits(annotated.replace("\n", line_ending))
    assert proofread_bytes("a.md", source.encode()).decode() == expected


@pytest.mark.parametrize("name", ["a.txt", "a.md"])
@pytest.mark.parametrize(
    "annotated",
    [
        "请访问www.example.com后养成习⟦贯/惯⟧。",
        "详见https://example.com,习⟦贯/惯⟧.习⟦贯/惯⟧",
        "见https://example.com.习⟦贯/惯⟧见www.a.cn",
        "见http://10.0.0.1:8080习⟦贯/惯⟧",
        "数据见https://example.org/a：习⟦贯/惯⟧",
        "见https://a.cn/a?b=1,习⟦贯/惯⟧ (https://a.cn/a)习⟦贯/惯⟧ https://a.cn/a.html习⟦贯/惯⟧",
        "见https://a.cn/习贯.html习⟦贯/惯⟧ https://a.cn/a.习⟦贯/惯⟧",
        "见www.习贯.com习⟦贯/惯⟧ http://习贯.中国/习贯 https://a.cn/b_(习贯) https://a.cn/2.习贯.pdf",
    ],
)
def test_url_ends_where_prose_starts(annotated, name):
    source, expected = parse_annotated_edits(annotated)
    assert proofread_bytes(name, source.encode()).decode() == expected


def test_edit_in_an_ambiguous_url_path_is_reported_but_not_written():
    document = open_document("a.txt", "见https://a.cn/docs后养成习贯。".encode())
    (passage,) = document.passages
    (edit,) = find_edits(passage.text)
    assert passage.build_splices(edit) and "URL" in document.get_rejection_reason(passage, edit)
    assert document.measure_coverage().unchecked == [((("line", 1),), "ambiguous_address", 5, "后养成习贯")]


@pytest.mark.parametrize(
    ("encoding", "codec", "irregular_bytes"),
    [
        ("gb18030", "gbk", b"\x801\xa2\xe3\x80"), ("gbk", "gbk", b"\x80"), ("cp936", "gbk", b"\x80\x80"),
        ("big5", "cp950", b"\xa2\xcc\xa4\x51\xa2\xce" + "裏恒碁".encode("cp950")),
    ],
)  # fmt: skip
def test_bytes_outside_the_edits_are_unchanged(encoding, codec, irregular_bytes):
    for name, template in {"a.txt": "|{0}|\n|{0}|", "a.csv": 'id,text\n|,|{0}|\n2,"|""{0}|"'}.items():
        source, expected = (
            irregular_bytes.join(part.encode(codec) for part in template.format(word).split("|"))
            for word in ("身休，身休", "身心，身心")
        )
        assert proofread_bytes(name, source, {"休": "心"}, encoding=encoding) == expected


def test_file_with_too_many_lines_is_rejected():
    with pytest.raises(UserError, match="over 5,000,000 lines"):
        open_document("a.txt", b"\n" * 5_000_001)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data())
def test_no_edit_breaks_the_markup_that_another_parser_sees(data):
    fragments = [
        "甲乙",
        "丙",
        "，",
        "**丁戊**",
        "**“己庚”**",
        "*子*，",
        "`码`",
        "[辛壬](址)",
        "\n",
        "\n\n",
        "\n\n> ",
        " ",
    ]
    source = "起" + "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=8)))
    document = open_document("a.md", source.encode())
    passage = data.draw(st.sampled_from(document.passages))
    start = data.draw(st.integers(0, len(passage.text)))
    wrong = passage.text[start : start + data.draw(st.integers(0, 1))]
    edit = Edit(start, start + len(wrong), wrong, data.draw(st.sampled_from(["", "新", "`新`", "\n\n"])), 1)
    if not document.allows(passage, edit):
        return
    result = document.write([[edit] * (other is passage) for other in document.passages]).decode()
    before, after = (MarkdownIt().render(text) for text in (source, result))
    for markup in ("*", "<p>", "<code>", "<code>码<", "href"):
        assert before.count(markup) == after.count(markup)
    assert after.count("新") == edit.right.count("新")
