"""Arrow columns whose rows vary in length: sparse inputs, strings, bytes and arrays."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, SparseBatch, ragged_positions

NOMINAL_BYTES = 4  # of any number, where a size must not depend on types
MOST_GROUP_ROWS = 10_000
_MOST_PADDED_PLACES = 2**19


@dataclass
class Groups:
    """An input or a label of some groups: group `i` has the next `sizes[i]` of the `rows`."""

    sizes: Array
    rows: Any  # an array, or a `SparseBatch`

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, groups: slice) -> Groups:
        sizes, start = self.sizes[groups], self.sizes[: groups.start or 0].sum()
        return Groups(sizes, self.rows[start : start + sizes.sum()])

    def places(self) -> Array:
        """Each row's place in its group."""
        return ragged_positions(np.zeros_like(self.sizes), self.sizes)

    def padded(self) -> Array:
        """A matrix of numbers with a row for each group, filled up with -1."""
        is_real = real_places(self.sizes)
        matrix = np.full(is_real.shape, -1, np.result_type(self.rows, np.int8))
        matrix[is_real] = self.rows
        return matrix


def real_places(sizes: Array) -> Array:
    """Where a matrix with a row for each group has no padding."""
    return np.asarray(np.arange(sizes.max()) < sizes[:, None])


def groups_at_once(largest: int) -> int:
    """How many groups to pad together, so that a large one among small ones takes little room."""
    return _MOST_PADDED_PLACES // int(largest)


def is_list(kind: pa.DataType) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(kind) for test in tests)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_bytes(kind: pa.DataType) -> bool:
    """Whether it is text or binary."""
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def lengths(lists: pa.Array) -> Array:
    """A null has length 0."""
    counts: Array = pc.list_value_length(lists).fill_null(0).to_numpy()
    return counts


def common_shape(column: pa.Array) -> list[int] | None:
    """The shape of each row, if all are arrays of numbers that have the same one."""
    shape = []
    while is_list(column.type) and not column.null_count:
        counts = lengths(column)
        if not counts.min() == counts.max() > 0:
            return None
        shape.append(int(counts[0]))
        column = column.flatten()
    return shape if shape and holds_numbers(column) else None


def holds_numbers(column: pa.Array) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return not column.null_count and any(test(column.type) for test in tests)


def with_large_offsets(kind: pa.DataType) -> pa.DataType:
    """Arrow's usual offsets end at 2 GiB, which a shard may pass."""
    if is_list(kind):
        return pa.large_list(with_large_offsets(kind.value_type))
    return {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(kind, kind)


def nominal_bytes(column: pa.Array) -> int:
    """A size that depends on the values alone, and so adds up the same in any batches."""
    if is_list(column.type):
        return nominal_bytes(column.flatten())
    if pa.types.is_struct(column.type):
        return sum(map(nominal_bytes, column.flatten()))
    if is_bytes(column.type):
        return int(pc.sum(pc.binary_length(column)).as_py() or 0)
    return len(column) * NOMINAL_BYTES


def from_sparse(batch: SparseBatch) -> pa.Array:
    parts = [batch.columns.astype(np.int32), batch.values]
    entries = pa.StructArray.from_arrays(parts, ["column", "value"])
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(batch.counts)), entries)


def to_sparse(column: pa.Array, width: int) -> SparseBatch:
    columns, values = (part.to_numpy() for part in column.flatten().flatten())
    return SparseBatch(np.diff(column.offsets.to_numpy()), columns, values, width)


def from_groups(groups: Groups) -> pa.Array:
    """A list for each group: of its sparse rows, or of its dense rows' values end to end."""
    ends, rows = np.append(0, np.cumsum(groups.sizes)), groups.rows
    if isinstance(rows, SparseBatch):
        return pa.LargeListArray.from_arrays(ends, from_sparse(rows))
    return pa.LargeListArray.from_arrays(ends * math.prod(rows.shape[1:]), rows.reshape(-1))


def to_groups(column: pa.Array, shape: tuple[int, ...]) -> Groups:
    """The inverse of `from_groups`, for rows of this shape."""
    counts, values = np.diff(column.offsets.to_numpy()), column.flatten()
    if is_list(values.type):
        return Groups(counts, to_sparse(values, *shape))
    rows = values.to_numpy(zero_copy_only=False).reshape(-1, *shape)
    return Groups(counts // math.prod(shape), rows)
