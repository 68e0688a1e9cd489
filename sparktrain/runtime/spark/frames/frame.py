"""A Spark DataFrame as a `Frame`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sparktrain.data.schema import Field
from sparktrain.data.shards.groups import check_group_column
from sparktrain.data.vocabulary import KnownIds
from sparktrain.runtime.frame_batches import Work, on_tables
from sparktrain.runtime.spark.frames.batches import in_bounded_batches
from sparktrain.runtime.spark.frames.dataframes import (
    column_of,
    plain_frame,
    plain_struct,
    schema_of,
)
from sparktrain.runtime.spark.frames.id_counts import IdCounter
from sparktrain.runtime.spark.runtime import SparkRuntime

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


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

    def grouped(self, column: str) -> SparkFrame:
        check_group_column(field := self.schema[column])
        ids = column_of(field)
        exact = ids.cast("binary") if field.kind == "string" else ids  # whatever the collation
        return SparkFrame(self.data.repartition(exact).sortWithinPartitions(exact))

    def partitions(self, columns: Sequence[str]) -> DataFrame:
        return in_bounded_batches(self.runtime, plain_frame(self.data, columns))

    def map(self, columns: Sequence[str], work: Work, description: str) -> list[Any]:
        task = partial(on_tables, work, list(columns))
        return self.runtime.map(self.partitions(columns), task, description)

    def count_ids(
        self, fields: Sequence[Field], known: Sequence[KnownIds]
    ) -> Sequence[Iterable[pa.RecordBatch]]:
        return IdCounter(self.runtime, fields, known).count(self.data)
