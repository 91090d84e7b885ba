"""Every Han character is checked, excluded or listed, according to the generator and a second parser."""

import csv
import random
from collections import Counter
from io import BytesIO, StringIO

import openpyxl
import pytest
import regex
from document_samples import (
    build_content_control,
    build_deletion,
    build_field,
    build_insertion,
    build_manuscript,
    build_minimal_docx,
    build_run,
    build_text_box,
    build_tracked_change,
    read_zip_members,
    save_to_bytes,
)
from lxml import etree
from openpyxl.comments import Comment

from bertc.documents.coverage import EXCLUDED_REASONS, REASON_DESCRIPTIONS, Reason
from bertc.documents.formats import open_document
from bertc.tasks.corrector.edits import Edit

# Each generated character encodes its expected class, so the expected counts need no parser.
CHECKED, EXCLUDED, UNCHECKED = "文𠮷", "码", "漏"
TEXT_FRAGMENTS = [
    "文𠮷，文。", "文 abc 文", " https://a.cn/漏.html ", " www.漏.com文 ", " https://a.cn/x漏漏，文", "文：",
]  # fmt: skip
MARKDOWN_INLINES = [
    *TEXT_FRAGMENTS, "**文**", "`码`", "$漏^2$", "[文](码.md)", '![文](码.png "漏")', "<https://a.cn/码>",
    '<b class="码" title="漏">文</b>', "<code>码</code>", "<!-- 漏 -->", "{{ 码 }}", "{漏}", "#漏",
    "文<style>文", "[[漏]]", "<ruby>文<rt>码</rt></ruby>", "文\n文",
]  # fmt: skip
MARKDOWN_BLOCKS = [
    "文 {}", "> 文 {}", "- 文 {}\n- 文", "# 文 {{#码}}", "```码\n码\n\n码\n```", "***\n\n    漏",
    "$$\n漏\n$$",
    '!!! note "文"\n\n    文\n\n    ```\n    码\n    ```', "|文|\n|-|\n|文|漏|",
    "<script>\n码\n\n码\n</script>",
    "[漏]: 漏漏", "[码]: /码", "<div>\n文\n</div>", '--8<-- "码.md"', "文$5文$6文", "文[^码]\n\n[^码]: 文",
]  # fmt: skip
WORD_FRAGMENTS = [
    *map(build_run, TEXT_FRAGMENTS),
    build_insertion("文"),
    build_deletion("码"),
    build_tracked_change("ins", build_deletion("码")),
    build_tracked_change("moveFrom", build_run("码")),
    build_run("漏", "<w:vanish/>"),
    build_field("TOC 码", "漏"),
    build_field("HYPERLINK 码", "文"),
    build_content_control("", "文"),
    build_content_control("<w:showingPlcHdr/>", "漏"),
    "<m:oMath><m:r><m:t>漏</m:t></m:r></m:oMath>",
    f"<w:r><w:ruby><w:rt>{build_run('码')}</w:rt><w:rubyBase>{build_run('文')}</w:rubyBase></w:ruby></w:r>",
    "<w:r><w:drawing><a:t>漏</a:t></w:drawing></w:r>",
    "<w:r><w:br/></w:r>",
    f"</w:p><w:tbl><w:tr><w:tc><w:p>{build_run('文')}</w:p></w:tc></w:tr></w:tbl><w:p>",
]


def count_han(text):
    return len(regex.findall(r"\p{Script=Han}", text))


def sample_text(rng, fragments=TEXT_FRAGMENTS, separator=""):
    return separator.join(rng.choices(fragments, k=rng.randint(1, 5)))


def generate_text(rng):
    text = sample_text(rng, [*TEXT_FRAGMENTS, "\n", "\r\n", "\r", "\n\n"])
    return "a.txt", text.encode(), text


def generate_markdown(rng):
    blocks = [
        block.format(sample_text(rng, MARKDOWN_INLINES, " ")) for block in rng.sample(MARKDOWN_BLOCKS, 5)
    ]
    text = "\n\n".join([rng.choice(["---\ntitle: 漏\n---", "文"]), *blocks, rng.choice(["", "```\n漏"])])
    return "a.md", text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(), text


def generate_subtitles(rng):
    fragments = [*TEXT_FRAGMENTS, '<font face="码">文</font>', "{\\fn码}", "{a漏}", "文\n文"]
    timing = "00:00:01,000 --> 00:00:03,000"
    text = "".join(
        f"{n}\n{timing}{rng.choice(['', ' 漏'])}\n{sample_text(rng, fragments)}\n\n" for n in (1, 2)
    )
    return "a.srt", text.encode(), text


def generate_word(rng):
    data = build_minimal_docx(*(sample_text(rng, WORD_FRAGMENTS) for _ in range(3)))
    return "a.docx", data, "".join(etree.fromstring(read_zip_members(data)["word/document.xml"]).itertext())


def generate_rows(rng, formula):
    cells = [*TEXT_FRAGMENTS, '文"文', "文,文\n文"]
    rows = [[rng.choice(["漏", "", "1"]), rng.choice([sample_text(rng, cells), formula])] for _ in range(4)]
    return [*[["漏"]] * rng.randint(0, 1), ["漏漏", "text"], *rows]


def generate_csv(rng):
    csv.writer(buffer := StringIO()).writerows(generate_rows(rng, "=漏"))
    return "a.csv", buffer.getvalue().encode(), buffer.getvalue()


def generate_workbook(rng):
    book = openpyxl.Workbook()
    for row in generate_rows(rng, '=LEN("码")'):
        book.active.append(row)
    for state in rng.sample(["visible", "hidden", "veryHidden"], rng.randint(0, 2)):
        sheet = book.create_sheet()
        sheet.sheet_state = state
        sheet.append(["漏", "other" if state == "visible" else "text", '="码"'])
    book.active["B3"].comment = rng.choice([None, Comment("漏", "author")])
    data = save_to_bytes(book)
    cells = [cell for sheet in openpyxl.load_workbook(BytesIO(data)) for row in sheet.rows for cell in row]
    return "a.xlsx", data, "".join(f"{cell.value}{cell.comment and cell.comment.text}" for cell in cells)


@pytest.mark.parametrize(
    "generate",
    [generate_text, generate_markdown, generate_subtitles, generate_word, generate_csv, generate_workbook],
)
def test_each_han_character_is_in_its_expected_class(generate):
    for seed in range(30 if generate is generate_workbook else 200):
        name, data, text = generate(random.Random(seed))
        document = open_document(name, data, columns=["text"])
        coverage, counts = document.measure_coverage(), Counter(text)
        actual = coverage.checked_count, coverage.excluded_count, coverage.unchecked_count
        assert actual == (sum(map(counts.get, CHECKED, (0, 0))), counts[EXCLUDED], counts[UNCHECKED]), text
        assert sum(actual) == count_han(text)
        assert all(item.location and UNCHECKED in item.excerpt for item in coverage.unchecked), text
        editable = [
            character
            for passage in document.passages
            for index, character in enumerate(passage.text)
            if count_han(character) and document.allows(passage, Edit(index, index + 1, character, "新", 1))
        ]
        assert len(editable) == coverage.checked_count and set(editable) <= set(CHECKED), text


def test_counts_add_up_for_arbitrary_markdown():
    tokens = [
        *"文𠮷`$*_[]()<>{}!#|\\\"&-:=\n\r\t ", "文", "\n\n", "    ", "```", "<script>", "</script>",
        "<!--", "-->",
        "!!! a", "???+ ", "https://a.cn/", "www.", "&#25991;", "<pre>", "<div>", "5", "\n|-|\n", "[^", "]: ",
    ]  # fmt: skip
    for seed in range(1500):
        text = "".join(random.Random(seed).choices(tokens, k=25))
        coverage = open_document("a.md", text.encode()).measure_coverage()
        assert coverage.checked_count + coverage.excluded_count + coverage.unchecked_count == count_han(
            text
        ), text


def test_word_comments_are_listed_and_a_text_box_is_checked_once():
    (comment,) = open_document("a.docx", build_manuscript()).measure_coverage().unchecked
    assert comment[:3] == ((("part", "word/comments.xml"),), Reason.COMMENT, 17)
    assert open_document("a.docx", build_minimal_docx(build_text_box("文文"))).measure_coverage() == (
        2,
        2,
        [],
    )


def test_every_listed_reason_has_a_description():
    assert REASON_DESCRIPTIONS.keys() == set(Reason) - EXCLUDED_REASONS
