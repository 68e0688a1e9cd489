"""Counting the ids of many columns in one pass, and sorting them where they are many.

Counts reach the driver as *blobs*: Arrow batches, each as one value, so that its heap holds little.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.schema import Field
from sparktrain.data.shards.spill import Space, SpillFile
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import ClusterError
from sparktrain.runtime.frame_batches import real_rows, slices
from sparktrain.runtime.id_files import SpilledBatches, from_blob, to_blob
from sparktrain.runtime.outbox import hold_back
from sparktrain.runtime.spark.frames.batches import Persisted, in_bounded_batches, persist
from sparktrain.runtime.spark.frames.dataframes import blob_array, column_of
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task, read_reports

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame, Row

_BLOBS = pa.schema({"task": pa.int32(), "column": pa.int32(), "data": pa.binary()})
# An id is an integer or a text. Only under a collation does it have a key other than itself.
_IDS = pa.schema(
    {
        "column": pa.int32(),
        "integer": pa.int64(),
        "text": pa.string(),
        "key": pa.string(),
        "rows": pa.int64(),
    }
)
_BLOB_BYTES = 256 * 1024
_FETCHED_BYTES = 32 * 2**20  # the most that the driver asks for at once
_RANGES_PER_FETCH = 2  # since Spark's ranges are only roughly even


class IdCounter:
    """As `Frame.count_ids`."""

    def __init__(
        self, runtime: SparkRuntime, fields: Sequence[Field], known: Sequence[KnownIds]
    ) -> None:
        self._runtime, self._fields, self._known = runtime, fields, known
        self._what = f"counting the ids of {', '.join(repr(x.name) for x in fields)}"
        self._most_bytes = min(_FETCHED_BYTES, runtime.result_limit()[0] // 2)

    def count(self, frame: DataFrame) -> Sequence[Iterable[pa.RecordBatch]]:
        if all(field.element_kind == "null" for field in self._fields):
            return [[] for _ in self._fields]
        counts, slots = _count_spellings(frame, self._fields, self._known)
        work = partial(_pack_new_ids, self._known, [x.name for x in self._fields], slots)
        with self._runtime.supervised():
            return self._runtime.retry(self._what, lambda: self._attempt(counts, work))

    def _attempt(self, counts: DataFrame, work: Any) -> Sequence[Iterable[pa.RecordBatch]]:
        runtime = self._runtime
        with contextlib.ExitStack() as stack:
            blobs, sizes = self._cache(counts, work, stack)
            if sum(sizes) <= self._most_bytes:
                return self._sort_here(runtime.run(self._what, blobs.frame.collect))
            rules = [known.without_ids() for known in self._known]
            ranges = sum(sizes) * _RANGES_PER_FETCH // self._most_bytes + 1
            packed, unpack = in_bounded_batches(runtime, blobs.frame), partial(_unpack, rules)
            ids = stack.enter_context(runtime.lazy_map(packed, unpack, _IDS))
            ids = ids.repartitionByRange(ranges, *_sort_order())
            blobs, sizes = self._cache(ids, partial(_pack_range, rules), stack)
            with runtime.scratch_folder() as folder:
                file = SpillFile(Space(0, str(folder), runtime.platform.encrypts_disks))
                return runtime.run(self._what, lambda: self._spill(blobs, sizes, file))

    def _cache(
        self, frame: DataFrame, work: Any, stack: contextlib.ExitStack
    ) -> tuple[Persisted, list[int]]:
        """Keep the blobs of `work` on the executors' disks, and find each task's bytes."""
        mapped = stack.enter_context(self._runtime.lazy_map(frame, work, _BLOBS))
        blobs = persist(self._runtime, mapped, 1, stack)
        reports = blobs.frame.select("report").dropna()
        return blobs, read_reports(x.report for x in self._runtime.run(self._what, reports.collect))

    def _sort_here(self, rows: Iterable[Row]) -> list[list[pa.RecordBatch]]:
        found: list[list[pa.RecordBatch]] = [[] for _ in self._known]
        for row in _with_data(rows):
            found[row["column"]].append(from_blob(row["data"]))
        return [known.sort_counts(x) for known, x in zip(self._known, found, strict=True)]

    def _stream(self, blobs: Persisted, sizes: Sequence[int]) -> Iterator[Row]:
        """The rows in order, a few ranges at a time.

        `toLocalIterator` can leave all of its results on the driver's heap. Without a cache there
        is no other way, since each query would cut the ranges anew.
        """
        if not blobs.is_cached:
            yield from blobs.frame.toLocalIterator()
            return
        ranges = max(self._most_bytes // max(*sizes, 1), _RANGES_PER_FETCH)
        for first in range(0, len(sizes), ranges):
            tasks = list(range(len(sizes))[first : first + ranges])
            if self._runtime.is_connect:
                yield from blobs.frame.where(blobs.frame["task"].isin(tasks)).collect()
            else:  # this reads only those partitions
                yield from self._runtime.spark.sparkContext.runJob(blobs.frame.rdd, iter, tasks)

    def _spill(
        self, blobs: Persisted, sizes: Sequence[int], file: SpillFile
    ) -> list[SpilledBatches]:
        found, fetched = [SpilledBatches(file) for _ in self._known], 0
        for row in _with_data(self._stream(blobs, sizes)):
            found[row["column"]].append(row["data"])
            fetched += len(row["data"])
        if blobs.is_cached and fetched != sum(sizes):
            raise ClusterError(
                f"Spark lost a part of its cache: {fetched:,} bytes of sorted ids came in the "
                f"place of {sum(sizes):,}."
            )
        return found


def _count_spellings(
    frame: DataFrame, fields: Sequence[Field], known: Sequence[KnownIds]
) -> tuple[DataFrame, dict[int, str]]:
    """Rows of a column's number, one of its ids as it is spelled, and how often that occurs.

    Each type of id has a *slot*: a column that is null in other rows. Returns each column's too.
    """
    from pyspark.sql import functions as F

    types = {at: _id_type(x) for at, x in enumerate(fields) if x.element_kind != "null"}
    slots = {kind: f"id{at}" for at, kind in enumerate(dict.fromkeys(types.values()))}

    def entry(at: int, value: Column) -> Column:
        value = value if fields[at].collation.is_binary else value.cast("binary")
        own = ((value if x == types[at] else F.lit(None)).cast(x).alias(slots[x]) for x in slots)
        return F.struct(F.lit(at).alias("column"), *own)

    def elements(at: int) -> Column:
        return F.transform(column_of(fields[at]), lambda value: entry(at, value))

    singles = [entry(at, column_of(fields[at])) for at in types if not fields[at].depth]
    lists = [elements(at) for at in types if fields[at].depth]
    lists += [F.array(*singles)] if singles else []
    entries = lists[0] if len(lists) == 1 else F.flatten(F.array_compact(F.array(*lists)))
    found = frame.select(F.inline(entries)).dropna(how="all", subset=list(slots.values()))
    counts = found.groupBy("column", *slots.values()).agg(F.count("*").alias("rows"))
    least = F.array(*(F.lit(one.least_spelling_count) for one in known))[F.col("column")]
    return counts.where(F.col("rows") >= least), {at: slots[kind] for at, kind in types.items()}


def _id_type(field: Field) -> str:
    if field.element_kind in ("string", "integer"):
        return "string" if field.element_kind == "string" else "bigint"
    return field.type_name.removeprefix("array<").removesuffix(">")


def _sort_order() -> list[Column]:
    from pyspark.sql import functions as F

    return [F.col("column"), F.col("integer"), F.coalesce("key", "text")]


def _pack_new_ids(
    known: Sequence[KnownIds], names: Sequence[str], slots: dict[int, str], task: Task
) -> int:
    counts = (
        (at, known[at].unseen(part[slots[at]], part["rows"], names[at]))
        for batch in task.batches
        for at, part in _by_column(batch)
    )
    return _output_blobs(task, counts)


def _unpack(rules: Sequence[KnownIds], task: Task) -> None:
    def rows_of(at: int, counts: pa.RecordBatch) -> pa.RecordBatch:
        ids, known = counts["id"], rules[at]
        given = {"column": pa.repeat(at, len(ids)), "rows": counts["rows"]}
        given["integer" if known.are_integers else "text"] = ids
        if not known.collation.is_binary:
            given["key"] = known.keys(ids)
        columns = (given.get(x.name, pa.nulls(len(ids))).cast(x.type) for x in _IDS)
        return pa.record_batch(list(columns), schema=_IDS)

    blobs = _with_data(row for batch in real_rows(task.batches) for row in batch.to_pylist())
    task.output = hold_back(rows_of(x["column"], from_blob(x["data"])) for x in blobs)


def _pack_range(rules: Sequence[KnownIds], task: Task) -> int:
    found: list[list[pa.RecordBatch]] = [[] for _ in rules]
    for batch in task.batches:
        read_reports(batch["report"].drop_null().to_pylist())  # of the tasks that unpacked them
        for at, part in _by_column(batch):
            ids = part["integer" if rules[at].are_integers else "text"]
            ids = ids.cast(rules[at].table.id_type)
            found[at].append(pa.record_batch([ids, part["rows"]], ["id", "rows"]))
    in_order = ((at, x) for at, known in enumerate(rules) for x in known.sort_counts(found[at]))
    return _output_blobs(task, in_order)


def _by_column(batch: pa.RecordBatch) -> Iterator[tuple[int, pa.RecordBatch]]:
    for at in batch["column"].unique().drop_null().to_pylist():
        yield at, batch.filter(pc.equal(batch["column"], at))


def _output_blobs(task: Task, counts: Iterable[tuple[int, pa.RecordBatch]]) -> int:
    """Return their bytes."""
    sizes = []

    def blobs() -> Iterator[pa.RecordBatch]:
        for at, batch in counts:
            for blob in map(to_blob, slices(batch, _BLOB_BYTES)):
                sizes.append(len(blob))
                yield pa.record_batch([[task.index], [at], blob_array([blob])], schema=_BLOBS)

    task.output = hold_back(blobs())
    return sum(sizes)


def _with_data(rows: Iterable[Any]) -> Iterator[Any]:
    """A task that Spark ran again may have failed this time, and must not leave a silent gap."""
    for row in rows:
        if row["report"]:
            read_reports([row["report"]])
        else:
            yield row
