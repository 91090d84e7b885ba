"""Character similarity: phonetic, from pinyin, and visual, from stroke order."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from pypinyin import Style, pinyin

from bertc.errors import UserError
from bertc.readers.documents import read_documents
from bertc.settings import Source
from bertc.text.pinyin import get_fuzzy_pinyin

# Later readings in the dictionary are mostly archaic.
READING_WEIGHTS = (1.0, 0.25, 0.05)
DIFFERENT_TONE_SIMILARITY = 0.5
NEAR_SIMILARITY = 0.25
FAR_SIMILARITY = 0.03
# Near pairs are merged by accents and by fuzzy input methods. Far pairs are confused by learners.
NEAR_PAIRS = "z/zh c/ch s/sh n/l an/ang en/eng in/ing ian/iang uan/uang u/v"
FAR_PAIRS = (
    "b/p d/t g/k f/h r/l r/y j/q j/x q/x z/c z/s c/s zh/ch zh/sh ch/sh j/zh q/ch x/sh j/z x/s m/n "
    "i/u i/v i/e i/ie i/ei i/in e/uo o/uo o/ou uo/ou u/ou u/uo ao/ou a/an a/ai ai/ei an/en e/en "
    "eng/ong ong/ang ian/in ian/ie ian/uan iao/iu ei/ui un/uan un/ong ie/ue"
)
SYLLABLE = re.compile(r"(zh|ch|sh|[bpmfdtnlgkhjqxrzcsyw]?)([a-z]+)([1-5])")

MIN_SHARED_STROKE_FRACTION = 0.5
SHAPE_SIMILARITY_EXPONENT = 4


def get_readings(characters: Sequence[str], every_reading: bool) -> list[list[tuple[str, str, str]]]:
    """Return the (initial, final, tone) of each character's readings, most common first."""
    syllables = pinyin(list(characters), Style.TONE3, heteronym=every_reading, neutral_tone_with_five=True)
    matches = (
        [SYLLABLE.fullmatch(reading) for reading in entries[: len(READING_WEIGHTS)]] for entries in syllables
    )
    return [[(match[1], match[2], match[3]) for match in entries if match] for entries in matches]


def compute_sound_similarity(characters: Sequence[str], every_reading: bool) -> NDArray[np.float32]:
    """Return the [characters, characters] phonetic similarity, from 0 to 1 for identical first readings."""
    readings = get_readings(characters, every_reading)
    sound_indices = {
        sound: index for index, sound in enumerate(sorted({s for entries in readings for s in entries}))
    }
    if not sound_indices:
        return np.zeros((len(characters), len(characters)), np.float32)
    initials, finals, tones = (_compute_part_similarity(parts) for parts in zip(*sound_indices, strict=True))
    similarity = initials * finals * np.maximum(tones, DIFFERENT_TONE_SIMILARITY)
    similarity[similarity < FAR_SIMILARITY * DIFFERENT_TONE_SIMILARITY / 2] = 0
    sounds = np.zeros((len(READING_WEIGHTS), len(characters)), np.int64)
    weights = np.zeros(sounds.shape, np.float32)
    for character_index, entries in enumerate(readings):
        sounds[: len(entries), character_index] = [sound_indices[sound] for sound in entries]
        weights[: len(entries), character_index] = READING_WEIGHTS[: len(entries)]
    # Each iteration converts one axis from readings to characters.
    for _ in range(2):
        similarity = np.ascontiguousarray(similarity.T)
        by_character = similarity[sounds[0]] * weights[0, :, None]
        for sound, weight in zip(sounds[1:], weights[1:], strict=True):
            present = np.flatnonzero(weight)
            by_character[present] = np.maximum(
                by_character[present], similarity[sound[present]] * weight[present, None]
            )
        similarity = by_character
    return similarity


def list_fuzzy_pinyin(characters: Sequence[str]) -> list[str]:
    """Return the fuzzy pinyin of each character."""
    return list(map(get_fuzzy_pinyin, characters))


def _compute_part_similarity(parts: Sequence[str]) -> NDArray[np.float32]:
    names, part_indices = np.unique(parts, return_inverse=True)
    table = np.eye(len(names), dtype=np.float32)
    for pairs, weight in ((FAR_PAIRS, FAR_SIMILARITY), (NEAR_PAIRS, NEAR_SIMILARITY)):
        for first, second in (pair.split("/") for pair in pairs.split()):
            table[names == first, :] += weight * (names == second)
            table[names == second, :] += weight * (names == first)
    return table[np.ix_(part_indices, part_indices)]


def read_strokes(source: Source) -> dict[str, str]:
    """Return the stroke sequence of each character listed in `source`."""
    lines = (line.split() for document in read_documents(source) for line in document.splitlines())
    strokes = {fields[0]: fields[1] for fields in lines if len(fields) == 2 and len(fields[0]) == 1}
    if not strokes:
        raise UserError(
            "errors.strokes has no line with a character, white space, and its strokes as letters."
        )
    return strokes


def compute_shape_similarity(characters: Sequence[str], strokes: Mapping[str, str]) -> NDArray[np.float32]:
    """Return the [characters, characters] visual similarity, from 0 to 1, by the fraction of shared strokes.

    A component's strokes are consecutive, so characters that share a component have a common stroke prefix or
    suffix. Characters that differ by one stroke also match.
    """
    stroke_counts = np.array([len(strokes.get(character, "")) for character in characters], np.float32)
    characters_by_part: dict[str, set[int]] = defaultdict(set)
    for index, character in enumerate(characters):
        stroke_order = strokes.get(character, "")
        parts = [stroke_order[:offset] + stroke_order[offset + 1 :] for offset in range(len(stroke_order))]
        for size in range(int(MIN_SHARED_STROKE_FRACTION * len(stroke_order)) + 1, len(stroke_order) + 1):
            parts += stroke_order[:size], stroke_order[-size:]
        for part in parts:
            characters_by_part[part].add(index)
    similarity = np.zeros((len(characters), len(characters)), np.float32)
    for part in sorted(characters_by_part, key=len):
        if len(part) > 1 and len(characters_by_part[part]) > 1:
            group = np.array(list(characters_by_part[part]))
            similarity[np.ix_(group, group)] = (
                len(part) / np.maximum.outer(stroke_counts[group], stroke_counts[group])
            ) ** SHAPE_SIMILARITY_EXPONENT
    return similarity
