"""The passes over a raw table that fit its `TableEncoding`: one counts, and one samples."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from sparktrain.runtime.failures import failure_report, read_report
from sparktrain.runtime.link.heartbeats import beating, ticking
from sparktrain.runtime.outbox import after_input
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.batches import in_bounded_batches, real_rows
from sparktrain.runtime.spark.frames.dataframes import plain_columns, plain_frame
from sparktrain.runtime.spark.passes import collect
from sparktrain.tabular.columns.base import ColumnTotals, Count, Summary
from sparktrain.tabular.roles import KeyedRows
from sparktrain.tabular.summaries import Summarizer

_SAMPLE_ROWS, _SAMPLE_VALUES = 50_000, 4_000_000
_SCHEMA = "at int, key string, spelling string, rows long"
_REPORT = -1  # in place of a column's number


def summarize(cluster: Cluster, rows: KeyedRows, summarizer: Summarizer) -> list[Summary]:
    names = [column.name for column in summarizer.columns]
    frame = plain_frame(rows.frame, names)
    if _is_small(rows, len(names)):
        found = _in_one_task(cluster, frame.coalesce(1), summarizer.of_whole)
    else:
        totals, counts = _counted(cluster, frame, summarizer)
        share = min(_SAMPLE_ROWS, _SAMPLE_VALUES / summarizer.sample_width(totals)) / rows.count
        needed = summarizer.sampled_characters(totals)
        sampled = map(_as_sampled, needed, plain_columns(rows.frame, names), frame.columns)
        sample = rows.frame.where(rows.draw(0) < share).select(*sampled).repartition(1)
        found = _in_one_task(cluster, sample, partial(summarizer.finish, totals, counts))
    return [Summary.from_json(one, summarizer.rules) for one in found]


def _is_small(rows: KeyedRows, columns: int) -> bool:
    """Whether the sample would be the whole table."""
    values = rows.count * columns + rows.varying_bytes / 4
    return rows.count <= _SAMPLE_ROWS and values <= _SAMPLE_VALUES


def _as_sampled(characters: int | None, column: Column, name: str) -> Column:
    if characters is None:
        return column
    return (F.substring(column, 1, characters) if characters else F.lit(0)).alias(name)


def _counted(
    cluster: Cluster, frame: DataFrame, summarizer: Summarizer
) -> tuple[list[ColumnTotals], list[Count]]:
    found = _run(cluster, frame, partial(_count, summarizer), partial(_most_frequent, summarizer))
    # Equal reports have been merged, and counted as rows are.
    ranges = (json.loads(row.key) for row in found if row.at == _REPORT for _ in range(row.rows))
    counts = [Count(*map(row.__getitem__, Count._fields)) for row in found if row.at != _REPORT]
    return reduce(summarizer.merged, ([ColumnTotals(*x) for x in one] for one in ranges)), counts


def _count(summarizer: Summarizer, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    ranges: list[ColumnTotals] = []
    for batch in batches:
        seen = summarizer.totals(batch.columns)
        ranges = summarizer.merged(ranges, seen) if ranges else seen
        yield from (_rows(*counts) for counts in summarizer.counts(batch.columns))
    if ranges:
        yield _report(json.dumps(ranges))


def _most_frequent(summarizer: Summarizer, counts: DataFrame) -> DataFrame:
    is_report = F.col("at") == _REPORT
    is_label = F.col("at") == len(summarizer.columns) - 1
    limits = zip(summarizer.limits(label=True), summarizer.limits(label=False), strict=True)
    least, most = (F.when(is_label, of_label).otherwise(other) for of_label, other in limits)
    spelled = counts.groupBy("at", "key", "spelling").agg(F.sum("rows").alias("rows"))
    usual = F.max(F.struct("rows", "spelling"))["spelling"].alias("spelling")
    totals = spelled.groupBy("at", "key").agg(usual, F.sum("rows").alias("rows"))
    place = F.row_number().over(Window.partitionBy("at").orderBy(F.desc("rows"), "key"))
    # A rare value is never learned, and may be a long text that the driver has no room for.
    totals = totals.where((F.col("rows") >= least) | is_report)
    return totals.withColumn("place", place).where((F.col("place") <= most) | is_report)


def _in_one_task(
    cluster: Cluster, frame: DataFrame, summarize: Callable[[list[pa.Array]], list[Summary]]
) -> list[Any]:
    (report,) = _run(cluster, frame, partial(_of_all_batches, summarize))
    return list(json.loads(report.key))


def _of_all_batches(
    summarize: Callable[[list[pa.Array]], list[Summary]], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    table = pa.Table.from_batches(list(batches))
    found = summarize([column.combine_chunks() for column in table.columns])
    yield _report(json.dumps([one.to_json() for one in found]))


def _run(
    cluster: Cluster,
    frame: DataFrame,
    work: Callable[..., Any],
    then: Callable[[DataFrame], DataFrame] = lambda results: results,
) -> list[Any]:
    with shipping.task(cluster, _Reporting(work)) as task:
        results = then(in_bounded_batches(cluster, frame).mapInArrow(task, _SCHEMA))
        found = collect(cluster, "fitting the columns' encoding", results)
    for row in found:
        if row.at == _REPORT:
            read_report(row.key)
    return found


@dataclass(frozen=True)
class _Reporting:
    """Wraps a task so that its error reaches the driver as a `Failure`."""

    work: Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            with beating() as tick:
                yield from after_input(self.work(ticking(real_rows(batches), tick)))
        except Exception as error:
            yield _report(failure_report(error))


def _rows(at: int, keys: pa.Array, spellings: pa.Array, rows: pa.Array) -> pa.RecordBatch:
    numbers = pa.array(np.full(len(keys), at, np.int32))
    return pa.record_batch([numbers, keys, spellings, rows], ["at", "key", "spelling", "rows"])


def _report(text: str) -> pa.RecordBatch:
    return _rows(_REPORT, pa.array([text]), pa.array([""]), pa.array([1]))
