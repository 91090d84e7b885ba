import re
import shutil
import subprocess
from io import BytesIO
from zipfile import ZIP_BZIP2

import docx
import pytest
from document_samples import (
    SOURCE_TEXT,
    TARGET_TEXT,
    WORD_NAMESPACE,
    build_content_control,
    build_deletion,
    build_field,
    build_insertion,
    build_manuscript,
    build_minimal_docx,
    build_run,
    build_text_box,
    build_tracked_change,
    build_zip,
    correct_text,
    extract_text_versions,
    find_edits,
    proofread_bytes,
    read_zip_members,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

from bertc.documents import package
from bertc.documents.coverage import format_location
from bertc.documents.formats import open_document
from bertc.errors import UserError
from bertc.tasks.corrector.edits import Edit, apply_edits

MAIN_PART = "word/document.xml"
MARKDOWN = (
    f"# 标题{SOURCE_TEXT}\n\n习**贯**和[身*休*检查](#习贯)[^1]\n\n"
    f"|甲|\n|-|\n|表{SOURCE_TEXT}|\n\n[^1]: 脚注{SOURCE_TEXT}\n"
)
MACRO = """<script:module xmlns:script="http://openoffice.org/2000/script" script:name="Module1"
script:language="StarBasic">
Sub ResolveChanges(inputDirectory)
  Dim form(0) As New com.sun.star.beans.PropertyValue
  form(0).Name = "FilterName" : form(0).Value = "OpenDocument Text Flat XML"
  Dim hidden(0) As New com.sun.star.beans.PropertyValue
  hidden(0).Name = "Hidden" : hidden(0).Value = True
  helper = createUnoService("com.sun.star.frame.DispatchHelper")
  entry = Dir(inputDirectory + "/*.docx")
  Do While Len(entry)
    For Each action In Array("Accept", "Reject")
      path = ConvertToURL(inputDirectory + "/" + entry)
      file = StarDesktop.loadComponentFromURL(path, "_blank", 0, hidden())
      order = ".uno:" + action + "AllTrackedChanges"
      helper.executeDispatch(file.CurrentController.Frame, order, "", 0, Array())
      file.storeToURL(path + "." + action, form())
      file.close(True)
    Next
    entry = Dir()
  Loop
End Sub
</script:module>"""


def require_programs(*programs):
    return pytest.mark.skipif(
        not all(map(shutil.which, programs)), reason=f"It needs {' and '.join(programs)}."
    )


def query_xpath(xml, path):
    return etree.fromstring(xml).xpath(path, namespaces={"w": WORD_NAMESPACE})


def run_pandoc(data, *options):
    return subprocess.run(["pandoc", *options], input=data, capture_output=True, check=True).stdout


def test_every_story_gets_tracked_changes_and_other_content_is_preserved():
    original = build_manuscript()
    before, after = (
        read_zip_members(original),
        read_zip_members(result := proofread_bytes("a.docx", original)),
    )
    changed = {name for name in before if before[name] != after[name]}
    assert list(before) == list(after) and changed == {MAIN_PART, "word/header1.xml", "word/footer1.xml"}
    for name in changed:
        text = extract_text_versions(before[name])[1]
        assert extract_text_versions(after[name]) == (text, correct_text(text)) and text != correct_text(text)
    for path in ("//w:del[@w:author='编辑']//text()", "//w:commentRangeStart/@w:id", "//@w:anchor"):
        assert query_xpath(after[MAIN_PART], path) == query_xpath(before[MAIN_PART], path) != []
    assert "".join(query_xpath(after[MAIN_PART], "//w:ins[@w:author='编辑']//text()")) == "身休检查，注意休，"
    assert query_xpath(after[MAIN_PART], "//w:instrText/text()") == [r' HYPERLINK \l "习贯" ']
    ids = [
        change_id
        for name in changed
        for change_id in query_xpath(after[name], "//w:ins/@w:id | //w:del/@w:id")
    ]
    assert len(set(ids)) == len(ids)
    assert len(docx.Document(BytesIO(result)).inline_shapes) == 1
    assert proofread_bytes("a.docx", result) == result
    assert [passage.location_text for passage in open_document("a.docx", original).passages] == [
        "paragraph 1", "table 1, row 1, cell 2", "paragraph 2", *(f"paragraph {n}" for n in range(4, 9)),
        "text box 1", "header 1", "footer 1",
    ]  # fmt: skip


def test_a_character_takes_the_format_of_the_one_that_it_replaces():
    earlier = build_tracked_change("rPrChange", "<w:rPr/>", 7)
    original = build_minimal_docx(build_run("高压", "<w:b/>" + earlier) + build_run("血和习贯", "<w:i/>"))
    xml = read_zip_members(proofread_bytes("a.docx", original))[MAIN_PART]
    assert query_xpath(xml, "//w:ins/w:r[w:rPr/w:b]/w:t/text()") == ["血"]
    assert query_xpath(xml, "//w:ins/w:r[w:rPr/w:i]/w:t/text()") == ["压", "惯"]
    assert len(set(query_xpath(xml, "//w:rPrChange/@w:id"))) == 2 and not query_xpath(
        xml, "//w:ins//w:rPrChange"
    )


@pytest.mark.parametrize(
    ("xml", "accepted"),
    [
        (build_field("TOC", "习贯") + build_run("，习贯"), "习贯，习惯"),
        (
            f'<w:fldSimple w:instr="REF a">{build_run("习贯")}</w:fldSimple>' + build_run("，习贯"),
            "习贯，习惯",
        ),
        (
            build_content_control("<w:showingPlcHdr/>", "习贯")
            + build_content_control("<w:dataBinding/>", "习贯"),
            "习贯习贯",
        ),
        (
            build_content_control('<w:lock w:val="sdtContentLocked"/>', "习贯")
            + build_content_control('<w:lock w:val="sdtLocked"/>', "习贯"),
            "习贯习惯",
        ),
        (build_run("见https://a.cn/习贯，习贯"), "见https://a.cn/习贯，习惯"),
        ("<m:oMath><m:r><m:t>习贯</m:t></m:r></m:oMath>" + build_run("习贯"), "习惯"),
        (
            f"<w:r><w:ruby><w:rt>{build_run('xi')}</w:rt><w:rubyBase>{build_run('习')}</w:rubyBase></w:ruby></w:r>"
            + build_run("贯"),
            "xi习惯",
        ),
        (
            "<w:r><w:t>保持良好的生活习</w:t><w:br/><w:t>贯。习</w:t><w:tab/><w:t>贯</w:t></w:r>",
            "保持良好的生活习惯。习贯",
        ),
        ("<w:r><w:t>习</w:t><w:lastRenderedPageBreak/><!-- --><w:t>贯</w:t></w:r>", "习惯"),
        (
            f"<w:pPr><w:rPr>{build_tracked_change('del', '')}</w:rPr></w:pPr>"
            f"{build_run('习')}</w:p><w:p>{build_run('贯')}",
            "习惯",
        ),
        (
            build_tracked_change("moveFrom", build_run("习贯"))
            + build_tracked_change("moveTo", build_run("习贯")),
            "习贯习惯",
        ),
        (build_run("习") + build_text_box("习贯") + build_run("习贯"), "习习惯习惯习惯"),
    ],
    ids=range(12),
)
def test_only_typed_prose_changes(xml, accepted):
    original = build_minimal_docx(xml)
    expected = extract_text_versions(read_zip_members(original)[MAIN_PART])[1], accepted
    assert extract_text_versions(read_zip_members(proofread_bytes("a.docx", original))[MAIN_PART]) == expected


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_any_edits_to_any_runs_can_be_rejected_or_accepted(data):
    words = st.text("甲乙 𠮷", min_size=1, max_size=4)
    link = '<w:hyperlink w:anchor="a">{}</w:hyperlink>'.format
    builders = [
        build_run,
        build_insertion,
        lambda text: build_deletion("旧") + build_run(text),
        lambda text: link(build_run(text)),
    ]
    builders += [
        lambda text: build_tracked_change(
            "ins", "<w:r>" + "".join(f"<w:t>{c}</w:t>" for c in text) + "</w:r>"
        )
    ]
    runs = data.draw(st.lists(st.tuples(st.sampled_from(builders), words), max_size=5))
    document = open_document(
        "a.docx", build_minimal_docx(build_run("始") + "".join(builder(text) for builder, text in runs))
    )
    text = document.passages[0].text
    offsets = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    edits = [
        Edit(a, b, text[a:b], data.draw(words | st.just("")), 1)
        for a, b in zip(offsets[::2], offsets[1::2], strict=False)
    ]
    edits = [edit for edit in edits if edit.wrong != edit.right]
    for _ in range(2):
        xml = read_zip_members(document.write([edits]))[MAIN_PART]
        assert extract_text_versions(xml) == (text, apply_edits(text, edits))
    assert not query_xpath(xml, "//w:ins//w:ins | //w:ins[not(*)] | //w:del//w:t")
    assert "".join(query_xpath(xml, "//w:ins[@w:author='编辑']//text()")) == "".join(
        text for builder, text in runs if builder in (builders[1], builders[4])
    )


def test_invalid_edit_is_rejected():
    document = open_document("a.docx", build_minimal_docx(build_run("习贯")))
    (edit,) = find_edits("习贯")
    for edits in (
        [edit, edit],
        [edit._replace(wrong="错")],
        [edit._replace(right="\0")],
        [edit._replace(end=9)],
    ):
        with pytest.raises(UserError, match="paragraph 1"):
            document.write([edits])


def test_damaged_and_malicious_files_are_rejected_with_their_cause(monkeypatch):
    valid_members = read_zip_members(build_minimal_docx(build_run("习贯")))
    entity = b'<!DOCTYPE a [<!ENTITY e "e">]>' + valid_members[MAIN_PART]
    for data, cause in [
        (b"", "not a zip archive"),
        (b"\xd0\xcf\x11\xe0", "encrypted"),
        (build_zip(valid_members)[:-30], "can't be read as a Word document"),
        (build_zip({"a": ""}), "holds no document"),
        (build_zip(valid_members | {MAIN_PART: b"<a>"}), "can't be read as a Word document"),
        (build_zip(valid_members | {MAIN_PART: entity}), "has a DTD"),
        (build_zip(valid_members, ZIP_BZIP2), "Office doesn't use"),
        (build_minimal_docx("<w:r>" * 5000 + "</w:r>" * 5000), "depth"),
    ]:
        with pytest.raises(UserError, match=f"a.docx.*{cause}"):
            open_document("a.docx", data)
    monkeypatch.setattr(package, "EXPANSION_ALLOWANCE_BYTES", 0)
    with pytest.raises(UserError, match="expands over 200 times"):
        open_document("a.docx", build_zip(valid_members | {"media": bytes(1 << 20)}))
    monkeypatch.setattr(package, "MAX_TEXT_BYTES", 500)
    with pytest.raises(UserError, match="MiB of XML"):
        open_document("a.docx", build_zip(valid_members))


def add_related_part(data, kind, name, content=None):
    members = read_zip_members(data)
    link = f'<Relationship Id="r" Type="http://example/{kind}" Target="{name}"/>'
    members["word/_rels/document.xml.rels"] = f"<Relationships>{link}</Relationships>"
    return build_zip(members | ({f"word/{name}": content} if content else {}))


def list_unchecked(data):
    unchecked = open_document("a.docx", data).measure_coverage().unchecked
    return [(format_location(item.location), item.reason, item.han_count) for item in unchecked]


def test_missing_header_part_is_ignored():
    data = add_related_part(build_minimal_docx(build_run("习贯")), "header", "header1.xml")
    assert extract_text_versions(read_zip_members(proofread_bytes("a.docx", data))[MAIN_PART]) == (
        "习贯",
        "习惯",
    )


def test_imported_content_is_listed_or_rejected_if_it_is_the_whole_body():
    chunk = "</w:p><w:altChunk/><w:p>"
    assert list_unchecked(build_minimal_docx(build_run("正文") + chunk)) == [
        ("paragraph 2", "embedded_content", 0)
    ]
    with pytest.raises(UserError, match=r"altChunk.*save it again"):
        open_document("a.docx", build_minimal_docx(chunk))


def test_character_under_pinyin_stays_in_its_sentence():
    instruction = [r'EQ \* jc2 \* "Font:', "宋体", r'" \* hps10 \o\ad(\s\up 9(kuài),', "快", ")"]
    build_field_character = '<w:r><w:fldChar w:fldCharType="{}"/></w:r>'.format
    guide = (
        build_field_character("begin")
        + "".join(build_run(text, tag="instrText") for text in instruction)
        + build_field_character("end")
    )
    data = build_minimal_docx(build_run("他跑得很") + guide + build_run("了"))
    assert open_document("a.docx", data).passages[0].text == "他跑得很快了"
    assert list_unchecked(data) == [("paragraph 1", "field", 1)]
    assert proofread_bytes("a.docx", data, {"快": "块"}) == data


@pytest.mark.parametrize("hidden_format", ["<w:vanish/>", '<w:rStyle w:val="child"/>'])
def test_hidden_text_is_listed_and_stays_out_of_the_sentence(hidden_format):
    styles = f"""<w:styles xmlns:w="{WORD_NAMESPACE}">
        <w:style w:styleId="child"><w:basedOn w:val="base"/></w:style>
        <w:style w:styleId="base"><w:rPr><w:vanish/></w:rPr></w:style></w:styles>"""
    data = build_minimal_docx(
        build_run("习") + build_run("答案习贯", hidden_format) + build_run("贯", '<w:vanish w:val="0"/>'),
        '<w:pPr><w:pStyle w:val="base"/></w:pPr>' + build_run("习贯"),
    )
    data = add_related_part(data, "styles", "styles.xml", styles)
    assert (
        extract_text_versions(read_zip_members(proofread_bytes("a.docx", data))[MAIN_PART])[1]
        == "习答案习贯惯习贯"
    )
    assert list_unchecked(data) == [("paragraph 1", "hidden_text", 4), ("paragraph 2", "hidden_text", 2)]


def test_hyperlink_marks_the_end_of_a_url():
    url = "https://a.cn/docs"
    for link in (f"<w:hyperlink>{build_run(url)}</w:hyperlink>", build_field("HYPERLINK a", url)):
        result = proofread_bytes("a.docx", build_minimal_docx(link + build_run("习贯")))
        assert extract_text_versions(read_zip_members(result)[MAIN_PART])[1] == url + "习惯"


@pytest.mark.parametrize("element", ["</w:p><w:p>", "<w:r/>"])
def test_small_file_with_a_million_elements_is_rejected(element):
    with pytest.raises(UserError, match="XML elements, over the limit"):
        open_document("a.docx", build_minimal_docx(element * 1_000_000))


@require_programs("pandoc")
def test_pandoc_reads_both_versions_of_a_file_that_it_wrote():
    original = run_pandoc(MARKDOWN.encode(), "--to=docx", "--output=-")
    result = proofread_bytes("a.docx", original)

    def read_plain_text(data, choice):
        text = run_pandoc(data, "--from=docx", "--to=plain", f"--track-changes={choice}").decode()
        return re.sub(r"[\s-]", "", text)

    assert read_plain_text(result, "reject") == read_plain_text(original, "reject")
    assert read_plain_text(result, "accept") == correct_text(read_plain_text(original, "accept"))
    assert read_plain_text(result, "accept").count(TARGET_TEXT) == 3


@require_programs("soffice", "pandoc")
def test_libreoffice_rejects_to_the_original_and_accepts_to_the_correctors_text(tmp_path):
    def run_libreoffice(*arguments):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        subprocess.run(["soffice", profile, "--headless", *arguments], check=True, timeout=200)

    def read_text(name, action):
        (body,) = etree.parse(directory / f"{name}.docx.{action}").iter("{*}body")
        assert not list(body.iter("{*}changed-region"))
        etree.strip_elements(body, "{*}annotation", "{*}image", with_tail=False)
        styles = next(body.getparent().iter("{*}master-styles"))
        return re.sub(r"\s", "", "".join([*body.itertext(), *styles.itertext()]))

    directory = tmp_path / "files"
    directory.mkdir()
    (tmp_path / "office.docx").write_bytes(build_manuscript())
    run_libreoffice("--convert-to", "docx", "--outdir", directory, tmp_path / "office.docx")
    (directory / "python.docx").write_bytes(build_manuscript())
    (directory / "pandoc.docx").write_bytes(run_pandoc(MARKDOWN.encode(), "--to=docx", "--output=-"))
    counts = {"office": 9, "python": 9, "pandoc": 3}
    for name in counts:
        (directory / f"{name}-new.docx").write_bytes(
            proofread_bytes("a.docx", (directory / f"{name}.docx").read_bytes())
        )
    (tmp_path / "profile/user/basic/Standard/Module1.xba").write_text(MACRO)
    run_libreoffice(f'macro:///Standard.Module1.ResolveChanges("{directory}")')
    for name, count in counts.items():
        assert read_text(f"{name}-new", "Reject") == read_text(name, "Reject")
        assert read_text(f"{name}-new", "Accept") == correct_text(read_text(name, "Accept"))
        assert read_text(f"{name}-new", "Accept").count(TARGET_TEXT) == count
