"""What a model of a raw table holds. It takes raw columns, and predicts labels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Columns, Encoding, Features, Inputs, Table
from sparktrain.data.in_memory import as_records
from sparktrain.data.schema import Schema
from sparktrain.errors import ConfigurationError
from sparktrain.inference.fitted import FittedNetwork
from sparktrain.inference.predictor import Predictor
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.spark.frames.new_columns import like_label
from sparktrain.tabular import evaluation, importances
from sparktrain.tabular.columns import ClassLabel
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.members import as_predicted
from sparktrain.tabular.records import RecordEncoder
from sparktrain.tabular.unknown import UnknownValues


class FittedTable(FittedNetwork):
    """A fitted network behind a `TableEncoding`."""

    @property
    def table(self) -> TableEncoding:
        assert isinstance(self.columns.encoding, TableEncoding)
        return self.columns.encoding

    @property
    def classes(self) -> Any:
        return None if self.table.classes is None else self.table.classes.to_pylist()

    def with_table(self, table: TableEncoding, **parts: Any) -> FittedTable:
        """The same weights, behind another encoding of the same inputs."""
        columns = replace(self.columns, encoding=table, label=table.label.name)
        return replace(self, parts=self.parts | parts, columns=columns)

    def with_thresholds(self, thresholds: Sequence[float] | None) -> FittedTable:
        """For a classifier. None takes them away."""
        label = self.table.label
        assert isinstance(label, ClassLabel)
        if thresholds == label.thresholds:
            return self
        table = self.table.with_label(label.with_thresholds(thresholds))
        return self.with_table(table, metrics=as_predicted(self.part("metrics"), table.label))

    def outputs(self, x: Any) -> Any:
        x = self.columns.on_clocks(x)
        if (records := as_records(x, self.table.columns)) and len(records) == 1:
            encoder, predictor = self._for_records
            return predictor(encoder.inputs(records[0]))
        return self.predictor(self.table.in_memory(x, self.dtype))

    def predict(self, x: Any) -> Any:
        return self.table.label.predictions(self.outputs(x)).to_numpy(zero_copy_only=False)

    def probabilities(self, x: Any, select: str | None) -> Array:
        if self.table.classes is None:
            raise ConfigurationError("A regressor has no probabilities. Use predict.")
        return super().probabilities(x, select)

    def transform(
        self,
        frame: Frame,
        features: Features | None,
        output: str,
        method: str | None,
        select: str | None,
        on_invalid: str,
    ) -> Any:
        if features is not None or method is not None:
            return super().transform(frame, features, output, method, select, on_invalid)
        table, label = self.table, self.table.label
        scored = self.with_predictions(
            frame, self.predictor, table, output, label.arrow_type, label.predictions, on_invalid
        )
        is_comparable = frame.is_local or label.kind != "string"
        return scored if is_comparable else like_label(scored, output, label.name, label.collation)

    def reader(self, encoding: Encoding, schema: Schema) -> Callable[[Table], Inputs]:
        if not isinstance(encoding, TableEncoding):
            return super().reader(encoding, schema)
        return _Reader(encoding.on(schema), self.dtype)

    def evaluate(self, frame: Frame, columns: Columns) -> dict[str, float]:
        if not isinstance(columns.encoding, TableEncoding):  # the user has named other features
            return super().evaluate(frame, columns)
        return evaluation.evaluate(frame, self.evaluation(columns), self._on(frame, columns))

    def importances(self, frame: Frame, columns: Columns) -> dict[str, float]:
        return importances.importances(frame, self.evaluation(columns), self._on(frame, columns))

    def _on(self, frame: Frame, columns: Columns) -> TableEncoding:
        """Local rows are checked as they are read, since pandas gives an empty column any type."""
        label = columns.label_columns[None]
        return self.table if frame.is_local else self.table.on(frame.schema, label)

    @functools.cached_property
    def _for_records(self) -> tuple[RecordEncoder, Predictor]:
        predictor = self.new_predictor(self.columns)
        predictor.serves = True
        return RecordEncoder(self.table, self.dtype), predictor


@dataclass
class _Reader:
    """A worker warns of one batch's unknown values only, since the counts always differ."""

    encoding: TableEncoding
    dtype: np.dtype
    has_warned: bool = False

    def __call__(self, table: Table) -> Inputs:
        unknown = None if self.has_warned else UnknownValues()
        inputs = self.encoding.inputs(table, self.dtype, unknown)
        self.has_warned = unknown is None or self.encoding.warn_of(unknown)
        return inputs
