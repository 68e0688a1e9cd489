"""Arrow columns whose rows vary in length: sparse inputs, strings, bytes and arrays."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, SparseBatch

NOMINAL_BYTES = 4  # of any number, where a size must not depend on types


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
