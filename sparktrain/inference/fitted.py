"""What a `Model` holds, and how it scores rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data import kinds
from sparktrain.data.collate import Collator
from sparktrain.data.columns import (
    Columns,
    Encoding,
    Features,
    Inputs,
    RawEncoding,
    Table,
    from_names,
)
from sparktrain.data.in_memory import by_columns, column_names
from sparktrain.data.keys import is_all_missing
from sparktrain.data.schema import Schema
from sparktrain.data.vocabulary import FIRST_ID, UNKNOWN
from sparktrain.errors import ConfigurationError, DataError, StorageError
from sparktrain.inference.dataframes import FlatOutputs, add_column, predict_column, predict_in_task
from sparktrain.inference.evaluation import Evaluation
from sparktrain.inference.invalid_rows import NullIfInvalid
from sparktrain.inference.predictor import Predictor, inputs_of
from sparktrain.inference.struct_fields import with_struct_fields
from sparktrain.nn import Module
from sparktrain.objective.objective import Objective
from sparktrain.objective.outputs import as_logits, centered, select_output, softmax
from sparktrain.objective.terms import unwrap
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.spark.frames.new_columns import Compute
from sparktrain.runtime.staging.ids import reading_other_columns
from sparktrain.storage.model_format import CODE, ModelContents


class FittedNetwork(ModelContents):
    """A network with its trained weights, and the columns that it reads.

    A model of a raw table has a subclass, which reads labels and gives predictions in its own way.
    """

    @property
    def table(self) -> Any:
        """The `TableEncoding` of an estimator's model of a raw table, and None for any other."""
        return None

    @property
    def network(self) -> Module:
        network: Module = self.part("network")
        return network

    @property
    def objective(self) -> Objective:
        return Objective(self.part("loss"), self.part("metrics"), self.parts.get("loss_weights"))

    @property
    def classes(self) -> Any:
        known, labels = self.columns.facts.classes, self.columns.label_columns
        found = {name: list(known[column]) for name, column in labels.items() if column in known}
        return from_names(found | self._label_ids)

    def part(self, name: str) -> Any:
        if name not in self.parts:
            raise StorageError(
                f"This model's {name} is its author's own code, in {CODE}. Loading that runs "
                "it: if you trust the source, use st.load(path, trust=True), or in Spark ML set "
                "spark.sparktrain.trust to true."
            )
        return self.parts[name]

    def all_parts(self) -> dict[str, Any]:
        """Return all the parts, or raise if one of them was not loaded."""
        needed = ["network", "loss", "metrics", *["collate"] * self._collates]
        return {name: self.part(name) for name in (*needed, *self.parts)}

    @functools.cached_property
    def predictor(self) -> Predictor:
        """The predictor for the fit's own columns. It stays bound between calls."""
        return self.new_predictor(self.columns)

    def new_predictor(self, columns: Columns, method: str | None = None) -> Predictor:
        collate = self.part("collate") if self._collates else None
        collator = Collator(columns, self.dtype, collate, self.rows_at_once)
        return Predictor(self.network, self.weights, self.dtype, collator, self.signature, method)

    def reading(self, features: Features | None, label: Any = None) -> Columns:
        """The fit's columns, with others in the place of some. Those inherit their facts."""
        return reading_other_columns(self.columns, features, label)

    def encoding_for(self, method: str, given: Collection[str]) -> Encoding:
        """Narrow the encoding to the inputs that `method` reads, or if unclear, those `given`."""
        encoding = self.columns.encoding
        if type(encoding) is not Encoding or encoding.is_lone:
            return encoding
        names = inputs_of(self.network, method, list(encoding.sources)) or [
            name
            for name, columns in encoding.sources.items()
            if name in (*given, method) or all(column in given for column in columns)
        ]
        return encoding.only(names) if names else encoding

    def squashed_by(self, select: str | None = None) -> str | None:
        """The function that made probabilities of an output, if one did."""
        if self.signature is None:  # format 1 kept none
            loss = unwrap(self.parts.get("loss"))
            return "sigmoid" if type(loss).__name__ == "BCELoss" else None
        names = list(self.signature.shapes)
        name = str(select or ("logits" if "logits" in names or not names else names[0]))
        return self.signature.probabilities.get(name)

    def as_read(self, x: Any) -> Any:
        """Rows in memory, with each struct's fields by themselves, and times in their zones."""
        return self.columns.on_clocks(with_struct_fields(x, self._dotted_names))

    def outputs(self, x: Any) -> Any:
        """The network's own outputs, for rows in memory."""
        return self.predictor(self.columns.encoding.in_memory(self.as_read(x), self.dtype))

    def outputs_of(self, method: str, x: Any) -> Any:
        """The outputs of another method of the network, or of a submodule."""
        x = by_columns(self.as_read(x), self.columns.encoding.names)
        encoding = self.encoding_for(method, column_names(x))
        if method not in self._by_method:
            self._by_method[method] = self.new_predictor(self.columns, method)
        return self._by_method[method](encoding.in_memory(x, self.dtype))

    def predict(self, x: Any) -> Any:
        return self.outputs(x)

    def probabilities(self, x: Any, select: str | None) -> Array:
        outputs, squashed_by = select_output(self.outputs(x), select), self.squashed_by(select)
        axis = self.signature.class_axis if self.signature and outputs.ndim > 2 else None
        if axis is None:
            return softmax(centered(as_logits(outputs, squashed_by)))
        tokens = np.moveaxis(outputs, axis, -1)
        logits = as_logits(tokens.reshape(-1, tokens.shape[-1]), squashed_by)
        return softmax(centered(logits)).reshape(*tokens.shape[:-1], -1)

    def transform(
        self,
        frame: Frame,
        features: Features | None,
        output: str,
        method: str | None,
        select: str | None,
        on_invalid: str,
    ) -> Any:
        """The frame's `data`, with a column of each row's outputs."""
        predictor, encoding = self.prepare(frame, features, method, select, on_invalid)
        flat = FlatOutputs(self.dtype, select, None if select else predictor.output_names)
        return self.with_predictions(
            frame, predictor, encoding, output, flat.kind, flat, on_invalid
        )

    def prepare(
        self,
        frame: Frame,
        features: Features | None,
        method: str | None,
        select: str | None,
        on_invalid: str,
    ) -> tuple[Predictor, Encoding]:
        """The predictor and the encoding that score a frame with the options of `transform`."""
        columns = self.reading(features)
        if method is not None and features is None:
            present = [name for name in columns.encoding.columns if name in frame.schema]
            columns = replace(columns, encoding=self.encoding_for(method, present))
        predictor = self.new_predictor(columns, method) if features or method else self.predictor
        encoding, names = columns.encoding, predictor.output_names
        if on_invalid == "null":  # or these mistakes would make every result null
            _require_numbers(frame.schema, encoding.numeric)
            if select:
                select_output(dict.fromkeys(names or [select], np.zeros(0)), select)
        return predictor, encoding

    def with_predictions(
        self,
        frame: Frame,
        predictor: Predictor,
        encoding: Encoding,
        output: str,
        kind: pa.DataType,
        convert: Callable[[Any], pa.Array],
        on_invalid: str = "error",
    ) -> Any:
        """The frame's `data`, with the column that `convert` makes of the network's outputs."""
        read = self.reader(encoding, schema_to_check(frame, encoding))
        compute: Compute = functools.partial(predict_column, predictor, read, convert)
        if on_invalid == "null":
            zeros = self._zeros(encoding)
            control = None if zeros is None else functools.partial(_predict, predictor, zeros)
            compute = NullIfInvalid(compute, kind, encoding.never_null, control)
        return add_column(frame, output, kind, encoding.columns, compute)

    def reader(self, encoding: Encoding, schema: Schema) -> Callable[[Table], Inputs]:
        """Make the function that reads inputs. A wrong type raises here, before any task."""
        return functools.partial(encoding.on(schema).inputs, dtype=self.dtype)

    def evaluation(self, columns: Columns) -> Evaluation:
        return Evaluation(self.new_predictor(columns), columns, self.objective)

    def evaluate(self, frame: Frame, columns: Columns) -> dict[str, float]:
        return self.evaluation(columns.on(frame.schema)).run(frame)

    def importances(self, frame: Frame, columns: Columns) -> dict[str, float]:
        raise ConfigurationError(
            "importances needs a model of an estimator of raw tables, or one that has "
            "a TableEncoder among its features."
        )

    def _zeros(self, encoding: Encoding) -> Inputs | None:
        """A row on which only a broken network fails, for one that takes plain numbers."""
        facts = [one for one in self.columns.facts.inputs if one.name in encoding.sources]
        if type(encoding) is not Encoding or len(facts) < len(encoding.sources):
            return None
        zeros = {one.name: np.zeros((1, *one.shape), one.dtype) for one in facts}
        return from_names(zeros | dict.fromkeys(encoding.vocabularies, np.full(1, UNKNOWN)))

    @property
    def _collates(self) -> bool:
        return isinstance(self.columns.encoding, RawEncoding)

    @functools.cached_property
    def _dotted_names(self) -> list[str]:
        return [name for name in self.columns.names if "." in name]

    @functools.cached_property
    def _label_ids(self) -> dict[Any, list[Any]]:
        """The id of each output, for the labels that have a vocabulary. There may be millions."""
        known = self.columns.label_vocabularies.items()
        return {name: [*[None] * FIRST_ID, *ids.in_order().to_pylist()] for name, ids in known}

    @functools.cached_property
    def _by_method(self) -> dict[str, Predictor]:
        return {}


def _predict(predictor: Predictor, inputs: Inputs) -> list[Any]:
    return list(predict_in_task(predictor, inputs))


def schema_to_check(frame: Frame, encoding: Encoding) -> Schema:
    """A local column that has only gaps has no type, though pandas makes it one of doubles."""
    if not (frame.is_local and encoding.tables):
        return frame.schema
    return Schema(
        replace(field, kind="null") if field.kind == "double" and is_all_missing(column) else field
        for field, column in zip(frame.schema, frame.data.columns, strict=True)
    )


def _require_numbers(schema: Schema, columns: Collection[str]) -> None:
    for field in schema.readable(columns):
        if field.element_kind in ("string", "binary", *kinds.MOMENTS, *kinds.DURATIONS):
            raise DataError(
                f"Column {field.name!r} is a {field.type_name}. It must hold numbers, arrays of "
                "them or Vectors."
            )
