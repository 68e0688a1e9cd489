"""Predictions as columns, by Spark ML's conventions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.collation import Collation, char_length
from sparktrain.data.columns import Encoding, Inputs
from sparktrain.errors import DataError
from sparktrain.inference.dataframes import (
    list_array,
    null_if_invalid,
    predict_in_task,
    with_column,
)
from sparktrain.inference.invalid_rows import Compute
from sparktrain.inference.predictor import Predictor
from sparktrain.objective.outputs import as_logits, centered, required_main_output, softmax
from sparktrain.runtime.spark.frames.dataframes import (
    collations_of,
    fields_named,
    quoted,
    require_absent,
    schema_of,
)
from sparktrain.tabular.columns import ClassLabel, Label
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.unknown import UnknownValues

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame

_ALL = "sparktrain predictions"


def with_predictions(
    frame: DataFrame,
    predictor: Predictor,
    encoding: Encoding,
    prediction: str,
    probability: str = "",
    raw: str = "",
    *,
    logits: bool = False,
    squashed_by: str | None = None,
    classes: Sequence[str] | None = None,
    on_invalid: str = "error",
) -> DataFrame:
    """Lazily add the columns that have a name. Without classes, there is only a prediction.

    `logits` says that a plain network's outputs are those of classes numbered from 0, unless
    they are `squashed_by` a sigmoid or a softmax. `classes` are the strings that they stand for.
    """
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql import functions, types

    label: Label = ClassLabel(name="", kind="string" if classes and logits else None)
    if isinstance(encoding, TableEncoding):
        label = encoding.label
        encoding.for_schema(schema_of(frame))
    encoding = encoding.read_as(collations_of(frame, encoding.columns))
    classifies = logits or label.classes is not None
    label_types = {
        "string": types.StringType(),
        "boolean": types.BooleanType(),
        "date": types.DateType(),
        "integer": types.LongType(),
        "decimal": types.DecimalType(38),
    }
    kind = label_types.get(label.kind or "", types.DoubleType())
    fields = [types.StructField("prediction", kind)]
    numbers = types.ArrayType(types.DoubleType())
    fields += [types.StructField(name, numbers) for name in ("probability", "raw") if classifies]
    names = (raw, probability, prediction) if classifies else ("", "", prediction)
    for name in filter(None, names):
        require_absent(frame, name)
    compute: Compute = _Predictions(predictor, encoding, classifies, squashed_by, classes)
    if on_invalid == "null":
        compute = null_if_invalid(compute, types.StructType(fields), predictor, encoding)
    scored = with_column(frame, _ALL, types.StructType(fields), encoding.columns, compute)
    for field, name in zip(("raw", "probability", "prediction"), names, strict=True):
        if name:
            column = functions.col(quoted(_ALL))[field]
            scored = scored.withColumn(
                name, column if field == "prediction" else array_to_vector(column)
            )
    if prediction and label.kind == "string":
        scored = scored.withColumn(prediction, _like_label(prediction, frame, predictor, label))
    return scored.drop(_ALL)


def _like_label(prediction: str, frame: DataFrame, predictor: Predictor, label: Label) -> Column:
    """With the collation and the padding of the label in `frame`, so that Spark can compare them.

    Without a label there, it has those of training.
    """
    from pyspark.sql import functions as F

    columns = predictor.collator.columns if predictor.collator else None
    name = label.name or (columns and columns.label_columns.get(None)) or ""
    of_trainer = columns.facts.collations.get(name, ()) if columns else ()
    text = F.col(quoted(prediction))
    collation = label.collation if label.name else Collation(*of_trainer)
    if [column.lower() for column in frame.columns].count(name.lower()) == 1:
        (field,) = fields_named(frame, [name])
        text, collation = F.rtrim(text) if collation.padded else text, Collation.of(field)
        if length := char_length(field):
            text = F.when(F.length(text) < length, F.rpad(text, length, " ")).otherwise(text)
    is_collated = collation.name != Collation().name and hasattr(F, "collate")  # from Spark 4
    return F.collate(text, collation.name) if is_collated else text


@dataclass
class _Predictions:
    """Gives each row's prediction, in the label's own values or units."""

    predictor: Predictor
    encoding: Encoding
    classifies: bool
    squashed_by: str | None
    classes: Sequence[str] | None
    has_warned: bool = False

    def __call__(self, table: dict[str, pa.Array]) -> Iterator[pa.Array]:
        for outputs in predict_in_task(self.predictor, self._inputs(table)):
            yield self._columns(required_main_output(outputs, "A Spark ML stage"))

    def _inputs(self, table: dict[str, pa.Array]) -> Inputs:
        """A worker warns of one batch only, since the counts in its messages always differ."""
        dtype, unknown = self.predictor.dtype, UnknownValues()
        if self.has_warned or not isinstance(self.encoding, TableEncoding):
            return self.encoding.inputs(table, dtype)
        inputs = self.encoding.inputs(table, dtype, unknown)
        self.has_warned = self.encoding.warn_of(unknown)
        return inputs

    def _columns(self, outputs: Array) -> pa.Array:
        columns = {}
        if self.classifies:
            outputs = centered(as_logits(outputs, self.squashed_by))
            columns = {"probability": list_array(softmax(outputs)), "raw": list_array(outputs)}
        if isinstance(self.encoding, TableEncoding):
            prediction = self.encoding.label.predictions(outputs)
        elif self.classifies and self.classes:
            prediction = pa.array(self.classes).take(outputs[:, : len(self.classes)].argmax(axis=1))
        elif self.classifies or outputs[0].size == 1:
            prediction = pa.array(
                outputs.argmax(axis=1) if self.classifies else outputs.ravel(), pa.float64()
            )
        else:
            raise DataError(
                f"A prediction is one number, but the network has {outputs[0].size} outputs a row. "
                "Use the transform of `.model`, which gives them as an array."
            )
        return pa.StructArray.from_arrays([prediction, *columns.values()], ["prediction", *columns])
