"""A pandas frame or an Arrow table, with the meaning that `spark.createDataFrame` gives it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data import kinds
from sparktrain.data.arrow import VECTOR, is_vector
from sparktrain.data.in_memory import CONVERSION_ERRORS, to_arrow, with_spark_types
from sparktrain.data.ragged import is_list, with_large_offsets
from sparktrain.data.schema import Field, Schema
from sparktrain.data.shards.groups import check_group_column
from sparktrain.data.time_zones import arrow_zone, at_wall_clock, machine_zone
from sparktrain.data.vocabulary import KnownIds
from sparktrain.runtime.base import Partitions
from sparktrain.runtime.frame_batches import BATCH_BYTES, Work, on_tables, slices
from sparktrain.runtime.local.runtime import LocalRuntime

_BATCH_ROWS = 10_000  # as Spark has by default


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
        on_clock = partial(_convert_timestamps, zone=self.time_zone, keeps_clocks=keeps_clocks)
        is_arrow = isinstance(table, pa.Table | pa.RecordBatch)
        named = zip(table.schema.names, table.columns, strict=True) if is_arrow else table.items()
        fields, columns = [], []
        for name, values in named:
            field, column = _convert(str(name), values, on_clock)
            fields.append(field)
            columns.append(column)
        self.schema = Schema(fields)
        self.data = pa.Table.from_arrays(columns, self.schema.names)

    def count(self) -> int:
        return len(self.data)

    def sample(self, columns: Sequence[str], rows: int) -> LocalFrame:
        return self

    def grouped(self, column: str) -> LocalFrame:
        check_group_column(field := self.schema[column])
        ids, other = column_of(self.data, field), copy.copy(self)
        if ids.null_count < len(ids):
            other.data = self.data.take(pc.sort_indices(ids))
        return other

    def partitions(self, columns: Sequence[str]) -> Partitions:
        """There is one, which the calling thread reads, in batches of the size of Spark's."""
        fields = self.schema.readable(columns)
        return [_Batches(pa.table([column_of(self.data, x) for x in fields], list(columns)))]

    def map(self, columns: Sequence[str], work: Work, description: str) -> list[Any]:
        task = partial(on_tables, work, columns)
        return self.runtime.map(self.partitions(columns), task, description)

    def count_ids(
        self, fields: Sequence[Field], known: Sequence[KnownIds]
    ) -> list[list[pa.RecordBatch]]:
        return list(map(self._count_ids, fields, known))

    def _count_ids(self, field: Field, known: KnownIds) -> list[pa.RecordBatch]:
        values = column_of(self.data, field)
        values = (pc.list_flatten(values) if field.depth else values).drop_null()
        if not len(values):
            return []
        counts = values.cast(with_large_offsets(values.type)).value_counts()
        ids, rows = counts.filter(
            pc.greater_equal(counts.field("counts"), known.least_spelling_count)
        ).flatten()
        in_order = known.sort_counts([known.unseen(ids, rows, field.name)])
        return [part for batch in in_order for part in slices(batch, BATCH_BYTES)]


def column_of(table: pa.Table, field: Field) -> pa.ChunkedArray:
    first, *inner = field.path or [field.name]
    column = table[first]
    for name in inner:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


@dataclass(frozen=True)
class _Batches:
    """A table as a partition, which can be read again."""

    table: pa.Table

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for start in range(0, len(self.table), _BATCH_ROWS):
            for part in slices(self.table.slice(start, _BATCH_ROWS), BATCH_BYTES):
                yield from part.combine_chunks().to_batches()


def _convert(
    name: str, values: Any, on_clock: Callable[[pa.Array], pa.Array]
) -> tuple[Field, pa.ChunkedArray]:
    """A column that Arrow can't hold is refused only if it is read."""
    try:
        column = _to_arrow(values)
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        chunks = chunks or [pa.nulls(0, column.type)]
        column = pa.chunked_array([with_spark_types(chunk, on_clock) for chunk in chunks])
    except CONVERSION_ERRORS as error:
        problem = f"values that no one type of Spark holds ({error})"
        return Field(name, "mixed", problem, "mixed"), pa.chunked_array([pa.nulls(len(values))])
    return _field(name, column.type), column


def _to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    """Spark ML's Vectors, which `toPandas` gives, stay Vectors."""
    holds_objects = getattr(values, "dtype", None) == "object"
    if holds_objects and hasattr(next(iter(values.dropna()), None), "toArray"):
        return pa.array(list(map(_vector, values)), VECTOR)
    return to_arrow(values)


def _vector(cell: Any) -> tuple[Any, ...] | None:
    if not hasattr(cell, "toArray"):
        return None
    is_sparse = hasattr(cell, "indices")
    return (0, cell.size, cell.indices, cell.values) if is_sparse else (1, None, None, cell.values)


def _convert_timestamps(column: pa.Array, zone: str, keeps_clocks: bool) -> pa.Array:
    own_zone = column.type.tz
    column = column.cast(pa.timestamp("us", own_zone), safe=False)
    if keeps_clocks and not own_zone:
        return column
    moments = column if own_zone else at_wall_clock(column, zone)
    return moments.cast(pa.timestamp("us", arrow_zone(zone)))


def _field(name: str, kind: pa.DataType) -> Field:
    if is_vector(kind):
        return Field(name, "array", "vector", "double", depth=1, is_vector=True)
    element, depth = kind, 0
    while is_list(element):
        element, depth = element.value_type, depth + 1
    kind_names = kinds.of_arrow(kind), str(kind), kinds.of_arrow(element)
    field = Field(name, *kind_names, depth, is_zoned=bool(getattr(element, "tz", None)))
    return (
        field.with_fields(_field(x.name, x.type) for x in kind) if field.kind == "struct" else field
    )
