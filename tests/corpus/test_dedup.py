"""Near duplicates, against exact Jaccard similarity."""

import random
import tracemalloc

import numpy as np
import pytest
from corpus_samples import ALPHABET

from bertc.corpus.dedup import BAND_COUNT, find_near_duplicates, write_signatures


def generate_text(rng, length):
    return "".join(rng.choices(ALPHABET, k=length))


def apply_random_edits(rng, document, edit_count):
    characters = list(document)
    for index in rng.sample(range(len(characters)), edit_count):
        characters[index] = rng.choice(["", "错", "多余"])
    return "".join(characters)


def compute_jaccard(*documents):
    first, second = (
        {document[start : start + 5] for start in range(len(document) - 4)} for document in documents
    )
    return len(first & second) / len(first | second)


def detect_duplicates(directory, *files):
    for index, documents in enumerate(files):
        write_signatures(documents, directory / f"{index}.npy")
    return find_near_duplicates([directory / f"{index}.npy" for index in range(len(files))])


@pytest.mark.parametrize("length", [60, 400])
def test_near_duplicate_detection_follows_jaccard_similarity(tmp_path, length):
    rng = random.Random(0)
    originals = [generate_text(rng, length) for _ in range(1000)]
    copies = [apply_random_edits(rng, document, rng.randint(1, length // 8)) for document in originals]
    similarity = np.array(list(map(compute_jaccard, originals, copies)))
    first, later = np.split(detect_duplicates(tmp_path, originals, [], copies), 2)
    assert not first.any()
    assert (similarity > 0.8).sum() > 50 and later[similarity > 0.8].mean() > 0.97
    assert (similarity < 0.55).sum() > 50 and later[similarity < 0.55].mean() < 0.01


def test_shared_footer_is_not_a_near_duplicate(tmp_path):
    rng = random.Random(0)
    footer = generate_text(rng, 200)
    documents = [generate_text(rng, 200) + footer for _ in range(2000)]
    assert detect_duplicates(tmp_path, [*documents, "转载" + documents[1500]]).nonzero()[0].tolist() == [2000]


def test_shingles_use_words_and_numbers_and_ignore_formatting(tmp_path):
    rng = random.Random(0)
    numbers = [" ".join(str(rng.randrange(3000)) for _ in range(20_000)) for _ in range(2)]
    cases = {
        "新款 iPhone 15 手机壳": False,
        "新款ＩＰＨＯＮＥ １５，手机壳！": True,
        "新款 iPhone 16 手机壳": False,
        numbers[0]: False,
        numbers[1]: False,
        numbers[0][100:]: True,
    }
    assert detect_duplicates(tmp_path, list(cases)).tolist() == list(cases.values())


def test_peak_memory_per_document_is_bounded(tmp_path):
    """Each band has nearly every document in a bucket with others, which is the worst case."""
    document_count = 100_000
    np.save(
        tmp_path / "a.npy",
        np.random.default_rng(0).integers(1000, size=(BAND_COUNT, document_count), dtype=np.uint32),
    )
    tracemalloc.start()
    find_near_duplicates([tmp_path / "a.npy"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak / document_count < 80
