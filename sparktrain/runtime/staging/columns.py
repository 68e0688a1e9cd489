"""The columns that a fit is asked to read, checked against its frame before any row is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparktrain import nn
from sparktrain._util.checks import instance
from sparktrain.data.columns import (
    Columns,
    Encoding,
    RawEncoding,
    TableFeatures,
    by_name,
    lone_name,
)
from sparktrain.data.schema import Schema
from sparktrain.data.vocabulary import PADDING
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.staging.ids import split_label, split_vocabularies


def checked_columns(
    schema: Schema,
    features: Any,
    label: Any,
    weight: str | None,
    *,
    collates: bool,
    tables: Mapping[Any, TableFeatures] | None = None,
) -> Columns:
    """`tables` encode some of the `features`."""
    if collates and tables and len(tables) == len(by_name(features)):
        raise ConfigurationError(
            "A TableEncoder's columns bypass collate, and features= has no others. List those "
            "that collate reads too, as in features={'table': table, 'note': 'note'}."
        )
    label, known = split_label(label)
    labels = by_name(label).values()
    if not all(isinstance(name, str) for name in labels) or label == {}:
        raise ConfigurationError(
            "label must be a column or a Vocabulary, a mapping from names to those, or None, not "
            f"{label!r}."
        )
    if weight is not None:
        instance("weight", weight, str, "'trust'")
    plain = (column for name, column in by_name(label).items() if name not in known)
    made = [column for column in plain if collates and column not in schema]
    encoding = _encoding(features, collates=collates).with_tables(tables or {})
    columns = Columns(encoding, label, weight, made, label_vocabularies=known)
    if type(columns.encoding) not in (Encoding, RawEncoding):  # a table's reads in its own way
        return columns
    read = list(columns.label_columns.values())
    for name in read:
        schema[name].collation.checked(schema[name].name)
    return replace(columns.on(schema), collations=schema.collations(read))


def _encoding(features: Any, *, collates: bool) -> Encoding:
    if isinstance(features, Encoding):
        return features
    features, vocabularies = split_vocabularies(features)
    if collates and None in vocabularies:  # to `collate`, a lone input is known by its column
        name = lone_name(Encoding(features).columns)
        features, vocabularies = {name: features}, {name: vocabularies[None]}
    encoding = RawEncoding(features) if collates else Encoding(features)
    # Even an empty mapping would show in the fingerprint, which stored checkpoints must match.
    return encoding.with_vocabularies(vocabularies) if vocabularies else encoding


def with_element_names(schema: Schema, columns: Columns) -> Columns:
    """Note the names of the Vectors' elements. One that is noted already must keep its place."""
    found = dict(columns.facts.element_names)
    for field in schema.readable(columns.encoding.columns):
        then = {name: at for at, name in enumerate(found.get(field.name.lower(), ())) if name}
        for name, now in {name: at for at, name in enumerate(field.element_names)}.items():
            if then.get(name, now) != now:
                raise ConfigurationError(
                    f"In column {field.name!r}, the element {name!r} has the place {now}, but for "
                    f"initial it had {then[name]}. Assemble the Vector in that order and with the "
                    "same fitted stages, or fit without initial."
                )
        if field.element_names:
            found[field.name.lower()] = list(field.element_names)
    return replace(columns, facts=replace(columns.facts, element_names=found))


def require_padding_left_out(network: nn.Module, schema: Schema, encoding: Encoding) -> None:
    """Of the bags with room for a vocabulary of arrays, the smallest are taken to read it."""
    bags = [layer for _, layer in network.named_modules() if isinstance(layer, nn.EmbeddingBag)]
    sizes = [bag.weight.shape[0] for bag in bags]
    for name, known in encoding.vocabularies.items():
        arrays = [column for column in encoding.sources[name] if schema[column].depth]
        size = min((size for size in sizes if size >= len(known)), default=None)
        for bag, own in zip(bags, sizes, strict=True):
            if arrays and own == size and bag.padding_idx != PADDING:
                raise ConfigurationError(
                    f"The input of {arrays[0]!r} pads its arrays with {PADDING}, which "
                    f"{bag!r} would take for an id. Give it padding_idx={PADDING}."
                )
