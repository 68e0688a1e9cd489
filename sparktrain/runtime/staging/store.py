"""What staging asks of the place where pieces wait for their workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

import pyarrow as pa

from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import Shard
from sparktrain.runtime.outbox import scratch_space

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

# It is given a partition of `ShardedRows.frame`, that partition's rank, and the layout.
ReadPieces: TypeAlias = Callable[[Iterable[pa.RecordBatch], int, DataLayout], Iterator[Piece]]


class PieceWriter(Protocol):
    """A store's side in one task. A piece's *slot* is `part * buckets + bucket`."""

    def add(self, slot: int, piece: Rows) -> None: ...

    def finish(self, slot: int, report: str) -> Iterator[pa.RecordBatch]:
        """The task's output, which has its report in one row. It is asked for after all input."""


@dataclass(frozen=True)
class ShardLoader:
    """What a worker needs to turn its partition of `ShardedRows.frame` into its shards."""

    layout: DataLayout
    read_pieces: ReadPieces
    memory: int

    def __call__(
        self, batches: Iterable[pa.RecordBatch], rank: int, on_progress: Callable[[], None]
    ) -> list[Shard]:
        pieces = self.read_pieces(batches, rank, self.layout)
        return self.layout.load(rank, pieces, scratch_space(self.memory, rank), on_progress)


@dataclass(frozen=True)
class ShardedRows:
    """A fit's rows, ready for its workers. `frame` has one partition for each."""

    frame: DataFrame
    load: ShardLoader

    @property
    def layout(self) -> DataLayout:
        return self.load.layout


class PieceStore(Protocol):
    """A store's side on the driver. Its jobs are ordinary ones, which Spark can retry."""

    @property
    def schema(self) -> str:
        """Of the tasks' output."""

    @property
    def open_writer(self) -> Callable[[int], PieceWriter]:
        """It travels to each task, which calls it with a number that no other has."""

    def fill(self, written: DataFrame) -> list[Row]:
        """Run those of the tasks whose pieces aren't there. Returns each `slot` and `report`."""

    def share_out(self, layout: DataLayout) -> ShardedRows: ...

    def close(self) -> None: ...
