"""One pass that gives a small result for each part of a table, with or without Spark."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from sparktrain.data.columns import Table
from sparktrain.data.in_memory import arrow_columns
from sparktrain.runtime.link.heartbeats import ticking
from sparktrain.runtime.reports import read_reports, report_of
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.batches import (
    BATCH_BYTES,
    in_bounded_batches,
    real_rows,
    slices,
)
from sparktrain.runtime.spark.frames.dataframes import as_table, plain_frame
from sparktrain.runtime.spark.jobs import supervised
from sparktrain.runtime.spark.passes import collect

# It gets some rows' columns by name, none empty, and what to call when it has advanced.
# Its result is plain JSON.
Summarize: TypeAlias = Callable[[Iterator[Table], Callable[[], None]], Any]


def is_spark(rows: Any) -> bool:
    return type(rows).__module__.startswith("pyspark.sql")


def summaries(rows: Any, names: Sequence[str], summarize: Summarize, description: str) -> list[Any]:
    """For each partition of a DataFrame, or once for a table in memory."""
    if not is_spark(rows):
        whole = pa.record_batch(list(arrow_columns(rows, names).values()), list(names))
        return [summarize((as_table(x, names) for x in slices(whole, BATCH_BYTES)), lambda: None)]
    cluster = Cluster.of(rows)
    selected = in_bounded_batches(cluster, plain_frame(rows, names))
    with supervised(cluster), shipping.task(cluster, _Task(list(names), summarize)) as task:
        found = collect(cluster, description, selected.mapInArrow(task, "report string"))
    return list(read_reports((row.report for row in found), set()))


@dataclass(frozen=True)
class _Task:
    """The task that summarizes a partition."""

    names: list[str]
    summarize: Summarize

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        def work(tick: Callable[[], None]) -> Any:
            tables = (as_table(one, self.names) for one in ticking(real_rows(batches), tick))
            return self.summarize(tables, tick)

        yield pa.record_batch([pa.array([report_of(work, batches)])], ["report"])
