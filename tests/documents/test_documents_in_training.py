import gzip
from pathlib import Path

import pytest
from document_samples import (
    SOURCE_TEXT,
    TARGET_TEXT,
    build_deletion,
    build_field,
    build_insertion,
    build_minimal_docx,
    build_run,
    build_text_box,
    build_tracked_change,
    proofread_bytes,
)

from bertc.corpus.clean import clean_corpus
from bertc.corpus.shards import read_held_out_documents, read_training_documents
from bertc.errors import UserError
from bertc.readers.documents import read_documents
from bertc.readers.pairs import read_pairs
from bertc.settings.data import Corpus, Source

TEXT = (Path(__file__).parents[1] / "data" / "everyday.txt").read_text("utf-8").splitlines()
MARKDOWN = "---\nslug: 甲\n---\n# 标题\n\n生活**习\n惯**见[说明](乙.md)。\n\n```\n代码\n```\n"


@pytest.fixture
def source(tmp_path):
    def write_source(name, data, **settings):
        (tmp_path / name).write_bytes(data)
        return Source(path=str(tmp_path / name), **settings)

    return write_source


def test_documents_are_read_as_prose(source):
    prose = ["标题", "生活习惯见说明。"]
    assert list(read_documents(source("a.md", MARKDOWN.encode()))) == prose
    assert (
        list(read_documents(source("a.md.gz", gzip.compress(MARKDOWN.encode("gbk")), encoding="gbk")))
        == prose
    )
    assert (
        list(read_documents(source("a", MARKDOWN.encode(), format="markdown", lines=(-1, None)))) == prose[1:]
    )
    assert list(read_documents(source("a.md", MARKDOWN.encode(), format="text")))[:2] == ["---", "slug: 甲"]
    assert list(read_documents(source("a.srt", "1\n0:0:1 --> 0:0:2\n<i>副作</i>\n用\n".encode()))) == [
        "副作用"
    ]
    word = build_minimal_docx(
        build_field("TOC", "目录"),
        build_run("习") + build_deletion("贯") + build_insertion("惯"),
        build_text_box("框"),
    )
    assert list(read_documents(source("a.docx", word))) == ["习惯", "框"]


def test_corpus_excludes_markdown_syntax(source, tmp_path):
    data = "\n\n".join(f"## {line}" for line in TEXT).encode()
    clean_corpus(Corpus(sources=[source("a.md", data)], exclude=[]), [], tmp_path / "corpus", 1)
    texts = [
        *read_training_documents(tmp_path / "corpus"),
        *read_held_out_documents(tmp_path / "corpus")["a.md"],
    ]
    assert texts and "#" not in "".join(texts)


def test_tracked_changes_are_pairs(source):
    word = build_minimal_docx(
        build_run("没有改过的段落。"),
        build_run("这句没错。要有好习")
        + build_deletion("贯")
        + build_insertion("惯")
        + build_run("。请注意休")
        + build_insertion("息")
        + build_run("！"),
        build_run("他")
        + build_deletion("昨天很晚才回到家里")
        + build_insertion("深夜方归")
        + build_run("。")
        + build_insertion("新加的一句。"),
        build_run("按时服药")
        + build_deletion("药")
        + build_tracked_change("ins", build_deletion("反悔"))
        + build_deletion("。")
        + build_insertion("，")
        + build_run("多喝温水。"),
        build_tracked_change("moveFrom", build_run("移走的话。"))
        + build_tracked_change("moveTo", build_run("移走的话。")),
    )
    pairs = read_pairs(source("a.docx", word))
    assert [(pair.source_text, pair.target_text, pair.line) for pair in pairs] == [
        ("这句没错。", "这句没错。", 2), ("要有好习贯。", "要有好习惯。", 2),
        ("请注意休！", "请注意休息！", 2),
        ("按时服药药。多喝温水。", "按时服药，多喝温水。", 4),
    ]  # fmt: skip
    with pytest.raises(UserError, match="has no pairs"):
        list(read_pairs(source("a.docx", build_minimal_docx(build_run(TARGET_TEXT)))))
    proofread_file = proofread_bytes("a.docx", build_minimal_docx(build_run(SOURCE_TEXT[:12])))
    assert [pair[:2] for pair in read_pairs(source("a.docx", proofread_file))] == [
        (SOURCE_TEXT[:12], TARGET_TEXT[:11])
    ]
