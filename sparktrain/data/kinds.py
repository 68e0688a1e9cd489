"""One name for each kind of column, whether it comes from Spark or from Arrow."""

from __future__ import annotations

import pyarrow as pa

from sparktrain.data.ragged import is_bytes, is_list, is_text
from sparktrain.errors import DataError

NUMBERS = "integer", "decimal", "float", "double"
MOMENTS = "date", "timestamp"
DURATIONS = "duration", "time"  # a time of day is one since midnight


def of_arrow(kind: pa.DataType) -> str:
    if pa.types.is_dictionary(kind):
        return of_arrow(kind.value_type)
    tests = {
        "string": is_text,
        "double": pa.types.is_float64,
        "float": pa.types.is_floating,
        "integer": pa.types.is_integer,
        "decimal": pa.types.is_decimal,
        "boolean": pa.types.is_boolean,
        "date": pa.types.is_date,
        "timestamp": pa.types.is_timestamp,
        "duration": pa.types.is_duration,
        "time": pa.types.is_time,
        "array": is_list,
        "binary": is_bytes,
        "struct": pa.types.is_struct,
        "map": pa.types.is_map,
    }
    return next((name for name, test in tests.items() if test(kind)), str(kind))


def changed_kind(column: str, before: str, kind: str, problem: str) -> DataError:
    return DataError(
        f"Column {column!r} had the type {before} in training. Now it has the type {kind}, "
        f"{problem}. Read it with the type that it had in training."
    )
