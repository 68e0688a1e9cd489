"""Counted ids on their way through the driver's disk, and into a vocabulary's file."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from sparktrain.data.id_table import PIECE_BYTES, IdTable, MappedIdTable, write_batch
from sparktrain.data.shards.spill import SpillFile
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import StorageError
from sparktrain.runtime.base import Runtime
from sparktrain.state.files import StateFile
from sparktrain.storage.array_files import MAPPED_IDS_BYTES


class SpilledBatches:
    """Batches that wait in a file, and can be read any number of times."""

    def __init__(self, file: SpillFile) -> None:
        self._file = file
        self._extents: list[tuple[int, int]] = []

    def append(self, blob: bytes) -> None:
        self._extents.append(self._file.append([memoryview(blob)]))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return (from_blob(self._file.read(*extent)) for extent in self._extents)


def to_blob(batch: pa.RecordBatch) -> pa.Buffer:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def from_blob(blob: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(blob)).read_next_batch()


def extend_ids(
    known: KnownIds, counts: Iterable[pa.RecordBatch], column: str, runtime: Runtime
) -> KnownIds:
    """Add what `Frame.count_ids` has found. A large result lies in a file that has no name."""
    nbytes = sum(batch.nbytes for batch in counts)
    if not any(map(len, counts)):
        return known
    pieces = known.pieces_with(counts, column)
    if known.table.nbytes + nbytes <= MAPPED_IDS_BYTES:
        return replace(known, table=IdTable.join(pieces, known.schema))
    with runtime.scratch_folder() as folder:
        try:
            return replace(known, table=_write_table(pieces, known.schema, str(folder)))
        except OSError as error:
            raise StorageError(
                f"Could not write the vocabulary of {column!r} to {folder}: {error.strerror}. "
                "Give the driver's spark.local.dir (without a JVM, TMPDIR) more room."
            ) from None


def _write_table(pieces: Iterable[pa.RecordBatch], schema: pa.Schema, folder: str) -> IdTable:
    """Arrow writes a batch only whole, so each of its buffers is first gathered in a file."""
    id_type = schema.field(0).type
    with contextlib.ExitStack() as stack:
        parts = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3)]
        count = _gather(pieces, *parts)
        maps = [_map(part) for part in parts]
        numbers, offsets, values = (pa.py_buffer(one)[:-1] for one in maps)
        of_ids = [values] if id_type == pa.int64() else [offsets, values]
        columns = [
            pa.Array.from_buffers(id_type, count, [None, *of_ids]),
            pa.Array.from_buffers(pa.int32(), count, [None, numbers]),
        ]
        with contextlib.ExitStack() as on_failure:
            sink = _Sink(on_failure.enter_context(tempfile.TemporaryFile(dir=folder)), maps)
            write_batch(sink, pa.record_batch(columns, schema=schema))
            sink.file.flush()
            on_failure.pop_all()
    file = StateFile("a vocabulary's file", sink.file.tell(), sink.checksum.hexdigest())
    file.adopt(sink.file)
    file.is_verified = True
    return MappedIdTable(file, count, id_type)


def _gather(
    pieces: Iterable[pa.RecordBatch], numbers: BinaryIO, offsets: BinaryIO, values: BinaryIO
) -> int:
    """Write the pieces' buffers end to end, and count their rows."""
    count = 0
    offsets.write(np.zeros(1, np.int64).data)
    for piece in filter(len, pieces):
        ids, count = piece["id"], count + len(piece)
        numbers.write(piece["number"].to_numpy())
        if ids.type == pa.int64():
            values.write(ids.to_numpy())
        else:
            _, own_offsets, text = ids.buffers()
            ends = np.frombuffer(own_offsets, np.int64, len(ids) + 1, 8 * ids.offset)
            offsets.write((ends[1:] - ends[0] + values.tell()).data)
            values.write(text[int(ends[0]) : int(ends[-1])])
    return count


def _map(file: BinaryIO) -> mmap.mmap:
    file.write(b"\0")  # one byte more, since an empty file can't be mapped
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _Sink:
    """Takes what Arrow writes from some maps, and lets go of their pages as it goes on."""

    closed = False

    def __init__(self, file: BinaryIO, maps: Sequence[mmap.mmap]) -> None:
        self.file, self.checksum, self._maps = file, hashlib.sha256(), maps

    def write(self, data: pa.Buffer | bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), PIECE_BYTES):
            self.checksum.update(chunk := view[start : start + PIECE_BYTES])
            self.file.write(chunk)
            for one in self._maps:
                one.madvise(mmap.MADV_DONTNEED)
