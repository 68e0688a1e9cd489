"""Putting a worker's rows in the order of their keys, and dealing them into its blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.shards.plan import Share, ValidationShare
from sparktrain.data.shards.rows import RowBuffer, Rows
from sparktrain.data.shards.shard import RowsChangedError, Shard
from sparktrain.data.shards.spill import Space
from sparktrain.data.shards.stats import BucketTotals, DatasetStats

_INDEX_BYTES = 64  # for each row, in the arrays that sort and deal it
_RUNS_IN_BUDGET = 8  # a run is sorted beside a copy of it, while Spark's batches come in


class ShardBuilder:
    """Takes the pieces of a share's buckets in any order.

    What doesn't fit in memory is sorted in two passes. Keys are uniform, so the first pass can
    split the rows among equal ranges of keys. The second sorts one range at a time.
    """

    def __init__(self, stats: DatasetStats, share: Share | ValidationShare, space: Space) -> None:
        self._format, self._share, self._space = stats.row_format, share, space
        self._buckets = stats.buckets.holding(share.ordinals)
        self._expected = stats.buckets.only(self._buckets)
        self._seen = BucketTotals.zeros(len(stats.buckets))
        self._first_ordinal = int(stats.buckets.rows[: self._buckets.start].sum())
        rows_to_come = int(self._expected.rows.sum())
        self._run_bytes = space.budget // _RUNS_IN_BUDGET

        # A bucket at the edge may have far more copies of a row than the share takes.
        rows = min(rows_to_come, len(share.ordinals) + stats.records)
        self._nbytes = rows * (stats.bytes_per_record + _INDEX_BYTES)
        self._ranges: Shard | None = None
        self._edges = self._key_edges(len(stats.buckets))
        self._room = space.budget // 2
        if not space.holds(self._nbytes):
            self._ranges = Shard(self._format, space)
            self._room = self._run_bytes
        self._capacity = min(
            rows_to_come, self._room // (self._format.record.itemsize + _INDEX_BYTES)
        )
        self._buffer = RowBuffer(self._format, self._capacity)

    def add(self, bucket: int, piece: Rows) -> None:
        self._seen.count(bucket, piece)
        if self._seen.rows[bucket] > self._expected.rows[bucket]:
            raise RowsChangedError
        # Even a shard that was to stay in memory may not, if its rows are longer than the mean.
        if self._buffer.rows + len(piece) > self._capacity or self._buffer.nbytes > self._room:
            self._spill(self._buffer.drain())
        if len(piece) > self._capacity:
            self._spill(piece)
        else:
            self._buffer.add(piece)

    def finish(self, on_progress: Callable[[], None]) -> Shard:
        if self._seen != self._expected:
            raise RowsChangedError
        shard = Shard(self._format, self._space if self._ranges else None)
        first_ordinal = self._first_ordinal
        for run in self._runs():
            first_ordinal = self._deal(run.sorted(), first_ordinal, shard, on_progress)
        return shard

    def _runs(self) -> Iterator[Rows]:
        """Each has greater keys than those before it."""
        if self._ranges is None:
            yield self._buffer.drain()
            return
        self._spill(self._buffer.drain())
        self._buffer = RowBuffer(self._format, 0)
        yield from self._ranges
        self._ranges = None

    def _spill(self, rows: Rows) -> None:
        self._ranges = self._ranges or Shard(self._format, self._space)
        ranges = np.searchsorted(self._edges, rows.column("key"), "right")
        for number, positions in grouped(ranges):
            self._ranges.add(number, rows.view(positions))

    def _deal(self, run: Rows, first: int, shard: Shard, on_progress: Callable[[], None]) -> int:
        """`first` is the ordinal of the run's first row. Returns that of the next run's."""
        if not len(run):
            return first
        ends = first + np.cumsum(run.column("copies"), dtype=np.int64)
        own = self._share.ordinals
        stop, size = min(int(ends[-1]), own.stop), self._run_bytes // _INDEX_BYTES + 1
        for start in range(max(first, own.start), stop, size):
            ordinals = np.arange(start, min(start + size, stop))
            records = np.searchsorted(ends, ordinals, "right")
            for block, positions in grouped(self._share.block_of(ordinals)):
                shard.add(block, run.view(records[positions]))
                on_progress()
        return int(ends[-1])

    def _key_edges(self, buckets: int) -> Array:
        least, most = (2**64 * at // buckets for at in (self._buckets.start, self._buckets.stop))
        count = -(-self._nbytes // max(self._run_bytes, 1))
        return np.array([least + (most - least) * at // count for at in range(1, count)], np.uint64)


def grouped(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each number that occurs, with its positions in rising order."""
    if not len(numbers):
        return
    small = numbers.astype(np.min_scalar_type(numbers.max()))  # numpy sorts these by radix
    order = np.argsort(small, kind="stable")
    edges = np.append(0, np.cumsum(np.bincount(numbers))).tolist()
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        if start < stop:
            yield number, order[start:stop]
