"""A raw column as numbers or as tags. Fitting an encoding and applying it both go through here."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain.data.arrow import to_numpy
from sparktrain.data.ragged import is_text, lengths
from sparktrain.data.time_zones import parse_wall_clock, wall_clock
from sparktrain.errors import DataError

_DAY_MICROSECONDS = 86_400e6


def numbers(column: pa.Array, name: str, role: str, time_zone: str = "UTC") -> Array:
    """A float64 matrix with a row an example, and NaN for what is missing.

    A date gives days since 1970, the day of the week and the day of the year; a timestamp gives
    the hour too. One without a time zone is on the clock of `time_zone` already.
    """
    if role == "vector":
        values = to_numpy(column, name, np.dtype(np.float64), keep_integers=False)
        return (values.to_dense() if isinstance(values, SparseBatch) else values).reshape(
            len(column), -1
        )
    try:
        if role == "number":
            return _floats(column)[:, None]
        if is_text(column.type):
            column = parse_wall_clock(column, time_zone)
        elif getattr(column.type, "tz", None):
            column = wall_clock(column, time_zone)
        moments = column.cast(pa.timestamp("us"), safe=False)
    except pa.ArrowException as error:
        raise DataError(f"Column {name!r} must hold a {role} in each row: {error}") from None
    days = _floats(moments.cast(pa.int64())) / _DAY_MICROSECONDS
    parts = [days, _floats(pc.day_of_week(moments)), _floats(pc.day_of_year(moments))]
    return np.stack(parts + [(days - np.floor(days)) * 24] * (role == "timestamp"), axis=1)


def tags(column: pa.Array) -> tuple[Array, pa.Array]:
    """The elements of all arrays that aren't null, after the number of each one's row."""
    if pa.types.is_null(column.type):
        return np.zeros(0, np.int64), pa.array([], pa.string())
    elements = column.flatten()
    rows = np.repeat(np.arange(len(column)), lengths(column))
    return rows[elements.is_valid().to_numpy(zero_copy_only=False)], elements.drop_null()


def _floats(column: Any) -> Array:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
