"""A sample of a model's incorrect predictions, each with a diff against the expected answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

SAMPLE_SIZE = 10
MAX_CHARACTERS = 200
CONTEXT_ITEM_COUNT = 20

DiffSegments = list[tuple[str, bool]]
"""Text segments, each with whether it differs from the other answer."""


@dataclass(frozen=True)
class Misprediction:
    inputs: dict[str, str]
    """The input, and the row's other text fields."""
    expected: DiffSegments
    output: DiffSegments


@dataclass(frozen=True)
class MispredictionSample:
    count: int
    sample: list[Misprediction]


def sample_mispredictions(predictions: list[dict[str, Any]]) -> MispredictionSample:
    """Return the count of incorrect `predictions`, and an evenly spaced sample of them."""
    incorrect_rows = [row for row in predictions if not is_correct(row)]
    count = min(SAMPLE_SIZE, len(incorrect_rows))
    return MispredictionSample(
        len(incorrect_rows),
        [
            _create_misprediction(incorrect_rows[index * len(incorrect_rows) // count])
            for index in range(count)
        ],
    )


def is_correct(row: dict[str, Any]) -> bool:
    return bool(row.get("correct", row.get("right") == row.get("output")))


def _create_misprediction(row: dict[str, Any]) -> Misprediction:
    inputs = {
        name: to_display_text(str(value))
        for name, value in row.items()
        if name not in ("right", "output") and (isinstance(value, str) or name == "line")
    }
    return Misprediction(inputs, *diff_answers(row["right"], row["output"]))


def diff_answers(expected: Any, actual: Any) -> tuple[DiffSegments, DiffSegments]:
    """Return the diff segments of two answers to one example, around their first difference."""
    expected_items, actual_items = _split_answer(expected, actual), _split_answer(actual, expected)
    changes = [
        opcode
        for opcode in SequenceMatcher(None, expected_items, actual_items, False).get_opcodes()
        if opcode[0] != "equal"
    ]
    return _mark_changes(expected_items, [opcode[1:3] for opcode in changes]), _mark_changes(
        actual_items, [opcode[3:] for opcode in changes]
    )


def _split_answer(answer: Any, other: Any) -> list[str]:
    """Return the units to compare: a sentence's characters, an analysis's words and entities, or labels."""
    if isinstance(answer, str):
        return list(answer) if isinstance(other, str) and not (answer + other).isascii() else [answer]
    if isinstance(answer, dict):
        words, tags = answer.get("words") or [], other.get("pos") and answer.get("pos")
        items = list(map("{}/{} ".format, words, tags)) if tags else [f"{word} " for word in words]
        return items + [f"[{entity['text']} {entity['type']}] " for entity in answer.get("entities") or []]
    return [f"{item} " for item in answer] if isinstance(answer, list) else [str(answer)]


def _mark_changes(items: list[str], changes: Sequence[tuple[int, ...]]) -> DiffSegments:
    """Return the `items` around the first of `changes`, each with whether it changed."""
    first = changes[0][0] if changes else 0
    start, end = max(first - CONTEXT_ITEM_COUNT, 0), min(first + CONTEXT_ITEM_COUNT, len(items))
    segments = [
        (to_display_text(items[index]), any(low <= index < high for low, high in changes))
        for index in range(start, end)
    ]
    return [("…", False)] * (start > 0) + segments + [("…", False)] * (end < len(items))


def to_display_text(text: str) -> str:
    """Return `text` truncated to MAX_CHARACTERS, with unprintable characters replaced by spaces."""
    printable = "".join(character if character.isprintable() else " " for character in text[:MAX_CHARACTERS])
    return printable + "…" * (len(text) > MAX_CHARACTERS)
