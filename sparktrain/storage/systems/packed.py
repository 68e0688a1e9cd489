"""Files as Spark's DataFrame writer can make them, which is never under a name of our choosing.

The *packed* file `x` is a subfolder `file=x` of Parquet parts. A row is a *fragment*: an `offset`,
and the `data` that lies there. Fragments come in any order, and a write that was tried again may
have left some twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

from sparktrain.storage.systems.chunks import Chunk, new_temporary_file

PACKED = "file="
FRAGMENT_BYTES = 2**18
SCHEMA = "offset long, data binary"
# Spark's writers and readers hold a whole row group on the heap, which is 128 MiB by default.
WRITER_OPTIONS = {
    "compression": "none",
    "parquet.block.size": str(2**23),
    "parquet.enable.dictionary": "false",
    "parquet.page.size.row.check.min": "1",
    "parquet.page.size.row.check.max": "4",
    "parquet.statistics.truncate.length": "16",
}
_FRAGMENTS_AT_ONCE = 16

Fragment: TypeAlias = tuple[int, Chunk]


def packed_path(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/{PACKED}{name}"


def cut(chunks: Iterable[Chunk]) -> Iterator[tuple[int, bytes]]:
    """Make fragments of a file's chunks. An empty file has an empty one."""
    offset, pending = 0, bytearray()
    for chunk in (memoryview(one) for one in chunks):
        while room := chunk[: FRAGMENT_BYTES - len(pending)]:
            pending += room
            chunk = chunk[len(room) :]
            if len(pending) == FRAGMENT_BYTES:
                yield offset, bytes(pending)
                offset, pending = offset + FRAGMENT_BYTES, bytearray()
    if pending or not offset:
        yield offset, bytes(pending)


def fragments_in(parts: Iterable[BinaryIO]) -> Iterator[Fragment]:
    for part in parts:
        yield from rows_in(part, ["offset", "data"])


def rows_in(part: BinaryIO, columns: list[str]) -> Iterator[Any]:
    """Read a Parquet file a few rows at a time. A damaged one raises `ValueError`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(part, buffer_size=2**20, pre_buffer=False)
        for group in range(file.num_row_groups):  # a reader of several keeps what it has read
            for batch in file.iter_batches(_FRAGMENTS_AT_ONCE, [group], columns, use_threads=False):
                yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)
    except (KeyError, OSError, pa.ArrowException) as error:
        raise ValueError(f"a part is damaged: {error}") from None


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
