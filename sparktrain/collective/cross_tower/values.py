"""Values spread over devices. A device is one replica of one rank."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.errors import ConfigurationError

Value: TypeAlias = Array | SparseRows


class Device(NamedTuple):
    """One replica of one rank."""

    rank: int
    replica: int = 0


class PerDevice:
    """This rank's values, one per replica, which may differ from device to device."""

    def __init__(self, values: Iterable[ArrayLike | SparseRows]) -> None:
        self.values: tuple[Value, ...] = tuple(map(as_value, values))
        if len(self.values) != 1 and len(kinds := set(map(describe, self.values))) != 1:
            raise ConfigurationError(
                "PerDevice needs one or more values of one dtype and shape, but got "
                f"{' and '.join(sorted(kinds)) or 'none'}."
            )

    def __repr__(self) -> str:
        return f"PerDevice({list(self.values)!r})"


class Mirrored:
    """One value that is the same on `devices`. It is None on a rank that has none of them.

    A rank's replicas share memory, so they share one copy.
    """

    def __init__(self, value: ArrayLike | SparseRows | None, devices: Iterable[Device]) -> None:
        self.value: Value | None = None if value is None else as_value(value)
        self.devices = tuple(sorted({Device(*device) for device in devices}))

    def __repr__(self) -> str:
        return f"Mirrored({self.value!r}, on {len(self.devices)} devices)"


def as_value(value: ArrayLike | SparseRows) -> Value:
    return value if isinstance(value, SparseRows) else np.asarray(value)


def describe(value: Value) -> str:
    if isinstance(value, SparseRows):
        return f"sparse {_name(value.rows)} rows of shape {value.rows.shape[1:]}"
    return f"{_name(value)} of shape {value.shape}"


def _name(array: Array) -> str:
    return f"{array.dtype.kind}{array.itemsize}"  # str(dtype) is slow
