"""The columns that a fit is asked to read, checked against its frame before any row is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparktrain import nn
from sparktrain._util.checks import instance
from sparktrain.data.columns import Columns, Encoding, Label, RawEncoding, by_name
from sparktrain.data.schema import Schema
from sparktrain.data.vocabulary import PADDING
from sparktrain.errors import ConfigurationError
from sparktrain.runtime.vocabularies import split_vocabularies


def checked_columns(
    schema: Schema, features: Any, label: Label, weight: str | None, *, collates: bool
) -> Columns:
    labels = by_name(label).values()
    if not all(isinstance(name, str) for name in labels) or label == {}:
        raise ConfigurationError(
            f"label must be a column, a mapping from names to columns, or None, not {label!r}."
        )
    if weight is not None:
        instance("weight", weight, str, "'trust'")
    label = dict(label) if isinstance(label, Mapping) else label
    made = [name for name in labels if collates and name not in schema]
    columns = Columns(_encoding(features, collates=collates), label, weight, made)
    if type(columns.encoding) not in (Encoding, RawEncoding):  # a table's reads in its own way
        return columns
    read = list(columns.label_columns.values())
    for name in read:
        schema[name].collation.checked(schema[name].name)
    return replace(
        columns, encoding=columns.encoding.on(schema), collations=schema.collations(read)
    )


def _encoding(features: Any, *, collates: bool) -> Encoding:
    if isinstance(features, Encoding):
        return features
    features, vocabularies = split_vocabularies(features)
    encoding = RawEncoding(features) if collates else Encoding(features)
    if collates:  # to `collate`, a lone input is known by its column
        vocabularies = {name or features: known for name, known in vocabularies.items()}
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
        field = schema[encoding.sources[name][0]]
        size = min((size for size in sizes if size >= len(known)), default=None)
        for bag, own in zip(bags, sizes, strict=True):
            if field.depth and own == size and bag.padding_idx != PADDING:
                raise ConfigurationError(
                    f"The vocabulary of {field.name!r} pads its arrays with {PADDING}, which "
                    f"{bag!r} would take for an id. Give it padding_idx={PADDING}."
                )
