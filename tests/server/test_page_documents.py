"""Documents on the page, in Chromium: columns, encodings, unchecked text, and messages in Chinese."""

import re
from io import BytesIO

import docx
import openpyxl
import pytest
from document_samples import save_to_bytes
from page_actions import download_result, drop_file, mock_edits, submit_text
from playwright.sync_api import expect

from bertc.documents.coverage import EXCLUDED_REASONS, Reason
from bertc.server.app import PAGE_DIRECTORY
from bertc.server.schemas import ENCODINGS

TABLE = "编号,标题,内容,备注\n1,图书官,味道很不措,包果\n"


def test_table_offers_every_column_and_lists_the_unselected_ones(page):
    drop_file(page, "a.csv", TABLE.encode())
    expect(page.locator("#choices b")).to_have_text(["编号", "标题", "内容", "备注"])
    expect(page.locator("#choices label:has(:checked) b")).to_have_text(["内容"])
    page.get_by_label("标题").check()
    page.click("#question .primary")
    expect(page.locator("#counts")).to_contain_text(
        "12 checked · 0 in code, addresses or markup · 6 not checked"
    )
    page.click("#unchecked summary")
    expect(page.locator("#unchecked .location")).to_have_text(["column A", "column D"])
    expect(page.locator("#unchecked tr").last).to_contain_text("The column is not selected")
    page.click("#accept-all")
    assert download_result(page)[1].decode() == TABLE.replace("官", "馆").replace("措", "错")


def test_first_row_of_headerless_table_is_proofread(page):
    text = "1,味道很不措\n2,图书官\n"
    drop_file(page, "a.csv", text.encode())
    page.get_by_label("column B").check()
    page.click("#question .primary")
    page.click("#accept-all")
    assert download_result(page)[1].decode() == text.replace("官", "馆").replace("措", "错")


def test_columns_are_selected_per_sheet(page):
    workbook = openpyxl.Workbook()
    for sheet in (workbook.active, workbook.create_sheet("二月")):
        sheet.append(["内容"])
        sheet.append(["很不措"])
    drop_file(page, "a.xlsx", save_to_bytes(workbook))
    page.get_by_label("二月").uncheck()
    page.click("#question .primary")
    page.click("#accept-all")
    expect(page.locator("#unchecked .location")).to_have_text(["sheet 二月"])
    result = openpyxl.load_workbook(BytesIO(download_result(page)[1]))
    assert [sheet["A2"].value for sheet in result] == ["很不错", "很不措"]


def test_continue_without_selection_shows_message(page):
    drop_file(page, "a.txt", "味道很不措".encode("gbk"))
    page.click("#question .primary")
    expect(page.locator("#error")).to_have_text("Select an option first.")
    page.get_by_label("GBK").check()
    page.click("#question .primary")
    expect(page.locator("#result-text del")).to_have_text(["措"])
    expect(page.locator("#error")).to_be_hidden()


def test_characters_that_big5_lacks_are_not_offered(page):
    text = "這裏的圖書官很不措"  # 裏 is in cp950 only.
    mock_edits(page, (5, "官", "館", "馆", "管"), (8, "措", "错"))
    drop_file(page, "a.txt", text.encode("cp950"))
    page.get_by_label("Big5").check()
    page.click("#question .primary")
    expect(page.locator(".choice:visible span")).to_have_text(["管"])
    expect(page.locator("#manual td")).to_have_text(["line 1", "圖書官很不措错"])
    page.get_by_role("button", name="管").click()
    assert download_result(page)[1] == text.replace("官", "管").encode("cp950")


def test_code_is_counted_and_needs_no_manual_edit(page):
    drop_file(page, "a.md", "去`图书官`看书".encode())
    expect(page.locator("#counts")).to_contain_text(
        "3 checked · 3 in code, addresses or markup · 0 not checked"
    )
    expect(page.locator("#manual")).to_be_hidden()
    page.click("#back")
    submit_text(page, "corrector", "很不措")
    expect(page.locator("#result-text del")).to_have_text(["措"])
    expect(page.locator("#coverage")).to_be_hidden()


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.pdf", b"%PDF-1.7", "不支持 a.pdf 的格式"),
        ("a.txt", b"%PDF-1.7", "a.txt 的内容与扩展名不符"),
        ("a.srt", "天气".encode(), "a.srt 的内容与扩展名不符"),
        ("a.docx", b"PK damaged", "a.docx 已损坏"),
        ("a.csv", b'a,b\n1,"2\n', "a.csv 第 2 行：单元格的引号不成对"),
        ("a.csv", b"id,text\n1,a\n2,b\n3,c,d\n", "a.csv 第 4 行：单元格比表头多"),
        ("a.txt", b"\n" * 200_001, "上限为 200,000 行"),
        ("a.txt", b"a" * 200_001, "上限为 200,000 个字符"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_errors_are_in_chinese(page, name, data, expected):
    page.click("#language")
    drop_file(page, name, data)
    expect(page.locator("#error")).to_contain_text(expected)


def test_language_persists_and_applies_to_locations(page):
    page.click("#language")
    page.reload()
    expect(page.locator("#run")).to_have_text("开始校对")
    document = docx.Document()
    document.add_paragraph("很不措")
    document.add_table(1, 2).cell(0, 1).text = "很不措"
    document.sections[0].header.paragraphs[0].text = "很不措"
    drop_file(page, "a.docx", save_to_bytes(document))
    expect(page.locator("#list .location")).to_have_text(["第 1 段", "表格 1，第 1 行，第 2 格", "页眉 1"])
    page.click("#language")
    expect(page.locator("#list .location")).to_have_text(
        ["paragraph 1", "table 1, row 1, cell 2", "header 1"]
    )


def test_every_identifier_from_the_server_has_a_message(page):
    source = "".join(
        path.read_text("utf-8") for path in (PAGE_DIRECTORY.parents[1] / "documents").glob("*.py")
    )
    error_codes = set(re.findall(r'\bcode="(\w+)"', source))
    keys = [f"error {code}" for code in error_codes] + [f"encoding {name}" for name in ENCODINGS]
    keys += [f"reason {reason}" for reason in Reason if reason not in EXCLUDED_REASONS]
    messages = page.evaluate("import('./page/messages.js').then((module) => module.MESSAGES)")
    assert error_codes and [key for key in keys if len(messages.get(key, ())) != 2] == []
