"""The first pass of cleaning: normalized documents, stored in temporary files until deduplication."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from bertc.corpus.filters import filter_documents, remove_test_overlap
from bertc.corpus.overlap import Fingerprints, OverlapIndex, batch_passages
from bertc.corpus.shards import SCHEMA
from bertc.readers.documents import read_file_documents
from bertc.settings.data import Corpus, Source


@dataclass(frozen=True)
class Spool:
    path: Path
    batch_sizes: list[int]
    hashes: NDArray[np.uint64]
    lengths: NDArray[np.int32]
    dropped: Counter[str]
    counts: Counter[str]


def write_spool(
    source: Source,
    files: Sequence[Path],
    corpus: Corpus,
    path: Path,
    anonymised: bool,
    test_index: OverlapIndex,
) -> Spool:
    """Write the normalized documents of `files` to `path`, and return their hashes and lengths.

    Test text is removed first, while the lines of a wrapped sentence are still adjacent.
    """
    dropped: Counter[str] = Counter()
    counts = Counter(test_sentences_removed=0)
    hashes, lengths = [np.zeros(0, dtype=np.uint64)], [np.zeros(0, dtype=np.int32)]
    options = pa.ipc.IpcWriteOptions(use_threads=False)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, SCHEMA, options=options) as writer:
        for batch in batch_passages(
            text for input_path in files for text in read_file_documents(source, input_path)
        ):
            if len(test_index.keys):
                batch = remove_test_overlap(Fingerprints(batch), test_index, corpus, dropped, counts)
            kept = filter_documents(batch, corpus, dropped, anonymised)
            encoded = [document.encode() for document in kept]
            writer.write_batch(pa.record_batch([pa.array(encoded, pa.binary()).view(pa.string())], SCHEMA))
            hashes.append(np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(kept)))
            lengths.append(np.fromiter(map(len, kept), np.int32, len(kept)))
    return Spool(
        path, list(map(len, hashes[1:])), np.concatenate(hashes), np.concatenate(lengths), dropped, counts
    )


def read_spools(spools: Sequence[Spool], indices: NDArray[np.int64]) -> Iterator[str]:
    """Yield the documents at ascending `indices` of the concatenated `spools`, reading only their batches."""
    offset = 0
    for spool in spools:
        bounds = offset + np.cumsum([0, *spool.batch_sizes])
        batch_starts = np.searchsorted(indices, bounds)
        offset = bounds[-1]
        if batch_starts[0] == batch_starts[-1]:
            continue
        with pa.OSFile(str(spool.path)) as file, pa.ipc.open_file(file) as reader:
            for index in np.flatnonzero(np.diff(batch_starts)).tolist():
                local_indices = indices[batch_starts[index] : batch_starts[index + 1]] - bounds[index]
                column = reader.get_batch(index).column(0)
                texts = column[local_indices[0] : local_indices[-1] + 1].to_pylist()
                yield from map(texts.__getitem__, (local_indices - local_indices[0]).tolist())
