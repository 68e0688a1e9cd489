"""Arrays on their way to and from DistBelief's workers, in fewer bytes.

They may be rounded. And the state is broadcast in layers, so that what hasn't changed travels once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.kernels import bfloat16
from sparktrain.state.training import StateKey, TrainingState

WIRE_BITS = 17  # per element at most: a bfloat16, and a flag
_MOST_CHANGE_LAYERS = 16


class Rounded(NamedTuple):
    """A float array in bfloat16."""

    bits: Array
    dtype: str

    @classmethod
    def of(cls, array: Array) -> Rounded:
        return cls(bfloat16.encode(array), array.dtype.name)

    def restore(self) -> Array:
        return bfloat16.decode(self.bits).astype(self.dtype, copy=False)


class Flags(NamedTuple):
    """An array whose elements are either zero or `value`, in one bit each."""

    bits: Array
    shape: tuple[int, ...]
    value: Array

    @classmethod
    def of(cls, flags: Array, value: Array) -> Flags:
        return cls(np.packbits(flags.reshape(-1)), flags.shape, value)

    def restore(self) -> Array:
        flags = np.unpackbits(self.bits, count=math.prod(self.shape))
        return (flags.astype(self.value.dtype) * self.value).reshape(self.shape)


class SomeRows(NamedTuple):
    """`SparseRows`, whose rows may be compressed."""

    indices: Array
    rows: Array | Rounded | Flags

    def restore(self) -> SparseRows:
        return SparseRows(self.indices, decompress(self.rows))


def decompress(value: Any) -> Any:
    return value.restore() if isinstance(value, Rounded | Flags | SomeRows) else value


def wire_bytes(value: Any) -> int:
    """Count the bytes of an array, or of any of the forms in which one travels."""
    if isinstance(value, SparseRows):
        return int(value.indices.nbytes + value.rows.nbytes)
    return sum(map(wire_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


def compress_state(before: Array, after: Array, share: float) -> tuple[Rounded, Flags]:
    """`share * after`, as a remainder plus flagged shares of what the driver holds precisely.

    A sum such as Adagrad's soon grows by less in a round than bfloat16 can show, so there the
    remainder is the change. A running average may fall to almost nothing, where a rounded change
    could overshoot zero, so there it is the value. Each element takes whichever is smaller.
    """
    change = after - before
    is_change = np.asarray(np.abs(change) < np.abs(after))
    remainder = np.where(is_change, change, after)
    remainder *= share
    return Rounded.of(remainder), Flags.of(is_change, np.array(share, after.dtype))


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
            self._layers.append(
                Layer({key: self._compress(array) for key, array in arrays.items()})
            )
        elif changed:
            rows_by_key = {
                key: SomeRows(rows, self._compress(arrays[key][rows]))
                for key, rows in changed.items()
            }
            self._layers.append(Layer(rows_by_key))
        self._latest = arrays
        return list(self._layers)

    def _compress(self, array: Array) -> Array | Rounded:
        return Rounded.of(array) if self._compressed else array

    def _retire_from(self, first: int) -> None:
        for layer in self._layers[first:]:
            layer.retired = True
        del self._layers[first:]


def changed_rows(before: Array, after: Array) -> Array:
    if before is after:
        return np.empty(0, np.intp)
    return np.flatnonzero((before != after).reshape(len(before), -1).any(axis=1))


def overlay(layers: Iterable[Mapping[StateKey, Any]]) -> TrainingState:
    arrays: dict[StateKey, Array] = {}
    copied: set[StateKey] = set()  # a worker keeps its broadcasts, so they must not change
    for layer in layers:
        for key, sent in layer.items():
            if not isinstance(value := decompress(sent), SparseRows):
                arrays[key] = value
                continue
            if key not in copied:
                arrays[key] = arrays[key].copy()
                copied.add(key)
            arrays[key][value.indices] = value.rows
    return TrainingState.from_items(arrays.items())
