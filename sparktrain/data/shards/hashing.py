"""A 64-bit key for each row, from the seed and the row's values alone.

Keys place and order the rows, so checkpoints depend on them: they must never change.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch, ragged_positions
from sparktrain.data.ragged import Groups, is_bytes, is_list, lengths
from sparktrain.kernels.rows import GOLDEN, folded_bits, hash_rows, mix

Field: TypeAlias = Array | SparseBatch | Groups | pa.Array


def row_keys(fields: Iterable[Field], rows: int, seed: int) -> Array:
    keys = mix(np.full(rows, seed % 2**64, np.uint64) + GOLDEN)
    for field in fields:
        keys = mix(keys + _hashes(field))
    return keys


def random_bits(stream: Iterable[int], counters: Array) -> Array:
    """64 bits for each counter, which depend on it and the stream alone."""
    state = np.zeros(1, np.uint64)
    for number in stream:
        state = mix(state + np.uint64(number % 2**64) + GOLDEN)
    return mix(counters.astype(np.uint64) * GOLDEN + state)


def _hashes(field: Field) -> Array:
    if isinstance(field, Groups):
        return _sums_by_row(mix(_hashes(field.rows) + _factors(field.places())), field.sizes)
    if isinstance(field, SparseBatch):
        return _sparse(field)
    return _dense(field) if isinstance(field, np.ndarray) else _raw(field)


def _dense(field: Array) -> Array:
    """A sum over the columns, to which a zero adds nothing: a sparse row gets the same one."""
    table = field.reshape(len(field), -1)
    hashes = np.empty(len(table), np.uint64)
    hash_rows(table, _dense_factors(table.shape[1]), hashes)
    return hashes


def _sparse(field: SparseBatch) -> Array:
    return _sums_by_row(folded_bits(field.values) * _factors(field.columns), field.counts)


def _raw(column: pa.Array) -> Array:
    if is_list(column.type):
        counts = lengths(column)
        places = ragged_positions(np.zeros_like(counts), counts)
        hashes = _sums_by_row(mix(_raw(column.flatten()) + _factors(places)), counts)
    elif pa.types.is_integer(column.type):
        hashes = column.fill_null(0).to_numpy().astype(np.uint64)
    elif pa.types.is_timestamp(column.type):  # as text, it would depend on the session's zone
        hashes = column.cast(pa.int64()).fill_null(0).to_numpy().astype(np.uint64)
    elif pa.types.is_floating(column.type):
        hashes = column.fill_null(0).to_numpy().astype(np.float64).view(np.uint64)
    else:
        texts = column if is_bytes(column.type) else column.cast(pa.string())
        values = texts.cast(pa.large_binary()).fill_null(b"").to_pylist()
        digests = b"".join(hashlib.blake2b(value, digest_size=8).digest() for value in values)
        hashes = np.frombuffer(digests, "<u8")
    return np.where(column.is_valid().to_numpy(zero_copy_only=False), mix(hashes + GOLDEN), 0)


def _sums_by_row(terms: Array, counts: Array) -> Array:
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    ends = np.cumsum(counts)
    return np.asarray(sums[ends] - sums[ends - counts])


def _factors(columns: Array) -> Array:
    return mix((columns.astype(np.uint64) + np.uint64(1)) * GOLDEN) | np.uint64(1)


@functools.lru_cache(maxsize=16)
def _dense_factors(width: int) -> Array:
    return _factors(np.arange(width))
