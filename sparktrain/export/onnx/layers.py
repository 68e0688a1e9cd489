"""Each built-in layer as ONNX's operators, as it computes outside training."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sparktrain import nn
from sparktrain._util.arrays import Array
from sparktrain._util.groups import input_of_branch
from sparktrain.errors import ConfigurationError
from sparktrain.export.onnx.graph import FLOAT, Bag, Graph, Value, floats, integers
from sparktrain.export.onnx.torch_modules import torch_module
from sparktrain.nn.module import Module, run_forward
from sparktrain.nn.plans import is_as_built
from sparktrain.pytorch.module import TorchModule
from sparktrain.tabular.layers import (
    CoarseBins,
    ColumnDropout,
    Gates,
    OneHot,
    Pick,
    PiecewiseLinear,
    WordBag,
)
from sparktrain.tabular.members import Members, Mixture, parts_of
from sparktrain.tabular.stacks import Bypass, GatedLinear, StackedLinear

_MOST_FLOAT_IDS = 2**24
_PLAIN = {
    nn.ReLU: "Relu",
    nn.Tanh: "Tanh",
    nn.Sigmoid: "Sigmoid",
    nn.Identity: "Identity",
    nn.Dropout: "Identity",
    ColumnDropout: "Identity",
}


def convert(graph: Graph, layer: Module, x: Any) -> Any:
    """Add a bound layer to the graph. It takes and returns `Value`s."""
    if type(layer).forward is TorchModule.forward and isinstance(layer, TorchModule):
        return torch_module(graph, layer, x)
    if type(layer) is Members:
        return _members(graph, layer, x)
    kind = next((one for one in type(layer).__mro__ if one in _CONTAINERS or one in _LEAVES), None)
    if kind is None or not is_as_built(layer):
        raise ConfigurationError(
            f"ONNX can't express {type(layer).__name__}, whose forward is Python code of your own. "
            "Write it with built-in layers or as a torch module, or serve the model with predict."
        )
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](graph, layer, x)
    sample = run_forward(layer, samples(x))  # which also checks that the input suits the layer
    return Value(_LEAVES[kind](graph, layer, x), sample)


def samples(x: Any) -> Any:
    return {name: one.sample for name, one in x.items()} if isinstance(x, dict) else x.sample


def _as_float(graph: Graph, x: Value) -> str:
    return x.name if x.dtype == FLOAT else graph.cast(x.name, FLOAT)


def _sequential(graph: Graph, layer: nn.Sequential, x: Any) -> Any:
    for child in layer.named_layers.values():
        x = convert(graph, child, x)
    return x


def _residual(graph: Graph, layer: nn.Residual, x: Value) -> Value:
    body, shortcut = (convert(graph, child, x) for child in layer.named_layers.values())
    return Value(
        graph.op("Add", _as_float(graph, body), _as_float(graph, shortcut)), floats(body.sample)
    )


def _cross_network(graph: Graph, layer: nn.CrossNetwork, x: Value) -> Value:
    x0 = crossed = Value(_as_float(graph, x), run_forward(layer, samples(x)))
    for linear in layer.named_layers.values():
        product = graph.op("Mul", x0.name, convert(graph, linear, crossed).name)
        crossed = Value(graph.op("Add", product, crossed.name), x0.sample)
    return crossed


def _branches(graph: Graph, layer: nn.Branches, x: Any) -> Any:
    outputs = {
        name: convert(graph, child, input_of_branch(x, name, layer.named_layers))
        for name, child in layer.named_layers.items()
    }
    if layer.join is None:
        return outputs
    parts = [_as_float(graph, y) for y in outputs.values()]
    parts = [
        graph.with_axis(x) if len(y.shape) == 1 else x
        for x, y in zip(parts, outputs.values(), strict=True)
    ]
    if layer.join == "concat":
        joined = graph.joined(parts, -1)
    else:
        joined = functools.reduce(
            functools.partial(graph.op, "Add" if layer.join == "sum" else "Mul"), parts
        )
    return Value(joined, run_forward(layer, samples(x)))


def _members(graph: Graph, layer: Members, x: Any) -> Value:
    outputs = [convert(graph, member, x) for member in parts_of(layer).values()]
    return Value(graph.op("Mean", *(one.name for one in outputs)), outputs[0].sample)


def _mixture(graph: Graph, layer: Mixture, x: Any) -> Value:
    views = [convert(graph, view, x).name for view in layer.named_layers.values()]
    sample = run_forward(layer, samples(x))
    shares = np.repeat(layer.shares() / layer.members, layer.members)
    apart = graph.op("Reshape", graph.joined(views), integers(0, len(shares), sample.shape[1]))
    return Value(graph.summed(graph.op("Mul", apart, floats(shares[:, None])), 1), sample)


def _bypass(graph: Graph, layer: Bypass, x: Value) -> Value:
    places = np.arange(x.shape[1], dtype=np.int64).reshape(layer.members, -1)
    hidden, passed = (one.ravel() for one in np.split(places, [layer.width], axis=1))
    given = Value(graph.op("Gather", x.name, hidden, axis=1), x.sample[:, hidden])
    y = convert(graph, layer.named_layers["body"], given)
    return Value(graph.op("Add", y.name, graph.op("Gather", x.name, passed, axis=1)), y.sample)


def _plain(graph: Graph, layer: Module, x: Value) -> str:
    kind = next(name for one, name in _PLAIN.items() if isinstance(layer, one))
    return x.name if kind == "Identity" else graph.op(kind, _as_float(graph, x))


def _silu(graph: Graph, layer: nn.SiLU, x: Value) -> str:
    value = _as_float(graph, x)
    return graph.op("Mul", value, graph.op("Sigmoid", value))


def _gelu(graph: Graph, layer: nn.GELU, x: Value) -> str:
    return graph.op("Gelu", _as_float(graph, x), approximate=layer.approximate)


def _linear(graph: Graph, layer: nn.Linear, x: Value) -> str:
    y = graph.op("MatMul", _as_float(graph, x), layer.weight.value.T)
    return graph.op("Add", y, layer.bias.value) if layer.bias else y


def _convolution(graph: Graph, layer: nn.Conv2d, x: Value) -> str:
    (top, bottom), (left, right) = layer.margins
    weights = [one.value for one in (layer.weight, layer.bias) if one]
    sizes = {
        "strides": layer.stride,
        "dilations": layer.dilation,
        "pads": [top, left, bottom, right],
    }
    return graph.op("Conv", _as_float(graph, x), *weights, **sizes)


def _pooling(graph: Graph, layer: nn.MaxPool2d | nn.AvgPool2d, x: Value) -> str:
    sizes = {"kernel_shape": layer.kernel_size, "strides": layer.stride, "pads": layer.padding * 2}
    if isinstance(layer, nn.MaxPool2d):
        return graph.op("MaxPool", _as_float(graph, x), **sizes)
    return graph.op("AveragePool", _as_float(graph, x), count_include_pad=1, **sizes)


def _batch_norm(graph: Graph, layer: nn.BatchNorm1d, x: Value) -> str:
    weight = layer.weight.value if layer.weight else np.ones(layer.num_features)
    bias = layer.bias.value if layer.bias else np.zeros(layer.num_features)
    arrays = map(floats, (weight, bias, layer.running_mean.value, layer.running_var.value))
    return graph.op("BatchNormalization", _as_float(graph, x), *arrays, epsilon=layer.eps)


def _layer_norm(graph: Graph, layer: nn.LayerNorm, x: Value) -> str:
    weight = layer.weight.value if layer.weight else np.ones(layer.shape, FLOAT)
    arrays = [weight, layer.bias.value] if layer.bias else [weight]
    options = {"axis": -len(layer.shape), "epsilon": layer.eps}
    return graph.op("LayerNormalization", _as_float(graph, x), *arrays, **options)


def _reshape(graph: Graph, layer: nn.Flatten | nn.Unflatten, x: Value) -> str:
    """In a new shape, 0 keeps an axis as it is. With no rows, a -1 would have no solution."""
    kept = (layer.start_dim if isinstance(layer, nn.Flatten) else layer.dim) % len(x.shape)
    sizes = run_forward(layer, x.sample).shape[kept:]
    return graph.op("Reshape", x.name, integers(*[0] * kept, *sizes))


def _embedding(graph: Graph, layer: nn.Embedding | nn.EmbeddingBag, x: Value) -> str:
    """ONNX would count a negative id from the end, so it becomes one that is out of range."""
    ids, table = graph.cast(x.name, np.int64), layer.weight.value
    if x.dtype == FLOAT and len(table) > _MOST_FLOAT_IDS:
        raise ConfigurationError(
            f"In ONNX, {layer!r} would get its ids as float32, which rounds those beyond "
            f"{_MOST_FLOAT_IDS:,}. Fit with a named input, such as features={{'id': ...}}."
        )
    ids = graph.op("Where", graph.op("Less", ids, integers(0)), integers(len(table)), ids)
    return graph.op("Gather", table, ids)


def _embedding_bag(graph: Graph, layer: nn.EmbeddingBag, x: Value) -> str:
    if len(x.shape) == 1:
        x = Value(graph.with_axis(x.name), x.sample[:, None])
    rows = _embedding(graph, layer, x)
    padding = integers(-1 if layer.padding_idx is None else layer.padding_idx)
    is_padding = graph.with_axis(graph.op("Equal", graph.cast(x.name, np.int64), padding), 2)
    count = graph.summed(graph.op("Where", is_padding, floats(0), floats(1)), 1)
    if layer.mode == "max":
        counted = graph.op("Where", is_padding, floats(-np.inf), rows)
        largest = graph.op("ReduceMax", counted, integers(1), keepdims=0)
        return graph.op("Where", graph.op("Greater", count, floats(0)), largest, floats(0))
    total = graph.summed(graph.op("Where", is_padding, floats(0), rows), 1)
    return (
        total if layer.mode == "sum" else graph.op("Div", total, graph.op("Max", count, floats(1)))
    )


def _piecewise(graph: Graph, layer: PiecewiseLinear, x: Value) -> str:
    columns, middles, gains = layer.bin_table
    places = graph.op("Gather", x.name, columns.astype(np.int64), axis=1)
    fullness = graph.op("Clip", graph.op("Sub", places, middles), floats(-0.5), floats(0.5))
    return graph.op("Mul", fullness, floats(gains))


def _coarse_bins(graph: Graph, layer: CoarseBins, x: Value) -> str:
    places = graph.op("Min", x.name, graph.op("Div", x.name, floats(layer.strides)))
    return _piecewise(graph, layer, Value(places, x.sample))


def _pick(graph: Graph, layer: Pick, x: Value) -> str:
    return graph.op("Gather", x.name, layer.columns, axis=1)


def _one_hot(graph: Graph, layer: OneHot, x: dict[str, Value]) -> str:
    found = _pick(graph, layer.pick, x["categories"])
    return graph.cast(graph.op("Equal", found, layer.slots.astype(np.int64)), FLOAT)


def _stacked_linear(graph: Graph, layer: StackedLinear, x: Value) -> str:
    return graph.op(
        "Add", _each_members_product(graph, x.name, layer.weight.value), layer.bias.value
    )


def _gated_linear(graph: Graph, layer: GatedLinear, x: Value) -> str:
    of_shared, of_own = layer.gated_weights()
    y: Any = layer.bias.value
    if of_shared.size:
        shared = graph.op("Gather", x.name, integers(*range(layer.shared_width)), axis=1)
        y = graph.op("Add", graph.op("MatMul", shared, of_shared.reshape(layer.bias.size, -1).T), y)
    if of_own.size:
        own = graph.op("Gather", x.name, layer.own_places.astype(np.int64), axis=1)
        y = graph.op("Add", _each_members_product(graph, own, of_own), y)
    return str(y)


def _each_members_product(graph: Graph, x: str, weights: Array) -> str:
    members, outputs, inputs = weights.shape
    apart = graph.op("Reshape", x, integers(0, members, inputs))
    y = graph.op("MatMul", graph.op("Transpose", apart, perm=[1, 0, 2]), weights.swapaxes(1, 2))
    by_row = graph.op("Transpose", y, perm=[1, 0, 2])
    return graph.op("Reshape", by_row, integers(0, members * outputs))


def _gates(graph: Graph, layer: Gates, x: Value) -> str:
    return graph.op("Mul", x.name, layer.forward(np.ones_like(x.sample[:1]))[0])


def _word_bag(graph: Graph, layer: WordBag, x: Bag) -> str:
    rows = graph.op("Gather", floats(layer.gain * layer.weight.value), x.columns)
    return graph.summed(graph.op("Mul", rows, graph.with_axis(x.values, 2)), 1)


_CONTAINERS: dict[type, Callable[..., Any]] = {
    nn.Sequential: _sequential,
    nn.Residual: _residual,
    nn.CrossNetwork: _cross_network,
    nn.Branches: _branches,
    Mixture: _mixture,
    Bypass: _bypass,
}
_LEAVES: dict[type, Callable[..., str]] = {
    **dict.fromkeys(_PLAIN, _plain),
    nn.SiLU: _silu,
    nn.GELU: _gelu,
    nn.Linear: _linear,
    nn.Conv2d: _convolution,
    nn.MaxPool2d: _pooling,
    nn.AvgPool2d: _pooling,
    nn.BatchNorm1d: _batch_norm,
    nn.BatchNorm2d: _batch_norm,
    nn.LayerNorm: _layer_norm,
    nn.Flatten: _reshape,
    nn.Unflatten: _reshape,
    nn.Embedding: _embedding,
    nn.EmbeddingBag: _embedding_bag,
    PiecewiseLinear: _piecewise,
    CoarseBins: _coarse_bins,
    Pick: _pick,
    OneHot: _one_hot,
    StackedLinear: _stacked_linear,
    GatedLinear: _gated_linear,
    Gates: _gates,
    WordBag: _word_bag,
}
