"""The role that a column's type gives it."""

from __future__ import annotations

from typing import Any

from sparktrain.data.kinds import NUMBERS
from sparktrain.data.schema import Field
from sparktrain.errors import DataError
from sparktrain.tabular.columns.base import Feature
from sparktrain.tabular.columns.categories import CategoryColumn, TagsColumn
from sparktrain.tabular.columns.labels import AmountLabel, ClassLabel, Label
from sparktrain.tabular.columns.numbers import DateColumn, NumberColumn, TimestampColumn
from sparktrain.tabular.columns.text import TextColumn
from sparktrain.tabular.columns.vectors import VectorColumn


def feature_for(field: Field, *, categorical: bool = False, text: bool = False) -> Feature:
    """The feature to fit. `categorical` and `text` say that the user has chosen that role."""
    name, kind = field.name, field.kind
    given: dict[str, Any] = {"name": name, "kind": kind, "chosen": categorical}
    if text and kind != "string":
        raise DataError(
            f"Column {name!r} is a {field.type_name}, but textCols takes strings. Cast it, or "
            "leave it out of textCols."
        )
    if text:
        return TextColumn(**given)
    if kind == "array":
        elements = field.element_kind if field.depth == 1 else kind
        if elements == "string" or (categorical and elements == "integer"):
            return TagsColumn(name=name, kind=elements, collation=field.collation.checked(name))
        return VectorColumn(**given)
    if kind == "date":
        return DateColumn(**given)
    if kind == "timestamp":
        return TimestampColumn(**given, zoned=field.is_zoned)
    if kind not in (*NUMBERS, "null", "string", "boolean"):
        raise DataError(
            f"Column {name!r} is a {field.type_name}. Make it a number, string, boolean, date, "
            "timestamp, array or Vector, or leave it out."
        )
    if categorical or kind in ("string", "boolean"):
        return CategoryColumn(**given, collation=field.collation.checked(name))
    return NumberColumn(**given)


def label_for(field: Field, *, classifies: bool) -> Label:
    name, kind = field.name, "number" if field.kind in (*NUMBERS, "null") else field.kind
    if kind not in ("number", "string", "boolean", "date"):
        advice = "Cast it to a string or a number."
        raise DataError(f"The label {name!r} is a {field.type_name}. {advice}")
    if classifies:
        return ClassLabel(name=name, kind=kind, collation=field.collation.checked(name))
    if kind != "number":
        raise DataError(f"The label {name!r} is a {kind}. Cast it to a number, or classify it.")
    return AmountLabel(name=name, kind=kind)
