"""Documents with known errors, and a rule-based stub of the corrector that fixes them."""

import re
from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

import docx
from docx.oxml import parse_xml
from lxml import etree
from PIL import Image

from bertc.documents.formats import open_document
from bertc.tasks.corrector.edits import Edit, apply_edits

# A pattern matches only if its whole word is in one passage.
CORRECTIONS = {
    "(?<=习)贯": "惯", "(?<=身)休(?=检)": "体", "(?<=服药)药": "",
    "(?<=注意休)(?!息)": "息", "(?<=高)压血": "血压",
}  # fmt: skip
SOURCE_TEXT, TARGET_TEXT = (
    "习贯，身休检查，服药药，注意休，高压血。",
    "习惯，身体检查，服药，注意休息，高血压。",
)
WORD_NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
NAMESPACES = f"""xmlns:w="{WORD_NAMESPACE}" xmlns:v="urn:schemas-microsoft-com:vml"
    xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"
    xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"
    xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"
    xmlns:wp="http://schemas.openxmlformats.org/drawingml/2006/wordprocessingDrawing"
    xmlns:wps="http://schemas.microsoft.com/office/word/2010/wordprocessingShape" """


def find_edits(text, corrections=CORRECTIONS):
    matches = (
        (match, right) for pattern, right in corrections.items() for match in re.finditer(pattern, text)
    )
    return sorted(Edit(*match.span(), match[0], right, 0.9) for match, right in matches)


def correct_text(text):
    return apply_edits(text, find_edits(text))


def proofread_bytes(name, data, corrections=CORRECTIONS, **options):
    document = open_document(name, data, **options)
    passages = document.passages
    return document.write(
        [[e for e in find_edits(p.text, corrections) if document.allows(p, e)] for p in passages]
    )


def read_zip_members(data):
    with ZipFile(BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def build_zip(members, compression=ZIP_DEFLATED):
    with ZipFile(buffer := BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def save_to_bytes(document):
    document.save(buffer := BytesIO())
    return buffer.getvalue()


def create_png():
    Image.new("RGB", (40, 20), "teal").save(buffer := BytesIO(), "PNG")
    return BytesIO(buffer.getvalue())


def build_run(text, style="", tag="t"):
    return f'<w:r><w:rPr>{style}</w:rPr><w:{tag} xml:space="preserve">{text}</w:{tag}></w:r>'


def build_tracked_change(change, content, change_id=1):
    return (
        f'<w:{change} w:id="{change_id}" w:author="编辑" w:date="2024-01-01T00:00:00Z">{content}</w:{change}>'
    )


def build_insertion(text, change_id=1):
    return build_tracked_change("ins", build_run(text), change_id)


def build_deletion(text, change_id=2):
    return build_tracked_change("del", build_run(text, tag="delText"), change_id)


def build_field(instruction, text):
    build_field_character = '<w:r><w:fldChar w:fldCharType="{}"/></w:r>'.format
    return (
        build_field_character("begin")
        + build_run(instruction, tag="instrText")
        + build_field_character("separate")
        + build_run(text)
        + build_field_character("end")
    )


def build_content_control(settings, text):
    return f"<w:sdt><w:sdtPr>{settings}</w:sdtPr><w:sdtContent>{build_run(text)}</w:sdtContent></w:sdt>"


def build_text_box(text):
    """Return a text box as Word saves it: in two copies, which are split into different runs."""
    new, old = (
        f"<w:txbxContent><w:p>{runs}</w:p></w:txbxContent>"
        for runs in (build_run(text), "".join(map(build_run, text)))
    )
    size = 'cx="4000000" cy="400000"'
    return f"""<w:r><mc:AlternateContent><mc:Choice Requires="wps"><w:drawing><wp:inline><wp:extent {size}/>
        <wp:docPr id="9" name="box"/><a:graphic>
        <a:graphicData uri="http://schemas.microsoft.com/office/word/2010/wordprocessingShape">
        <wps:wsp><wps:cNvSpPr txBox="1"/><wps:spPr><a:xfrm><a:off x="0" y="0"/><a:ext {size}/></a:xfrm>
        <a:prstGeom prst="rect"/><a:ln><a:solidFill><a:srgbClr val="000000"/></a:solidFill></a:ln></wps:spPr>
        <wps:txbx>{new}</wps:txbx><wps:bodyPr/></wps:wsp></a:graphicData></a:graphic></wp:inline></w:drawing>
        </mc:Choice><mc:Fallback><w:pict><v:shape><v:textbox>{old}</v:textbox></v:shape></w:pict></mc:Fallback>
        </mc:AlternateContent></w:r>"""


def build_minimal_docx(*paragraphs):
    """Return a minimal Word file of `paragraphs`, given as XML. It is much faster than python-docx."""
    body = "".join(f"<w:p>{paragraph}</w:p>" for paragraph in paragraphs)
    link = '<Relationship Id="a" Type="http://example/officeDocument" Target="/word/document.xml"/>'
    main = f"<w:document {NAMESPACES}><w:body>{body}</w:body></w:document>"
    return build_zip({"_rels/.rels": f"<Relationships>{link}</Relationships>", "word/document.xml": main})


def build_manuscript():
    """Return a file written by python-docx, with errors in every kind of location."""
    document = docx.Document()
    document.add_heading("标题" + SOURCE_TEXT)
    document.sections[0].header.paragraphs[0].text = "页眉" + SOURCE_TEXT
    document.sections[0].footer.paragraphs[0].text = "页脚" + SOURCE_TEXT
    document.add_table(1, 2, "Table Grid").cell(0, 1).text = "表格" + SOURCE_TEXT
    paragraph = document.add_paragraph("样式")
    for index, character in enumerate(SOURCE_TEXT):
        paragraph.add_run(character).bold = bool(index % 2)
    document.add_comment(paragraph.runs[2:5], "批注" + SOURCE_TEXT, "编辑")
    document.add_picture(create_png())
    for xml in (
        build_run("链接") + f'<w:hyperlink w:anchor="习贯">{build_run(SOURCE_TEXT)}</w:hyperlink>',
        build_run("域") + build_field(r' HYPERLINK \l "习贯" ', SOURCE_TEXT),
        build_run("控件") + build_content_control("", SOURCE_TEXT),
        build_run("修订习")
        + build_deletion("旧字")
        + build_run("贯，")
        + build_insertion("身休检查，注意休，")
        + build_run("服药药。"),
        build_run("文本框") + build_text_box("框内" + SOURCE_TEXT),
    ):
        document.element.body[-1].addprevious(parse_xml(f"<w:p {NAMESPACES}>{xml}</w:p>"))
    return save_to_bytes(document)


def extract_text_versions(xml):
    """Return a part's text with bertc's changes rejected, and with all changes accepted."""
    author_filter = "[@w:author='bertc']"
    before = f"//w:t[not(ancestor::w:ins{author_filter})] | //w:del{author_filter}//w:delText"
    root = etree.fromstring(xml)
    return tuple(
        "".join(element.text or "" for element in root.xpath(path, namespaces={"w": WORD_NAMESPACE}))
        for path in (before, "//w:t")
    )
