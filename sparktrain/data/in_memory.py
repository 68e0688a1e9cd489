"""Rows as a program holds them: records, columns, arrays, and tables of pandas or Arrow."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain.data.arrow import as_numbers, is_vector
from sparktrain.data.ragged import is_list, lengths
from sparktrain.errors import DataError

CONVERSION_ERRORS = pa.ArrowException, TypeError, ValueError, OverflowError
# Spark has no unsigned integers and no views, and one kind of date.
_SPARK_TYPES = {
    "uint8": pa.int16(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "uint64": pa.int64(),
    "date64[ms]": pa.date32(),
    "string_view": pa.large_string(),
    "binary_view": pa.large_binary(),
}


def is_table(x: Any) -> bool:
    return isinstance(x, pa.Table | pa.RecordBatch) or (hasattr(type(x), "iloc") and x.ndim == 2)


def is_spark_row(x: Any) -> bool:
    return isinstance(x, tuple) and hasattr(x, "__fields__")


def column_names(x: Any) -> list[str]:
    """A bare array has none."""
    if isinstance(x, pa.Table | pa.RecordBatch):
        return list(x.schema.names)
    return list(x) if is_table(x) or isinstance(x, Mapping) else []


def as_records(x: Any, names: Sequence[str]) -> Sequence[Mapping[str, Any]] | None:
    """The records, if `x` is one or a list of them, with some of these names.

    A mapping is one record if it has a single value under any name. If not, it holds columns.
    """
    if isinstance(x, Mapping):
        return [x] if any(name in x and is_one_value(x[name]) for name in names) else None
    if (record := _as_mapping(x, names)) is not None:
        return [record]
    if not (isinstance(x, list | tuple) and x and _as_mapping(x[0], names) is not None):
        return None
    records = [_as_mapping(one, names) for one in x]
    if None in records:
        raise DataError(f"Item {records.index(None)} of the list is no record, as the first is.")
    return [record for record in records if record is not None]


def by_columns(x: Any, names: Sequence[str]) -> Any:
    """Records as a mapping of columns. Anything else stays as it is."""
    if (records := as_records(x, names)) is None:
        return x
    keys = dict.fromkeys(key for record in records for key in record)
    for name in filter(keys.__contains__, names):
        if not all(name in record for record in records):
            raise DataError(f"Some records have no {name!r}. For a missing value, give None.")
    return {key: [record.get(key) for record in records] for key in keys}


def is_one_value(value: Any) -> bool:
    if isinstance(value, str | bytes) or hasattr(value, "toArray"):
        return True
    return getattr(value, "ndim", hasattr(value, "__len__")) == 0


def _as_mapping(x: Any, names: Sequence[str]) -> Mapping[str, Any] | None:
    """A row of Spark or of pandas that has other names is only a sequence of values."""
    if isinstance(x, Mapping):
        return x
    if is_spark_row(x):
        keys = x.__fields__
    elif hasattr(type(x), "iloc") and x.ndim == 1 and x.index.dtype.kind == "O":
        keys = x.index
    else:
        return None
    return dict(zip(keys, x, strict=True)) if any(name in keys for name in names) else None


def arrow_columns(table: Any, names: Sequence[str]) -> dict[str, pa.Array]:
    """The named columns of a pandas frame, an Arrow table, a mapping of sequences, or records."""
    table = by_columns(table, names)
    present = table.schema.names if isinstance(table, pa.Table | pa.RecordBatch) else table.keys()
    keys, counts = {str(key): key for key in present}, Counter(map(str, present))
    require_columns(keys, names)
    if repeated := [name for name in names if counts[name] > 1]:
        raise DataError(f"The data has several columns named {repeated[0]!r}. Rename them.")
    columns = {name: arrow_column(table[keys[name]], name) for name in names}
    if len({len(column) for column in columns.values()}) > 1:
        rows = {name: len(column) for name, column in columns.items()}
        raise DataError(f"The columns have different numbers of rows: {rows}.")
    return columns


def require_columns(present: Collection[str], names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in present]:
        raise DataError(
            f"The model needs the column {missing[0]!r}, but the data has {list(present)}."
        )


def arrow_column(values: Any, name: str) -> pa.Array:
    """Convert a sequence of values to one array, of the type that a fit would have read."""
    if isinstance(values, str | bytes):
        raise DataError(f"Column {name!r} must have a value for each row. Put this one in a list.")
    try:
        column = to_arrow(values)
        is_chunked = isinstance(column, pa.ChunkedArray)
        return with_spark_types(column.combine_chunks() if is_chunked else column)
    except CONVERSION_ERRORS as error:
        raise DataError(f"Column {name!r} must be a sequence of one type: {error}") from None


def with_spark_types(
    column: pa.Array, convert_timestamps: Callable[[pa.Array], pa.Array] | None = None
) -> pa.Array:
    """Replace the types that Spark lacks, also inside arrays and structs."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return with_spark_types(column.dictionary_decode(), convert_timestamps)
    if is_list(kind):
        elements = with_spark_types(flat := column.flatten(), convert_timestamps)
        if elements is flat and not pa.types.is_fixed_size_list(kind):
            return column
        offsets = np.append(0, lengths(column).cumsum())
        return pa.LargeListArray.from_arrays(offsets, elements, mask=column.is_null())
    if pa.types.is_struct(kind) and kind.num_fields and not is_vector(kind):
        fields = [with_spark_types(one, convert_timestamps) for one in column.flatten()]
        return pa.StructArray.from_arrays(fields, [x.name for x in kind], mask=column.is_null())
    if kind == pa.month_day_nano_interval():
        return _as_months(column)
    if convert_timestamps and pa.types.is_timestamp(kind):
        return convert_timestamps(column)
    if pa.types.is_float16(kind):  # older versions of Arrow can't cast these
        nulls = column.is_null().to_numpy(zero_copy_only=False)
        return pa.array(column.to_numpy(zero_copy_only=False).astype("f4"), mask=nulls)
    if usual := _SPARK_TYPES.get(str(kind)):
        with contextlib.suppress(pa.ArrowInvalid):  # what reads the column decides on 2**63 and up
            return column.cast(usual)
    return column


def _as_months(intervals: pa.Array) -> pa.Array:
    """As Spark's year-month intervals are read. Days beside months make no one number."""
    values = intervals.to_pylist()
    if any(one and (one.days or one.nanoseconds) for one in values):
        return intervals
    return pa.array([one and one.months for one in values], pa.int32())


def to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    """Among numbers, NaN stays NaN. Among strings, it is how pandas 3 lists a missing one."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    first: Any = next(iter(values)) if len(values) else None
    if getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    elif hasattr(first, "toArray"):  # Spark's Vectors, collected
        values = [x.toArray() if hasattr(x, "toArray") else x for x in values]
    elif getattr(first, "ndim", 0) > 1:  # Arrow takes only arrays of one axis
        forms = {(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in values}
        if len(forms) == 1 and None not in forms and first.dtype.kind in "biuf":
            return _nested_lists(np.array(list(values), first.dtype.name))
        values = _python_values(list(values))
    with contextlib.suppress(pa.ArrowException, OverflowError, ValueError):  # as for pandas's NaT
        return pa.array(values)
    with contextlib.suppress(pa.ArrowException, OverflowError):
        return pa.array(values, from_pandas=True)
    values = _python_values(list(values))  # numpy's arrays may differ in type, as empty ones do
    with contextlib.suppress(pa.ArrowException, OverflowError):
        return pa.array(values, from_pandas=True)
    return pa.array(_with_decimals(values), from_pandas=True)


def _nested_lists(array: Array) -> pa.Array:
    """The numbers keep their type, so that images don't grow eightfold."""
    column = pa.array(array.reshape(-1))
    for axis in reversed(range(1, array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column


def _python_values(value: Any) -> Any:
    """numpy's times stay as they are, since `tolist` makes integers of some."""
    if isinstance(value, list | tuple):
        return list(map(_python_values, value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        is_coarse = value.dtype in ("m8[W]", "m8[D]", "m8[h]", "m8[m]")  # which Arrow lacks
        return value.astype("m8[s]") if is_coarse else value
    return value.tolist() if hasattr(value, "tolist") else value


def _with_decimals(value: Any) -> Any:
    """Only they hold an integer of over 64 bits, or one of over 53 beside a float."""
    if isinstance(value, list | tuple):
        return list(map(_with_decimals, value))
    return Decimal(repr(value)) if type(value) in (int, float) else value


def as_input(value: Any, name: str, dtype: np.dtype, *, keep_integers: bool) -> Array | SparseBatch:
    if hasattr(value, "tocsr"):
        rows = value.tocsr(copy=True)
        rows.sum_duplicates()
        numbers = as_numbers(rows.data, name, dtype, keep_integers=False)
        return SparseBatch(np.diff(rows.indptr), rows.indices, numbers, rows.shape[1])
    try:
        array = np.atleast_1d(value)
    except ValueError:
        raise DataError(f"The rows of {name!r} must all have the same length.") from None
    array = as_numbers(array, name, dtype, keep_integers=keep_integers)
    return array[:, None] if array.ndim == 1 and not keep_integers else array
