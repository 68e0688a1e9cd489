"""Between the `Vocabulary` and `Hashed` of a user's arguments, and the numberings of `Columns`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparktrain.data.columns import (
    Columns,
    Name,
    Numbering,
    by_name,
    keeps_numbers,
    label_key,
    lone_name,
)
from sparktrain.data.hashed import Hashed, HashedIds
from sparktrain.data.vocabulary import KnownIds
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.vocabularies import Vocabulary


def split_vocabularies(given: Any) -> tuple[Any, dict[Name, Numbering]]:
    """`features` with columns in the place of ids, and their numberings by the inputs' names."""
    columns, numberings = by_name(given), dict[Name, Numbering]()
    for name, one in columns.items():
        if isinstance(one, Vocabulary):
            columns[name], numberings[name] = one.column, one.known
        elif isinstance(one, Hashed):
            columns[name] = one.columns if len(one.columns) > 1 else one.columns[0]
            numberings[name] = one.numbering
    return columns if isinstance(given, Mapping) else columns.get(None), numberings


def split_label(given: Any) -> tuple[Any, dict[Name, KnownIds]]:
    """`label` with columns in the place of vocabularies, and their ids by the labels' names."""
    label, numberings = split_vocabularies(given)
    known = {name: x for name, x in numberings.items() if not isinstance(x, HashedIds)}
    if len(known) < len(numberings):
        raise ConfigurationError(
            "A label can't be Hashed, since a bucket doesn't say which id was predicted. Use a "
            "Vocabulary."
        )
    return label, known


def reading_other_columns(fitted: Columns, features: Any, label: Any) -> Columns:
    """A fit's columns, with others in the place of some. Those inherit their facts."""
    columns = fitted
    if features is not None:
        features, numberings = split_vocabularies(features)
        columns = replace(columns, encoding=fitted.encoding.reading_from(features))
        _require_own("features", numberings, fitted.encoding.vocabularies)
    if label is not None:
        label, known = split_label(label)
        columns = replace(columns, label=label)
        if not fitted.label_vocabularies.keys() <= columns.labels.keys():
            raise ConfigurationError(
                "This model has a vocabulary as a label, so label= must have the form and the "
                f"names that it had in the fit: {fitted.label!r}."
            )
        _require_own("label", known, fitted.label_vocabularies)
    return replace(columns, facts=fitted.facts_for(columns))


def vocabularies_of(columns: Columns) -> dict[str, Vocabulary | Hashed]:
    """Those of the inputs by their names, and those of the labels by their columns."""
    found = {}
    for name, ids in columns.encoding.vocabularies.items():
        sources = columns.encoding.sources[name]
        found[name or lone_name(sources)] = _public(ids, sources)
    for name, known in columns.label_vocabularies.items():
        found[label_key(columns, name)] = Vocabulary(columns.labels[name], known)
    return found


def _public(ids: Numbering, columns: Sequence[str]) -> Vocabulary | Hashed:
    return ids.for_columns(columns) if isinstance(ids, HashedIds) else Vocabulary(columns[0], ids)


def _require_own(
    argument: str, given: Mapping[Name, Numbering], fitted: Mapping[Name, Numbering]
) -> None:
    for name, ids in given.items():
        own = fitted.get(name)
        if isinstance(ids, HashedIds) and isinstance(own, HashedIds):
            ids = replace(ids, columns=own.columns)  # only a fit finds out about those
        if own is None or len(own) != len(ids) or not keeps_numbers(ids, own):
            raise ConfigurationError(
                f"A model numbers ids with the vocabularies of its fit, and {argument}= has "
                "another. Name only the column."
            )
