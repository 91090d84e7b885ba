"""The cleaned corpus on disk: report.json, and for each source its Parquet shards and held-out documents."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bertc.files import read_json
from bertc.text.windows import batch_by_characters

SCHEMA = pa.schema([("text", pa.string())])
_ROW_GROUP_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class CleanSource:
    name: str
    shards: list[Path]
    held_out: Path


def get_shard_path(corpus_directory: Path, source_index: int, shard_index: int) -> Path:
    return corpus_directory / f"{source_index:03}-train-{shard_index:04}.parquet"


def get_held_out_path(corpus_directory: Path, source_index: int) -> Path:
    return corpus_directory / f"{source_index:03}-held-out.parquet"


def read_clean_sources(corpus_directory: Path) -> list[CleanSource]:
    """Return the name and shard paths of each source in the corpus's report.json."""
    return [
        CleanSource(
            entry["name"],
            [get_shard_path(corpus_directory, index, shard) for shard in range(entry["shards"])],
            get_held_out_path(corpus_directory, index),
        )
        for index, entry in enumerate(read_json(corpus_directory / "report.json")["sources"])
    ]


def write_shard(path: Path, documents: Iterable[str]) -> None:
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": False}
    with pq.ParquetWriter(path, SCHEMA, write_statistics=False, **options) as writer:
        for batch in batch_by_characters(documents, _ROW_GROUP_CHARACTERS):
            writer.write_batch(pa.record_batch([pa.array(batch, pa.string())], SCHEMA))


def read_shard(path: Path, sample_characters: int | None = None) -> Iterator[str]:
    """Yield the documents of a shard.

    With `sample_characters`, yield about that many characters, from evenly spaced row groups.
    """
    with pq.ParquetFile(path) as file:
        step = (
            math.ceil(file.num_row_groups * _ROW_GROUP_CHARACTERS / sample_characters)
            if sample_characters
            else 1
        )
        for group_index in range(0, file.num_row_groups, max(step, 1)):
            yield from file.read_row_group(group_index, use_threads=False).column(0).to_pylist()


def read_training_documents(corpus_directory: Path) -> Iterator[str]:
    """Yield the documents of every training shard, in source order."""
    for source in read_clean_sources(corpus_directory):
        for shard in source.shards:
            yield from read_shard(shard)


def read_held_out_documents(corpus_directory: Path) -> dict[str, list[str]]:
    """Return the held-out documents by source name."""
    return {source.name: list(read_shard(source.held_out)) for source in read_clean_sources(corpus_directory)}
