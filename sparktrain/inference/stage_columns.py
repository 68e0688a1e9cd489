"""Predictions by Spark ML's conventions, for its stages and for `transform(probabilities=True)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.collation import Collation
from sparktrain.data.columns import Encoding, Features, Table
from sparktrain.data.keys import KeyRule, KnownKeys, as_text
from sparktrain.data.vocabulary import FIRST_ID, PADDING, UNKNOWN, KnownIds
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.inference.dataframes import add_column, append_column, as_lists
from sparktrain.inference.fitted import FittedNetwork
from sparktrain.inference.predictor import Predictor
from sparktrain.objective.checks import LOSSES_OF_AMOUNTS
from sparktrain.objective.outputs import (
    as_logits,
    centered,
    column_named,
    required_main_output,
    select_output,
    softmax,
)
from sparktrain.objective.terms import unwrap
from sparktrain.runtime.frame import Frame
from sparktrain.runtime.spark.frames.frame import SparkFrame
from sparktrain.runtime.spark.frames.new_columns import Compute, like_label, with_fields

_ALL = "sparktrain predictions"
_OF_CLASSES = "raw", "probability"
_VECTORS = *_OF_CLASSES, "quantiles"
_PREDICTED_LABEL, _INDEXED_LABEL = "predictedLabel", "indexedLabel"  # as Spark's guide names them
_OF_BINARY_LABELS = "BCEWithLogitsLoss", "BCELoss"


@dataclass(frozen=True, kw_only=True)
class StageOutputs:
    """Gives a struct of Spark ML's columns: a prediction, and a classifier's two arrays.

    A classifier also gives its prediction as a `number`: the label if that is a double, and
    otherwise its place among the classes.

    Attributes:
        label: The label's column in the fit, or "".
        classes: The labels in the order of the outputs, or None if they count from 0.
        predict: Makes labels of the outputs. By default they are numbers, or the `classes`.
        quantiles: Makes an array for each row of them, if several quantiles are predicted.
        ids: The label's vocabulary, which takes the place of `classes`.
    """

    classifies: bool
    label: str
    collation: Collation
    classes: pa.Array | None
    squashed_by: str | None = None
    select: str | None = None
    predict: Callable[[Array], pa.Array] | None = None
    quantiles: Callable[[Array], pa.Array] | None = None
    ids: KnownIds | None = None

    @classmethod
    def of(cls, fitted: FittedNetwork, *, logits: bool, select: str | None = None) -> StageOutputs:
        """`logits` says that a plain network's outputs are those of classes."""
        if fitted.table:
            label = fitted.table.label
            return cls(
                classifies=label.classes is not None,
                label=label.name,
                collation=label.collation,
                classes=label.classes,
                select=select,
                predict=label.point_predictions,
                quantiles=label.predictions if pa.types.is_list(label.arrow_type) else None,
            )
        output, labels = output_name(fitted, select), fitted.columns.label_columns
        if not output and len(labels) == 1:  # a lone output is that of the only label
            output = next(iter(labels)) or ""
        name = column_named(labels, output) or ""
        facts, known = fitted.columns.facts, fitted.columns.label_vocabularies
        ids = known.get(None, known.get(output)) if logits else None
        return cls(
            classifies=logits,
            label=name,
            collation=ids.collation if ids else Collation(*facts.collations.get(name, ())),
            classes=pa.array(facts.classes[name]) if logits and name in facts.classes else None,
            squashed_by=fitted.squashed_by(select),
            select=select,
            ids=ids,
        )

    @property
    def label_type(self) -> pa.DataType:
        if self.ids:
            return pa.int64() if self.ids.are_integers else pa.string()
        return pa.float64() if self.classes is None else self.classes.type

    @property
    def kind(self) -> pa.DataType:
        fields, array = {"prediction": self.label_type}, pa.list_(pa.float64())
        if self.classifies:
            fields |= dict.fromkeys(_OF_CLASSES, array) | {"number": pa.float64()}
        return pa.struct(fields | ({"quantiles": array} if self.quantiles else {}))

    def __call__(self, outputs: Any) -> pa.Array:
        if self.select is not None:
            outputs = select_output(outputs, self.select)
        outputs = required_main_output(outputs, "A Spark ML stage")
        if self.classifies:
            outputs = centered(as_logits(outputs, self.squashed_by))
        prediction, number = self._best_id(outputs, self.ids) if self.ids else self._best(outputs)
        fields = [prediction]
        if self.classifies:
            arrays = as_lists(outputs, float), as_lists(softmax(outputs), float)
            fields += [*arrays, number.cast(pa.float64())]
        if self.quantiles:
            fields.append(self.quantiles(outputs))
        return pa.StructArray.from_arrays(fields, fields=list(self.kind))

    def _best(self, outputs: Array) -> tuple[pa.Array, pa.Array]:
        """The predictions, and their numbers."""
        prediction = (self.predict or self._plain)(outputs)
        is_number = self.label_type == pa.float64()
        return prediction, prediction if is_number else pc.index_in(prediction, self.classes)

    def _best_id(self, outputs: Array, ids: KnownIds) -> tuple[pa.Array, pa.Array]:
        """A null stands for some unknown id. The padding is never predicted."""
        numbers = UNKNOWN + outputs[:, UNKNOWN : len(ids)].argmax(axis=1)
        places = pa.array(numbers - FIRST_ID, mask=numbers < FIRST_ID)
        return self._ids_in_order.take(places).cast(self.label_type), pa.array(numbers)

    @cached_property
    def _ids_in_order(self) -> pa.Array:
        assert self.ids
        return self.ids.in_order()

    def _plain(self, outputs: Array) -> pa.Array:
        if self.classes is not None:
            return self.classes.take(outputs[:, : len(self.classes)].argmax(axis=1))
        if not self.classifies and outputs[0].size > 1:
            raise DataError(
                f"A prediction is one number, but the network has {outputs[0].size} outputs a row. "
                "Use the transform of `.model`, which gives them as an array."
            )
        return pa.array(outputs.argmax(1) if self.classifies else outputs.ravel(), pa.float64())


def with_stage_columns(
    data: Any,
    frame: Frame,
    fitted: FittedNetwork,
    predictor: Predictor,
    encoding: Encoding,
    convert: StageOutputs,
    names: Mapping[str, str],
    on_invalid: str = "error",
) -> Any:
    """`data`, which `frame` holds, with a column for each field of `convert` that has a name.

    A DataFrame gets them lazily, with Vectors. A pandas frame or an Arrow table gets arrays.
    """
    kind = convert.kind
    names = {x: name for x, name in names.items() if name and kind.get_field_index(x) >= 0}
    for name in names.values():
        frame.schema.require_absent(name)
    scored = fitted.with_predictions(frame, predictor, encoding, _ALL, kind, convert, on_invalid)
    if frame.is_local:
        arrays = scored.select([_ALL]).flatten()
        for field, name in names.items():
            data = append_column(data, name, arrays[f"{_ALL}.{field}"])
        return data
    scored = with_fields(scored, _ALL, names, _VECTORS)
    if "prediction" in names and convert.label_type == pa.string():
        return like_label(scored, names["prediction"], convert.label, convert.collation)
    return scored


def with_probabilities(
    data: Any,
    frame: Frame,
    fitted: FittedNetwork,
    features: Features | None,
    output: str,
    select: str | None,
    on_invalid: str,
) -> Any:
    """`data`, which `frame` holds, with the columns that Spark's evaluators of classifiers read."""
    _require_classifier(fitted, select)
    predictor, encoding = fitted.prepare(frame, features, None, select, on_invalid)
    convert = StageOutputs.of(fitted, logits=True, select=select)
    names = {"raw": "rawPrediction", "probability": "probability", "number": output}
    if convert.label_type != pa.float64():
        names["prediction"] = _PREDICTED_LABEL
    if output.lower() in map(str.lower, [*(names | {"number": ""}).values(), _INDEXED_LABEL]):
        raise ConfigurationError(
            f"probabilities=True adds a column {output!r} of its own. Name another in output=."
        )
    scored = with_stage_columns(
        data, frame, fitted, predictor, encoding, convert, names, on_invalid
    )
    if (index := _label_indexer(frame, fitted, convert)) is None:
        return scored
    holder = frame if frame.is_local else SparkFrame(scored)
    label = frame.schema[convert.label].name
    indexed = add_column(holder, _INDEXED_LABEL, pa.float64(), [label], index)
    return append_column(scored, _INDEXED_LABEL, indexed[-1]) if frame.is_local else indexed


def _label_indexer(frame: Frame, fitted: FittedNetwork, convert: StageOutputs) -> Compute | None:
    """What gives the frame's labels their places among the outputs, if they need that."""
    if convert.label not in frame.schema:
        return None
    field, classes = frame.schema[convert.label], convert.classes
    if convert.ids:
        return partial(_id_places, convert.ids.on(field))
    if classes is None and field.kind == "boolean":
        return _truths_as_numbers
    if classes is None or _count_from_zero(classes):
        return None
    rule = fitted.table.label.key_rule if fitted.table else KeyRule(collation=convert.collation)
    read_as = frame.schema.collations([field.name]).get(field.name)
    return partial(_label_places, KnownKeys(as_text(classes), rule, read_as=read_as))


def _count_from_zero(classes: pa.Array) -> bool:
    return classes.type == pa.float64() and np.array_equal(classes, np.arange(len(classes)))


def _truths_as_numbers(table: Table) -> Iterator[pa.Array]:
    return (labels.cast(pa.float64()) for labels in table.values())


def _label_places(known: KnownKeys, table: Table) -> Iterator[pa.Array]:
    """A label that is missing, or that training never had, gets a null."""
    ((name, labels),) = table.items()
    places = known.places(labels, name)
    yield pa.array(places.astype(np.float64), mask=places < 0)


def _id_places(known: KnownIds, table: Table) -> Iterator[pa.Array]:
    """An unknown label gets the one number that is never predicted, so it counts as a miss."""
    ((name, labels),) = table.items()
    numbers = np.asarray(known.numbered(labels, name), np.float64)
    is_missing = labels.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    yield pa.array(np.where(numbers == UNKNOWN, PADDING, numbers), mask=is_missing)


def output_name(fitted: FittedNetwork, select: str | None) -> str:
    """The name of the output that `select` means. That of a lone one is empty."""
    shapes = fitted.signature.shapes if fitted.signature else {}
    names = [name for name, shape in shapes.items() if shape]
    if select is not None:
        return str(select)
    return "logits" if "logits" in names else names[0] if len(names) == 1 else ""


def _require_classifier(fitted: FittedNetwork, select: str | None) -> None:
    """Refuse outputs of which a softmax would make numbers that mean nothing."""
    names = fitted.predictor.output_names
    select_output(dict.fromkeys(names, np.zeros(0)) if names else np.zeros(0), select)
    name, loss = output_name(fitted, select), fitted.parts.get("loss")
    loss_name = type(unwrap(loss.get(name) if isinstance(loss, Mapping) else loss)).__name__
    shape = (fitted.signature.shapes if fitted.signature else {}).get(name, ())[1:]
    if fitted.table:
        problem = "is a regressor" if fitted.classes is None else None
    elif loss_name == "InBatchSoftmaxLoss":
        problem = "gives the vectors of two towers"
    elif loss_name in LOSSES_OF_AMOUNTS and not fitted.squashed_by(select):
        problem = f"was fitted by {loss_name} to amounts"
    elif loss_name in _OF_BINARY_LABELS and math.prod(shape) > 1:
        problem = f"was fitted by {loss_name} to {math.prod(shape)} labels in each row"
    elif fitted.squashed_by(select) == "sigmoid" and math.prod(shape) > 1:
        problem = f"gives {math.prod(shape)} independent probabilities for each row"
    elif sum(length > 1 for length in shape) > 1:
        problem = f"gives outputs of shape {tuple(shape)} for each row"
    else:
        problem = None
    if problem:
        raise ConfigurationError(
            f"probabilities=True needs a model that picks one class for each row, but this one "
            f"{problem}. Leave it out, and transform gives the model's outputs as they are."
        )
