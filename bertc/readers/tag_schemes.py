"""Decoding BIO, BIOES, BMES and BILOU tags into spans."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bertc.errors import UserError
from bertc.readers.tag_columns import TaggedSequence
from bertc.readers.tag_layouts import parse_span_tag


@dataclass(frozen=True)
class TagScheme:
    """The tagging scheme, detected from the whole file so that every slice is parsed in the same way."""

    parsed_tags: dict[str, tuple[str, str]]
    """The role, one of B I E S O, and the type of each tag."""
    has_end_tags: bool
    """If not, an I with nothing to continue opens a span, as in IOB1."""
    is_segmentation: bool
    """The tags have no types and none is O."""
    has_word_rows: bool

    @classmethod
    def from_sequences(cls, sequences: Iterable[TaggedSequence], path: Path) -> "TagScheme":
        tag_counts: Counter[str] = Counter()
        sentence_count = word_count = 0
        for sequence in sequences:
            tag_counts.update(sequence.tags)
            sentence_count += 1
            word_count += sum(len(token) > 1 and token.isalpha() for token in sequence.tokens)
        if tag_counts.total() == sentence_count > 2:
            raise UserError(
                f"{path} has a blank line after every row. Keep only those between sentences.", file=path
            )
        parsed_tags = {tag: parsed_tag for tag in tag_counts if (parsed_tag := parse_span_tag(tag))}
        roles = {role for role, _ in parsed_tags.values()}
        is_segmentation = "O" not in roles and not any(entity_type for _, entity_type in parsed_tags.values())
        return cls(parsed_tags, "E" in roles, is_segmentation, 5 * word_count > tag_counts.total())


def decode_spans(sequence: TaggedSequence, scheme: TagScheme, path: Path) -> list[tuple[int, int, str]]:
    """Return the start index, exclusive end index and entity type of each span of `sequence`."""

    def build_error(index: int, cause: str) -> UserError:
        return UserError(
            f"{sequence.tags[index][:30]!r} {cause}.",
            file=path,
            line=sequence.line + sequence.line_step * index,
        )

    spans: list[tuple[int, int, str]] = []
    is_open = False
    for index, tag in enumerate(sequence.tags):
        if tag not in scheme.parsed_tags:
            raise build_error(index, "is not O, or one of B, I, M, E and S with a type, as in B-ORG")
        role, entity_type = scheme.parsed_tags[tag]
        if is_open and role in "IE" and entity_type == spans[-1][2]:
            spans[-1] = spans[-1][0], index + 1, entity_type
        elif scheme.has_end_tags and is_open:
            raise build_error(index, f"follows {sequence.tags[index - 1][:30]!r}, whose span has no E yet")
        elif scheme.has_end_tags and role in "IE":
            raise build_error(index, "continues a span that no B has opened")
        elif role != "O":
            spans.append((index, index + 1, entity_type))
        is_open = role in "BI"
    if scheme.has_end_tags and is_open:
        raise build_error(len(sequence.tags) - 1, "ends the sentence, but its span has no E")
    return spans
