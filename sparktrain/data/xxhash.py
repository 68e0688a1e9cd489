"""Spark's `xxhash64` in numpy. It hashes ids, and samples a table in memory as Spark would.

Spark hashes a row value by value with XXH64, and each hash is the seed of the next. It skips
nulls, and goes through arrays and structs element by element.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.ragged import is_list, lengths

SEED = 42
_P1, _P2 = np.uint64(0x9E3779B185EBCA87), np.uint64(0xC2B2AE3D27D4EB4F)
_P3, _P4 = np.uint64(0x165667B19E3779F9), np.uint64(0x85EBCA77C2B2AE63)
_P5 = np.uint64(0x27D4EB2F165667C5)
PRIMES = _P1, _P2, _P3, _P4, _P5
_LANES = np.array([x % 2**64 for x in (int(_P1) + int(_P2), int(_P2), 0, -int(_P1))], np.uint64)
_LONG_DIGITS = 18  # Spark holds a decimal of up to so many digits in a long


def xxhash64(columns: Iterable[pa.Array], start: Array | None = None) -> Array:
    """Hash each row. `start` may be the hashes of some columns that come before these."""
    hashes = np.array(SEED if start is None else start, np.int64).view(np.uint64)
    for column in columns:
        hashes = _add_column(np.broadcast_to(hashes, len(column)), column)
    return hashes.view(np.int64)


def _add_column(seeds: Array, column: pa.Array) -> Array:
    kind, hashes = column.type, seeds.copy()
    if column.null_count == len(column):
        return hashes
    if column.null_count:
        is_valid = column.is_valid().to_numpy(zero_copy_only=False)
        hashes[is_valid] = _add_column(seeds[is_valid], column.drop_null())
    elif pa.types.is_struct(kind):
        for field in column.flatten():
            hashes = _add_column(hashes, field)
    elif is_list(kind):
        counts, elements = lengths(column), column.flatten()
        starts = np.cumsum(counts) - counts
        for at in range(counts.max()):
            rows = np.flatnonzero(counts > at)
            hashes[rows] = _add_column(hashes[rows], elements.take(starts[rows] + at))
    else:
        hashes = _add_values(seeds, _as_spark_holds(column))
    return hashes


def _as_spark_holds(column: pa.Array) -> Array | pa.Array:
    """Return integers of 4 or 8 bytes, or else an Arrow array of bytes."""
    kind = column.type
    if pa.types.is_decimal(kind):
        ratios = (one.as_integer_ratio() for one in column.to_pylist())
        unscaled = [top * 10**kind.scale // bottom for top, bottom in ratios]
        if kind.precision <= _LONG_DIGITS:
            return np.array(unscaled, np.int64)
        packed = [
            x.to_bytes(max(x, ~x).bit_length() // 8 + 1, "big", signed=True) for x in unscaled
        ]
        return pa.array(packed, pa.large_binary())
    if not pa.types.is_primitive(kind):
        return column.cast(pa.large_binary())
    if pa.types.is_time(kind):  # Spark holds whole microseconds, in nanoseconds
        return np.asarray(column.cast(pa.time64("us"), safe=False).cast(pa.int64())) * 1000
    if pa.types.is_duration(kind):
        return np.asarray(column.cast(pa.duration("us"), safe=False).cast(pa.int64()))
    values = column.to_numpy(zero_copy_only=False)
    if pa.types.is_floating(kind):  # all NaNs are one value, and so are both zeros
        values = np.where(np.isnan(values), np.nan, values + 0).astype(values.dtype)
        return values.view(f"i{values.itemsize}")
    if pa.types.is_date(kind):
        return values.astype("datetime64[D]").astype(np.int32)
    if pa.types.is_timestamp(kind):
        return values.astype("datetime64[us]").astype(np.int64)
    return values.astype(np.int32 if np.can_cast(values.dtype, np.int32) else np.int64)


def _add_values(seeds: Array, values: Array | pa.Array) -> Array:
    if not isinstance(values, np.ndarray):
        return _add_bytes(seeds, values)
    step = _step_of_8 if values.itemsize == 8 else _step_of_4
    return _finish(
        step(seeds + _P5 + np.uint64(values.itemsize), values.view(f"u{values.itemsize}"))
    )


def _add_bytes(seeds: Array, column: pa.Array) -> Array:
    """XXH64 takes 32 bytes at a time in four lanes, and the rest by 8, by 4 and singly."""
    _, offsets, content = column.buffers()
    edges = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
    data, places = b"".join([content or b"", bytes(32)]), edges[:-1].copy()

    def read(size: int, dtype: Any) -> Iterator[tuple[Array, Array]]:
        """Yield the rows that have `size` more bytes, and those bytes, until no row has."""
        words = np.ndarray(len(data) - size + 1, dtype, data, strides=(1,))
        rows = np.arange(len(column))
        while len(rows := rows[edges[rows + 1] - places[rows] >= size]):
            yield rows, words[places[rows]]
            places[rows] += size

    sizes = np.diff(edges).astype(np.uint64)
    hashes = seeds + _P5
    if (is_long := sizes >= 32).any():
        lanes = seeds[:, None] + _LANES
        for rows, stripes in read(32, "V32"):
            lanes[rows] = _round(lanes[rows], stripes.view("<u8").reshape(-1, 4))
        merged = _rotate(lanes, [1, 7, 12, 18]).sum(axis=1)
        for lane in lanes.T:
            merged = (merged ^ _round(np.uint64(0), lane)) * _P1 + _P4
        hashes = np.where(is_long, merged, hashes)
    hashes += sizes
    for size, step in ((8, _step_of_8), (4, _step_of_4), (1, _step_of_1)):
        for rows, words in read(size, f"<u{size}"):
            hashes[rows] = step(hashes[rows], words)
    return _finish(hashes)


def _step_of_8(hashes: Array, words: Array) -> Array:
    return _rotate(hashes ^ _round(np.uint64(0), words), 27) * _P1 + _P4


def _step_of_4(hashes: Array, words: Array) -> Array:
    return _rotate(hashes ^ (words.astype(np.uint64) * _P1), 23) * _P2 + _P3


def _step_of_1(hashes: Array, words: Array) -> Array:
    return _rotate(hashes ^ (words.astype(np.uint64) * _P5), 11) * _P1


def _round(lanes: Any, words: Array) -> Array:
    return _rotate(lanes + words * _P2, 31) * _P1


def _finish(hashes: Array) -> Array:
    hashes = (hashes ^ (hashes >> np.uint64(33))) * _P2
    hashes = (hashes ^ (hashes >> np.uint64(29))) * _P3
    return hashes ^ (hashes >> np.uint64(32))


def _rotate(bits: Array, by: Any) -> Array:
    by = np.asarray(by, np.uint64)
    return (bits << by) | (bits >> (np.uint64(64) - by))
