"""A whole model as a graph: its inputs, its network or one part of that, and its outputs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain import nn
from sparktrain._util import trees
from sparktrain._util.arrays import Array, SparseBatch
from sparktrain._util.groups import grouped, input_of_part
from sparktrain.data.columns import Batch, Columns, Encoding, RawEncoding, by_name, from_names
from sparktrain.data.facts import needs_doubles
from sparktrain.data.hashed import HashedIds
from sparktrain.data.vocabulary import PADDING, UNKNOWN, KnownIds
from sparktrain.errors import ConfigurationError, StorageError
from sparktrain.export.onnx.graph import FLOAT, SAMPLE_ROWS, Graph, Value, floats
from sparktrain.export.onnx.hashed import hashed_input
from sparktrain.export.onnx.keys import KnownTexts
from sparktrain.export.onnx.layers import convert
from sparktrain.export.onnx.tables import TableGraph
from sparktrain.export.onnx.torch_modules import torch_module
from sparktrain.inference.fitted import FittedNetwork
from sparktrain.inference.predictor import Predictor
from sparktrain.nn.binding import bind
from sparktrain.nn.module import Context, Module
from sparktrain.pytorch.module import TorchModule
from sparktrain.storage.folder import Folder
from sparktrain.storage.locations import Location
from sparktrain.storage.lock import in_turn

_CONSTANT = 1e-5  # a variance that small is lost in a batch normalization's eps
_MOST_IDS = 50_000_000  # each is a Python object here, and an entry of a hash table when served
_LONE_INPUT = "input"


def export_onnx(
    fitted: FittedNetwork, path: Location, method: str | None, example: Any, *, overwrite: bool
) -> tuple[dict[str, str], list[str]]:
    """Write the file. Returns what each of its inputs holds, and the names of its outputs."""
    folder, name = Folder.of_file(path)
    with in_turn(folder, name):
        if not overwrite and name in folder.names():
            raise StorageError(
                f"{folder.location}/{name} exists already. Pass overwrite=True, or another path."
            )
        graph = _graph(fitted, method, example)
        metadata = {"classes": json.dumps(fitted.classes, default=str)} if fitted.classes else {}
        folder.replace_file(name, graph.to_bytes(metadata))
    return graph.inputs, graph.outputs


def _graph(fitted: FittedNetwork, method: str | None, example: Any) -> Graph:
    graph, encoding = TableGraph(), fitted.columns.encoding
    if isinstance(encoding, RawEncoding):
        raise ConfigurationError(
            "ONNX can't express collate, which is Python code. Serve the model with predict or "
            "MLflow, or give model.to_torch() to torch's own exporter."
        )
    encoding = encoding if method is None else fitted.encoding_for(method, encoding.names)
    columns = replace(fitted.columns, encoding=encoding)
    for values in _values_beyond_float32(fitted.weights, columns):
        raise ConfigurationError(
            f"ONNX computes in float32, but {values} differ only in digits that float32 lacks, as "
            "timestamps do. Subtract their offset before the fit, or serve the model with predict."
        )
    predictor = fitted.new_predictor(columns, method)
    weights = {x: floats(w) if w.dtype.kind == "f" else w for x, w in fitted.weights.items()}
    network = bind(fitted.network, Context(FLOAT), weights)
    inputs: dict[Any, Any] = {}
    for name, table in encoding.tables.items():
        inputs |= grouped(name, graph.table_inputs(table))
    if others := encoding.without_tables():
        samples = _samples(predictor, replace(columns, encoding=others), example)
        inputs |= _plain_inputs(graph, others, samples)
    outputs = _add_network(graph, network, from_names(inputs), method)
    if fitted.table and method is None:
        fitted.table.label.to_onnx(graph, outputs.name)
    else:
        _plain_outputs(graph, outputs, predictor)
    graph.drop_unused()
    return graph


def _values_beyond_float32(weights: Mapping[str, Array], columns: Columns) -> Iterator[str]:
    """The fit has measured its inputs of doubles, and a batch normalization all that it gets."""
    for name, mean in weights.items():
        variance = weights.get(name.removesuffix("running_mean") + "running_var")
        if variance is not None:
            is_lost = (variance > _CONSTANT) & needs_doubles(mean, np.sqrt(variance))
            yield from (f"values of {one:.6g} in {name!r}" for one in mean[is_lost])
    for input_name, sources in columns.encoding.sources.items():
        if (input_name or "") in columns.facts.doubles:
            yield f"some values in {sources}"


def _plain_inputs(
    graph: Graph, encoding: Encoding, samples: Mapping[Any, Array]
) -> dict[Any, Value]:
    """They are the network's own, under its names for them."""
    values = {}
    for name, sample in samples.items():
        title, columns = name or _LONE_INPUT, encoding.sources[name]
        if isinstance(ids := encoding.vocabularies.get(name), HashedIds):
            value = hashed_input(graph, title, ids, columns)
        elif ids is not None:
            value = _ids(graph, title, ids, are_arrays=sample.ndim > 1)
        else:
            sample = sample.astype(FLOAT) if sample.dtype.kind == "f" else sample
            about = f"The column{'s' * (len(columns) > 1)} {', '.join(columns)}."
            value = graph.input(title, sample.dtype, sample.shape[1:], about)
        values[name] = Value(value, sample)
    return values


def _ids(graph: Graph, name: str, known: KnownIds, *, are_arrays: bool) -> str:
    if known.table.count > _MOST_IDS:
        raise ConfigurationError(
            f"An ONNX file lists at most {_MOST_IDS:,} ids, but the vocabulary of {name!r} has "
            f"{known.table.count:,}. Export another part with method=, or serve it with predict."
        )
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
        return graph.look_up(ids, numbers | padding, UNKNOWN)

    def numbered(texts: pa.Array) -> Array:
        return np.asarray(known.numbered(texts, name))

    texts = KnownTexts(name, known.ids.to_pylist(), known.rule, numbered, UNKNOWN)
    return texts.found(graph, ids, padding)


def _samples(predictor: Predictor, columns: Columns, example: Any) -> Mapping[Any, Array]:
    """A few rows of each input, as the network gets them."""
    encoding = columns.encoding
    if example is not None:
        assert predictor.collator
        batch = predictor.collator(Batch(encoding.in_memory(example, FLOAT), None), (0,))
        first_rows = {
            name: x[np.zeros(SAMPLE_ROWS, int)] for name, x in by_name(batch.inputs).items()
        }
        return {
            name: x.to_dense() if isinstance(x, SparseBatch) else x
            for name, x in first_rows.items()
        }
    facts = {one.name: one for one in columns.facts.inputs}
    if facts:
        return {
            name: np.zeros(
                (SAMPLE_ROWS, *facts[name].shape),
                bool if name in columns.facts.booleans else facts[name].dtype,
            )
            for name in encoding.sources
        }
    first = predictor.network
    while isinstance(first, nn.Sequential):
        first = next(iter(first.named_layers.values()))
    if encoding.is_lone and isinstance(first, nn.Linear):
        return {None: np.zeros((SAMPLE_ROWS, first.in_features), FLOAT)}
    raise ConfigurationError(
        "This model was saved without the shapes of its inputs. Call to_onnx with example=, a row "
        "or more as predict takes them."
    )


def _add_network(graph: Graph, network: Module, inputs: Any, method: str | None) -> Any:
    if method is None:
        return convert(graph, network, inputs)
    if isinstance(network, TorchModule):
        return torch_module(graph, network, inputs, method)
    if (part := dict(network.named_modules()).get(method)) is None:
        raise ConfigurationError(
            f"ONNX can't express the method {method!r}, which is Python code. Name a submodule."
        )
    return convert(graph, part, input_of_part(inputs, method.split(".")))


def _plain_outputs(graph: Graph, outputs: Any, predictor: Predictor) -> None:
    """Those that `predict` gives. An axis between the first and the last may vary, as tokens do."""
    named = {name: one for name, one in trees.named_leaves(outputs) if one.shape}
    if predictor.gives_logits(named):
        named = {"": named["logits"]}
    for name, one in named.items():
        shape = [*[None] * (len(one.shape) - 2), *one.shape[1:][-1:]]
        graph.output(name or "output", one.name, one.dtype, shape)
