"""What DistBelief's tasks start from, in layers, so that what hasn't changed travels only once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.state.training import StateKey, TrainingState
from sparktrain.strategies.distbelief.compression import Rounded, SomeRows, restored

_MOST_CHANGE_LAYERS = 16


@dataclass(eq=False)
class Layer:
    """One broadcast: whole arrays, or rows that replace those of the layers below.

    Attributes:
        retired: Whether no round that is yet to be launched will need it.
    """

    arrays: Mapping[StateKey, Any]
    retired: bool = False


class MirroredState(NamedTuple):
    """The layers of a round. On a worker, each is a broadcast of a layer's arrays."""

    layers: list[Any]
    frozen: Any | None  # read only by a worker that builds its `Cache`


class TableMirror:
    """Embedding tables and their state: once whole, and then the rows that have changed."""

    def __init__(self, *, compressed: bool) -> None:
        self._compressed = compressed
        self._layers: list[Layer] = []
        self._base: Mapping[StateKey, Array] = {}
        self._latest: Mapping[StateKey, Array] = {}
        self._changed_bytes = 0  # sent since the base

    def layers(self, arrays: Mapping[StateKey, Array]) -> list[Layer]:
        """The layers that add up to `arrays`."""
        if len(self._layers) > _MOST_CHANGE_LAYERS:
            self._retire_from(1)
            self._latest = self._base
        changed = {
            key: rows
            for key, before in self._latest.items()
            if len(rows := changed_rows(before, arrays[key]))
        }
        self._changed_bytes += sum(arrays[key][0].nbytes * len(x) for key, x in changed.items())
        if self._changed_bytes >= sum(array.nbytes for array in self._base.values()):
            self._retire_from(0)
            self._base = arrays
            self._changed_bytes = 0
            self._layers.append(Layer({key: self._sent(array) for key, array in arrays.items()}))
        elif changed:
            rows_by_key = {
                key: SomeRows(rows, self._sent(arrays[key][rows])) for key, rows in changed.items()
            }
            self._layers.append(Layer(rows_by_key))
        self._latest = arrays
        return list(self._layers)

    def _sent(self, array: Array) -> Array | Rounded:
        return Rounded.of(array) if self._compressed else array

    def _retire_from(self, first: int) -> None:
        for layer in self._layers[first:]:
            layer.retired = True
        del self._layers[first:]


def changed_rows(before: Array, after: Array) -> Array:
    if before is after:
        return np.empty(0, np.intp)
    return np.flatnonzero((before != after).reshape(len(before), -1).any(axis=1))


def overlaid(layers: Iterable[Mapping[StateKey, Any]]) -> TrainingState:
    arrays: dict[StateKey, Array] = {}
    copied: set[StateKey] = set()  # a worker keeps its broadcasts, so they must not change
    for layer in layers:
        for key, sent in layer.items():
            if not isinstance(value := restored(sent), SparseRows):
                arrays[key] = value
                continue
            if key not in copied:
                arrays[key] = arrays[key].copy()
                copied.add(key)
            arrays[key][value.indices] = value.rows
    return TrainingState.from_items(arrays.items())
