"""Picking columns out of a user's DataFrame, whatever they are called."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparktrain.data.collation import Collation
from sparktrain.errors import DataError

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame
    from pyspark.sql.types import StructField


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def is_sql_name(name: str) -> bool:
    """Whether SQL text can hold it. Spark fills in a `${variable}` even between backticks."""
    return "${" not in name


def resolve(frame: DataFrame, name: str) -> str:
    """The column that `name` means. Like Spark, it overlooks letter case."""
    return fields_named(frame, [name])[0].name


def fields_named(frame: DataFrame, names: Sequence[str]) -> list[StructField]:
    """`resolve` for many columns, which asks Spark for the schema once."""
    exact: dict[str, list[StructField]] = {}
    caseless: dict[str, list[StructField]] = {}
    for field in frame.schema.fields:
        exact.setdefault(field.name, []).append(field)
        caseless.setdefault(field.name.lower(), []).append(field)

    def named(name: str) -> StructField:
        matches = exact.get(name) or caseless.get(name.lower(), [])
        if len(matches) > 1:
            raise DataError(
                f"The DataFrame has {len(matches)} columns named {name!r}. Rename them."
            )
        if not matches:
            nearest = difflib.get_close_matches(name, exact, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {list(exact)[:30]}."
            raise DataError(f"The DataFrame has no column {name!r}. {hint}")
        return matches[0]

    return [named(str(name)) for name in names]


def collations_of(frame: DataFrame, names: Sequence[str]) -> dict[str, Collation]:
    """Those other than the binary one, and whose rules are known."""
    found = zip(names, map(Collation.of, fields_named(frame, names)), strict=True)
    return {name: one for name, one in found if one.is_supported and not one.is_binary}


def has_column(frame: DataFrame, name: str) -> bool:
    return name.lower() in (one.lower() for one in frame.columns)


def require_absent(frame: DataFrame, name: str) -> None:
    if has_column(frame, name):
        raise DataError(f"The DataFrame already has a column {name!r}. Drop it, or name another.")


def plain_columns(frame: DataFrame, names: Sequence[str]) -> list[Column]:
    """The named columns, with Vectors as the structs that they are stored in."""
    from pyspark.sql import functions

    columns = []
    for at, field in enumerate(fields_named(frame, names)):
        name, kind = field.name, field.dataType
        column = functions.col(quoted(name))
        if type(kind).__name__ == "VectorUDT":
            column = functions.unwrap_udt(column)
        elif _is_nested(kind):
            raise DataError(
                f"Column {name!r} is a {kind.simpleString()}. Select the fields that you need as "
                "columns of their own."
            )
        columns.append(column.alias(f"c{at}"))
    return columns


def plain_frame(frame: DataFrame, names: Sequence[str]) -> DataFrame:
    """Of the `plain_columns`. Each `Column` costs dozens of calls to the JVM, and SQL costs one."""
    fields = fields_named(frame, names)
    if not all(map(_suits_sql, fields)):
        return frame.select(plain_columns(frame, names))
    return frame.selectExpr(*(f"{quoted(x.name)} AS c{at}" for at, x in enumerate(fields)))


def plain_struct(frame: DataFrame, names: Sequence[str]) -> Column:
    """Of the `plain_columns`, made as `plain_frame` is."""
    from pyspark.sql import functions

    fields = fields_named(frame, names)
    if not all(map(_suits_sql, fields)):
        return functions.struct(*plain_columns(frame, names))
    parts = (f"{quoted(x.name)} AS c{at}" for at, x in enumerate(fields))
    return functions.expr(f"struct({', '.join(parts)})")


def _suits_sql(field: StructField) -> bool:
    return is_sql_name(field.name) and not _is_nested(field.dataType)


def _is_nested(kind: Any) -> bool:
    return kind.typeName() in ("struct", "map") or hasattr(kind, "sqlType")


def as_table(batch: pa.RecordBatch, names: Sequence[str]) -> dict[str, pa.Array]:
    return dict(zip(names, batch.columns, strict=True))


def blob_array(blobs: Sequence[Any]) -> pa.Array:
    """Built from buffers, since `pa.array` copies a memoryview and then never lets go of it."""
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
