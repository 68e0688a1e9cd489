"""A whole model as a graph: its inputs, its network or one part of that, and its outputs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparktrain import nn
from sparktrain._util import trees
from sparktrain._util.arrays import Array, SparseBatch
from sparktrain.data.columns import Batch, Columns, RawEncoding, by_name
from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx.graph import FLOAT, Graph, floats
from sparktrain.export.onnx.inputs import plain_inputs
from sparktrain.export.onnx.layers import converted
from sparktrain.export.onnx.tables import table_inputs, table_outputs
from sparktrain.export.onnx.torch_modules import torch_module
from sparktrain.inference.predictor import Predictor
from sparktrain.nn.binding import bind
from sparktrain.nn.module import Context, Module
from sparktrain.pytorch.module import TorchModule
from sparktrain.tabular.encoding import TableEncoding

_SAMPLE_ROWS = 3  # torch would take a length of 0 or 1 for a constant
_MOST_OFFSET = 2**14  # in deviations, of which float32 then keeps three digits
_CONSTANT = 1e-5  # a variance that small is lost in the layer's eps


class Exported(NamedTuple):
    """A file's bytes, what each input holds, and the outputs' names."""

    data: bytes
    inputs: dict[str, str]
    outputs: list[str]


def exported(predictor: Predictor, columns: Columns, example: Any, classes: Any) -> Exported:
    encoding, graph = columns.encoding, Graph()
    if isinstance(encoding, RawEncoding):
        raise ConfigurationError(
            "ONNX can't express collate, which is Python code. Serve the model with predict or "
            "MLflow, or give model.to_torch() to torch's own exporter."
        )
    _require_room_in_floats(predictor.weights)
    weights = {x: floats(w) if w.dtype.kind == "f" else w for x, w in predictor.weights.items()}
    network = bind(predictor.network, Context(FLOAT), weights)
    if isinstance(encoding, TableEncoding):
        inputs = table_inputs(graph, encoding)
    else:
        _require_room_for_inputs(columns)
        inputs = plain_inputs(graph, encoding, _samples(predictor, columns, example))
    outputs = _through(graph, network, inputs, predictor.method)
    if isinstance(encoding, TableEncoding) and predictor.method is None:
        table_outputs(graph, encoding, outputs)
    else:
        _plain_outputs(graph, outputs, predictor)
    graph.drop_unused()
    metadata = {"classes": json.dumps(classes, default=str)} if classes else {}
    return Exported(graph.to_bytes(metadata), graph.inputs, graph.outputs)


def _require_room_for_inputs(columns: Columns) -> None:
    for name, sources in columns.encoding.sources.items():
        if (name or "") in columns.facts.doubles:
            raise ConfigurationError(
                f"ONNX computes in float32, but some values in {sources} differ only in digits "
                "that float32 lacks, as timestamps do. Subtract their offset before the fit, or "
                "serve the model with predict."
            )


def _require_room_in_floats(weights: Mapping[str, Array]) -> None:
    """Batch normalization knows what it gets, such as timestamps that vary in their last digits."""
    for name, mean in weights.items():
        variance = weights.get(name.removesuffix("running_mean") + "running_var")
        if variance is None:
            continue
        is_lost = (variance > _CONSTANT) & (np.abs(mean) > _MOST_OFFSET * np.sqrt(variance))
        for at in np.flatnonzero(is_lost)[:1]:
            raise ConfigurationError(
                f"ONNX computes in float32, which can't tell apart values of {mean[at]:.6g} that "
                f"vary by {np.sqrt(variance[at]):.3g}, as {name!r} has them. Subtract that offset "
                "before the fit, or serve the model with predict."
            )


def _samples(predictor: Predictor, columns: Columns, example: Any) -> Mapping[Any, Array]:
    """A few rows of each input, as the network gets them."""
    encoding = columns.encoding
    if example is not None:
        assert predictor.collator
        batch = predictor.collator(Batch(encoding.in_memory(example, FLOAT), None), (0,))
        first_rows = {
            name: x[np.zeros(_SAMPLE_ROWS, int)] for name, x in by_name(batch.inputs).items()
        }
        return {
            name: x.to_dense() if isinstance(x, SparseBatch) else x
            for name, x in first_rows.items()
        }
    facts = {one.name: one for one in columns.facts.inputs}
    if facts:
        return {
            name: np.zeros(
                (_SAMPLE_ROWS, *facts[name].shape),
                bool if name in columns.facts.booleans else facts[name].dtype,
            )
            for name in encoding.sources
        }
    first = predictor.network
    while isinstance(first, nn.Sequential):
        first = next(iter(first._children.values()))
    if None in encoding.sources and isinstance(first, nn.Linear):
        return {None: np.zeros((_SAMPLE_ROWS, first.in_features), FLOAT)}
    raise ConfigurationError(
        "This model was saved without the shapes of its inputs. Call to_onnx with example=, a row "
        "or more as predict takes them."
    )


def _through(graph: Graph, network: Module, inputs: Any, method: str | None) -> Any:
    if method is None:
        return converted(graph, network, inputs)
    if isinstance(network, TorchModule):
        return torch_module(graph, network, inputs, method)
    if (part := dict(network.named_modules()).get(method)) is None:
        raise ConfigurationError(
            f"ONNX can't express the method {method!r}, which is Python code. Name a submodule."
        )
    if isinstance(inputs, dict):
        inputs = next((inputs[x] for x in method.split(".") if x in inputs), inputs)
    return converted(graph, part, inputs)


def _plain_outputs(graph: Graph, outputs: Any, predictor: Predictor) -> None:
    """Those that `predict` gives. An axis between the first and the last may vary, as tokens do."""
    named = {name: one for name, one in trees.named_leaves(outputs) if one.shape}
    if predictor.gives_logits(named):
        named = {"": named["logits"]}
    for name, one in named.items():
        shape = [*[None] * (len(one.shape) - 2), *one.shape[1:][-1:]]
        graph.output(name or "output", one.name, one.dtype, shape)
