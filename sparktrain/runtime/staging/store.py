"""Where staged pieces wait for their workers. A piece's *slot* is `part * buckets + bucket`."""

from __future__ import annotations

import array
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from sparktrain.data.columns import Columns
from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import RowsChangedError, Shard, restore_shards
from sparktrain.data.shards.spill import explained_spill
from sparktrain.data.shards.splitting import Splitter
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.runtime.base import Partitions, Runtime
from sparktrain.runtime.frame_batches import as_tables
from sparktrain.runtime.outbox import scratch_space
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task, read_reports

READING = "reading the data"
_TABLE_BYTES = 4 * 2**20  # small integers take eight times their room while they are hashed


@dataclass(frozen=True)
class SplitTask:
    """Checks and hashes a partition of the user's rows, and splits them into pieces."""

    columns: Columns
    seed: int
    dtype: np.dtype
    buckets: int

    def run(self, task: Task, part: int, keep: Callable[[int, Rows], None]) -> DatasetStats:
        """`keep` is given each piece, after its slot."""
        splitter = Splitter(self.columns, self.seed, self.dtype, self.buckets)
        tables = as_tables(task.batches, self.columns.names, _TABLE_BYTES)
        for bucket, piece in splitter.pieces(tables):
            keep(part * self.buckets + bucket, piece)
            task.tick()
        return splitter.stats

    def totals(self, parts: int, found: Iterable[Sequence[Any]]) -> list[DatasetStats]:
        """Add up each part's statistics. A task's result begins with its part and its own."""
        totals = [DatasetStats.empty(self.buckets) for _ in range(parts)]
        for part, stats, *_ in found:
            totals[part].include(stats, self.columns)
        return totals


@dataclass(frozen=True)
class ShardLoader:
    """Turns a worker's partition of `ShardedRows.frame` into its shards.

    Attributes:
        is_copy: Whether the pieces are those that were counted, and not made again for this job.
        token: No other sharing out of any rows has it.
    """

    layout: DataLayout
    read_pieces: Callable[[Iterable[pa.RecordBatch], int, DataLayout], Iterator[Piece]]
    memory: int
    is_copy: bool = True
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(
        self, batches: Iterable[pa.RecordBatch], rank: int, on_progress: Callable[[], None]
    ) -> list[Shard]:
        pieces = self.read_pieces(batches, rank, self.layout)
        try:
            return self.layout.load(rank, pieces, scratch_space(self.memory, rank), on_progress)
        except RowsChangedError:
            if self.is_copy:
                raise
            raise RowsChangedError(
                "This server refuses to cache a DataFrame, so a fit reads its rows twice, and the "
                "second time they were other rows. If they always are, as with rand() after a "
                "shuffle, write them to a table and fit on that."
            ) from None

    def file_name(self, rank: int) -> str:
        """Of the file in which a rank keeps its shards from round to round."""
        return f"rows-{self.token}-{rank}"

    def restore(self, file: IO[bytes], on_progress: Callable[[], None]) -> list[Shard]:
        return restore_shards([one.row_format for one in self.layout.stats], file, on_progress)


class ShardedRows(NamedTuple):
    """A fit's rows, ready for its workers. `frame` has one partition for each."""

    frame: Partitions
    load: ShardLoader

    @property
    def layout(self) -> DataLayout:
        return self.load.layout


class Store(Protocol):
    """Files, or Spark's cache. Its jobs run on the runtime of the fit that asks for them."""

    def fill(self, runtime: Any) -> list[DatasetStats]:
        """Read the rows whose pieces aren't there, and return the statistics of each part."""

    def share_out(self, runtime: Any, layout: DataLayout, resources: ExitStack) -> ShardedRows:
        """The result is valid until `resources` close."""

    def close(self) -> None: ...


class FileStore:
    """A `Store` for tasks on the driver's machine. Each leaves a file of pieces, and their index.

    With Spark, the rows then cross from the JVM to Python once, and never go back.
    """

    def __init__(self, runtime: Runtime, parts: Sequence[Partitions], split: SplitTask) -> None:
        self._parts, self._split = parts, split
        self._resources = ExitStack()
        self._folder = self._resources.enter_context(runtime.scratch_folder())
        self._written: list[tuple[int, DatasetStats, str]] | None = None

    def fill(self, runtime: Runtime) -> list[DatasetStats]:
        if self._written is None:
            for path in self._folder.iterdir():  # of an attempt that failed
                path.unlink()
            write = partial(_write_pieces, self._split, self._folder)
            works = [(rows, partial(write, part)) for part, rows in enumerate(self._parts)]
            self._written = _map_all(runtime, works)
        return self._split.totals(len(self._parts), self._written)

    def share_out(self, runtime: Runtime, layout: DataLayout, resources: ExitStack) -> ShardedRows:
        names = [name for _, stats, name in self._written or () if stats.rows]
        read = partial(_read_pieces, self._folder, names)
        load = ShardLoader(layout, read, runtime.settings.memory)
        return ShardedRows(runtime.empty_partitions(layout.workers), load)

    def close(self) -> None:
        self._resources.close()


def _map_all(
    runtime: Runtime, works: Sequence[tuple[Partitions, Callable[[Task], Any]]]
) -> list[Any]:
    """Run each work over its partitions. On Spark that is one job, since each takes a while."""
    if not isinstance(runtime, SparkRuntime):
        return [result for one in works for result in runtime.map(*one, READING, restarts=False)]
    with ExitStack() as stack:
        frames = [stack.enter_context(runtime.lazy_map(*one, pa.schema([]))) for one in works]
        reports = runtime.run(READING, reduce(lambda one, other: one.union(other), frames).collect)
    return read_reports(row.report for row in reports)


def _write_pieces(
    split: SplitTask, folder: Path, part: int, task: Task
) -> tuple[int, DatasetStats, str]:
    name = uuid.uuid4().hex
    index = array.array("q")  # each piece's slot, start and length

    def keep(slot: int, piece: Rows) -> None:
        with explained_spill(str(folder)), (folder / f"{name}.pieces").open("ab") as file:
            index.extend((slot, file.tell(), sum(map(file.write, piece.to_bytes()))))

    stats = split.run(task, part, keep)
    with explained_spill(str(folder)):
        (folder / f"{name}.index").write_bytes(index)
    return part, stats, name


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
