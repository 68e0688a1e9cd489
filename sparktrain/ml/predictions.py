"""Predictions as columns, by Spark ML's conventions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions

from sparktrain.data.collation import Collation
from sparktrain.data.columns import Encoding
from sparktrain.inference.dataframes import StageOutputs, append_column
from sparktrain.inference.fitted import FittedNetwork
from sparktrain.ml.rows import LocalRows
from sparktrain.ml.spark_rows import SparkRows
from sparktrain.model import frame_to_score
from sparktrain.runtime.frame import frame_of, is_spark
from sparktrain.runtime.spark.frames.dataframes import quoted
from sparktrain.runtime.spark.frames.new_columns import like_label

_ALL = "sparktrain predictions"


def with_predictions(
    data: Any,
    fitted: FittedNetwork,
    encoding: Encoding,
    prediction: str,
    probability: str,
    raw: str,
    *,
    logits: bool,
) -> Any:
    """Add the columns that have a name. Without classes, there is only a prediction.

    A DataFrame gets them lazily, with Vectors. A pandas frame or an Arrow table gets arrays.
    `logits` says that a plain network's outputs are those of classes numbered from 0.
    """
    if fitted.table:
        label = fitted.table.label
        kind, name, collation = label.arrow_type, label.name, label.collation
        convert = StageOutputs(label.classes is not None, None, None, label.predictions)
    else:
        kind = pa.string() if logits and fitted.classes else pa.float64()
        name = fitted.columns.label_columns.get(None, "")
        collation = Collation(*fitted.columns.facts.collations.get(name, ()))
        convert = StageOutputs(logits, fitted.squashed_by(), fitted.classes, None)
    vectors = {"probability": probability, "raw": raw} if convert.classifies else {}
    frame = frame_to_score(data)
    for column in filter(None, [prediction, *vectors.values()]):
        frame.schema.require_absent(column)

    struct = pa.struct({"prediction": kind} | dict.fromkeys(vectors, pa.list_(pa.float64())))
    scored = fitted.with_predictions(frame, fitted.predictor, encoding, _ALL, struct, convert)
    if frame.is_local:
        arrays = scored.select([_ALL]).flatten()
        for field, column in reversed({"prediction": prediction, **vectors}.items()):
            if column:
                data = append_column(data, column, arrays[f"{_ALL}.{field}"])
        return data
    fields = functions.col(quoted(_ALL))
    for field in filter(vectors.get, reversed(vectors)):
        scored = scored.withColumn(vectors[field], array_to_vector(fields[field]))
    if prediction:
        scored = scored.withColumn(prediction, fields["prediction"])
        scored = like_label(scored, prediction, name, collation) if kind == pa.string() else scored
    return scored.drop(_ALL)


def without_gaps(data: Any, names: Sequence[str]) -> Any:
    """The rows that have no missing value in these columns, in the form in which they came."""
    if is_spark(data):
        return SparkRows(data).without_gaps(names).data
    is_complete = LocalRows(frame_of(data)).is_complete(names)
    return data[is_complete] if hasattr(type(data), "iloc") else data.filter(pa.array(is_complete))
