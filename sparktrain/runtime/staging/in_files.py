"""Pieces in files, where all tasks run on the driver's machine.

With Spark, the rows then cross from the JVM to Python once, and never go back.
"""

from __future__ import annotations

import array
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import RowsChangedError
from sparktrain.data.shards.spill import explained_spill
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.runtime.base import Partitions, Runtime
from sparktrain.runtime.staging.store import ShardedRows, ShardLoader, SplitTask
from sparktrain.runtime.task import Task


class FileStore:
    """A `Store`. Each task leaves a file of pieces, and then their index."""

    def __init__(self, runtime: Runtime, parts: Sequence[Partitions], split: SplitTask) -> None:
        self._parts, self._split = parts, split
        self._resources = ExitStack()
        self._folder = self._resources.enter_context(runtime.scratch_folder())
        self._names: list[str] = []  # of the files, leaving out those of attempts that failed
        self._stats: list[DatasetStats] = []

    def fill(self, runtime: Runtime) -> list[DatasetStats]:
        for part in range(len(self._stats), len(self._parts)):
            write = partial(_write_pieces, self._split, part, self._folder)
            written = runtime.map(self._parts[part], write, "reading the data", restarts=False)
            self._stats.append(self._split.total(stats for _, stats in written))
            self._names += [name for name, stats in written if stats.rows]
        return self._stats

    def share_out(self, runtime: Runtime, layout: DataLayout, resources: ExitStack) -> ShardedRows:
        read = partial(_read_pieces, self._folder, self._names)
        load = ShardLoader(layout, read, runtime.settings.memory)
        return ShardedRows(runtime.empty_partitions(layout.workers), load)

    def close(self) -> None:
        self._resources.close()


def _write_pieces(
    split: SplitTask, part: int, folder: Path, task: Task
) -> tuple[str, DatasetStats]:
    name = uuid.uuid4().hex
    index = array.array("q")  # each piece's slot, start and length

    def keep(slot: int, piece: Rows) -> None:
        with explained_spill(str(folder)), (folder / f"{name}.pieces").open("ab") as file:
            index.extend((slot, file.tell(), sum(map(file.write, piece.to_bytes()))))

    stats = split.run(task, part, keep)
    with explained_spill(str(folder)):
        (folder / f"{name}.index").write_bytes(index)
    return name, stats


def _read_pieces(
    folder: Path, names: list[str], batches: Iterable[pa.RecordBatch], rank: int, layout: DataLayout
) -> Iterator[Piece]:
    for _ in batches:  # Spark discards a Python worker that leaves input unread
        pass
    wanted = np.array([rank in ranks for ranks in layout.readers()])
    try:
        for name in names:
            index = np.frombuffer((folder / f"{name}.index").read_bytes(), np.int64).reshape(-1, 3)
            with (folder / f"{name}.pieces").open("rb") as file:
                for slot, start, length in index[wanted[index[:, 0]]].tolist():
                    file.seek(start)
                    yield Piece(slot, memoryview(file.read(length)))
    except FileNotFoundError:
        raise RowsChangedError(f"The staged rows in {folder} were removed.") from None
