"""Arrays on their way to and from DistBelief's workers, in fewer bytes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.collective import bfloat16

WIRE_BITS = 17  # per element at most: a bfloat16, and a flag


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
        return SparseRows(self.indices, restored(self.rows))


def restored(value: Any) -> Any:
    return value.restore() if isinstance(value, Rounded | Flags | SomeRows) else value


def wire_bytes(value: Any) -> int:
    """Of an array, or of any of the forms in which one travels."""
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
