"""Predictions as columns, by Spark ML's conventions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from sparktrain.data.columns import Encoding
from sparktrain.inference.dataframes import append_column
from sparktrain.inference.fitted import FittedNetwork
from sparktrain.inference.stage_columns import StageOutputs, with_stage_columns
from sparktrain.model import frame_to_score
from sparktrain.runtime.frame import frame_of, is_spark
from sparktrain.tabular.contributions.explainer import with_contributions
from sparktrain.tabular.fitting.rows import LocalRows
from sparktrain.tabular.fitting.spark_rows import SparkRows


def with_predictions(
    data: Any,
    fitted: FittedNetwork,
    encoding: Encoding,
    names: Mapping[str, str],
    *,
    logits: bool,
    contributions: str | None = None,
) -> Any:
    """Add a column for each field of `StageOutputs` that the model has, and `names` names.

    A DataFrame gets them lazily, with Vectors. A pandas frame or an Arrow table gets arrays.
    `logits` says that a plain network's outputs are those of classes numbered from 0.
    `contributions` names a last column, which says why each row got its score.
    """
    convert = StageOutputs.of(fitted, logits=logits)
    frame = frame_to_score(data)
    scored = with_stage_columns(data, frame, fitted, fitted.predictor, encoding, convert, names)
    if not contributions:
        return scored
    frame = frame_to_score(scored)
    explained = with_contributions(frame, fitted, encoding, contributions, warns=False)
    return append_column(scored, contributions, explained[-1]) if frame.is_local else explained


def without_gaps(data: Any, names: Sequence[str]) -> Any:
    """The rows that have no missing value in these columns, in the form in which they came."""
    if is_spark(data):
        return SparkRows(data).without_gaps(names).data
    is_complete = LocalRows(frame_of(data)).is_complete(names)
    return data[is_complete] if hasattr(type(data), "iloc") else data.filter(pa.array(is_complete))
