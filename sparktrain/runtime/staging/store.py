"""Where staged pieces wait for their workers. A piece's *slot* is `part * buckets + bucket`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from sparktrain.data.columns import Columns
from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import Shard
from sparktrain.data.shards.splitting import Splitter
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.runtime.base import Partitions
from sparktrain.runtime.frame_batches import as_tables
from sparktrain.runtime.outbox import scratch_space
from sparktrain.runtime.task import Task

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

    def total(self, partitions: Iterable[DatasetStats]) -> DatasetStats:
        stats = DatasetStats.empty(self.buckets)
        for one in partitions:
            stats.include(one, self.columns)
        return stats


@dataclass(frozen=True)
class ShardLoader:
    """Turns a worker's partition of `ShardedRows.frame` into its shards."""

    layout: DataLayout
    read_pieces: Callable[[Iterable[pa.RecordBatch], int, DataLayout], Iterator[Piece]]
    memory: int

    def __call__(
        self, batches: Iterable[pa.RecordBatch], rank: int, on_progress: Callable[[], None]
    ) -> list[Shard]:
        pieces = self.read_pieces(batches, rank, self.layout)
        return self.layout.load(rank, pieces, scratch_space(self.memory, rank), on_progress)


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
