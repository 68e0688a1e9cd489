"""Going on from a table's model: a network for a wider encoding that answers as the old one did."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparktrain import nn
from sparktrain._util.arrays import Array
from sparktrain.errors import DataError
from sparktrain.nn.binding import first_values
from sparktrain.tabular import networks
from sparktrain.tabular.columns import CategoryColumn, QuantileColumn, VectorColumn
from sparktrain.tabular.columns.base import MISSING_SLOT, UNKNOWN_SLOT
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.layers import coarse_places, fullness, gain_of
from sparktrain.tabular.members import parts_of, with_parts
from sparktrain.tabular.networks import Run, Shape

_TABLES = {"inputs.categories.0.weight": "categories", "inputs.words.weight": "words"}
_MOST_ONE_HOT = 1000
_SPARSE, _GATES = "inputs.sparse.weight", "gates.weight"


class _Affine(NamedTuple):
    """The old values of a run of the head's inputs are `matrix @ new values + offset`."""

    matrix: Array
    offset: Array


class _Growth(NamedTuple):
    """The encoding and the shape of one part of a network, before and after."""

    old: TableEncoding
    new: TableEncoding
    shape: Shape
    wider: Shape


def grow(
    network: nn.Module,
    weights: Mapping[str, Array],
    old: TableEncoding,
    new: TableEncoding,
    *,
    sparse: bool,
) -> tuple[nn.Module, dict[str, Array]]:
    """Make a network for the new encoding, and weights with which it answers as the old one did.

    A new value starts as an unknown one. New bins, columns and classes start with no effect.

    Args:
        sparse: Whether a category's row changes, and decays, only in the steps that have it.
    """
    parts = parts_of(network)
    shapes = [networks.shape_of(part, old) for part in parts.values()]
    _check_one_hot(shapes, new)
    wider = [_for_grown_bins(x, old, new)._replace(sparse_categories=sparse) for x in shapes]
    whole = with_parts(network, [networks.network(new, shape) for shape in wider])
    values = first_values(whole, 0, np.dtype(np.float32))
    for prefix, shape, grown in zip(parts, shapes, wider, strict=True):
        before, after = (_under(prefix, one) for one in (weights, values))
        growth = _Growth(old, new, shape, grown)
        maps = _maps(growth)
        if not shape.members:
            _carry_over(before, after, growth, maps)
        for at in range(shape.members):
            _carry_over(_as_plain(before, at, shape), _as_plain(after, at, shape), growth, maps)
    return whole, values | {name: np.array(weights[name]) for name in weights.keys() & {"blend"}}


def _check_one_hot(shapes: Sequence[Shape], new: TableEncoding) -> None:
    """No embedding can take the place of an indicator for each value, and give the same answers."""
    for one in new.of_role(CategoryColumn):
        if len(one.values) > _MOST_ONE_HOT and any(one.name in x.one_hot for x in shapes):
            raise DataError(
                f"Column {one.name!r} had a few values when the initial model was made, and may "
                f"grow to {_MOST_ONE_HOT:,}, but it now has {len(one.values):,}. Fit without "
                f"initial, or set maxCategories={_MOST_ONE_HOT}."
            )


def _for_grown_bins(shape: Shape, old: TableEncoding, new: TableEncoding) -> Shape:
    """A number that has gained bins reads them singly, so that each old edge stays one."""
    before, after = networks.bin_counts(old), networks.bin_counts(new)
    return shape._replace(strides={x: n for x, n in shape.strides.items() if before[x] == after[x]})


def _as_plain(stack: Mapping[str, Array], member: int, shape: Shape) -> dict[str, Array]:
    """Views of one member's share of a stack's arrays, by their names in a plain network."""
    arrays = {}
    for name, array in stack.items():
        axis = 1 if name in _TABLES else 0
        own = np.split(array, shape.members, axis)[member]
        arrays[name] = own[0] if array.ndim == 3 or name == "first.gates" else own
    arrays[_GATES], weight, bias = (arrays.pop(f"first.{x}") for x in ("gates", "weight", "bias"))
    if not shape.hidden:
        return arrays | {"head.0.weight": weight, "head.0.bias": bias}
    width = shape.hidden[0]
    for name, array in (("weight", weight), ("bias", bias)):
        arrays[f"head.body.0.{name}"], arrays[f"head.shortcut.{name}"] = np.split(array, [width])
    return arrays


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {x.removeprefix(prefix): one for x, one in arrays.items() if x.startswith(prefix)}


def _carry_over(
    before: dict[str, Array], after: dict[str, Array], growth: _Growth, maps: Mapping[Run, _Affine]
) -> None:
    """Write one member's old weights into its new arrays."""
    old, new, shape, wider = growth
    values = {name: array.astype(np.float64) for name, array in before.items() if "head." in name}
    head = networks.head_names(shape)
    runs = networks.runs(old, shape), networks.runs(new, wider)
    old_gates = dict(zip(runs[0], before.get(_GATES, np.zeros(len(runs[0]))), strict=True))
    at_rest = 0 if shape.members else 1  # the factor of a gate of zero
    if "head.shortcut.bias" in values:  # a plain network has only the other
        values[head.first["head.shortcut.weight"]] += values["head.shortcut.bias"]
        values["head.shortcut.bias"] = np.zeros(new.label.output_count)
    for first, bias in head.first.items():
        columns = _split(values[first], runs[0])
        fresh = _split(after[first][: len(values[first])], runs[1])  # less new classes' rows
        for run, (matrix, offset) in maps.items():
            values[bias] += (at_rest + shape.gate_gain * old_gates[run]) * columns[run] @ offset
            columns[run] = columns[run] @ matrix
        parts = [columns.get(run, _unused(run, fresh[run])) for run in runs[1]]
        values[first] = np.concatenate(parts, axis=1)
    for name in head.last:
        values[name] = old.label.carry_over(values[name], new.label)
    if _GATES in after:
        values[_GATES] = np.array(list(map(old_gates.get, runs[1], after[_GATES])))
    if _SPARSE in after:
        values[_SPARSE] = before[_SPARSE]
    for name in _TABLES.keys() & after.keys():
        values[name] = _grow_table(before.get(name, after[name]), old, new, _TABLES[name])
    for name, array in after.items():
        array[...] = values[name]


def _split(weight: Array, runs: Mapping[Run, int]) -> dict[Run, Array]:
    parts = np.split(weight, np.cumsum(list(runs.values()))[:-1], axis=1)
    return dict(zip(runs, parts, strict=True))


def _unused(run: Run, fresh: Array) -> Array:
    """The head's weights for a column that was ignored. Either they or its embeddings are zero."""
    return fresh if run.branch in ("categories", "words") else np.zeros_like(fresh)


def _maps(growth: _Growth) -> dict[Run, _Affine]:
    """For the runs whose values change their meaning."""
    old, new, shape, _ = growth
    grown: dict[str, Any] = {one.name: one for one in new.all_features}
    maps = {}
    for before in old.of_role(QuantileColumn):
        for at in range(len(before.edges)):
            run = Run("quantiles", before.name, at)
            maps[run] = _of_bins(before, grown[before.name], run, growth)
    for name in shape.one_hot:
        rows = _old_slots(old, new, "categories")[name]
        matrix = np.eye(old.sizes("categories")[name])[:, rows]
        maps[Run("one_hot", name)] = _Affine(matrix, np.zeros(len(matrix)))
    for vector in old.of_role(VectorColumn):
        for at, (then, now) in enumerate(zip(vector.scale, grown[vector.name].scale, strict=True)):
            stretch = 0 if then == 1 != now else now / then  # nothing was learned of a constant
            maps[Run("scaled", vector.name, at)] = _Affine(np.array([[stretch]]), np.zeros(1))
    return maps


def _of_bins(before: QuantileColumn, after: QuantileColumn, run: Run, growth: _Growth) -> _Affine:
    """Each new bin adds what the old ones gain between its edges, and a gap counts as it did."""
    old, new, gain = before.edges[run.at], after.edges[run.at], growth.shape.bin_gain
    stride, new_stride = (one.strides.get(run, 1) for one in (growth.shape, growth.wider))
    bins = math.ceil(max(len(old) - 1, 1) / stride)
    if (old, before.missing) == (new, after.missing):
        return _Affine(np.eye(width := bins + before.missing), np.zeros(width))
    if old == new:  # a last bin may be cut short, and must keep its slope
        places = np.arange(bins + 1.0) * new_stride
    else:
        places = np.interp(new * 2 if len(new) == 1 else new, old, range(len(old)))
    new_gain = gain_of(len(places) - 1, gain)
    if after.missing:
        places = np.append(before.gap_place(old), places)
    outputs = gain_of(bins, gain) * fullness(
        coarse_places(places, stride), bins, gap=before.missing
    )
    return _Affine(np.diff(outputs, axis=0).T / new_gain, (outputs[0] + outputs[-1]) / 2)


def _grow_table(table: Array, old: TableEncoding, new: TableEncoding, input_name: str) -> Array:
    """The embeddings that several features share. Those of a new feature are zeros."""
    sizes, width = old.sizes(input_name), table.shape[1]
    own = dict(zip(sizes, np.split(table, np.cumsum([*sizes.values()], dtype=int)), strict=False))
    slots = _old_slots(old, new, input_name).items()
    return np.concatenate(
        [own[x][at] if x in own else np.zeros((len(at), width)) for x, at in slots]
    )


def _old_slots(old: TableEncoding, new: TableEncoding, input_name: str) -> dict[str, Array]:
    """For each feature's slots, those that the old encoding gave their values."""
    sizes, slots = old.sizes(input_name), {}
    had_no_gaps = {one.name for one in old.of_role(CategoryColumn) if not one.missing}
    for name, size in new.sizes(input_name).items():
        slots[name] = np.where(np.arange(size) < sizes.get(name, 0), np.arange(size), UNKNOWN_SLOT)
        if name in had_no_gaps:
            slots[name][MISSING_SLOT] = UNKNOWN_SLOT
    return slots
