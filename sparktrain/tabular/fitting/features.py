"""The steps that `TableEncoder.fit` and the estimators take alike to fit a table's features."""

from __future__ import annotations

from collections.abc import Sequence

from sparktrain.data.schema import Field, Schema
from sparktrain.errors import DataError
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.columns import Feature, IgnoredColumn, feature_for
from sparktrain.tabular.fitting.rows import LocalRows, Rows


def fields_of(schema: Schema, names: Sequence[str]) -> dict[str, Field]:
    """Each once, by its own name. A struct stands for all of its fields."""
    fields = [field for name in names for field in schema[name].leaves()]
    for hidden in (one.name for one in fields if schema[one.name] != one):
        raise DataError(
            f"The name {hidden!r} is both a column's and that of a struct's field. Rename one."
        )
    return {field.name: field for field in fields}


def features_to_fit(
    schema: Schema, names: Sequence[str], categorical: Sequence[str], text: Sequence[str]
) -> list[Feature]:
    """Give each column its role. Ids and texts are features even if `names` lacks them."""
    ids, texts = (fields_of(schema, some) for some in (categorical, text))
    fields = fields_of(schema, [*names, *categorical, *text])
    return [
        feature_for(x, categorical=name in ids, text=name in texts) for name, x in fields.items()
    ]


def rows_of(frame: Frame) -> Rows:
    if frame.is_local:
        return LocalRows(frame)
    from sparktrain.tabular.fitting.spark_rows import SparkRows  # which imports pyspark

    return SparkRows(frame.data)


def require_some_use(features: Sequence[Feature]) -> None:
    ignored = [one for one in features if isinstance(one, IgnoredColumn)]
    if len(ignored) == len(features):
        reasons = "; ".join(f"in {one.name!r}, {one.why}" for one in ignored[:5])
        raise DataError(f"No column can be learned from: {reasons}.")
