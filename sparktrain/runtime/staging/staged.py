"""Reading the user's DataFrames once: tasks check and hash the rows, and split them into pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from sparktrain.data.columns import Columns
from sparktrain.data.shards.layout import DataLayout
from sparktrain.data.shards.splitting import Splitter, bucket_count
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.runtime.link.heartbeats import ticking
from sparktrain.runtime.reports import read_reports, report_of
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.batches import in_bounded_batches, real_rows, slices
from sparktrain.runtime.spark.frames.dataframes import as_table, plain_frame
from sparktrain.runtime.staging.in_cache import CacheStore
from sparktrain.runtime.staging.in_files import FileStore
from sparktrain.runtime.staging.store import PieceStore, PieceWriter, ShardedRows

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_PARTS = ("training", "validation")
_TABLE_BYTES = 4 * 2**20  # small integers take eight times their room while they are hashed


@dataclass(frozen=True)
class Source:
    """The data of a fit, as the user gave it."""

    train: DataFrame
    validation: DataFrame | None
    columns: Columns

    @property
    def frames(self) -> list[DataFrame]:
        return [self.train] if self.validation is None else [self.train, self.validation]

    def selected(self) -> list[DataFrame]:
        return [plain_frame(frame, self.columns.names) for frame in self.frames]


class Staged:
    """A fit's copy of its rows, which any number of workers can share out."""

    def __init__(
        self, cluster: Cluster, source: Source, most_workers: int, seed: int, dtype: np.dtype
    ) -> None:
        self._columns = source.columns
        self._parts, self._buckets = len(source.frames), bucket_count(most_workers)
        self._warned: set[str] = set()
        with ExitStack() as stack:
            store: PieceStore = FileStore(cluster) if cluster.shares_disk else CacheStore(cluster)
            stack.callback(store.close)
            frames = []
            for part, frame in enumerate(source.selected()):
                split = SplitTask(
                    part, source.columns, self._buckets, seed, dtype, store.open_writer
                )
                task = stack.enter_context(shipping.task(cluster, split))
                frames.append(in_bounded_batches(cluster, frame).mapInArrow(task, store.schema))
            self._written = functools.reduce(lambda one, other: one.union(other), frames)
            self._store, self._resources = store, stack.pop_all()

    def materialize(self) -> list[DatasetStats]:
        """Read whatever isn't staged yet, or was lost. Returns the statistics of each part."""
        rows = self._store.fill(self._written)
        stats = [DatasetStats.empty(self._buckets) for _ in range(self._parts)]
        reports = read_reports((row.report for row in rows), self._warned)
        for row, report in zip(rows, reports, strict=True):
            if report:
                part = row.slot // self._buckets
                stats[part].include(DatasetStats.from_json(report), self._columns)
        for what, one in zip(_PARTS, stats, strict=False):
            one.require_rows(what, self._columns)
        stats[-1].adopt_format(stats[0].format, self._columns)  # raises if their shapes differ
        return stats

    def share_out(self, layout: DataLayout) -> ShardedRows:
        return self._store.share_out(layout)

    def close(self) -> None:
        self._resources.close()


@dataclass(frozen=True)
class SplitTask:
    """Turns a partition of the user's rows into pieces, and a report."""

    part: int
    columns: Columns
    buckets: int
    seed: int
    dtype: np.dtype
    open_writer: Callable[[int], PieceWriter]

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        from pyspark import TaskContext

        partition = TaskContext.get().partitionId()  # type: ignore[union-attr]
        # Spark may run the same partition of both parts in one task.
        writer = self.open_writer(partition * len(_PARTS) + self.part)
        first_slot = self.part * self.buckets

        def split(tick: Callable[[], None]) -> object:
            splitter = Splitter(self.columns, self.seed, self.dtype, self.buckets)
            parts = (part for batch in real_rows(batches) for part in slices(batch, _TABLE_BYTES))
            tables = (as_table(part, self.columns.names) for part in ticking(parts, tick))
            for bucket, piece in splitter.pieces(tables):
                writer.add(first_slot + bucket, piece)
            return splitter.stats.to_json() if splitter.stats.format else None

        yield from writer.finish(first_slot, report_of(split, batches))
