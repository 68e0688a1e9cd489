"""A vocabulary's two columns, "id" and "number", in memory or in a file that is mapped.

The file is Arrow's, with one batch, so that it can be searched in place.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from sparktrain.errors import StorageError

PIECE_BYTES = 4 * 2**20  # what is read at once. It bounds the memory of whoever passes ids on
FIRST_ID = 2  # the numbers before it are for padding and for unknown ids


class IdFile(Protocol):
    """A file that never changes, and whose checksum is compared before its first use."""

    size: int
    sha256: str

    def map(self) -> mmap.mmap: ...

    def chunks(self) -> Iterator[memoryview]: ...


class IdTable:
    """The columns in memory."""

    file: IdFile | None = None

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch, self.count, self.nbytes = batch, len(batch), batch.nbytes
        self.id_type = batch.schema.field(0).type

    @staticmethod
    def join(pieces: Iterable[pa.RecordBatch], schema: pa.Schema) -> IdTable:
        table = pa.Table.from_batches(list(pieces), schema)
        return IdTable(pa.record_batch([x.combine_chunks() for x in table.columns], schema=schema))

    @staticmethod
    def from_bytes(data: bytes) -> IdTable:
        with reporting_damage():
            table = IdTable(_open_batch(data))
            _validate(table.pieces(), table.count)
        return table

    def pieces(self) -> Iterator[pa.RecordBatch]:
        """All rows, a few megabytes at a time."""
        return self._pieces_of(self.batch)

    def release(self) -> None:
        """Let the pages that have been read stop counting as this process's memory."""

    def _pieces_of(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        rows = PIECE_BYTES * self.count // max(self.nbytes, 1) + 1
        for start in range(0, self.count, rows):
            yield batch.slice(start, rows)
            self.release()


class MappedIdTable(IdTable):
    """The columns in a file, which is not read until an id is needed."""

    file: IdFile

    def __init__(self, file: IdFile, count: int, id_type: pa.DataType) -> None:
        self.file, self.count, self.nbytes, self.id_type = file, count, file.size, id_type

    @cached_property
    def batch(self) -> pa.RecordBatch:
        with reporting_damage():
            batch = _open_batch(self._map)
            if (len(batch), batch.schema.field(0).type) != (self.count, self.id_type):
                raise ValueError("it has other ids than its model says.")
            _validate(self._pieces_of(batch), self.count)
        return batch

    def release(self) -> None:
        self._map.madvise(mmap.MADV_DONTNEED)

    @cached_property
    def _map(self) -> mmap.mmap:
        return self.file.map()


def id_schema(*, of_integers: bool) -> pa.Schema:
    return pa.schema({"id": pa.int64() if of_integers else pa.large_string(), "number": pa.int32()})


def write_batch(sink: Any, batch: pa.RecordBatch) -> None:
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except (pa.ArrowException, OSError, ValueError, TypeError) as error:
        raise StorageError(f"A vocabulary's file is damaged: {error}") from None


def _open_batch(data: bytes | mmap.mmap) -> pa.RecordBatch:
    batch = pa.ipc.open_file(pa.py_buffer(data)).get_batch(0)
    batch.validate()
    ids, numbers = batch.schema.types
    if ids not in (pa.int64(), pa.large_string()) or numbers != pa.int32():
        raise TypeError(f"it has columns of {ids} and {numbers}.")
    return batch


def _validate(pieces: Iterable[pa.RecordBatch], count: int) -> None:
    """Arrow trusts a file's offsets, and reads outside its memory if they are wrong."""
    is_used = np.zeros(count, bool)
    for piece in pieces:
        piece.validate(full=True)
        places = piece["number"].to_numpy() - FIRST_ID  # which refuses a null
        if piece["id"].null_count or ((places < 0) | (places >= count)).any():
            raise ValueError("it has a null, or a number outside its table.")
        is_used[places] = True
    if not is_used.all():
        raise ValueError("two of its ids have one number.")
