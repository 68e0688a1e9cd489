"""A Spark DataFrame as a `Frame`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sparktrain.runtime.frame_batches import Work
from sparktrain.runtime.link.heartbeats import ticking
from sparktrain.runtime.reports import read_reports, report_of
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frames.batches import in_bounded_batches, real_rows
from sparktrain.runtime.spark.frames.dataframes import as_table, plain_frame, schema_of
from sparktrain.runtime.spark.jobs import supervised
from sparktrain.runtime.spark.passes import collect

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class SparkFrame:
    """A `Frame` whose rows Spark computes."""

    is_local = False

    def __init__(self, data: DataFrame) -> None:
        self.data, self.runtime, self.schema = data, Cluster(data.sparkSession), schema_of(data)

    @property
    def time_zone(self) -> str:
        return self.data.sparkSession.conf.get("spark.sql.session.timeZone") or "UTC"

    def count(self) -> int:
        return self.data.count()

    def map(self, columns: Sequence[str], work: Work, description: str) -> list[Any]:
        cluster = self.runtime
        selected = in_bounded_batches(cluster, plain_frame(self.data, columns))
        with supervised(cluster), shipping.task(cluster, _Task(list(columns), work)) as task:
            found = collect(cluster, description, selected.mapInArrow(task, "report string"))
        return list(read_reports((row.report for row in found), set()))


@dataclass(frozen=True)
class _Task:
    """Gives a partition's batches to `work`, as columns by name."""

    names: list[str]
    work: Work

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        def work(tick: Callable[[], None]) -> Any:
            tables = (as_table(one, self.names) for one in ticking(real_rows(batches), tick))
            return self.work(tables, tick)

        yield pa.record_batch([pa.array([report_of(work, batches)])], ["report"])
