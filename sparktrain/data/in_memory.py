"""Rows as a program holds them: records, columns, arrays, and tables of pandas or Arrow."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain.data.arrow import as_numbers
from sparktrain.errors import DataError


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
        return [x] if any(name in x and _is_one_value(x[name]) for name in names) else None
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


def _is_one_value(value: Any) -> bool:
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
    arrow = isinstance(table, pa.Table | pa.RecordBatch)
    require_columns(dict.fromkeys(table.schema.names if arrow else table.keys()), names)
    columns = {name: arrow_column(table[name], name) for name in names}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = {name: len(column) for name, column in columns.items()}
        raise DataError(f"The columns have different numbers of rows: {lengths}.")
    return columns


def require_columns(present: Collection[str], names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in present]:
        raise DataError(
            f"The model needs the column {missing[0]!r}, but the data has {list(present)}."
        )


def arrow_column(values: Any, name: str) -> pa.Array:
    if isinstance(values, str | bytes):
        raise DataError(f"Column {name!r} must have a value for each row. Put this one in a list.")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _in_one_piece(values)
    try:
        if len(values) and getattr(next(iter(values)), "ndim", 0) > 1:  # Arrow takes only vectors
            values = [row.tolist() for row in values]
        if len(values) and hasattr(next(iter(values)), "toArray"):  # Spark's Vectors, collected
            values = [vector.toArray() for vector in values]
        listed = values.tolist() if getattr(values, "ndim", 1) > 1 else values
        return _in_one_piece(_inferred(listed))
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"Column {name!r} must be a sequence of one type: {error}") from None


def _in_one_piece(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _inferred(values: Any) -> pa.Array:
    """Among numbers, NaN stays NaN. Among strings, it is how pandas 3 lists a missing one."""
    with contextlib.suppress(pa.ArrowException, OverflowError):
        return pa.array(values)
    with contextlib.suppress(pa.ArrowException, OverflowError):
        return pa.array(values, from_pandas=True)
    return pa.array(_with_decimals(list(values)), from_pandas=True)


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
