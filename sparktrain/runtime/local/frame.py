"""A pandas frame or an Arrow table, with the meaning that `spark.createDataFrame` gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data import kinds
from sparktrain.data.arrow import VECTOR, is_vector
from sparktrain.data.columns import Table
from sparktrain.data.in_memory import arrow_column
from sparktrain.data.ragged import is_list, lengths, with_large_offsets
from sparktrain.data.schema import Field, Schema
from sparktrain.data.time_zones import arrow_zone, at_wall_clock, machine_zone
from sparktrain.data.vocabulary import KnownIds, require_few_ids
from sparktrain.errors import DataError
from sparktrain.runtime.base import Partitions
from sparktrain.runtime.frame_batches import BATCH_BYTES, Work, as_tables, on_tables, slices
from sparktrain.runtime.local.runtime import LocalRuntime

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
        keeps_clocks: Whether timestamps without a zone stay so, as Spark's timestamp_ntz does.
        runtime: By default one with the settings of the environment.
    """

    is_local = True

    def __init__(
        self,
        table: Any,
        time_zone: str | None = None,
        *,
        keeps_clocks: bool = False,
        runtime: LocalRuntime | None = None,
    ) -> None:
        self.time_zone, self.runtime = time_zone or machine_zone(), runtime or LocalRuntime()
        convert = partial(_as_in_spark, zone=self.time_zone, keeps_clocks=keeps_clocks)
        is_arrow = isinstance(table, pa.Table | pa.RecordBatch)
        named = zip(table.schema.names, table.columns, strict=True) if is_arrow else table.items()
        fields, columns = [], []
        for name, values in named:
            field, column = _converted(str(name), values, convert)
            fields.append(field)
            columns.append(column)
        self.schema = Schema(fields)
        self.data = pa.Table.from_arrays(columns, self.schema.names)

    def count(self) -> int:
        return len(self.data)

    def sample(self, columns: Sequence[str], rows: int) -> LocalFrame:
        return self

    def partitions(self, columns: Sequence[str]) -> Partitions:
        """There is one, which the calling thread reads, in batches of the size of Spark's."""
        return [_Batches(self.data.select([x.name for x in self.schema.readable(columns)]))]

    def map(self, columns: Sequence[str], work: Work, description: str) -> list[Any]:
        task = partial(on_tables, work, columns)
        return self.runtime.map(self.partitions(columns), task, description)

    def tables(self, columns: Sequence[str]) -> Iterator[Table]:
        """What `map` gives to its work."""
        return as_tables(self.partitions(columns)[0], columns, BATCH_BYTES)

    def count_ids(self, field: Field, known: KnownIds) -> list[pa.RecordBatch]:
        values = self.data[field.name]
        values = (pc.list_flatten(values) if field.depth else values).drop_null()
        if not len(values):
            return []
        ids, rows = values.cast(with_large_offsets(values.type)).value_counts().flatten()
        counts = rows.to_numpy()
        if field.element_kind == "string":
            ids, counts = known.merged(ids, counts)
        kept = counts >= known.min_count
        require_few_ids(int(kept.sum()), field.name)
        return [pa.record_batch([pc.filter(ids, kept), counts[kept]], ["id", "rows"])]


@dataclass(frozen=True)
class _Batches:
    """A table as a partition, which can be read again."""

    table: pa.Table

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for start in range(0, len(self.table), _BATCH_ROWS):
            for part in slices(self.table.slice(start, _BATCH_ROWS), BATCH_BYTES):
                yield from part.combine_chunks().to_batches()


def _converted(
    name: str, values: Any, convert: Callable[[pa.Array], pa.Array]
) -> tuple[Field, pa.ChunkedArray]:
    """A column that Arrow can't hold is refused only if it is read."""
    try:
        column = values if isinstance(values, pa.Array | pa.ChunkedArray) else _of_pandas(values)
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        chunks = chunks or [pa.nulls(0, column.type)]
        column = pa.chunked_array(list(map(convert, chunks)))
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


def _as_in_spark(column: pa.Array, zone: str, keeps_clocks: bool) -> pa.Array:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _as_in_spark(column.dictionary_decode(), zone, keeps_clocks)
    if is_list(kind):
        elements = _as_in_spark(flat := column.flatten(), zone, keeps_clocks)
        if elements is flat and not pa.types.is_fixed_size_list(kind):
            return column
        offsets = np.append(0, lengths(column).cumsum())
        return pa.LargeListArray.from_arrays(offsets, elements, mask=column.is_null())
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
        if keeps_clocks and not kind.tz:
            return column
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
    return Field(name, *kind_names, depth, is_zoned=bool(getattr(element, "tz", None)))
