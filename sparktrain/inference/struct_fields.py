"""The fields of structs in rows that a program holds, which are named as in "address.city"."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.data.in_memory import (
    arrow_column,
    column_names,
    is_one_value,
    is_spark_row,
    is_table,
)

_ABSENT = object()


def with_struct_fields(x: Any, names: Sequence[str]) -> Any:
    """Rows in memory, with an entry of its own for each name such as "address.city".

    Such a name is that of a struct's field, unless the rows have it as it is.
    """
    if not (dotted := [name for name in names if "." in name]):
        return x
    if isinstance(x, list | tuple) and not is_spark_row(x):
        is_of_records = bool(x) and _as_struct(x[0]) is not None
        return [with_struct_fields(one, dotted) for one in x] if is_of_records else x
    if is_table(x):
        named: Any = {name: x[name] for name in column_names(x)}
        found = _struct_fields(named, dotted)
        return (
            named | {name: arrow_column(one, name) for name, one in found.items()} if found else x
        )
    if (named := _as_struct(x)) is None or not (found := _struct_fields(named, dotted)):
        return x
    return type(x)(**named, **found) if is_spark_row(x) else {**named, **found}


def _as_struct(value: Any) -> Mapping[str, Any] | None:
    if is_spark_row(value):
        return dict(zip(value.__fields__, value, strict=True))
    if hasattr(type(value), "iloc") and value.ndim == 1:  # a row of pandas has names, a column not
        return dict(value) if value.index.dtype.kind == "O" else None
    return value if isinstance(value, Mapping) else None


def _struct_fields(named: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    found = {name: _field(named, name) for name in names if name not in named}
    return {name: one for name, one in found.items() if one is not _ABSENT}


def _field(named: Mapping[str, Any], path: str) -> Any:
    """What has this name, here or within a struct. A field's own name may have dots too."""
    if path in named:
        return named[path]
    outer = (path[:at] for at, letter in enumerate(path) if letter == "." and path[:at] in named)
    found = (_within(named[name], path[len(name) + 1 :]) for name in outer)
    return next((one for one in found if one is not _ABSENT), _ABSENT)


def _within(value: Any, path: str) -> Any:
    """`value` is one struct, or a column of them. All fields of a missing one are missing."""
    if isinstance(value, np.ndarray) and not value.ndim:  # as MLflow's server wraps one
        value = value.item()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        if pa.types.is_struct(value.type):
            return _field(
                dict(zip((x.name for x in value.type), value.flatten(), strict=True)), path
            )
        return value if value.null_count == len(value) else _ABSENT
    if isinstance(value, Mapping) or is_spark_row(value):
        return _field(_as_struct(value) or {}, path)
    if is_one_value(value):
        is_missing = value is None or str(value) in ("nan", "<NA>")  # as pandas writes it
        return None if is_missing else _ABSENT
    fields = [_within(one, path) for one in value]
    if any(x is _ABSENT for x in fields) and all(x is _ABSENT or x is None for x in fields):
        return _ABSENT
    return [
        None if one is _ABSENT else one for one in fields
    ]  # as Arrow reads a key that is absent
