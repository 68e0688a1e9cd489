"""The columns that `predict` adds to a file's own, which go out as they came in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Table, input_rows
from sparktrain.data.in_memory import arrow_columns
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.files.conversion import Conversion, as_struct
from sparktrain.files.on_spark import plain_names
from sparktrain.files.source import Rows, Source
from sparktrain.inference.dataframes import predict_in_task
from sparktrain.inference.predictor import Predictor
from sparktrain.inference.struct_fields import with_struct_fields
from sparktrain.model import Model
from sparktrain.objective.outputs import centered, softmax
from sparktrain.runtime.frame import frame_of, is_spark
from sparktrain.runtime.frame_batches import BATCH_BYTES, slices
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.frames.new_columns import with_column
from sparktrain.tabular.columns.labels import AmountLabel
from sparktrain.tabular.contributions.explainer import Explainer, explain_in_task
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.unknown import UnknownValues

_MOST_PROBABILITIES = 100
_ADDED, _KEPT = "sparktrain added", "sparktrain row"


def with_predictions(
    source: Source, conversion: Conversion, model: Model, *, explains: bool = False
) -> tuple[Rows, int]:
    """Give the rows with their predictions, and how many they are. It warns of unknown values."""
    rows, table = source.rows, model.fitted.table
    if explains and not table:
        raise ConfigurationError("--contributions needs a model of a table, such as `train` makes.")
    explainer = Explainer(model.fitted, table) if explains else None
    scorer = _TableScorer(conversion, model.fitted.predictor, table, explainer) if table else None
    added = scorer.schema.names if scorer else ["prediction"]
    for name in set(map(str.lower, added)).intersection(map(str.lower, source.kinds)):
        raise DataError(f"{source.options.data} already has a column {name!r}. Rename it.")
    if scorer:
        return scorer.add_to_frame(rows) if is_spark(rows) else scorer.add_to_table(rows)
    if not is_spark(rows):
        outputs = model.transform(conversion.of_rows(rows))["prediction"]
        return rows.append_column("prediction", outputs), len(rows)
    from pyspark.sql import functions as F

    converted = conversion.of_rows(rows, F.struct(*map(quoted, rows.columns)).alias(_KEPT))
    return model.transform(converted).select(f"`{_KEPT}`.*", "prediction"), rows.count()


@dataclass(frozen=True)
class _TableScorer:
    """Scores with the model of a table, by the same code on the driver and in a task."""

    conversion: Conversion
    predictor: Predictor
    encoding: TableEncoding
    explainer: Explainer | None

    @cached_property
    def schema(self) -> pa.Schema:
        if not self.explainer:
            return self._predicted
        names = "base_value", *(f"contribution_{name}" for name in self.explainer.names)
        return pa.schema([*self._predicted, *(pa.field(name, pa.float64()) for name in names)])

    @cached_property
    def _predicted(self) -> pa.Schema:
        if isinstance(label := self.encoding.label, AmountLabel):
            return pa.schema(dict.fromkeys(label.column_names, pa.float64()))
        classes = label.classes
        listed = classes.to_pylist()
        if all(isinstance(x, float) and x.is_integer() and abs(x) < 2**53 for x in listed):
            classes = classes.cast(pa.int64())
        shares = (f"probability_{one}" for one in classes[:_MOST_PROBABILITIES].to_pylist())
        return pa.schema({"prediction": classes.type} | dict.fromkeys(shares, pa.float64()))

    def add_to_table(self, rows: pa.Table) -> tuple[pa.Table, int]:
        unknown, names = UnknownValues(), self.conversion.columns
        parts = (with_struct_fields(some, names) for some in slices(rows, 2 * BATCH_BYTES))
        tables = (arrow_columns(some, names) for some in parts)
        structs = (struct for table in tables for struct in self._structs(table, unknown))
        batches = (pa.record_batch(struct.flatten(), schema=self.schema) for struct in structs)
        added = pa.Table.from_batches(batches, self.schema)
        self.encoding.warn_of(unknown)
        whole = pa.table([*rows.columns, *added.columns], [*rows.column_names, *added.column_names])
        return whole, len(rows)

    def add_to_frame(self, frame: Rows) -> tuple[Rows, int]:
        # This takes a pass of its own, since the job that writes can tell the driver nothing.
        parts = frame_of(frame).map(self.conversion.columns, self._find_unknown, "checking values")
        self.encoding.warn_of(UnknownValues.total(unknown for _, unknown in parts))
        fields = list(zip(plain_names(len(self.schema)), self.schema.types, strict=True))
        scored = with_column(
            frame, _ADDED, pa.struct(fields), self.conversion.columns, self._structs
        )
        scored = scored.select(*map(quoted, frame.columns), f"`{_ADDED}`.*")
        return scored.toDF(*frame.columns, *self.schema.names), sum(rows for rows, _ in parts)

    def _find_unknown(self, tables: Iterator[Table], tick: Callable[[], None]) -> tuple[int, Any]:
        unknown, rows = UnknownValues(), 0
        for table in tables:
            self.encoding.parts(self.conversion.of_batch(table), self.predictor.dtype, unknown)
            rows += len(table[self.conversion.columns[0]])
        return rows, unknown

    def _structs(self, table: Table, unknown: UnknownValues | None = None) -> Iterator[pa.Array]:
        inputs = self.encoding.inputs(
            self.conversion.of_batch(table), self.predictor.dtype, unknown
        )
        if not self.explainer:
            yield from (
                as_struct(self._columns(x)) for x in predict_in_task(self.predictor, inputs)
            )
            return
        start = 0
        for _, bases, shares in explain_in_task(self.explainer, inputs):
            rows = input_rows(inputs, slice(start, start := start + len(bases)))
            outputs = np.concatenate(list(predict_in_task(self.predictor, rows)))
            yield as_struct([*self._columns(outputs), *map(pa.array, [bases, *shares.T])])

    def _columns(self, outputs: Array) -> list[pa.Array]:
        if isinstance(label := self.encoding.label, AmountLabel):
            return label.columns(outputs)
        shares = softmax(centered(outputs)).T[:_MOST_PROBABILITIES]
        return [label.predictions(outputs).cast(self.schema[0].type), *map(pa.array, shares)]
