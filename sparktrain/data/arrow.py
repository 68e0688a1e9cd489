"""One Arrow column to numpy, with an error that names the column for anything untrainable."""

from __future__ import annotations

import functools
import warnings
from typing import NoReturn

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch, ragged_positions
from sparktrain.data.ragged import is_list, lengths
from sparktrain.errors import DataError

# Vector columns wider than this stay sparse. Only the width decides, never how a row was stored.
DENSE_WIDTH = 4096
_SPARSE_TYPE = 0
VECTOR = pa.struct(  # how Spark stores one
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def to_numpy(
    column: pa.Array, name: str, dtype: np.dtype, *, keep_integers: bool
) -> Array | SparseBatch:
    """Rows along the first axis, as finite `dtype` values or, if asked and they are, int64."""
    if not len(column):
        _refuse(name, "no rows", "Check the filters that made it.")
    refuse_nulls(column, name)
    if is_vector(column.type):
        vectors = _vectors(column, name, dtype)
        _check_finite(vectors.values if isinstance(vectors, SparseBatch) else vectors, name)
        return vectors
    shape = [len(column)]
    while is_list(column.type):
        shape.append(_common_length(lengths(column), name))
        column = column.flatten()
        if column.null_count:
            _refuse(name, "a null element", "Drop such rows, or fill the elements.")
    numbers = _numbers(column, name)
    values = as_numbers(numbers, name, dtype, keep_integers=keep_integers)
    if pa.types.is_decimal(column.type) and not column.type.scale:  # as databases give their ids
        _warn_if_rounded(numbers, values, name)
    return values.reshape(shape)


def is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [x.name for x in kind] == [x.name for x in VECTOR]


def refuse_nulls(column: pa.Array, name: str) -> None:
    if column.null_count:
        _refuse(name, "a null", "Drop such rows (df.dropna) or fill them.")


def as_numbers(values: Array, name: str, dtype: np.dtype, *, keep_integers: bool) -> Array:
    if values.dtype.kind == "O" and all(type(x) in (int, float) for x in values.flat):
        values = _of_python_numbers(values, name, keep_integers=keep_integers)
    if values.dtype.kind not in "biuf":
        _refuse(name, f"{values.dtype} values", "It must hold numbers.")
    if keep_integers and values.dtype.kind != "f":
        if values.dtype == np.uint64 and values.max(initial=0) >= 2**63:
            _refuse_large_integer(name)
        return values.astype(np.int64, copy=False)
    with np.errstate(over="ignore"):
        floats = values.astype(dtype, copy=False)
    if values.dtype.kind == "f":
        _check_finite(floats, name)
    else:
        _warn_if_rounded(values, floats, name)
    return floats


def _of_python_numbers(values: Array, name: str, *, keep_integers: bool) -> Array:
    """numpy leaves integers as objects if one has more than 64 bits."""
    are_whole = keep_integers and all(type(x) is int for x in values.flat)
    try:
        return values.astype(np.int64 if are_whole else np.float64)
    except OverflowError:
        _refuse_large_integer(name)


def _refuse_large_integer(name: str) -> NoReturn:
    _refuse(name, "an integer that is too large", "Give an amount as a float, and an id as text.")


def integer_dtype(kind: pa.DataType) -> np.dtype | None:
    """The type of a column's integers or booleans, if that is what it holds."""
    while is_list(kind):
        kind = kind.value_type
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return numpy_dtype(kind) if is_whole else None


@functools.cache
def numpy_dtype(kind: pa.DataType) -> np.dtype:
    """In older versions, Arrow's own `to_pandas_dtype` needs pandas, which executors may lack."""
    return np.dtype(pa.array([], kind).to_numpy(zero_copy_only=False).dtype)


def rounded_integers(integers: Array, floats: Array) -> Array:
    """Where `floats` differ from the `integers` that they were cast from."""
    with np.errstate(invalid="ignore"):
        return np.asarray(floats.astype(integers.dtype) != integers)


def _warn_if_rounded(integers: Array, floats: Array, name: str) -> None:
    may_round = 8 * integers.itemsize > np.finfo(floats.dtype).nmant
    if may_round and rounded_integers(integers, floats).any():
        warnings.warn(
            f"Column {name!r} has integers that {floats.dtype} can't hold exactly, so they are "
            "rounded. Ids stay integers as a named input, such as features={'id': ...}. For an "
            "amount, scale it or cast it to a double.",
            stacklevel=2,
        )


def _numbers(column: pa.Array, name: str) -> Array:
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not any(test(column.type) for test in tests):
        way_out = (
            "It must hold numbers, arrays of them or Vectors, unless the fit has a collate= or a "
            "TableEncoder for it."
        )
        _refuse(name, f"{column.type} values", way_out)
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def _vectors(column: pa.StructArray, name: str, dtype: np.dtype) -> Array | SparseBatch:
    """Spark's Vector: a struct of type, size, indices and values, dense and sparse rows mixed."""
    kinds, sizes, indices, values = column.flatten()
    refuse_nulls(kinds, name)
    sparse = kinds.to_numpy() == _SPARSE_TYPE
    counts = lengths(values)
    width = _common_length(np.where(sparse, sizes.to_numpy(zero_copy_only=False), counts), name)
    with np.errstate(over="ignore"):
        numbers = values.flatten().to_numpy(zero_copy_only=False).astype(dtype)
    if width <= DENSE_WIDTH and not sparse.any():
        return np.reshape(numbers, (len(column), width))
    if (lengths(indices) != counts)[sparse].any():
        _refuse(name, "a sparse Vector with more or fewer indices than values", "Correct it.")
    columns = ragged_positions(np.zeros_like(counts), counts)
    columns[np.repeat(sparse, counts)] = indices.flatten().to_numpy()
    if len(columns) and not 0 <= columns.min() <= columns.max() < width:
        _refuse(name, f"a sparse index outside 0 to {width - 1}", "Correct the vectors' size.")
    batch = SparseBatch(counts, columns, numbers, width)
    if width <= DENSE_WIDTH:
        return batch.to_dense()
    kept = numbers != 0
    counts = np.bincount(batch.row_numbers()[kept], minlength=len(batch))
    return SparseBatch(counts, columns[kept], numbers[kept], width)


def _common_length(counts: Array, name: str) -> int:
    least, most = int(counts.min()), int(counts.max())
    if least != most:
        raise uneven_rows(name, least, most)
    if not most:
        _refuse(name, "empty arrays", "Each row needs at least one value.")
    return most


def uneven_rows(name: str, one: object, other: object) -> DataError:
    return DataError(
        f"Column {name!r} has rows of different lengths, {one} and {other}. Pad or filter them so "
        "that all have the same length, or pad each batch in a collate= function."
    )


def _check_finite(values: Array, name: str) -> None:
    if not np.isfinite(values).all():
        if np.isnan(values).any():
            _refuse(name, "a NaN", "Drop such rows or fill them.")
        _refuse(name, f"an infinity, or a value too large for {values.dtype}", "Drop or clip it.")


def _refuse(name: str, problem: str, way_out: str) -> NoReturn:
    raise DataError(f"Column {name!r} has {problem}. {way_out}")
