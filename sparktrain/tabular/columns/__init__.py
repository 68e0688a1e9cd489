"""One class for each role of a table's column, which fits, grows, encodes and exports that role."""

from sparktrain.tabular.columns.base import Column, Feature, IgnoredColumn, Rules
from sparktrain.tabular.columns.categories import CategoryColumn, TagsColumn
from sparktrain.tabular.columns.labels import ClassLabel, Label
from sparktrain.tabular.columns.numbers import (
    DateColumn,
    NumberColumn,
    QuantileColumn,
    TimestampColumn,
)
from sparktrain.tabular.columns.offset import OffsetColumn
from sparktrain.tabular.columns.roles import feature_for, label_for
from sparktrain.tabular.columns.text import TextColumn
from sparktrain.tabular.columns.vectors import VectorColumn

__all__ = [
    "CategoryColumn",
    "ClassLabel",
    "Column",
    "DateColumn",
    "Feature",
    "IgnoredColumn",
    "Label",
    "NumberColumn",
    "OffsetColumn",
    "QuantileColumn",
    "Rules",
    "TagsColumn",
    "TextColumn",
    "TimestampColumn",
    "VectorColumn",
    "feature_for",
    "label_for",
]
