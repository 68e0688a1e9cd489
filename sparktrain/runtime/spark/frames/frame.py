"""A Spark DataFrame as a `Frame`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sparktrain.data.collation import Collation
from sparktrain.data.ragged import with_large_offsets
from sparktrain.data.schema import Field
from sparktrain.data.vocabulary import KnownIds, require_few_ids
from sparktrain.runtime.frame_batches import Work, on_tables, slices
from sparktrain.runtime.outbox import hold_back
from sparktrain.runtime.spark.frames.batches import in_bounded_batches, persist
from sparktrain.runtime.spark.frames.dataframes import (
    blob_array,
    plain_frame,
    plain_struct,
    quoted,
    schema_of,
)
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task, read_reports

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

_BLOBS = pa.schema({"ids": pa.int64(), "data": pa.binary()})
_BLOB_BYTES, _FETCHED_BYTES = 256 * 1024, 8 * 2**20


class SparkFrame:
    """A `Frame` whose rows Spark computes."""

    is_local = False

    def __init__(self, data: DataFrame) -> None:
        self.data, self.schema = data, schema_of(data)
        self.runtime = SparkRuntime(data.sparkSession)

    @property
    def time_zone(self) -> str:
        return self.data.sparkSession.conf.get("spark.sql.session.timeZone") or "UTC"

    def count(self) -> int:
        return self.data.count()

    def sample(self, columns: Sequence[str], rows: int) -> SparkFrame:
        from pyspark.sql import functions as F

        shuffled = self.data.orderBy(F.xxhash64(plain_struct(self.data, columns)))
        return SparkFrame(shuffled.limit(rows).coalesce(1))

    def partitions(self, columns: Sequence[str]) -> DataFrame:
        return in_bounded_batches(self.runtime, plain_frame(self.data, columns))

    def map(self, columns: Sequence[str], work: Work, description: str) -> list[Any]:
        task = partial(on_tables, work, list(columns))
        return self.runtime.map(self.partitions(columns), task, description)

    def count_ids(self, field: Field, known: KnownIds) -> list[pa.RecordBatch]:
        """They come as large values, a small partition at a time, so that the heap holds little."""
        runtime, what = self.runtime, f"counting the ids of {field.name!r}"
        counts = _id_counts(self.data, field, known)

        def attempt() -> list[Row]:
            with runtime.lazy_map(counts, _pack_counts, _BLOBS) as mapped, ExitStack() as cache:
                blobs = persist(runtime, mapped, 1, cache).frame
                return runtime.run(what, lambda: _fetch(blobs, field.name))

        with runtime.supervised():
            rows = runtime.retry(what, attempt)
        read_reports(row.report for row in rows if row.report)
        return [pa.ipc.open_stream(pa.py_buffer(x.data)).read_next_batch() for x in rows if x.data]


def _id_counts(frame: DataFrame, field: Field, known: KnownIds) -> DataFrame:
    from pyspark.sql import functions as F

    ids = F.explode(F.col(quoted(field.name))) if field.depth else F.col(quoted(field.name))
    found, ids, rows = frame.select(ids.alias("id")).dropna(), F.col("id"), F.count("*")
    if (field.collation.is_binary and known.collation.is_binary) or field.element_kind != "string":
        counts = found.groupBy(ids).agg(rows)
    else:
        key = ids.cast("binary").cast("string")
        key = F.rtrim(key) if known.collation.padded else key
        if (name := known.collation.name) != Collation().name:
            key = F.collate(key, name)
        first = F.min(ids.cast("binary")).cast("string")
        counts = found.groupBy(key.alias("key")).agg(first, rows).drop("key")
    return counts.toDF("id", "rows").where(F.col("rows") >= known.min_count)


def _pack_counts(task: Task) -> None:
    def blobs() -> Iterator[pa.RecordBatch]:
        for part in (part for batch in task.batches for part in slices(batch, _BLOB_BYTES)):
            ids, rows = part.columns
            batch = pa.record_batch([ids.cast(with_large_offsets(ids.type)), rows], ["id", "rows"])
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch([[len(ids)], blob_array([sink.getvalue()])], schema=_BLOBS)

    task.output = hold_back(blobs())


def _fetch(blobs: DataFrame, column: str) -> list[Row]:
    ids, nbytes = blobs.selectExpr("sum(ids)", "sum(length(data))").collect()[0]
    require_few_ids(ids or 0, column)
    if (nbytes or 0) <= _FETCHED_BYTES:
        return blobs.collect()
    return list(blobs.repartition(nbytes // _FETCHED_BYTES + 1).toLocalIterator())
