"""Text encodings as Windows writes them. Pass every user's encoding name through `resolve_codec`."""

import codecs

_WINDOWS_CODECS = {
    "big5": "cp950", "gb2312": "windows_gbk", "gbk": "windows_gbk", "gb18030": "windows_gb18030",
}  # fmt: skip
_EURO_ERRORS = "bertc_euro"
ENCODING_HINT = "Set {setting} (gb18030, big5, utf-16…), if it is text at all."


def resolve_codec(encoding: str) -> str:
    """Return the codec name to pass to `bytes.decode`, `str.encode` or `open` for `encoding`.

    `big5` resolves to cp950. The GB encodings resolve to codecs that decode the byte 0x80 as €.
    Encoding the decoded text may give other bytes: gb18030 has two codes for €, and cp950 for 十 and 卅.
    """
    name = codecs.lookup(encoding).name
    return _WINDOWS_CODECS.get(name, name)


def _convert_euro(error: UnicodeError) -> tuple[str | bytes, int]:
    if isinstance(error, UnicodeDecodeError) and error.object[error.start] == 0x80:
        return "€", error.start + 1
    if isinstance(error, UnicodeEncodeError) and error.object[error.start] == "€":
        return b"\x80", error.start + 1
    raise error


def _find_codec(name: str) -> codecs.CodecInfo | None:
    if name not in ("windows_gbk", "windows_gb18030"):
        return None
    base = codecs.lookup(name.removeprefix("windows_"))

    def select_handler(errors: str) -> str:
        return _EURO_ERRORS if errors == "strict" else errors

    class Decoder(codecs.BufferedIncrementalDecoder):
        def _buffer_decode(self, data: bytes, errors: str, final: bool) -> tuple[str, int]:  # type: ignore[override]
            # The base incremental decoder drops the bytes after a 0x80 within 3 bytes of the end of input.
            if final:
                return base.decode(data, select_handler(errors))
            decoder = base.incrementaldecoder(select_handler(errors))
            return decoder.decode(data), len(data) - len(decoder.getstate()[0])

    return codecs.CodecInfo(
        lambda text, errors="strict": base.encode(text, select_handler(errors)),
        lambda data, errors="strict": base.decode(data, select_handler(errors)),
        incrementalencoder=lambda errors="strict": base.incrementalencoder(select_handler(errors)),
        incrementaldecoder=Decoder,
        name=name,
    )


codecs.register_error(_EURO_ERRORS, _convert_euro)
codecs.register(_find_codec)
