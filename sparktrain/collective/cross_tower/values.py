"""Values spread over devices. A device is one replica of one rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.collective.engine import Engine, OpConfig
from sparktrain.collective.options import Reduction
from sparktrain.errors import ConfigurationError
from sparktrain.kernels.rows import merge_rows

Value: TypeAlias = Array | SparseRows
_ID = np.dtype(np.int64)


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


def sum_sparse(
    engine: Engine, values: Sequence[Sequence[SparseRows]], config: OpConfig
) -> list[SparseRows]:
    """Sum any number of sparse values over all ranks, in two operations.

    Each value has a part for each replica. Its rows have one shape and dtype on all ranks.
    """
    own = [merge_rows(parts) for parts in values]
    if engine.size == 1 or not own:
        return own
    counts = np.zeros((engine.size, len(own)), np.int64)
    counts[engine.rank] = [len(one.indices) for one in own]
    engine.all_reduce(counts.ravel(), config._replace(reduction=Reduction.SUM))

    # Rank after rank, and in that value after value: the indices, and then the rows.
    row_bytes = [one.rows.itemsize * math.prod(one.rows.shape[1:]) for one in own]
    sizes = counts * (np.array(row_bytes) + _ID.itemsize)
    edges = list(itertools.accumulate(sizes.ravel().tolist(), initial=0))
    packed = np.empty(edges[-1], np.uint8)

    def part(rank: int, at: int) -> SparseRows:
        start, count, like = edges[rank * len(own) + at], counts.item(rank, at), own[at].rows
        indices = np.ndarray(count, _ID, packed, start)
        rows = np.ndarray((count, *like.shape[1:]), like.dtype, packed, start + indices.nbytes)
        return SparseRows(indices, rows)

    parts = [[part(rank, at) for rank in range(engine.size)] for at in range(len(own))]
    for by_rank, one in zip(parts, own, strict=True):
        by_rank[engine.rank].indices[:] = one.indices
        by_rank[engine.rank].rows[:] = one.rows
    engine.prepare("all_gather", packed, config, bounds=tuple(edges[:: len(own)]))()
    return [merge_rows(by_rank) for by_rank in parts]
