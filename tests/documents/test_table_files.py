import csv
from io import BytesIO, StringIO

import openpyxl
import pytest
from document_samples import (
    SOURCE_TEXT,
    TARGET_TEXT,
    build_zip,
    correct_text,
    create_png,
    proofread_bytes,
    read_zip_members,
    save_to_bytes,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.chart import BarChart, Reference
from openpyxl.drawing.image import Image
from openpyxl.styles import Font
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.table import Table

from bertc.documents.formats import ColumnsNeeded, open_document
from bertc.errors import UserError

SHEET_PART = "xl/worksheets/sheet1.xml"


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(
            st.lists(st.sampled_from([SOURCE_TEXT, '"', ",", ";", "。\n", " 甲"]), max_size=3).map("".join),
            min_size=3,
            max_size=3,
        ),
        max_size=3,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_only_the_selected_column_changes_in_csv_module_output(rows, separator, quoting):
    def write_csv(rows):
        file = StringIO()
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([["甲", "乙", "丙"]] * 8 + rows)
        return file.getvalue().encode()

    expected = write_csv([[first, correct_text(second), third] for first, second, third in rows])
    assert proofread_bytes("a.csv", write_csv(rows), columns=["乙"]) == expected


@pytest.mark.parametrize(
    ("name", "template", "columns"),
    [
        ("a.csv", "摘要\n\n作者, 摘要 \n习贯,{}\n习贯\n习贯,=习贯\n", ["摘要", "别表的"]),
        ("a.csv", "sep=;\nname;TEXT\n习贯;{}\n", []),
        ("a.csv", "{0}\n{0}\n", []),
        ("a.csv", "习贯,{0},{0}\nB,{0},\n", ["B", "C"]),
        ("a.csv", "B,A\n{},习贯\n", ["A2:A"]),
        ("a.tsv", 'id\ttext\n1\t"甲"{}\n', []),
        ("a.tsv", '作者\t摘要\n"习贯\t{0}\n习贯"\t{0}"\n', ["摘要"]),
    ],
)
def test_columns_are_found_in_common_file_variants(name, template, columns):
    assert proofread_bytes(
        name, template.format("习贯").encode(), columns=columns
    ).decode() == template.format("习惯")


def test_ambiguous_or_malformed_table_is_rejected():
    for columns in ([], ["正文"], ["D"]):
        with pytest.raises(ColumnsNeeded, match="It has: 作者, 摘要") as error:
            open_document("a.csv", "标题\n作者,摘要\n甲,乙\n".encode(), columns=columns)
        assert error.value.columns == ["作者", "摘要"]
    for row, cause in (('甲,"乙\n', "quotes don't pair up"), ("甲,甲,乙\n", "3 cells under 2")):
        with pytest.raises(UserError, match=f"line 2: .*{cause}"):
            open_document("a.csv", f"作者,摘要\n{row}".encode(), columns=["摘要"])


def build_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def list_locations(name, data, columns):
    return [passage.location_text for passage in open_document(name, data, columns=columns).passages]


@pytest.mark.parametrize(
    ("rows", "column", "expected_ranges"),
    [
        ([["编制", "甲", "备注", "无", ""], ["号", "简介", "品牌", "价", "备注"], [1, "茶", "牌", 3, "文"]],
         "备注", ["C2:C", "E3:E"]),
        ([["备注：", "无"], ["名称", "备注"], ["甲", "文"]], "备注", ["A2:A", "B3:B"]),
        ([["题目", "A", "B"], ["问", "甲", "乙"]], "B", ["B1:B", "C2:C"]),
    ],
)  # fmt: skip
def test_ambiguous_column_is_rejected_with_a_range_for_each_interpretation(rows, column, expected_ranges):
    text = "\n".join(",".join(map(str, row)) for row in rows)
    for name, data in (("a.csv", text.encode()), ("a.xlsx", save_to_bytes(build_workbook(表=rows)))):
        prefix = "表!" * (name == "a.xlsx")
        with pytest.raises(
            ColumnsNeeded, match=" or ".join(prefix + expected_range for expected_range in expected_ranges)
        ):
            open_document(name, data, columns=[column])
        for selector in expected_ranges:
            assert list_locations(name, data, [prefix + selector])[0] == prefix + selector[:2]


def test_header_is_found_in_two_rows_and_above_a_footnote():
    rows = [
        ["名称", "详情", None, "备注"],
        [None, "简介", "用法"],
        ["甲", "文", "泡", "文"],
        ["备注：", "无"],
    ]
    data = save_to_bytes(build_workbook(表=rows))
    assert list_locations("a.xlsx", data, ["简介", "备注"]) == ["表!B3", "表!D3", "表!B4"]


def test_header_variants_match_and_other_sheets_are_listed():
    headers = {"一": "简介", "二": "简　介", "三": "*简介：", "四": "介绍"}
    book = build_workbook(**{title: [["id", header], [1, "文本"]] for title, header in headers.items()})
    document = open_document("a.xlsx", save_to_bytes(book), columns=["简介"])
    assert [passage.location_text for passage in document.passages] == ["一!B2", "二!B2", "三!B2"]
    assert document.measure_coverage().unchecked[-1][:3] == ((("sheet", "四"),), "unselected_sheet", 4)


def test_listed_selectors_take_every_row_of_one_column():
    with pytest.raises(ColumnsNeeded) as error:
        open_document("a.csv", "B,第一句\n乙,第二句\n".encode())
    assert error.value.table_columns[1] == ("B:B", "", "B", "第一句", "第二句", 6, False)
    assert list_locations("a.csv", "B,第一句\n乙,第二句\n".encode(), ["B:B"]) == ["B1", "B2"]
    rows = [["编号", "标题", "内容"], [1, "甲", "乙"]]
    data = save_to_bytes(build_workbook(一=rows, 二=rows))
    columns = open_document("a.xlsx", data).list_columns()
    assert [column.selector for column in columns if column.is_selected] == ["一!C:C", "二!C:C"]
    assert list_locations("a.xlsx", data, [columns[4].selector]) == ["二!B1", "二!B2"]


@pytest.mark.parametrize("separator", ";|")
@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("内容\n我们先走;好的\n大家都来;是的\n", [], ["我们先走;好的", "大家都来;是的"]),
        ("说明\n好;的\n是;的\n", ["说明"], ["好;的", "是;的"]),
        ("我们先走吧;大家都来吧\n天气很好;我们就去\n", ["A"], ["我们先走吧;大家都来吧", "天气很好;我们就去"]),
        ("我们先走吧;大家都来吧\n", ["B"], ["大家都来吧"]),
        ("我们先走吧;1\n大家都来吧;0\n", ["A"], ["我们先走吧", "大家都来吧"]),
        ("标题\n作者;内容\n甲;乙\n", [], ["乙"]),
        ("sep=,\n甲;乙\n丙;丁\n", ["A2:A"], ["甲;乙", "丙;丁"]),
    ],
)
def test_punctuation_is_a_separator_only_with_evidence(text, columns, expected, separator):
    document = open_document("a.csv", text.replace(";", separator).encode(), columns=columns)
    assert [passage.text.replace(separator, ";") for passage in document.passages] == expected


def test_ambiguous_separator_is_rejected():
    with pytest.raises(ColumnsNeeded, match=r"either one column .* or a title above columns"):
        open_document("a.csv", "说明\n作者;摘要\n甲;乙\n".encode(), columns=["A"])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ('=COUNTIF(表!A2:A9,"习贯")', ["习贯", "好习惯"]),
        ('=COUNTIF(表!A2:A9,"<>好习贯")', ["习惯", "好习贯"]),
        ('=COUNTIF(表!A2:A9,"*贯*")', ["习贯", "好习贯"]),
        ('=FIND("习贯",表!A3)', ["习贯", "好习贯"]),
        ("=VLOOKUP(B1,表!A2:A9,1,0)", ["习惯", "好习贯"]),
        ('=表!A2&"贯"', ["习惯", "好习惯"]),
    ],
)
def test_text_that_a_formula_matches_is_not_edited(formula, expected):
    book = build_workbook(
        表=[["内容"], ["习贯"], ["好习贯"]], 统计=[[formula, "好习贯" if "B1" in formula else None]]
    )
    book["统计"].sheet_state = "hidden"
    result = openpyxl.load_workbook(BytesIO(proofread_bytes("a.xlsx", save_to_bytes(book))))
    assert [cell.value for cell in result["表"]["A"][1:]] == expected


def test_text_in_a_validation_list_is_not_edited():
    book = build_workbook(表=[["内容"], ["习贯"]])
    book["表"].add_data_validation(DataValidation(type="list", formula1='"其他,习贯"', sqref="A2"))
    assert proofread_bytes("a.xlsx", data := save_to_bytes(book)) == data


def test_shared_strings_that_expand_past_the_limit_are_rejected():
    members = read_zip_members(save_to_bytes(openpyxl.Workbook()))
    x = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    members["xl/sharedStrings.xml"] = f"<sst {x}><si><t>{'字' * 30_000}</t></si></sst>"
    rows = '<row><c t="s"><v>0</v></c></row>' * 5000
    members[SHEET_PART] = f"<worksheet {x}><sheetData>{rows}</sheetData></worksheet>"
    link = b'<Relationship Id="s" Type="a/sharedStrings" Target="sharedStrings.xml"/></'
    members["xl/_rels/workbook.xml.rels"] = members["xl/_rels/workbook.xml.rels"].replace(b"</", link)
    with pytest.raises(UserError, match="characters in its cells"):
        open_document("a.xlsx", build_zip(members))


def test_a_replacement_that_holds_the_separator_is_quoted():
    result = proofread_bytes("a.csv", "id,text\n1,甲，乙\n".encode(), {"，": ',"'})
    assert list(csv.reader(StringIO(result.decode()))) == [["id", "text"], ["1", '甲,"乙']]


def build_rich_workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    rich = CellRichText("习", TextBlock(InlineFont(b=True), "贯"), "好")
    for row in (
        ["作者", "习贯", "数"],
        [SOURCE_TEXT, SOURCE_TEXT, 1],
        ["甲", rich, "=LEN(B2)"],
        ["乙", '="习贯"', 3],
    ):
        sheet.append(row)
    sheet["B2"].font = Font(italic=True)
    sheet.add_table(Table(displayName="表", ref="A1:C4"))
    chart = BarChart()
    chart.add_data(Reference(sheet, 3, 2, 3, 4))
    sheet.add_chart(chart, "E2")
    sheet.add_image(Image(create_png()), "E20")
    for title, header in (("二", "习贯"), ("隐", "习贯"), ("别", "别的")):
        book.create_sheet(title).append([header])
        book[title].append([SOURCE_TEXT])
    book["隐"].sheet_state = "hidden"
    return save_to_bytes(book)


@pytest.mark.parametrize("column", ["习贯", "B"])
def test_workbook_changes_only_in_the_selected_cells(column):
    original = build_rich_workbook()
    result = proofread_bytes("a.xlsx", original, columns=[column])
    book = openpyxl.load_workbook(BytesIO(result), rich_text=True)
    assert [cell.value for cell in book.active["B"]] == [
        "习贯", TARGET_TEXT, CellRichText("习", TextBlock(InlineFont(b=True), "惯"), "好"), '="习贯"',
    ]  # fmt: skip
    assert (book.active["A2"].value, book.active["C3"].value) == (SOURCE_TEXT, "=LEN(B2)")
    assert [book[title]["A2"].value for title in "二隐别"] == [
        SOURCE_TEXT if column == "B" else TARGET_TEXT,
        SOURCE_TEXT,
        SOURCE_TEXT,
    ]
    assert book.active["B2"].font.i and book.calculation.fullCalcOnLoad
    before, after = read_zip_members(original), read_zip_members(result)
    kept = [name for name in before if any(word in name for word in ("chart", "media", "drawing", "style"))]
    assert len(kept) >= 4 and all(before[name] == after[name] for name in kept)
    assert proofread_bytes("a.xlsx", result, columns=[column]) == result
    with pytest.raises(ColumnsNeeded, match="作者, 习贯, 数, 别的"):
        open_document("a.xlsx", original)


def test_shared_string_changes_only_in_the_selected_cell():
    """Excel saves strings in a table, with escapes and phonetic guides."""
    members = read_zip_members(save_to_bytes(openpyxl.Workbook()))
    x = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    string = '<si><t>习贯。_x000D_\n习贯</t><rPh sb="0" eb="1"><t>习贯</t></rPh></si>'
    members["xl/sharedStrings.xml"] = f"<sst {x}>{string}</sst>"
    cells = '<c t="s"><v>0</v></c>' * 2
    members[SHEET_PART] = f"<worksheet {x}><sheetData><row>{cells}</row></sheetData></worksheet>"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    link = '<Relationship Id="s" Type="a/sharedStrings" Target="sharedStrings.xml"/>'
    for name, entry in {
        "[Content_Types].xml": f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/>',
        "xl/_rels/workbook.xml.rels": link,
    }.items():
        if b"sharedStrings" not in members[name]:
            members[name] = members[name].replace(b"</", entry.encode() + b"</")
    result = proofread_bytes("a.xlsx", build_zip(members), columns=["B"])
    ((first, second),) = openpyxl.load_workbook(BytesIO(result)).active.values
    assert first.count("习贯") == 2 and second == correct_text(first)
    assert read_zip_members(result)["xl/sharedStrings.xml"].decode().count("<t>习贯</t></rPh>") == 2
