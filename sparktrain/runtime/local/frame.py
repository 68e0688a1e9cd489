"""A pandas frame or an Arrow table, with the meaning that `spark.createDataFrame` gives it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.data import kinds
from sparktrain.data.arrow import VECTOR, is_vector
from sparktrain.data.columns import Table
from sparktrain.data.in_memory import arrow_column
from sparktrain.data.ragged import is_list, lengths
from sparktrain.data.schema import Field, Schema
from sparktrain.data.time_zones import arrow_zone, at_wall_clock, machine_zone
from sparktrain.errors import DataError
from sparktrain.runtime.frame_batches import BATCH_BYTES, Work, slices

_BATCH_ROWS = 10_000  # as Spark has by default
# Spark has no unsigned integers, no halves, and one kind of date.
_SPARK_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.int64(),
    pa.date64(): pa.date32(),
}
_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}


class LocalFrame:
    """A `Frame` in this process. A pandas frame's index is no part of it.

    Args:
        time_zone: By default the machine's, as in a Spark session.
    """

    is_local = True

    def __init__(self, table: Any, time_zone: str | None = None) -> None:
        self.time_zone = time_zone or machine_zone()
        self.runtime: Any = None
        is_arrow = isinstance(table, pa.Table | pa.RecordBatch)
        named = zip(table.schema.names, table.columns, strict=True) if is_arrow else table.items()
        fields, columns = [], []
        for name, values in named:
            field, column = _converted(str(name), values, self.time_zone)
            fields.append(field)
            columns.append(column)
        self.schema = Schema(fields)
        self.data = pa.Table.from_arrays(columns, self.schema.names)

    def count(self) -> int:
        return len(self.data)

    def map(self, columns: Sequence[str], work: Work, description: str) -> list[Any]:
        return [json.loads(json.dumps(work(self.tables(columns), lambda: None)))]

    def tables(self, columns: Sequence[str]) -> Iterator[Table]:
        """The named columns, in batches of the size that Spark's have."""
        selected = self.data.select([field.name for field in self.schema.readable(columns)])
        starts = range(0, len(selected), _BATCH_ROWS)
        parts = (part for at in starts for part in slices(selected[at:][:_BATCH_ROWS], BATCH_BYTES))
        return (dict(zip(columns, map(_joined, x.columns), strict=True)) for x in parts)


def _joined(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _converted(name: str, values: Any, zone: str) -> tuple[Field, pa.ChunkedArray]:
    """A column that Arrow can't hold is refused only if it is read."""
    try:
        column = values if isinstance(values, pa.Array | pa.ChunkedArray) else _of_pandas(values)
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        chunks = chunks or [pa.nulls(0, column.type)]
        column = pa.chunked_array([_as_in_spark(chunk, zone) for chunk in chunks])
    except (DataError, pa.ArrowException) as error:
        problem = f"values that no one type of Spark holds ({str(error).split(': ', 1)[-1]})"
        return Field(name, "mixed", problem, "mixed"), pa.chunked_array([pa.nulls(len(values))])
    return _field(name, column.type), column


def _of_pandas(series: Any) -> pa.Array:
    """As in Spark, NaN is a null. Spark ML's Vectors, which `toPandas` gives, stay Vectors."""
    first = next(iter(series.dropna()), None) if series.dtype == object else None
    if hasattr(first, "toArray"):
        return pa.array(list(map(_vector, series)), VECTOR)
    return arrow_column(series, str(series.name))


def _vector(cell: Any) -> tuple[Any, ...] | None:
    if not hasattr(cell, "toArray"):
        return None
    is_sparse = hasattr(cell, "indices")
    return (0, cell.size, cell.indices, cell.values) if is_sparse else (1, None, None, cell.values)


def _as_in_spark(column: pa.Array, zone: str) -> pa.Array:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _as_in_spark(column.dictionary_decode(), zone)
    if is_list(kind):
        elements = _as_in_spark(flat := column.flatten(), zone)
        if elements is flat and not pa.types.is_fixed_size_list(kind):
            return column
        offsets = np.append(0, lengths(column).cumsum())
        return pa.LargeListArray.from_arrays(offsets, elements, mask=column.is_null())
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
        moments = column if kind.tz else at_wall_clock(column, zone)
        return moments.cast(pa.timestamp("us", arrow_zone(zone)))
    if pa.types.is_float16(kind):  # older versions of Arrow can't cast these
        nulls = column.is_null().to_numpy(zero_copy_only=False)
        return pa.array(column.to_numpy(zero_copy_only=False).astype("f4"), mask=nulls)
    usual = _SPARK_TYPES.get(kind) or _VIEWS.get(str(kind))
    return column.cast(usual) if usual else column


def _field(name: str, kind: pa.DataType) -> Field:
    if is_vector(kind):
        return Field(name, "array", "vector", "double", depth=1, is_vector=True)
    element, depth = kind, 0
    while is_list(element):
        element, depth = element.value_type, depth + 1
    kind_names = kinds.of_arrow(kind), str(kind), kinds.of_arrow(element)
    return Field(name, *kind_names, depth, is_zoned=pa.types.is_timestamp(element))
