"""Going on from a table's model: a network for a wider encoding that answers as the old one did."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sparktrain import nn
from sparktrain._util.arrays import Array
from sparktrain.nn.binding import first_values
from sparktrain.tabular import networks
from sparktrain.tabular.encoding import FIRST_KNOWN, TableEncoding, slot_count
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.members import Members, members_of
from sparktrain.tabular.networks import Run
from sparktrain.tabular.piecewise import fullness, gain_of

_ZEROS = -1  # in place of the old row that a new one starts as
_UNKNOWN_SLOT, _MISSING_SLOT = range(FIRST_KNOWN)
_CATEGORIES, _WORDS = "inputs.categories.0.weight", "inputs.words.weight"
_SPARSE, _GATES = "inputs.sparse.weight", "gates.weight"


class Grown(NamedTuple):
    """A network for the new encoding, and weights with which it answers as the old one did."""

    network: nn.Module
    weights: dict[str, Array]


class _Affine(NamedTuple):
    """The old values of a run of the head's inputs are `matrix @ new values + offset`."""

    matrix: Array
    offset: Array


def grown(
    network: nn.Module,
    weights: Mapping[str, Array],
    old: TableEncoding,
    new: TableEncoding,
    *,
    sparse: bool,
) -> Grown:
    """A new value starts as an unknown one. New bins, columns and classes start with no effect.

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
    return Grown(whole, values)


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
        values[name] = _for_label(values[name], old.label, new.label)
    if _GATES in after:
        values[_GATES] = np.array([old_gates.get(run, 0) for run in runs[1]])
    if _SPARSE in after:
        values[_SPARSE] = before[_SPARSE]
    bagged = (one.with_role("text", "tags") for one in (old, new))
    tables = {_CATEGORIES: _old_rows(old.embedded, new.embedded), _WORDS: _old_rows(*bagged)}
    for name in tables.keys() & after.keys():
        values[name] = _taken(before.get(name, after[name]), tables[name])
    for name, array in after.items():
        array[...] = values[name]


def _split(weight: Array, runs: Mapping[Run, int]) -> dict[Run, Array]:
    parts = np.split(weight, np.cumsum(list(runs.values()))[:-1], axis=1)
    return dict(zip(runs, parts, strict=True))


def _unused(run: Run, fresh: Array) -> Array:
    """The head's weights for a column that was ignored. Either they or its embeddings are zero."""
    return fresh if run.branch in ("categories", "words") else np.zeros_like(fresh)


def _maps(old: TableEncoding, new: TableEncoding, shape: networks.Shape) -> dict[Run, _Affine]:
    before, after = ({one["name"]: one for one in x.features} for x in (old, new))
    maps = {}
    for run, width in networks.runs(old, shape).items():
        if run.branch == "quantiles":
            maps[run] = _of_bins(before[run.column], after[run.column], run.at, shape.bin_gain)
            continue
        stretch = 1.0
        if run.branch == "scaled":
            then, now = (one[run.column]["scale"][run.at] for one in (before, after))
            stretch = 0 if then == 1 != now else now / then  # nothing was learned of a constant
        maps[run] = _Affine(stretch * np.eye(width), np.zeros(width))
    return maps


def _of_bins(before: Spec, after: Spec, at: int, gain: float) -> _Affine:
    """Each new bin adds what the old ones gain between its edges, and a gap counts as it did."""
    old, new = before["edges"][at], after["edges"][at]
    bins = max(len(old) - 1, 1)
    if (old, before["missing"]) == (new, after["missing"]):
        return _Affine(np.eye(width := bins + before["missing"]), np.zeros(width))
    places = np.interp(new * 2 if len(new) == 1 else new, old, range(len(old)))
    if after["missing"]:
        places = np.append(-1 if before["missing"] else (len(old) - 1) / 2, places)
    outputs = gain_of(bins, gain) * fullness(places, bins, gap=before["missing"])
    rises = np.diff(outputs, axis=0).T
    return _Affine(rises / gain_of(max(len(new) - 1, 1), gain), (outputs[0] + outputs[-1]) / 2)


def _for_label(array: Array, old: Spec, new: Spec) -> Array:
    """An output layer's weight or bias."""
    if "classes" in old:
        places = {label: at for at, label in enumerate(old["classes"])}
        return _taken(array, np.array([places.get(label, _ZEROS) for label in new["classes"]]))
    shift = old["center"] - new["center"] if array.ndim == 1 else 0
    return np.asarray((array * old["scale"] + shift) / new["scale"])


def _taken(table: Array, rows: Array) -> Array:
    taken = table[rows]
    taken[rows == _ZEROS] = 0
    return taken


def _old_rows(old: list[Spec], new: list[Spec]) -> Array:
    """For each row of a table that these features share, the old row that it starts as."""
    firsts = np.cumsum([0, *map(_row_count, old)])
    known = {one["name"]: (one, first) for one, first in zip(old, firsts, strict=False)}
    parts = [np.zeros(0, np.int64)]
    for after in new:
        parts.append(rows := np.full(_row_count(after), _ZEROS))
        if after["name"] in known:
            before, first = known[after["name"]]
            rows[:] = first + _UNKNOWN_SLOT
            rows[: _row_count(before)] = first + np.arange(_row_count(before))
            if before["role"] == "category" and not before["missing"]:
                rows[_MISSING_SLOT] = first + _UNKNOWN_SLOT  # which has stood in for it so far
    return np.concatenate(parts)


def _row_count(feature: Spec) -> int:
    return int(feature.get("buckets") or slot_count(feature))
