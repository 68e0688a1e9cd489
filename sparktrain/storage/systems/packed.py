"""Files as Spark's DataFrame writer can make them, which is never under a name of our choosing.

The *packed* file `x` is a subfolder `file=x` of Parquet parts. A row is a *fragment*: an `offset`,
and the `data` that lies there. Fragments come in any order, and a write that was tried again may
have left some twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import BinaryIO, TypeAlias

from sparktrain.storage.systems.base import Chunk, new_temporary_file

PACKED = "file="
FRAGMENT_BYTES = 2**18
_FRAGMENTS_AT_ONCE = 16

Fragment: TypeAlias = tuple[int, Chunk]


def packed_path(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/{PACKED}{name}"


def parts_among(names: Iterable[str]) -> list[str]:
    """As for Spark's readers, the marks and drafts of its writers don't count."""
    return sorted(name for name in names if not name.startswith((".", "_")))


def fragments_in(parts: Iterable[BinaryIO]) -> Iterator[Fragment]:
    for part in parts:
        yield from rows_in(part, ["offset", "data"])


def rows_in(part: BinaryIO, columns: list[str]) -> Iterator[tuple]:  # type: ignore[type-arg]
    """Read a Parquet file a few rows at a time."""
    import pyarrow.parquet as pq

    file = pq.ParquetFile(part, buffer_size=2**20, pre_buffer=False)
    for group in range(file.num_row_groups):  # a reader of several keeps what it has read
        for batch in file.iter_batches(_FRAGMENTS_AT_ONCE, [group], columns, use_threads=False):
            yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)


def assemble(fragments: Iterable[Fragment]) -> BinaryIO:
    """Put the fragments together in a temporary file."""
    spans = []
    with new_temporary_file() as file:
        for offset, data in fragments:
            file.seek(offset)
            spans.append((offset, offset + file.write(data)))
        whole = 0
        for start, end in sorted(spans):
            if start > whole:
                raise ValueError(f"it lacks the bytes from {whole} to {start}")
            whole = max(whole, end)
    return file
