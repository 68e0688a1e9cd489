"""What a model of a raw table holds. It takes raw columns, and warns of unknown values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Columns, Encoding, Features, Inputs, Table
from sparktrain.data.in_memory import as_records, by_columns
from sparktrain.data.schema import Schema
from sparktrain.errors import ConfigurationError
from sparktrain.inference.fitted import FittedNetwork, schema_to_check
from sparktrain.inference.predictor import Predictor
from sparktrain.pytorch.module import torch_modules
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.spark.frames.new_columns import like_label
from sparktrain.tabular import evaluation, importances
from sparktrain.tabular.columns import ClassLabel
from sparktrain.tabular.encoder import split_tables
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.members import as_predicted
from sparktrain.tabular.records import RecordEncoder
from sparktrain.tabular.unknown import UnknownValues


class FittedTable(FittedNetwork):
    """A fitted network that reads raw tables: a `Trainer`'s encoders, or an estimator's `table`.

    Only the latter has fitted its label too, and so predicts labels in the place of outputs.
    """

    @property
    def table(self) -> Any:
        encoding = self.columns.encoding
        return encoding if isinstance(encoding, TableEncoding) else None

    @property
    def classes(self) -> Any:
        if not self.table:
            return super().classes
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

    def reading(self, features: Features | None, label: Any = None) -> Columns:
        features, given = split_tables(features)
        own = self.columns.encoding.tables
        if not all(name in own and one.encodes_like(own[name]) for name, one in given.items()):
            raise ConfigurationError(
                "A model encodes a table with the TableEncoder of its fit, and features= has "
                "another. Name only the columns."
            )
        return super().reading(features, label)

    def outputs(self, x: Any) -> Any:
        x, encoding = self.as_read(x), self.columns.encoding
        if not ((records := as_records(x, self._names)) and len(records) == 1):
            return self.predictor(encoding.in_memory(x, self.dtype))
        of_tables = {name: one.inputs(records[0]) for name, one in self._record_encoders.items()}
        if None in of_tables:
            return self._record_predictor(of_tables[None])
        x = by_columns(records, self._names)
        return self.predictor(encoding.beside_tables(of_tables, x, self.dtype))

    def predict(self, x: Any) -> Any:
        outputs = self.outputs(x)
        return self.table.label.predict(outputs) if self.table else outputs

    def probabilities(self, x: Any, select: str | None) -> Array:
        if self.table and self.table.classes is None:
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
        table = self.reading(features).encoding
        if not isinstance(table, TableEncoding) or method is not None:
            return super().transform(frame, features, output, method, select, on_invalid)
        label = table.label
        scored = self.with_predictions(
            frame, self.predictor, table, output, label.arrow_type, label.predictions, on_invalid
        )
        is_comparable = frame.is_local or label.kind != "string"
        return scored if is_comparable else like_label(scored, output, label.name, label.collation)

    def reader(self, encoding: Encoding, schema: Schema) -> Callable[[Table], Inputs]:
        return _Reader(encoding.on(schema), self.dtype)

    def evaluate(self, frame: Frame, columns: Columns) -> dict[str, float]:
        columns = _on(frame, columns)
        if isinstance(columns.encoding, TableEncoding):
            return evaluation.evaluate(frame, self.evaluation(columns), columns.encoding)
        return evaluation.evaluate_features(frame, self.evaluation(columns))

    def importances(self, frame: Frame, columns: Columns) -> dict[str, float]:
        return importances.importances(frame, self.evaluation(_on(frame, columns)))

    @functools.cached_property
    def _names(self) -> list[str]:
        return self.columns.encoding.names

    @functools.cached_property
    def _record_encoders(self) -> dict[Any, RecordEncoder]:
        tables = self.columns.encoding.tables
        return {name: RecordEncoder(one, self.dtype) for name, one in tables.items()}

    @functools.cached_property
    def _record_predictor(self) -> Predictor:
        """One that plans its passes. For torch it would only be a second copy of the weights."""
        if torch_modules(self.network):
            return self.predictor
        predictor = self.new_predictor(self.columns)
        predictor.serves = True
        return predictor


def _on(frame: Frame, columns: Columns) -> Columns:
    """Adapt the columns to a frame that has labels."""
    encoding = columns.encoding
    if not isinstance(encoding, TableEncoding):
        return columns.on(schema_to_check(frame, encoding))
    if frame.is_local:  # its rows are checked as they are read
        return columns
    return replace(columns, encoding=encoding.on(frame.schema, columns.label_columns[None]))


@dataclass
class _Reader:
    """A worker warns of one batch's unknown values only, since the counts always differ."""

    encoding: Encoding
    dtype: np.dtype
    has_warned: bool = False

    def __call__(self, table: Table) -> Inputs:
        unknown = None if self.has_warned else UnknownValues()
        inputs = self.encoding.inputs(table, self.dtype, unknown)
        self.has_warned = unknown is None or unknown.warn(self.encoding.columns)
        return inputs
