"""A table's model in the graph: from raw columns to the network, and from that to labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparktrain._util.arrays import SparseBatch
from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx import table_strings
from sparktrain.export.onnx.graph import FLOAT, Bag, Graph, Value, floats, integers
from sparktrain.export.onnx.table_numbers import Numbers
from sparktrain.tabular.encoding import QUANTILE_ROLES, TableEncoding, favoured, slot_count

_OF_LABELS = {"number": np.float64, "integer": np.int64, "boolean": np.bool_}


def table_inputs(graph: Graph, encoding: TableEncoding) -> dict[str, Any]:
    """The network's inputs, as `TableEncoding.inputs` makes them."""
    _check(encoding)
    numbers, inputs = Numbers(graph, encoding), {}

    def add(name: str, parts: list[str], width: int, dtype: Any = FLOAT) -> None:
        if parts:
            inputs[name] = Value(graph.joined(parts), np.zeros((1, width), dtype))

    if features := encoding.with_role(*QUANTILE_ROLES):
        add("quantiles", [numbers.quantiles()], sum(len(one["edges"]) for one in features))
    features = [one for one in encoding.used if "center" in one]
    add("scaled", list(map(numbers.scaled, features)), sum(len(x["center"]) for x in features))
    features = encoding.with_role("sparse")
    vectors = [numbers.finite(one["name"], one["width"]) for one in features]
    add("sparse", [graph.cast(x, FLOAT) for x in vectors], sum(x["width"] for x in features))
    slots = [
        numbers.level(one) if "levels" in one else table_strings.category(graph, encoding, one)
        for one in encoding.embedded
    ]
    add("categories", slots, len(slots), np.int64)
    return inputs | _tags(graph, encoding)


def table_outputs(graph: Graph, encoding: TableEncoding, outputs: Value) -> None:
    label, op = encoding.label, graph.op
    if encoding.classes is None:
        scaled = op("Mul", graph.cast(outputs.name, np.float64), np.array(label["scale"], float))
        amounts = op("Add", scaled, np.array(label["center"], float))
        graph.output("prediction", op("Squeeze", amounts, integers(1)), np.float64, [])
        return
    dtype: Any = _OF_LABELS.get(label["type"], object)
    labels = label["classes"] if dtype is object else encoding.classes.to_pylist()
    classes = np.array(labels, dtype)
    offsets = floats(favoured(np.zeros(len(classes)), label.get("thresholds")))
    best = op("ArgMax", op("Add", outputs.name, offsets), axis=1, keepdims=0)
    graph.output("prediction", op("Gather", classes, best), dtype, [])
    graph.output("probability", op("Softmax", outputs.name, axis=1), FLOAT, [len(classes)])


def _tags(graph: Graph, encoding: TableEncoding) -> dict[str, Any]:
    parts, rows = [], 0
    for feature in encoding.with_role("tags"):
        parts.append(table_strings.tags(graph, encoding, feature, rows))
        rows += slot_count(feature)
    if not parts:
        return {}
    columns, values = (graph.joined(some) for some in zip(*parts, strict=True))
    return {"words": Bag(columns, values, SparseBatch(integers(1), integers(0), floats([1]), rows))}


def _check(encoding: TableEncoding) -> None:
    if texts := [one["name"] for one in encoding.with_role("text")]:
        raise ConfigurationError(
            f"ONNX can't express the hashed words of the text column {texts[0]!r}. Fit without "
            "that column, or serve the model with predict or MLflow."
        )
