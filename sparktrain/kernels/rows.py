"""Gathering, merging, encoding and hashing rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sparktrain._util.arrays import Array, SparseRows, all_below, sum_runs
from sparktrain.kernels.calls import kernel

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BLOCK_VALUES = 32 * 1024  # keeps a twin's temporaries in the cache


@kernel(
    table="uint8[table_rows, width]",
    ids="int64[count] < table_rows",
    gathered="out uint8[count, width]",
)
def gather_rows(table: Array, ids: Array, gathered: Array) -> None:
    # To raise, `take` would fill a second array first.
    table.take(ids, 0, gathered, "wrap" if all_below(ids, len(table)) else "raise")


@kernel(
    table="out uint8[table_rows, width]",
    ids="int64[count] < table_rows",
    rows="uint8[count, width]",
)
def scatter_rows(table: Array, ids: Array, rows: Array) -> None:
    """Of rows with the same id, the last stays."""
    table[ids] = rows


_COLUMNS = {"ids": "int64[inputs, count] < table_rows", "starts": "int64[inputs] < columns"}


@kernel(**_COLUMNS, table="real[table_rows, width]", joined="out real[count, columns]")
def gather_columns(table: Array, ids: Array, starts: Array, joined: Array) -> None:
    """Put each input's rows into `joined`, from its start on, unless they would reach past it."""
    for some, columns in _within(ids, starts, table.shape[1], joined):
        columns[...] = table.take(some, axis=0)


@kernel(
    **_COLUMNS,
    table="out real[table_rows, width]",
    is_used="out uint8[table_rows]",
    joined="real[count, columns]",
)
def add_columns(table: Array, is_used: Array, ids: Array, starts: Array, joined: Array) -> None:
    """The gradient of `gather_columns`. It marks the rows that it adds to."""
    for some, columns in _within(ids, starts, table.shape[1], joined):
        add_rows.twin(table, some, columns)
        is_used[some] = 1


def _within(ids: Array, starts: Array, width: int, joined: Array) -> list[tuple[Array, Array]]:
    pairs = zip(ids, starts.tolist(), strict=True)
    return [(x, joined[:, at : at + width]) for x, at in pairs if at + width <= joined.shape[1]]


@kernel(
    table="real[table_rows, width]",
    ids="int64[bags, length] < table_rows",
    counted="uint8[bags, length]",
    sums="out real[bags, width]",
)
def sum_bags(table: Array, ids: Array, counted: Array, sums: Array) -> None:
    """For each row of `ids`, the sum of the table's rows at those that are `counted`."""
    counts = np.count_nonzero(counted, axis=1)
    starts = (np.cumsum(counts) - counts)[counts > 0]
    sums.fill(0)
    sums[counts > 0] = sum_runs(table.take(ids[counted != 0], axis=0), starts)


@kernel(
    table="out real[table_rows, width]",
    ids="int64[count] < table_rows",
    owners="int64[count] < bags",
    rows="real[bags, width]",
)
def spread_bags(table: Array, ids: Array, owners: Array, rows: Array) -> None:
    """The gradient of `sum_bags`: each id's row of the table gains that of the bag that owns it."""
    add_rows.twin(table, ids, rows.take(owners, axis=0))


@kernel(
    "int",
    ids="int64[count]",
    distinct="out int64[count]",
    places="out int64[count]",
    scratch="out int64[2, count]",
)
def find_distinct(ids: Array, distinct: Array, places: Array, scratch: Array) -> int:
    """Write each id once, in rising order, and where each is among those. Returns their number."""
    found, places[:] = np.unique(ids, return_inverse=True)
    distinct[: len(found)] = found
    return len(found)


@kernel(
    table="out real[table_rows, width]", ids="int64[count] < table_rows", rows="real[count, width]"
)
def add_rows(table: Array, ids: Array, rows: Array) -> None:
    """Rows with the same id add up."""
    merged = merge_rows([SparseRows(ids, rows)])
    table[merged.indices] += merged.rows


@kernel(
    "int",
    ids="int64[count]",
    rows="real[count, width]",
    distinct="out int64[count]",
    sums="out real[count, width]",
    scratch="out int64[2, count]",
)
def sum_by_id(ids: Array, rows: Array, distinct: Array, sums: Array, scratch: Array) -> int:
    """Write each id once, in rising order, with the sum of its rows. Returns how many there are."""
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    starts = np.flatnonzero(np.diff(ids, prepend=ids[:1] - 1))
    distinct[: len(starts)] = ids[starts]
    sums[: len(starts)] = sum_runs(rows.take(order, axis=0), starts)
    return len(starts)


@kernel(
    places="real[rows, columns]",
    last_bins="int64[columns] < bins",
    middles="real[bins]",
    gains="real[bins]",
    fullness="out real[rows, bins]",
)
def fill_bins(
    places: Array, last_bins: Array, middles: Array, gains: Array, fullness: Array
) -> None:
    """The piecewise-linear encoding. Each column has the bins after those of the one before."""
    counts = last_bins + 1
    counts[1:] = last_bins[1:] - last_bins[:-1]
    np.subtract(places.repeat(counts, axis=1), middles, out=fullness)
    fullness.clip(-0.5, 0.5, out=fullness)
    fullness *= gains


@kernel(table="real[rows, width]", factors="uint64[width]", hashes="out uint64[rows]")
def hash_rows(table: Array, factors: Array, hashes: Array) -> None:
    """The sum of each value's `folded_bits` times its column's factor."""
    rows = max(1, _BLOCK_VALUES // max(table.shape[1], 1))
    for start in range(0, len(table), rows):
        block = folded_bits(table[start : start + rows])
        hashes[start : start + rows] = np.einsum("ij,j->i", block, factors)


def distinct_ids(ids: Array) -> tuple[Array, Array]:
    """As `np.unique` with its inverse."""
    distinct, places = np.empty_like(ids), np.empty_like(ids)
    count = find_distinct(ids, distinct, places, np.empty((2, len(ids)), np.int64))
    return distinct[:count], places


def merge_rows(parts: Sequence[SparseRows]) -> SparseRows:
    """The sum of `parts`, with each index once and in rising order."""
    ids = np.concatenate([part.indices for part in parts])
    rows = np.concatenate([part.rows for part in parts])
    distinct, sums = np.empty_like(ids), np.empty(rows.shape, rows.dtype)
    as_matrix = len(rows), math.prod(rows.shape[1:])
    scratch = np.empty((2, len(ids)), np.int64)
    count = sum_by_id(ids, rows.reshape(as_matrix), distinct, sums.reshape(as_matrix), scratch)
    return SparseRows(distinct[:count], sums[:count])


def as_bytes(table: Array) -> Array:
    """A packed array, with one row of bytes for each index of its first axis."""
    row_bytes = table.itemsize * math.prod(table.shape[1:])
    return table.reshape(-1).view(np.uint8).reshape(len(table), row_bytes)


def folded_bits(values: Array) -> Array:
    if values.dtype.kind == "f":
        values = values + values.dtype.type(0)  # turns -0.0 into 0.0
    bits = values.view(f"u{values.itemsize}")
    # Round numbers differ only in their high bits, which a product would push out.
    if values.itemsize == 8:
        bits = bits ^ (bits >> np.uint64(32))
    folded = bits >> bits.dtype.type(16)
    folded ^= bits
    return np.asarray(folded, np.uint64)


def mix(values: Array) -> Array:
    """The finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))
