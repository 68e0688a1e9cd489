"""What a fit concludes about its columns, once it has read all their rows."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.collation import Collation
from sparktrain.data.columns import ColumnFacts, Columns, InputFacts
from sparktrain.data.keys import KeyRule, KnownKeys
from sparktrain.data.ragged import is_list
from sparktrain.data.shards.stats import DatasetStats
from sparktrain.errors import DataError

_MOST_PADDING = 256  # so that one very long array widens only its own batch
_MOST_OFFSET = 2**14  # in multiples of a range, of which float32 then keeps three digits


def column_facts(stats: Sequence[DatasetStats], columns: Columns) -> ColumnFacts:
    """Conclude from the rows' statistics. Classes that `columns` has already keep their numbers."""
    training, earlier = stats[0], columns.facts
    collations = {**(columns.collations or {}), **earlier.collations}
    classes = {
        column: collations.get(column, Collation()).distinct(spellings)
        for column, spellings in training.classes.items()
    }
    labels = columns.label_columns.values()
    classes |= {x: list(known) for x, known in earlier.classes.items() if x in labels}
    facts = ColumnFacts(
        classes=classes,
        collations={column: one for column, one in collations.items() if column in classes},
        time_zones=dict(_time_zones(training, columns)),
        booleans=[
            field.name
            for _, field in training.row_format.by_role["input"]
            if field.name and field.stored_dtype == "bool"
        ],
        raw=list(training.shapes),
        even=[
            column
            for column, shape in training.shapes.items()
            if shape and all(part.shapes.get(column) == shape for part in stats)
        ],
        inputs=list(_input_facts(training, columns)),
        doubles=[
            name
            for name, (least, most) in training.ranges.items()
            if needs_doubles(np.asarray(most), np.subtract(most, least)).any()
        ],
        element_names=earlier.element_names,
    )
    for column, values in classes.items():
        _warn_if_numbers(column, values)
        seen = [label for part in stats for label in part.classes.get(column, ())]
        known = known_classes(column, facts, (columns.collations or {}).get(column))
        class_numbers(pa.array(seen, pa.string()), column, known)
    return facts


def known_classes(column: str, facts: ColumnFacts, read_as: Collation | None = None) -> KnownKeys:
    rule = KeyRule(collation=facts.collations.get(column, Collation()))
    return KnownKeys(pa.array(facts.classes[column], pa.string()), rule, read_as=read_as)


def class_numbers(labels: pa.Array, column: str, classes: KnownKeys) -> Array:
    numbers = classes.places(labels, column)
    if (numbers < 0).any():
        unseen = pc.filter(labels, numbers < 0).unique().sort()[:5].to_pylist()
        raise DataError(
            f"Column {column!r} has the labels {unseen}, but the model's classes are "
            f"{classes.values[:20].to_pylist()}. Spell them as in training, or leave out those "
            "rows."
        )
    return numbers


def _time_zones(training: DatasetStats, columns: Columns) -> Iterator[tuple[str, str]]:
    for key, field in training.row_format.by_role["input"]:
        if field.kind == "raw":
            kind = training.row_format.ragged.field(key).type
            while is_list(kind):
                kind = kind.value_type
            if zone := getattr(kind, "tz", None):
                yield columns.sources("input", field.name)[0], zone


def _input_facts(training: DatasetStats, columns: Columns) -> Iterator[InputFacts]:
    for key, field in training.row_format.by_role["input"]:
        if field.kind != "raw":
            yield InputFacts(field.name, field.dtype or "float32", list(field.shape))
        elif field.name in columns.encoding.vocabularies:
            longest = training.longest[field.name or ""]
            yield InputFacts(field.name, "int64", [min(max(longest, 1), _MOST_PADDING)])
        else:  # for collate, under Arrow's name for the type
            yield InputFacts(field.name, str(training.row_format.ragged.field(key).type), [])


def needs_doubles(size: Array, spread: Array) -> Array:
    """Whether values of this size that vary by so much differ only in digits that float32 lacks."""
    return (spread > 0) & (np.abs(size) > _MOST_OFFSET * spread)


def _warn_if_numbers(column: str, classes: Sequence[str]) -> None:
    try:
        numbers = list(map(float, classes))
    except ValueError:
        return
    if numbers != list(range(len(numbers))):
        warnings.warn(
            f"Column {column!r} holds numbers as strings, so each is a class, numbered from 0 in "
            f"the order {list(classes[:5])}. To train on the numbers themselves, cast the column.",
            stacklevel=2,
        )
