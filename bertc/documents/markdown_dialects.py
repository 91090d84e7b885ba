"""Rewriting Markdown for the CommonMark parser, at unchanged offsets, where it would misread the source."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from bertc.documents.coverage import HAN_RUN
from bertc.text.han import HAN_PATTERN

_INERT_PUNCTUATION = "%"
_ADMONITION = re.compile(
    r"""^[ \t>]*+ (?P<marker> (?:!!!|\?\?\?\+?) (?=[ ]?[A-Za-z]|[ ]\S) | ===[+!]{0,2} (?=[ ]") ) [^\r\n]*""",
    re.VERBOSE | re.MULTILINE,
)
_DOLLAR_PAIR = re.compile(r"\$\$|\\\$|\$(?P<content>[^\s$](?:[^$\n]|\n(?![ \t\r]*\n))*+)\$")
_OPAQUE_TAG = re.compile(
    r"<(?P<slash>/?)(?P<name>script|style|pre|textarea|math|svg|code|kbd|samp|var|tt|rt|rp)(?:\s[^<>]*+)?>",
    re.IGNORECASE,
)
_BLANK_LINE = re.compile(r"\n[ \t\r]*\n")
_PROSE_CHARACTER = re.compile(f"{HAN_PATTERN}|[，。、；：（）“”「」]")


def normalize_line_endings(text: str) -> str:
    """Replace each lone CR with LF, since the parser closes no code fence at a CR."""
    return re.sub("\r(?!\n)", "\n", text)


def mask_dialects(text: str) -> tuple[str, set[int]]:
    """Return `text` as CommonMark of the same length, and the end offsets of admonitions' title lines."""
    offsets = (*_find_currency_signs(text), *_find_mentioned_tags(text))
    replacements = dict.fromkeys(offsets, _INERT_PUNCTUATION)
    title_ends = set()
    for admonition in _ADMONITION.finditer(text):
        # The body of a MkDocs admonition or tab is indented by 4 columns, like that of this list item.
        start, end = admonition.start("marker"), admonition.end()
        if end - start > 4:
            replacements |= dict(enumerate("-   " + "x" * (text[start + 4] == " "), start))
            title_ends.add(end)
    parts, previous_end = [], 0
    for offset, character in sorted(replacements.items()):
        parts += [text[previous_end:offset], character]
        previous_end = offset + 1
    return "".join([*parts, text[previous_end:]]), title_ends


def _find_currency_signs(text: str) -> Iterator[int]:
    """Yield the offsets of dollar signs that enclose prose, as in `$5起，$6止` and `5$起，6$止`."""
    for pair in _DOLLAR_PAIR.finditer(text):
        content, (start, end) = pair["content"], pair.span()
        if content and HAN_RUN.search(content) and not re.search(r"\\[A-Za-z]", content):
            are_prefixes = content[0].isdigit() and text[end : end + 1].isdigit()
            are_suffixes = text[start - 1 : start].isdigit() and content[-1].isdigit()
            if are_prefixes or are_suffixes:
                yield from (start, end - 1)


def _find_mentioned_tags(text: str) -> Iterator[int]:
    """Yield the offsets of opening tags, such as `<script>`, that a sentence mentions without backticks."""
    tags = list(_OPAQUE_TAG.finditer(text))
    closing_offsets: dict[str, list[int]] = defaultdict(list)
    for tag in tags:
        if tag["slash"]:
            closing_offsets[tag["name"].lower()].append(tag.start())
    paragraph_ends = [line.start() for line in _BLANK_LINE.finditer(text)] + [len(text)] if tags else []
    for tag in tags:
        name, (start, end) = tag["name"].lower(), tag.span()
        follows_prose = _PROSE_CHARACTER.match(text[max(0, start - 2) : start].rstrip(" ")[-1:])
        precedes_prose = _PROSE_CHARACTER.match(text[end : end + 2].lstrip(" "))
        if tag["slash"] or not (follows_prose or precedes_prose):
            continue
        may_span_paragraphs = name in ("pre", "textarea") and not follows_prose
        limit = len(text) if may_span_paragraphs else paragraph_ends[bisect_left(paragraph_ends, end)]
        if bisect_left(closing_offsets[name], end) == bisect_left(closing_offsets[name], limit):
            yield start
