"""Pieces in Spark's cache on the executors' disks, and from there by a shuffle to their workers.

Spark then handles a few large binary values instead of millions of rows. A piece is cut into
fragments, since Spark keeps a hundred of a cache's rows on its heap.
"""

from __future__ import annotations

import array
import functools
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.shards.layout import DataLayout, Piece
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import RowsChangedError
from sparktrain.data.shards.spill import SpillFile
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.errors import ClusterError, ConfigurationError
from sparktrain.runtime.frame_batches import real_rows
from sparktrain.runtime.outbox import open_outbox
from sparktrain.runtime.spark.frames.batches import in_bounded_batches, persist
from sparktrain.runtime.spark.frames.dataframes import partition_keys
from sparktrain.runtime.spark.runtime import SparkRuntime, replan
from sparktrain.runtime.staging.store import READING, ShardedRows, ShardLoader, SplitTask
from sparktrain.runtime.task import Task, read_reports

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_FRAGMENT_BYTES = 256 * 1024
_BATCH_BYTES = 4 * 2**20
# `task` and `start` name a piece of `size` bytes, and `offset` is the fragment's place in it.
_NUMBERS = "slot", "task", "start", "size", "offset"
_FRAGMENTS = pa.schema({**dict.fromkeys(_NUMBERS, pa.int64()), "data": pa.binary()})


class CacheStore:
    """A `Store`. Spark makes again the pieces that were lost with an executor.

    On a server that has no cache, the rows are read once to count them and again to share them out.
    """

    def __init__(self, runtime: SparkRuntime, parts: Sequence[DataFrame], split: SplitTask) -> None:
        self._split, self._parts = split, len(parts)
        self._fragments: DataFrame | None = None
        self._cache, self._is_cached = ExitStack(), False
        self._warned: set[str] = set()
        with ExitStack() as stack:
            frames = []
            for part, frame in enumerate(parts):
                write = functools.partial(write_fragments, split, part)
                frames.append(stack.enter_context(runtime.lazy_map(frame, write, _FRAGMENTS)))
            self._written = functools.reduce(lambda one, other: one.union(other), frames)
            self._tasks = stack.pop_all()

    def fill(self, runtime: SparkRuntime) -> list[DatasetStats]:
        if self._fragments is None:
            written = replan(self._written)
            self._fragments, self._is_cached = persist(runtime, written, 1, self._cache)
        reports = self._fragments.where("report IS NOT NULL").select("report")
        try:
            rows = runtime.run(READING, reports.collect)
            found = read_reports((row.report for row in rows), self._warned)
        except ClusterError:
            self._uncache()  # the cache's plan may remember the stage that failed
            raise
        return self._split.totals(self._parts, found)

    def share_out(
        self, runtime: SparkRuntime, layout: DataLayout, resources: ExitStack
    ) -> ShardedRows:
        """Shuffle the fragments now, and not again in each job that reads them."""
        routed, what = self._route(layout), "sharing out the data"
        if held := runtime.run(what, lambda: runtime.jvm.hold_shuffle(routed)):
            routed, shuffle = held
            resources.callback(runtime.jvm.remove_shuffle, shuffle)
        else:
            # A plan of its own, or a fit on the same rows would share this cache, and drop it.
            routed = routed.where(f"'{uuid.uuid4().hex}' != ''")
            routed, is_cached = persist(runtime, routed, 1, resources)
            if is_cached:
                runtime.run(what, routed.where("slot < 0").collect)
        load = ShardLoader(layout, _read_pieces, runtime.settings.memory, is_copy=self._is_cached)
        return ShardedRows(in_bounded_batches(runtime, routed), load)

    def close(self) -> None:
        with self._tasks:
            self._uncache()

    def _uncache(self) -> None:
        self._fragments = None
        self._cache.close()

    def _route(self, layout: DataLayout) -> DataFrame:
        from pyspark.sql import functions as F

        if (fragments := self._fragments) is None:
            raise RowsChangedError("Another fit on the same rows has lost their staged copy.")
        keys = partition_keys(layout.workers)
        routes = json.dumps([[keys[rank] for rank in ranks] for ranks in layout.readers()])
        key = F.from_json(F.lit(routes), "array<array<int>>")[F.col("slot").cast("int")]
        fragments = fragments.where("report IS NULL").drop("report")
        return fragments.withColumn("key", F.explode(key)).repartition(layout.workers, "key")


def write_fragments(split: SplitTask, part: int, task: Task) -> tuple[int, DatasetStats]:
    """The pieces wait in the task's outbox until it has read all its input."""
    outbox, fragments = open_outbox(), array.array("q")
    number = 2 * task.index + part  # Spark may run the same partition of both parts in one task

    def keep(slot: int, piece: Rows) -> None:
        start, size = outbox.append(piece.to_bytes())
        for offset in range(0, size, _FRAGMENT_BYTES):
            fragments.extend((slot, number, start, size, offset))

    stats = split.run(task, part, keep)
    task.output = _batches(outbox, np.frombuffer(fragments, np.int64).reshape(-1, len(_NUMBERS)))
    return part, stats


def _batches(outbox: SpillFile, fragments: Array) -> Iterator[pa.RecordBatch]:
    *_, starts, _, offsets = fragments.T
    edges = np.append(starts + offsets, outbox.size)
    first = 0
    while first < len(fragments):
        stop = int(np.searchsorted(edges, edges[first] + _BATCH_BYTES, "right")) - 1
        own = (edges[first : stop + 1] - edges[first]).astype(np.int32)
        data = outbox.read(int(edges[first]), int(own[-1]))
        buffers = [None, pa.py_buffer(own), pa.py_buffer(data)]
        values = pa.Array.from_buffers(pa.binary(), stop - first, buffers)
        yield pa.record_batch([*fragments[first:stop].T, values], schema=_FRAGMENTS)
        first = stop


def _read_pieces(
    batches: Iterable[pa.RecordBatch], rank: int, layout: DataLayout
) -> Iterator[Piece]:
    """Put fragments together, in whatever order they come."""
    key = partition_keys(layout.workers)[rank]
    begun: dict[tuple[int, int], tuple[bytearray, int]] = {}
    for batch in real_rows(batches):
        if batch["key"][0].as_py() != key:
            raise ConfigurationError("This Spark does not place rows by their Murmur3 hash.")
        numbers = (batch[name].to_pylist() for name in _NUMBERS)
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
