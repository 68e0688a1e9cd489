"""Durations and times of day. Each is a number in a unit of its own, whatever its type's unit."""

from __future__ import annotations

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data import kinds
from sparktrain.data.ragged import is_text
from sparktrain.errors import DataError
from sparktrain.tabular.columns.base import Observed
from sparktrain.tabular.columns.numbers import NumberColumn, QuantileColumn
from sparktrain.tabular.text.dates import parse_times

UNITS = {"duration": "Seconds. ", "time": "Hours since midnight. "}
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0}
_UNIT_SECONDS = 604_800, 86_400, 3600, 60, 1
_AMOUNT = r"([+-]?\d+(?:\.\d+)?)"
# ISO 8601, less years and months, which have no one length. pandas and Java sign each part.
_ISO = re.compile(
    rf"([+-]?)P(?=.*\d)(?:{_AMOUNT}W)?(?:{_AMOUNT}D)?"
    rf"(?:T(?:{_AMOUNT}H)?(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?)?"
)
# As Python and pandas print one. Only the days may be negative.
_PRINTED = re.compile(r"(?=.)(?:(-?\d+) days?,? ?\+?)?(?:(\d+):(\d\d):(\d\d(?:\.\d+)?))?")


@dataclass(frozen=True, kw_only=True)
class DurationColumn(NumberColumn):
    """A length of time, in seconds. A bare number is refused, since it doesn't say its unit."""

    role, text_kind = "duration", None  # type: ignore[assignment]
    _READABLE = ("duration", "string")

    @property
    def unit(self) -> str:
        return UNITS[self.role]

    def plain_numbers(self, value: Any) -> list[float] | None:
        if type(value) is datetime.timedelta and self.role == "duration":
            return [value.total_seconds()]
        return QuantileColumn.plain_numbers(self, value)

    def warning(self, observed: Observed) -> str | None:
        return None

    def _numbers(self, values: pa.Array) -> Array:
        return in_units(values, self.role, self.name)[:, None]


@dataclass(frozen=True, kw_only=True)
class TimeColumn(DurationColumn):
    """A time of day, in hours since midnight."""

    role = "time"
    _READABLE = ("time", "string")


def in_units(values: pa.Array, kind: str, name: str) -> Array:
    """The seconds of the `kind` "duration" or the hours of "time", with NaN for what is missing."""
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    if is_text(values.type):
        distinct = values.dictionary_encode()
        read = _parse_durations if kind == "duration" else _parse_times
        numbers = read(distinct.dictionary, name).take(distinct.indices)
        return np.asarray(numbers.to_numpy(zero_copy_only=False))
    if (given := kinds.of_arrow(values.type)) != kind:
        raise kinds.changed_kind(name, kind, given, "which has no exact reading as that")
    return _microseconds(values) / (1e6 if kind == "duration" else 3600e6)


def _microseconds(values: pa.Array) -> Array:
    """Whole ones, which is all that Spark keeps."""
    if values.type.unit == "ns":
        coarser = pa.duration("us") if pa.types.is_duration(values.type) else pa.time64("us")
        values = values.cast(coarser, safe=False)
    ticks = values.cast(pa.int32() if values.type.bit_width == 32 else pa.int64())
    numbers = ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray(numbers * _MICROSECONDS[values.type.unit])


def _parse_durations(text: pa.Array, name: str) -> pa.Array:
    return pa.array([_seconds(one.strip(), name) for one in text.to_pylist()], pa.float64())


def _seconds(text: str, name: str) -> float:
    if found := _ISO.fullmatch(text):
        sign, *amounts = found.groups("0")
    elif found := _PRINTED.fullmatch(text):
        sign, amounts = "", ["0", *found.groups("0")]
    else:
        raise DataError(
            f"Column {name!r} has {text[:80]!r}, which is no duration. Write it as P1DT2H30M or "
            "as 26:30:00."
        )
    seconds = sum(float(x) * unit for x, unit in zip(amounts, _UNIT_SECONDS, strict=True))
    return round(-seconds if sign == "-" else seconds, 6)


def _parse_times(text: pa.Array, name: str) -> pa.Array:
    hours = parse_times(text.cast(pa.string()))
    for value in text.filter(hours.is_null())[:1].to_pylist():
        raise DataError(f"Column {name!r} has {value[:80]!r}, which is no time. Write it as 18:30.")
    return hours
