"""What a fit concludes about its columns, once it has read all their rows."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sparktrain.data.columns import ColumnFacts, Columns, InputFacts
from sparktrain.data.stats import DatasetStats
from sparktrain.errors import DataError

_MOST_PADDING = 256  # so that one very long array widens only its own batch


def column_facts(
    stats: Sequence[DatasetStats], columns: Columns, known_classes: Mapping[str, Sequence[str]]
) -> ColumnFacts:
    """Of the training rows, and any validation rows. `known_classes` keep their numbers."""
    training = stats[0]
    classes = {column: list(known_classes.get(column, x)) for column, x in training.classes.items()}
    for column, values in classes.items():
        _warn_if_numbers(column, values)
        for part in stats:
            require_known(column, part.classes.get(column, ()), values)
    return ColumnFacts(
        classes=classes,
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
    )


def _input_facts(training: DatasetStats, columns: Columns) -> Iterator[InputFacts]:
    for key, field in training.row_format.by_role["input"]:
        if field.kind != "raw":
            yield InputFacts(field.name, field.dtype or "float32", list(field.shape))
        elif field.name in columns.encoding.vocabularies:
            longest = training.longest[columns.sources("input", field.name)[0]]
            yield InputFacts(field.name, "int64", [min(max(longest, 1), _MOST_PADDING)])
        else:  # for collate, under Arrow's name for the type
            yield InputFacts(field.name, str(training.row_format.ragged.field(key).type), [])


def require_known(column: str, labels: Iterable[str], classes: Sequence[str]) -> None:
    if strangers := sorted(set(labels) - set(classes)):
        raise DataError(
            f"Column {column!r} has the labels {strangers[:5]}, but the model's classes are "
            f"{list(classes[:20])}. Spell them as in training, or leave out those rows."
        )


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
