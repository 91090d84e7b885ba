"""Reading spelling pairs from a Word file's tracked changes: each sentence before and after them."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from bertc.documents.formats import read_file, require_documents_extra
from bertc.readers.cells import Row
from bertc.text.windows import split_sentences

MAX_EDIT_DISTANCE = 4
"""A sentence with a larger edit distance, or one over half its length, is a rewrite and not a correction."""


def read_revised_sentences(path: Path) -> Iterator[Row]:
    """Yield the paragraph number and `[before, after]` for each sentence of a revised paragraph."""
    with require_documents_extra(str(path)):
        from bertc.documents.word import WordFile, iterate_revisions

    for paragraph_number, runs in iterate_revisions(WordFile(str(path), read_file(path))):
        changes = [change for text, change in runs for _ in text]
        merged_text = "".join(text for text, _ in runs)
        before, after = (
            "".join(text for text, change in runs if change != excluded_change)
            for excluded_change in ("ins", "del")
        )
        offset_maps = [
            list(accumulate((change != excluded_change for change in changes), initial=0))
            for excluded_change in ("ins", "del")
        ]
        # Only punctuation that both versions have ends a sentence.
        sentence_ends = [end for _, end in split_sentences(merged_text)[:-1] if not changes[end - 1]]
        for start, end in pairwise([0, *sentence_ends, len(merged_text)]):
            source_text, target_text = (
                side[offsets[start] : offsets[end]].strip()
                for side, offsets in zip((before, after), offset_maps, strict=True)
            )
            max_distance = min(MAX_EDIT_DISTANCE, max(len(source_text), len(target_text)) // 2)
            if (
                source_text
                and target_text
                and Levenshtein.distance(source_text, target_text, score_cutoff=max_distance) <= max_distance
            ):
                yield paragraph_number, [source_text, target_text]
