"""Array types and enums that every layer of the package shares."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sparktrain.errors import ConfigurationError

Array: TypeAlias = NDArray[Any]

_CACHE_LINE = 64


class Choice(enum.IntEnum):
    """An enum that also takes its names, in any case, and lists them when refusing a value."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        return cls._refuse(value)

    @classmethod
    def _refuse(cls, value: object) -> NoReturn:
        names = ", ".join(cls.__members__)
        raise ConfigurationError(f"{value!r} is not a {cls.__name__}. Use one of {names}.")


class VariableAggregation(Choice):
    """How the updates that several replicas make to one variable become one."""

    NONE = 0
    SUM = 1
    MEAN = 2
    ONLY_FIRST_REPLICA = 3


@dataclass
class SparseRows:
    """Some rows of a table: `rows[i]` belongs at `indices[i]`. Repeated indices add up."""

    indices: Array
    rows: Array

    def __post_init__(self) -> None:
        self.indices = np.asarray(self.indices)
        self.rows = np.asarray(self.rows)
        whole = self.indices.dtype.kind in "iu" or not self.indices.size
        if not whole or self.indices.ndim != 1 or self.indices.shape != self.rows.shape[:1]:
            raise ConfigurationError(
                f"SparseRows needs one integer index a row, but got {self.indices.dtype} indices "
                f"of shape {self.indices.shape} for rows of shape {self.rows.shape}."
            )
        self.indices = self.indices.astype(np.int64, copy=False)

    def copy(self) -> SparseRows:
        return SparseRows(self.indices.copy(), self.rows.copy())


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> Array:
    """It starts with a cache line, so a row of 16 float32 lies in one line and not in two."""
    nbytes = math.prod(shape) * dtype.itemsize
    spacious = np.empty(nbytes + _CACHE_LINE, np.uint8)
    return spacious[-spacious.ctypes.data % _CACHE_LINE :][:nbytes].view(dtype).reshape(shape)


def aligned_full(shape: Sequence[int], value: float, dtype: np.dtype) -> Array:
    (array := aligned_empty(shape, dtype)).fill(value)
    return array


def all_below(ids: Array, length: int) -> bool:
    """Whether these int64 are all indices into an axis of this length."""
    # Without its sign, a negative one is larger than any length. And `max` is slower to start.
    return not ids.size or 0 <= ids.item(ids.view(np.uint64).argmax()) < length


def sum_runs(rows: Array, starts: Array) -> Array:
    """Sum each run of rows. Like `np.add.reduceat`, which is slow on runs of a single row."""
    if len(starts) == len(rows):
        return rows
    lengths = np.diff(starts, append=len(rows))
    sums, long = rows.take(starts, axis=0), lengths > 1
    edges = np.cumsum(lengths[long]) - lengths[long]
    sums[long] = np.add.reduceat(rows[np.repeat(long, lengths)], edges, axis=0)
    return sums


def ragged_positions(starts: Array, counts: Array) -> Array:
    """`concatenate([arange(s, s + c) for s, c in zip(starts, counts)])`, without the loop."""
    ends = np.cumsum(counts)
    positions: Array = np.repeat(starts - (ends - counts), counts) + np.arange(counts.sum())
    return positions


@dataclass
class SparseBatch:
    """A batch of sparse input rows: row `i` has `counts[i]` of the `columns` and `values`."""

    counts: Array
    columns: Array
    values: Array
    width: int

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice | Array) -> SparseBatch:
        counts = self.counts[rows]
        at = ragged_positions((np.cumsum(self.counts) - self.counts)[rows], counts)
        return SparseBatch(counts, self.columns[at], self.values[at], self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def row_numbers(self) -> Array:
        return np.repeat(np.arange(len(self)), self.counts)

    def to_dense(self) -> Array:
        dense = np.zeros(self.shape, self.values.dtype)
        dense[self.row_numbers(), self.columns] = self.values
        return dense

    @classmethod
    def from_dense(cls, dense: Array) -> SparseBatch:
        rows, columns = np.nonzero(dense)
        counts = np.bincount(rows, minlength=len(dense))
        return cls(counts, columns, dense[rows, columns], dense.shape[1])


@functools.lru_cache(maxsize=64)
def shared_ones(length: int, dtype: np.dtype) -> Array:
    """A read-only row. Making a small array costs more than using it."""
    row = np.ones(length, dtype)
    row.flags.writeable = False
    return row


def even_bounds(length: int, parts: int) -> tuple[int, ...]:
    """The `parts + 1` edges that cut `length` items as evenly as can be."""
    return tuple(length * part // parts for part in range(parts + 1))


def difference(after: Array, before: Array) -> Array:
    """`after - before`, and exactly zero where they are equal, even if infinite."""
    with np.errstate(invalid="ignore"):
        change = np.asarray(after - before)
    if not np.isfinite(change.sum()):
        change[after == before] = 0
    return change


def stayed_finite(before: Array, after: Array) -> bool:
    """Whether an update left every element finite, or as it was."""
    if math.isfinite(np.vdot(after, after)):
        return True
    # The square of a large weight overflows, and a mask may hold infinities on purpose.
    return bool((np.isfinite(after) | (after == before)).all())


def even_spans(start: int, stop: int, longest: int) -> list[tuple[int, int]]:
    """As few as may be. They are even, so that the last is not left with a single row."""
    if stop - start <= longest:
        return [(start, stop)] if start < stop else []
    edges = even_bounds(stop - start, -(-(stop - start) // longest))
    return list(itertools.pairwise(start + edge for edge in edges))
