"""The role that a column's type gives it."""

from __future__ import annotations

from typing import Any

from sparktrain.data.kinds import DURATIONS, MOMENTS, NUMBERS
from sparktrain.data.schema import Field
from sparktrain.errors import DataError
from sparktrain.tabular.columns.base import Feature
from sparktrain.tabular.columns.categories import CategoryColumn, TagsColumn
from sparktrain.tabular.columns.durations import DurationColumn, TimeColumn
from sparktrain.tabular.columns.labels import AmountLabel, ClassLabel, Label
from sparktrain.tabular.columns.numbers import DateColumn, NumberColumn, TimestampColumn
from sparktrain.tabular.columns.text import TextColumn
from sparktrain.tabular.columns.vectors import VectorColumn

_AMOUNTS = *NUMBERS, "boolean", "null"
_WAYS_OUT = {
    "map": "Make columns of the entries that matter, or an array of its keys with map_keys",
    "binary": "If it is an id, make it a string with hex. Otherwise decode it in a collate",
    "variant": "Make columns of the parts that matter with variant_get",
    **dict.fromkeys(
        ("interval", "month_day_nano_interval"), "Make one column of its months and one of the rest"
    ),
}


def feature_for(field: Field, *, categorical: bool = False, text: bool = False) -> Feature:
    """The feature to fit. `categorical` and `text` say that the user has chosen that role."""
    name, kind = field.name, field.kind
    given: dict[str, Any] = {"name": name, "kind": kind, "chosen": categorical}
    if kind == "mixed":
        field.require_readable()
    if text and kind != "string":
        raise DataError(
            f"Column {name!r} is a {field.type_name}, but textCols takes strings. Cast it, or "
            "leave it out of textCols."
        )
    if text:
        return TextColumn(**given)
    if problem := _why_refused(field, categorical=categorical):
        others = " and name the struct's other fields" * bool(field.path)
        raise DataError(
            f"Column {name!r} is a {field.type_name}. {problem}, or leave it out{others}."
        )
    if kind == "array":
        elements = field.element_kind if field.depth == 1 else kind
        if elements == "string" or (categorical and elements == "integer"):
            return TagsColumn(name=name, kind=elements, collation=field.collation.checked(name))
        return VectorColumn(
            name=name, kind=elements if elements in DURATIONS else kind, chosen=categorical
        )
    if kind == "date":
        return DateColumn(**given)
    if kind == "timestamp":
        return TimestampColumn(**given, zoned=field.is_zoned)
    if kind in DURATIONS:
        return DurationColumn(**given) if kind == "duration" else TimeColumn(**given)
    if categorical or kind in ("string", "boolean"):
        return CategoryColumn(**given, collation=field.collation.checked(name))
    return NumberColumn(**given)


def _why_refused(field: Field, *, categorical: bool) -> str | None:
    """The way out, for a type that no role reads."""
    if field.kind == "array":
        readable = (*_AMOUNTS, "string", *DURATIONS) if field.depth == 1 else _AMOUNTS
        if field.element_kind in readable:
            return None
        return "Make it an array of numbers or of strings, or take its size or one element"
    if field.kind in DURATIONS and categorical:
        return "To take it for a category, cast it to a string"
    if field.kind in (*_AMOUNTS, "string", *MOMENTS, *DURATIONS):
        return None
    usual = "Make it a number, string, boolean, date, timestamp, duration, array or Vector"
    return _WAYS_OUT.get(field.kind, usual)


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
