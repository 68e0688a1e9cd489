"""Pieces in Spark's cache on the executors' disks, and from there by a shuffle to their workers.

Spark then handles a few large binary values instead of millions of rows. A piece is cut into
fragments, since Spark keeps a hundred of a cache's rows on its heap.
"""

from __future__ import annotations

import array
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import RowsChangedError
from sparktrain.errors import ClusterError, ConfigurationError
from sparktrain.runtime.outbox import open_outbox
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.batches import in_bounded_batches, persist, real_rows
from sparktrain.runtime.spark.frames.dataframes import partition_keys
from sparktrain.runtime.spark.passes import replanned, run_job
from sparktrain.runtime.staging.store import ShardedRows, ShardLoader

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

_FRAGMENT_BYTES = 256 * 1024
_BATCH_BYTES = 4 * 2**20
# `task` and `start` name a piece of `size` bytes, and `offset` is the fragment's place in it.
_NAMES = ["slot", "task", "start", "size", "offset", "data", "report"]


class _FragmentWriter:
    """A `PieceWriter`. The pieces wait in the task's outbox."""

    def __init__(self, task: int) -> None:
        self._task = task
        self._outbox = open_outbox()
        self._fragments = array.array("q")  # each one's slot, start, size and offset
        self._end = 0  # of the last piece that was written whole

    def add(self, slot: int, piece: Rows) -> None:
        start, size = self._outbox.append(piece.to_bytes())
        for offset in range(0, size, _FRAGMENT_BYTES):
            self._fragments.extend((slot, start, size, offset))
        self._end = start + size

    def finish(self, slot: int, report: str) -> Iterator[pa.RecordBatch]:
        slots, starts, sizes, offsets = np.frombuffer(self._fragments, np.int64).reshape(-1, 4).T
        edges = np.append(starts + offsets, self._end)
        first = 0
        while first < len(slots):
            stop = int(np.searchsorted(edges, edges[first] + _BATCH_BYTES, "right")) - 1
            own = (edges[first : stop + 1] - edges[first]).astype(np.int32)
            data = self._outbox.read(int(edges[first]), int(own[-1]))
            buffers = [None, pa.py_buffer(own), pa.py_buffer(data)]
            columns = [
                slots[first:stop].astype(np.int32),
                np.full(stop - first, self._task, np.int64),
                *(numbers[first:stop] for numbers in (starts, sizes, offsets)),
                pa.Array.from_buffers(pa.binary(), stop - first, buffers),
                pa.nulls(stop - first, pa.string()),
            ]
            yield pa.record_batch(columns, _NAMES)
            first = stop
        no_fragment = [pa.nulls(1, kind) for kind in (*[pa.int64()] * 4, pa.binary())]
        yield pa.record_batch([pa.array([slot], pa.int32()), *no_fragment, [report]], _NAMES)


class CacheStore:
    """A `PieceStore`. Spark makes again the pieces that were lost with an executor."""

    schema = "slot int, task long, start long, size long, offset long, data binary, report string"
    open_writer = _FragmentWriter

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._shuffle_resources = ExitStack()
        self._fragments: DataFrame | None = None
        self._sharded: ShardedRows | None = None

    def fill(self, written: DataFrame) -> list[Row]:
        if self._fragments is None:
            self._fragments = persist(self._cluster, replanned(written), batch_rows=1)
        reports = self._fragments.where("report IS NOT NULL").select("slot", "report")
        try:
            return run_job(self._cluster, "reading the data", reports.collect)
        except ClusterError:
            self.close()  # the cache's plan may remember the stage that failed
            raise

    def share_out(self, layout: DataLayout) -> ShardedRows:
        if self._sharded is None or self._sharded.layout != layout:
            self._sharded = None
            self._shuffle_resources.close()
            frame = in_bounded_batches(self._cluster, self._kept(self._routed(layout)))
            load = ShardLoader(layout, _read_pieces, self._cluster.settings.memory)
            self._sharded = ShardedRows(frame, load)
        return self._sharded

    def close(self) -> None:
        fragments, self._fragments = self._fragments, None
        self._sharded = None
        try:
            self._shuffle_resources.close()
        finally:
            if fragments is not None:
                fragments.unpersist()

    def _routed(self, layout: DataLayout) -> DataFrame:
        from pyspark.sql import functions as F

        if self._fragments is None:
            raise RowsChangedError("The rows have not been staged.")
        keys = partition_keys(layout.workers)
        routes = json.dumps([[keys[rank] for rank in ranks] for ranks in layout.readers()])
        key = F.explode(F.from_json(F.lit(routes), "array<array<int>>")[F.col("slot")])
        fragments = self._fragments.where("report IS NULL").drop("report")
        return fragments.withColumn("key", key).repartition(layout.workers, "key")

    def _kept(self, routed: DataFrame) -> DataFrame:
        """Shuffled now, and not again by each job that reads it."""
        cluster, resources, what = self._cluster, self._shuffle_resources, "sharing out the data"
        if held := run_job(cluster, what, lambda: cluster.jvm.hold_shuffle(routed)):
            frame, shuffle = held
            resources.callback(cluster.jvm.remove_shuffle, shuffle)
            return frame
        resources.callback(persist(cluster, routed, batch_rows=1).unpersist)
        run_job(cluster, what, routed.where("slot < 0").collect)
        return routed


def _read_pieces(
    batches: Iterable[pa.RecordBatch], rank: int, layout: DataLayout
) -> Iterator[Piece]:
    """Puts fragments together, in whatever order they come."""
    key = partition_keys(layout.workers)[rank]
    begun: dict[tuple[int, int], tuple[bytearray, int]] = {}
    for batch in real_rows(batches):
        if batch["key"][0].as_py() != key:
            raise ConfigurationError("This Spark does not place rows by their Murmur3 hash.")
        numbers = (batch[name].to_pylist() for name in _NAMES[:5])
        for slot, task, start, size, offset, value in zip(*numbers, batch["data"], strict=True):
            data = memoryview(value.as_buffer()).cast("B")
            if len(data) < size:
                whole, missing = begun.pop((task, start), None) or (bytearray(size), size)
                whole[offset : offset + len(data)] = data
                if missing > len(data):
                    begun[task, start] = whole, missing - len(data)
                    continue
                data = memoryview(whole)
            yield Piece(slot, data)
    if begun:
        raise RowsChangedError
