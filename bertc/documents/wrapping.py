"""Distinguish a wrapped line from a complete one, such as a heading or a list item."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from bertc.documents.document import Segment
from bertc.text.han import HAN_PATTERN

Line = list[Segment]

LINE_PATTERN = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_WIDE_CHARACTER = re.compile(f"{HAN_PATTERN}|[\u3001-\u303f\uff01-\uff60“”‘’…—]")
"""Characters next to which a line break is removed instead of becoming a space."""
MIN_FULL_LINE_WIDTH = 30
"""In display columns, of which a Han character takes two."""
MIN_WRAPPED_LINE_LENGTH = 6
"""In characters. Shorter lines are names or terms, which the segmenter's dictionary also lacks."""
_MID_SENTENCE_BREAK = re.compile(f"(?:{HAN_PATTERN}|[，、])\n(?:{HAN_PATTERN}|[，、。；：！？”）》])")
_ITEM_START = re.compile(r"第?[一二三四五六七八九十百零〇]+(?:、|[章节条款回]\s)|\w{1,4}：")
_HAN_PAIR = re.compile(f"{HAN_PATTERN}{{2}}")


def split_lines(text: str, start: int = 0, end: int | None = None) -> Iterator[Segment]:
    """Yield each line of `text[start:end]`, without its line ending."""
    end = len(text) if end is None else end
    return (Segment(line[1], line.start()) for line in LINE_PATTERN.finditer(text, start, end) if line[0])


def _split_at_line_breaks(segments: Iterable[Segment]) -> list[Line]:
    """Return the segments of a paragraph or a cell, grouped by line."""
    lines: list[Line] = [[]]
    for segment in segments:
        if "\n" not in segment.text:
            lines[-1].append(segment)
            continue
        for index, line in enumerate(split_lines(segment.text + "\n")):
            lines += [[]] * bool(index)
            offset = None if segment.offset is None else segment.offset + (line.offset or 0)
            lines[-1].append(Segment(line.text, offset, segment.node, segment.follows_boundary))
    return lines


def group_paragraphs(lines: Sequence[Line]) -> Iterator[tuple[int, Line]]:
    """Yield each paragraph's first line index and its segments, with wrapped lines joined."""
    texts = ["".join([segment.text for segment in line]) for line in lines]
    first_index = 0
    for index, text in enumerate(texts):
        nearby_lines = texts[max(0, index - 2) : index + 3]
        if index + 1 == len(texts) or not _is_wrapped(text, texts[index + 1], nearby_lines):
            yield first_index, join_lines(lines[first_index : index + 1])
            first_index = index + 1


def unwrap_lines(segments: Iterable[Segment]) -> Line:
    """Return `segments` without the line breaks that only wrap a line."""
    lines = _split_at_line_breaks(segments)
    if len(lines) == 1:
        return lines[0]
    return [segment for _, line in group_paragraphs(lines) for segment in (*line, Segment("\n"))][:-1]


def join_lines(lines: Iterable[Line]) -> Line:
    """Return the concatenated lines of one paragraph. Between Latin words, a break becomes a space."""
    segments: Line = []
    for line in lines:
        line = [segment for segment in line if segment.text]
        if segments and line:
            segments[-1] = segments[-1]._replace(text=segments[-1].text.rstrip(" \t"))
            if not _WIDE_CHARACTER.search(segments[-1].text[-1:] + line[0].text[0]):
                segments.append(Segment(" "))
            line[0] = line[0]._replace(follows_boundary=True)
        segments += line
    return segments


def _is_wrapped(line: str, next_line: str, nearby_lines: list[str]) -> bool:
    """A wrapped line ends mid-sentence, and is either as wide as `nearby_lines` or ends inside a word."""
    line = line.rstrip(" \t")
    if not _MID_SENTENCE_BREAK.fullmatch(f"{line[-1:]}\n{next_line[:1]}"):
        return False
    if not _HAN_PAIR.fullmatch(line[-1] + next_line[0]):
        return True
    is_full = _get_display_width(line) >= max(
        MIN_FULL_LINE_WIDTH, 0.9 * max(map(_get_display_width, nearby_lines))
    )
    return (is_full and not _ITEM_START.match(next_line)) or _is_break_inside_word(line, next_line)


def _get_display_width(line: str) -> int:
    return 2 * len(line) - len(line.encode("ascii", "ignore"))


def _is_break_inside_word(line: str, next_line: str) -> bool:
    """A misspelt word is not in the dictionary, so it is segmented into single characters."""
    import rjieba  # Imported lazily, because it is slow to load.

    line_tail = line[-8:]
    boundaries = {0, *accumulate(map(len, rjieba.cut(line_tail + next_line[:8], False)))}
    if len(line_tail) not in boundaries:
        return len(line) > 3
    single_character_count = len({len(line_tail) - 1, len(line_tail) + 1} & boundaries)
    is_running_text = "，" in line or next_line[1:2] in "，。；！？"
    return (
        single_character_count + is_running_text >= 2
        and len(line) >= MIN_WRAPPED_LINE_LENGTH
        and not _ITEM_START.match(next_line)
    )
