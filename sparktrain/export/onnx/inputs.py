"""The graph's inputs for a model that takes numbers, or ids through vocabularies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Encoding, from_names
from sparktrain.data.vocabulary import PADDING, UNKNOWN, KnownIds
from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx.graph import FLOAT, Graph, Value
from sparktrain.export.onnx.keys import KnownTexts

_LONE_INPUT = "input"


def plain_inputs(graph: Graph, encoding: Encoding, samples: Mapping[Any, Array]) -> Any:
    """They are the network's own, under its names for them."""
    values = {}
    for name, sample in samples.items():
        title, columns = name or _LONE_INPUT, encoding.sources[name]
        if name in encoding.vocabularies:
            value = _ids(graph, title, encoding.vocabularies[name], are_arrays=sample.ndim > 1)
        else:
            sample = sample.astype(FLOAT) if sample.dtype.kind == "f" else sample
            about = f"The column{'s' * (len(columns) > 1)} {', '.join(columns)}."
            value = graph.input(title, sample.dtype, sample.shape[1:], about)
        values[name] = Value(value, sample)
    return from_names(values)


def _ids(graph: Graph, name: str, known: KnownIds, *, are_arrays: bool) -> str:
    dtype, filler = (np.int64, -1) if known.are_integers else (object, "")
    if are_arrays and known.numbered(pa.array([filler]), name)[0] != UNKNOWN:
        raise ConfigurationError(
            f"In ONNX, {filler!r} pads the arrays of {name!r}, but its vocabulary has that as an "
            "id. Remove it from the arrays before the vocabulary is fitted."
        )
    if are_arrays:
        ids = graph.input(name, dtype, [f"{name}_length"], f"Ids, padded with {filler!r}.")
    else:
        ids = graph.input(name, dtype, [], "An id.")
    padding: dict[Any, int] = {filler: PADDING} if are_arrays else {}
    if known.are_integers:
        numbers = dict(zip(known.ids.to_pylist(), known.numbers.to_pylist(), strict=True))
        return graph.looked_up(ids, numbers | padding, UNKNOWN)

    def numbered(texts: pa.Array) -> Array:
        return np.asarray(known.numbered(texts, name))

    texts = KnownTexts(name, known.ids.to_pylist(), known.rule, numbered, UNKNOWN)
    return texts.found(graph, ids, padding)
