"""Picking columns out of a user's DataFrame, whatever they are called."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktrain.data.arrow import DENSE_WIDTH
from sparktrain.data.collation import Collation
from sparktrain.data.schema import Field, Schema

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame
    from pyspark.sql.types import StructField

_DECLARED_TYPE = "__CHAR_VARCHAR_TYPE_STRING"  # where Spark notes that a string was a char(n)
_KINDS = {  # where Spark's name for a type is not that in `data.kinds`
    **dict.fromkeys(("byte", "short", "long"), "integer"),
    **dict.fromkeys(("char", "varchar"), "string"),
    "daytimeinterval": "duration",
    "timestamp_ntz": "timestamp",
    "yearmonthinterval": "integer",
    "vectorudt": "array",
    "void": "null",
}


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def is_sql_name(name: str) -> bool:
    """Whether SQL text can hold it. Spark fills in a `${variable}` even between backticks."""
    return "${" not in name


def schema_of(frame: DataFrame) -> Schema:
    """The schema of a DataFrame, which may be a stream."""
    return Schema(map(_field, frame.schema.fields))


def _field(field: StructField, outer_type: str = "") -> Field:
    """Spark notes a char(n) within a struct only in the `outer_type`, which is the column's."""
    name, kind = field.name, field.dataType
    type_name, names = kind.simpleString(), _element_names(field)
    if type(kind).__name__ == "VectorUDT":
        return Field(name, "array", type_name, "double", 1, is_vector=True, element_names=names)
    element: Any = kind
    depth = 0
    while element.typeName() == "array":
        element, depth = element.elementType, depth + 1
    declared = outer_type or field.metadata.get(_DECLARED_TYPE, type_name)
    start = rf"[<,]`?{re.escape(name)}`?:" if outer_type else "^"
    char = re.search(rf"{start}(?:array<)?char\((\d+)\)", declared)
    collation = getattr(getattr(kind, "elementType", kind), "collation", None)
    found = Field(
        name,
        "struct" if hasattr(kind, "sqlType") else _KINDS.get(kind.typeName(), kind.typeName()),
        type_name,
        _KINDS.get(element.typeName(), element.typeName()),
        depth,
        is_zoned=element.typeName() == "timestamp",
        collation=Collation(collation or Collation().name, padded=bool(char)),
        char_length=int(char[1]) if char else None,
        element_names=names,
        is_months=element.typeName() == "yearmonthinterval",
    )
    return found.with_fields(_field(one, declared) for one in getattr(kind, "fields", ()))


def sql_name(field: Field) -> str:
    return ".".join(map(quoted, field.path or [field.name]))


def column_of(field: Field) -> Column:
    """Its values. Python's Arrow has no year-month intervals, so those become their months."""
    from pyspark.sql import functions as F

    column = F.col(sql_name(field))
    for kind in ("interval month", "int") if field.is_months else ():
        column = column.cast("array<" * field.depth + kind + ">" * field.depth)
    return column


def _element_names(field: StructField) -> tuple[str, ...]:
    """The names of a Vector's elements, or of the first ones if it is wide."""
    groups = field.metadata.get("ml_attr", {}).get("attrs", {}).values()
    named = {one["idx"]: one["name"] for group in groups for one in group if "name" in one}
    return tuple(named.get(at, "") for at in range(min(max(named, default=-1) + 1, DENSE_WIDTH)))


def _plain_columns(frame: DataFrame, names: Sequence[str]) -> list[Column]:
    """The named columns as c0, c1 and so on, with Vectors as the structs that store them."""
    from pyspark.sql import functions as F

    columns = []
    for at, field in enumerate(schema_of(frame).readable(names)):
        column = column_of(field)
        columns.append((F.unwrap_udt(column) if field.is_vector else column).alias(f"c{at}"))
    return columns


def plain_frame(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """A frame of the `_plain_columns`."""
    if sql := _plain_sql(frame, names):
        return frame.selectExpr(*sql)
    return frame.select(_plain_columns(frame, names))


def plain_struct(frame: DataFrame, names: Sequence[str]) -> Column:
    """A struct of the `_plain_columns`."""
    from pyspark.sql import functions as F

    if sql := _plain_sql(frame, names):
        return F.expr(f"struct({', '.join(sql)})")
    return F.struct(*_plain_columns(frame, names))


def _plain_sql(frame: DataFrame, names: Sequence[str]) -> list[str] | None:
    """Each `Column` costs dozens of calls to the JVM, and SQL, where it can say it, costs one."""
    fields = schema_of(frame).readable(names)
    if any(x.is_vector or x.is_months or not is_sql_name(x.name) for x in fields):
        return None
    return [f"{sql_name(field)} AS c{at}" for at, field in enumerate(fields)]


def blob_array(blobs: Sequence[Any]) -> pa.Array:
    """Build it from buffers, since `pa.array` copies a memoryview and never lets go of it."""
    offsets = np.cumsum([0, *map(len, blobs)], dtype=np.int32)
    data = blobs[0] if len(blobs) == 1 else b"".join(blobs)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(blobs), buffers)


@functools.lru_cache(maxsize=4)
def partition_keys(count: int) -> list[int]:
    """For each of `count` partitions, an int that `repartition(count, column)` sends there.

    Spark takes the Murmur3 hash with seed 42, which bucketed tables keep from ever changing.
    """

    def rotated(bits: np.ndarray, by: int) -> np.ndarray:
        return np.asarray((bits << np.uint32(by)) | (bits >> np.uint32(32 - by)))

    bits = np.arange(256 + 32 * count, dtype=np.uint32)
    bits = rotated(bits * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    bits = (rotated(bits ^ np.uint32(42), 13) * np.uint32(5) + np.uint32(0xE6546B64)) ^ np.uint32(4)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    keys: list[int] = np.unique(bits.view(np.int32) % count, return_index=True)[1].tolist()
    return keys
