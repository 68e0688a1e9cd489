"""The columns that `predict` adds to a file's own, which go out as they came in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sparktrain.cli.columns.conversion import Conversion
from sparktrain.data.columns import Table
from sparktrain.data.in_memory import arrow_columns
from sparktrain.files.on_spark import spark_schema
from sparktrain.files.source import Rows
from sparktrain.inference.dataframes import predict_in_task, with_column
from sparktrain.inference.predictor import Predictor
from sparktrain.model import Model
from sparktrain.objective.outputs import centered, softmax
from sparktrain.runtime.spark.frames.batches import BATCH_BYTES, slices
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.frames.summaries import is_spark, summaries
from sparktrain.tabular.columns.base import Parts
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.unknown import UnknownValues

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_MOST_PROBABILITIES = 100
_ADDED, _KEPT = "sparktrain added", "sparktrain row"


@dataclass(frozen=True)
class Predicting:
    """With a model of a table, by the same code on the driver and in a task."""

    conversion: Conversion
    predictor: Predictor
    encoding: TableEncoding

    @cached_property
    def schema(self) -> pa.Schema:
        if (classes := self.encoding.classes) is None:
            return pa.schema({"prediction": pa.float64()})
        if all(
            isinstance(x, float) and x.is_integer() and abs(x) < 2**53 for x in classes.tolist()
        ):
            classes = classes.cast(pa.int64())
        shares = (f"probability_{one}" for one in classes[:_MOST_PROBABILITIES].to_pylist())
        return pa.schema({"prediction": classes.type} | dict.fromkeys(shares, pa.float64()))

    def added_to(self, rows: Rows) -> tuple[Rows, int]:
        """The rows with their predictions, and how many they are. It warns of unknown values."""
        return self._to_frame(rows) if is_spark(rows) else self._to_table(rows)

    def _to_table(self, rows: pa.Table) -> tuple[pa.Table, int]:
        unknown, names = UnknownValues(), self.conversion.columns
        tables = (arrow_columns(some, names) for some in slices(rows, 2 * BATCH_BYTES))
        structs = (struct for table in tables for struct in self._structs(table, unknown))
        batches = (pa.record_batch(struct.flatten(), schema=self.schema) for struct in structs)
        added = pa.Table.from_batches(batches, self.schema)
        self.encoding.warn_of(unknown)
        whole = pa.table([*rows.columns, *added.columns], [*rows.column_names, *added.column_names])
        return whole, len(rows)

    def _to_frame(self, frame: DataFrame) -> tuple[DataFrame, int]:
        # A pass of its own, since the job that writes can tell the driver nothing.
        reports = summaries(frame, self.conversion.columns, self._survey, "checking values")
        self.encoding.warn_of(UnknownValues.total(report["unknown"] for report in reports))
        fields = [(f"c{at}", kind) for at, kind in enumerate(self.schema.types)]
        kind = spark_schema(pa.schema(fields))
        scored = with_column(frame, _ADDED, kind, self.conversion.columns, self._structs)
        scored = scored.select(*map(quoted, frame.columns), f"`{_ADDED}`.*")
        return scored.toDF(*frame.columns, *self.schema.names), sum(x["rows"] for x in reports)

    def _survey(self, tables: Iterator[Table], tick: Callable[[], None]) -> dict[str, Any]:
        unknown, rows = UnknownValues(), 0
        for table in tables:
            self._parts(table, unknown)
            rows += len(table[self.conversion.columns[0]])
        return {"rows": rows, "unknown": asdict(unknown)}

    def _structs(self, table: Table, unknown: UnknownValues | None = None) -> Iterator[pa.Array]:
        inputs = self.encoding.joined(self._parts(table, unknown), self.predictor.dtype)
        for outputs in predict_in_task(self.predictor, inputs):
            columns = [self.encoding.label.predictions(outputs).cast(self.schema[0].type)]
            if self.encoding.classes is not None:
                columns += map(pa.array, softmax(centered(outputs)).T[:_MOST_PROBABILITIES])
            yield pa.StructArray.from_arrays(columns, [f"c{at}" for at in range(len(columns))])

    def _parts(self, table: Table, unknown: UnknownValues | None) -> list[Parts]:
        return self.encoding.parts(self.conversion.of_batch(table), self.predictor.dtype, unknown)


def with_outputs(frame: DataFrame, conversion: Conversion, model: Model) -> DataFrame:
    """For any other model."""
    from pyspark.sql import functions as F

    kept = F.struct(*map(quoted, frame.columns)).alias(_KEPT)
    return model.transform(conversion.of_frame(frame, kept)).select(f"`{_KEPT}`.*", "prediction")
