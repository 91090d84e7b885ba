"""Encodings are decoded as Windows writes them."""

import codecs
import random

import pytest

from bertc.commands.stream import LineStream
from bertc.errors import UserError
from bertc.formats.encodings import resolve_codec
from bertc.readers.lines import read_numbered_lines
from bertc.settings.data import Source


def encode_as_windows(text, encoding="gbk"):
    return b"\x80".join(part.encode(encoding) for part in text.split("€"))


def read_text(path, encoding):
    return "".join(line for _, line in read_numbered_lines(Source(path=str(path), encoding=encoding), path))


@pytest.mark.parametrize("encoding", ["gb18030", "GBK", "cp936", "gb2312"])
@pytest.mark.parametrize("text", ["价格是€5，很便宜。\n", "价格是5€", "价格是€5", "€5\n", "€€", "個€個"])
def test_byte_0x80_is_the_euro_sign(tmp_path, capsys, encoding, text):
    path = tmp_path / "price.txt"
    path.write_bytes(encode_as_windows(text))
    assert read_text(path, encoding) == text
    assert path.read_bytes().decode(resolve_codec(encoding)) == text
    LineStream(path, encoding).process_lines(list)
    assert capsys.readouterr().out == text


def test_incremental_decoding_is_independent_of_chunk_boundaries():
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices("€5a\n個价𠮷", k=generator.randrange(8)))
        data, chunk_size = encode_as_windows(text, "gb18030"), generator.randint(1, 5)
        chunks = [data[start : start + chunk_size] for start in range(0, len(data), chunk_size)]
        assert "".join(codecs.iterdecode(chunks, resolve_codec("gb18030"))) == text


def test_gbk_encodes_the_euro_sign_as_0x80():
    assert "價€5".encode(resolve_codec("gbk")) == encode_as_windows("價€5")
    with pytest.raises(UnicodeEncodeError):
        "𠮷".encode(resolve_codec("gbk"))


def test_big5_is_cp950(tmp_path):
    path = tmp_path / "notice.txt"
    path.write_bytes(b"\xf9\xd8\xf9\xda\xf9\xd6")
    assert read_text(path, "Big5") == "裏恒碁"


@pytest.mark.parametrize("data", [b"\x80\xff", b"\x80\xbc", b"\xbc"])
def test_other_invalid_bytes_are_rejected(tmp_path, data):
    path = tmp_path / "price.txt"
    path.write_bytes(data)
    with pytest.raises(UserError, match="not gb18030 text"):
        read_text(path, "gb18030")
