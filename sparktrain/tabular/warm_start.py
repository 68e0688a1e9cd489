"""Going on from a table's model: a network for a wider encoding that answers as the old one did."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sparktrain import nn
from sparktrain._util.arrays import Array
from sparktrain.nn.binding import first_values
from sparktrain.tabular import networks
from sparktrain.tabular.columns import CategoryColumn, QuantileColumn, VectorColumn
from sparktrain.tabular.columns.base import MISSING_SLOT, UNKNOWN_SLOT
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.layers import fullness, gain_of
from sparktrain.tabular.members import Members, members_of
from sparktrain.tabular.networks import Run

_TABLES = {"inputs.categories.0.weight": "categories", "inputs.words.weight": "words"}
_SPARSE, _GATES = "inputs.sparse.weight", "gates.weight"


class _Affine(NamedTuple):
    """The old values of a run of the head's inputs are `matrix @ new values + offset`."""

    matrix: Array
    offset: Array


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
    members = members_of(network)
    shape = networks.shape_of(members[0])._replace(sparse_categories=sparse)
    wider = [networks.network(new, shape) for _ in members]
    whole = Members(wider) if isinstance(network, Members) else wider[0]
    values = first_values(whole, 0, np.dtype(np.float32))
    maps = _maps(old, new, shape)
    for at in range(len(members)):
        prefix = f"members.{at}." if isinstance(network, Members) else ""
        before, after = (_under(prefix, one) for one in (weights, values))
        _carry_over(before, after, old, new, shape, maps)
    return whole, values


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {x.removeprefix(prefix): one for x, one in arrays.items() if x.startswith(prefix)}


def _carry_over(
    before: dict[str, Array],
    after: dict[str, Array],
    old: TableEncoding,
    new: TableEncoding,
    shape: networks.Shape,
    maps: Mapping[Run, _Affine],
) -> None:
    """Write one member's old weights into its new arrays."""
    values = {name: array.astype(np.float64) for name, array in before.items() if "head." in name}
    head = networks.head_names(shape)
    runs = networks.runs(old, shape), networks.runs(new, shape)
    old_gates = dict(zip(runs[0], before.get(_GATES, np.zeros(len(runs[0]))), strict=True))
    for first, bias in head.first.items():
        columns = _split(values[first], runs[0])
        fresh = _split(after[first][: len(values[first])], runs[1])  # less new classes' rows
        for run, (matrix, offset) in maps.items():
            values[bias] += (1 + shape.gate_gain * old_gates[run]) * columns[run] @ offset
            columns[run] = columns[run] @ matrix
        parts = [columns.get(run, _unused(run, fresh[run])) for run in runs[1]]
        values[first] = np.concatenate(parts, axis=1)
    for name in head.last:
        values[name] = old.label.carry_over(values[name], new.label)
    if _GATES in after:
        values[_GATES] = np.array([old_gates.get(run, 0) for run in runs[1]])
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


def _maps(old: TableEncoding, new: TableEncoding, shape: networks.Shape) -> dict[Run, _Affine]:
    """For the runs whose values change their meaning."""
    grown: dict[str, Any] = {one.name: one for one in new.all_features}
    maps = {}
    for before in old.of_role(QuantileColumn):
        for at in range(len(before.edges)):
            maps[Run("quantiles", before.name, at)] = _of_bins(
                before, grown[before.name], at, shape
            )
    for vector in old.of_role(VectorColumn):
        for at, (then, now) in enumerate(zip(vector.scale, grown[vector.name].scale, strict=True)):
            stretch = 0 if then == 1 != now else now / then  # nothing was learned of a constant
            maps[Run("scaled", vector.name, at)] = _Affine(np.array([[stretch]]), np.zeros(1))
    return maps


def _of_bins(
    before: QuantileColumn, after: QuantileColumn, at: int, shape: networks.Shape
) -> _Affine:
    """Each new bin adds what the old ones gain between its edges, and a gap counts as it did."""
    old, new, gain = before.edges[at], after.edges[at], shape.bin_gain
    bins = max(len(old) - 1, 1)
    if (old, before.missing) == (new, after.missing):
        return _Affine(np.eye(width := bins + before.missing), np.zeros(width))
    places = np.interp(new * 2 if len(new) == 1 else new, old, range(len(old)))
    if after.missing:
        places = np.append(before.gap_place(old), places)
    outputs = gain_of(bins, gain) * fullness(places, bins, gap=before.missing)
    rises = np.diff(outputs, axis=0).T
    return _Affine(rises / gain_of(max(len(new) - 1, 1), gain), (outputs[0] + outputs[-1]) / 2)


def _grow_table(table: Array, old: TableEncoding, new: TableEncoding, input_name: str) -> Array:
    """The embeddings that several features share. Those of a new feature are zeros."""
    sizes, width = old.sizes(input_name), table.shape[1]
    own = dict(zip(sizes, np.split(table, np.cumsum([*sizes.values()], dtype=int)), strict=False))
    had_no_gaps = {one.name for one in old.of_role(CategoryColumn) if not one.missing}
    parts = []
    for name, size in new.sizes(input_name).items():
        rows = np.where(np.arange(size) < sizes.get(name, 0), np.arange(size), UNKNOWN_SLOT)
        if name in had_no_gaps:
            rows[MISSING_SLOT] = UNKNOWN_SLOT
        parts.append(own[name][rows] if name in own else np.zeros((size, width)))
    return np.concatenate(parts)
