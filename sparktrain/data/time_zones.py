"""Timestamps on the clock of a Spark session, whose time zone has a name of Java's.

Python's `datetime`s in rows to score often have no zone. Spark reads such a one by the machine's
clock, and `collect` gives such. A timestamp of pandas, numpy or Arrow it reads by the session's
clock, and `toPandas` gives those.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import time
import zoneinfo
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.in_memory import is_spark_row
from sparktrain.data.ragged import is_list
from sparktrain.errors import DataError

# Java's `ZoneId.SHORT_IDS`, and its two other names for UTC.
_SHORT_NAMES = {
    "ACT": "Australia/Darwin",
    "AET": "Australia/Sydney",
    "AGT": "America/Argentina/Buenos_Aires",
    "ART": "Africa/Cairo",
    "AST": "America/Anchorage",
    "BET": "America/Sao_Paulo",
    "BST": "Asia/Dhaka",
    "CAT": "Africa/Harare",
    "CNT": "America/St_Johns",
    "CST": "America/Chicago",
    "CTT": "Asia/Shanghai",
    "EAT": "Africa/Addis_Ababa",
    "ECT": "Europe/Paris",
    "EST": "-05:00",
    "HST": "-10:00",
    "IET": "America/Indiana/Indianapolis",
    "IST": "Asia/Kolkata",
    "JST": "Asia/Tokyo",
    "MIT": "Pacific/Apia",
    "MST": "-07:00",
    "NET": "Asia/Yerevan",
    "NST": "Pacific/Auckland",
    "PLT": "Asia/Karachi",
    "PNT": "America/Phoenix",
    "PRT": "America/Puerto_Rico",
    "PST": "America/Los_Angeles",
    "SST": "Pacific/Guadalcanal",
    "VST": "Asia/Ho_Chi_Minh",
    "UT": "UTC",
    "Z": "UTC",
}
# To Java, GMT+8 is east of Greenwich. The time zone database's Etc/GMT+8 is west of it.
_OFFSET = re.compile(r"(?:GMT|UTC|UT)?([+-])(\d\d?)(?::?(\d\d?))?(?::?00)?")
_ENDS_WITH_ZONE = r"[T ]\d.*(Z|[+-]\d\d(:?\d\d)?)$"


def arrow_zone(zone: str) -> str:
    """A region's name, or an offset such as +08:00."""
    if offset := _OFFSET.fullmatch(zone):
        sign, hours, minutes = offset.groups("0")
        return f"{sign}{int(hours):02}:{int(minutes):02}"
    return _SHORT_NAMES.get(zone, zone)


def machine_zone() -> str:
    """The zone that a Spark session on this machine has by default."""
    name = os.environ.get("TZ", "").lstrip(":") or os.path.realpath("/etc/localtime")
    with contextlib.suppress(KeyError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name.split("/zoneinfo/")[-1]).key
    return arrow_zone(time.strftime("%z"))


def with_arrow_zone(column: pa.Array) -> pa.Array:
    """Give timestamps, also inside arrays, the name that their zone has in Arrow."""
    kind = _renamed(column.type)
    return column if kind == column.type else column.cast(kind)


def python_zone(zone: str) -> datetime.tzinfo:
    if not (offset := _OFFSET.fullmatch(zone := arrow_zone(zone))):
        return datetime.timezone.utc if zone == "UTC" else zoneinfo.ZoneInfo(zone)
    sign, hours, minutes = offset.groups()
    east = datetime.timedelta(hours=int(hours), minutes=int(minutes))
    return datetime.timezone(east if sign == "+" else -east)


def wall_clock(moments: pa.Array, zone: str) -> pa.Array:
    """What a clock in `zone` shows at these moments, as timestamps without a zone."""
    zone, unit = arrow_zone(zone), moments.type.unit
    if not _OFFSET.fullmatch(zone):
        return pc.local_timestamp(moments.cast(pa.timestamp(unit, zone)))
    # Older versions of Arrow compute only with regions.
    offset = pa.scalar(python_zone(zone).utcoffset(None), pa.duration("s"))
    return pc.add(moments.cast(pa.timestamp(unit)), offset)


def at_wall_clock(times: pa.Array, zone: str) -> pa.Array:
    """The inverse of `wall_clock`. As in Spark, a time that comes twice is the second of them."""
    zone = arrow_zone(zone)
    if zone != "UTC" and not _OFFSET.fullmatch(zone):
        return pc.assume_timezone(times, zone, ambiguous="latest", nonexistent="latest")
    offset = pa.scalar(python_zone(zone).utcoffset(None), pa.duration("s"))
    return pc.subtract(times, offset).cast(pa.timestamp(times.type.unit, zone))


def parse_wall_clock(text: pa.Array, zone: str) -> pa.Array:
    """`wall_clock` of ISO 8601 text. A time without a zone of its own is taken as it reads."""
    text = pc.replace_substring_regex(text, r"(\.\d{6})\d+", r"\1")
    has_zone = pc.match_substring_regex(text, _ENDS_WITH_ZONE)
    moments = pc.if_else(has_zone, text, None).cast(pa.timestamp("us", "UTC"))
    as_read = pc.if_else(has_zone, None, text).cast(pa.timestamp("us"))
    return pc.coalesce(as_read, wall_clock(moments, zone))


def _renamed(kind: pa.DataType) -> pa.DataType:
    if is_list(kind) and (elements := _renamed(kind.value_type)) != kind.value_type:
        return pa.large_list(elements)
    if pa.types.is_timestamp(kind) and kind.tz:
        return pa.timestamp(kind.unit, arrow_zone(kind.tz))
    return kind


class Clock(NamedTuple):
    """The time zone in which training read a column.

    Attributes:
        is_sure: Whether the column is known to have held moments, and not times without a zone.
    """

    zone: str
    is_sure: bool = True

    def show(self, values: Any) -> Any:
        """The `datetime`s in this zone. One without a zone is on its clock already."""
        return _mapped(self._show, values)

    def read(self, values: Any, column: str, *, from_spark: bool) -> Any:
        """Put a caller's values in this zone. One without a zone may be on the machine's clock."""
        return _mapped(partial(self._read, column=column, from_spark=from_spark), values)

    def _show(self, moment: datetime.datetime) -> datetime.datetime:
        zone = python_zone(self.zone)
        return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)

    def _read(self, moment: datetime.datetime, column: str, from_spark: bool) -> datetime.datetime:
        shown, machines = self._show(moment), None
        if moment.tzinfo or type(moment) is not datetime.datetime:  # pandas has a class of its own
            return shown
        with contextlib.suppress(ValueError, OverflowError):  # as for the year 9999
            machines = moment.astimezone()
        if machines is None or machines.utcoffset() == shown.utcoffset():
            return shown
        if from_spark and self.is_sure:
            return self._show(machines)
        raise DataError(
            f"Column {column!r} has {moment}, with no time zone. That may be by this machine's "
            f"clock ({machines:%z}) or by that of training ({self.zone}). Give it a zone: for a "
            "value that collect() gave, call astimezone()."
        )


def on_clocks(x: Any, clocks: Mapping[str, Clock]) -> Any:
    """`x` is what `predict` takes. The values of a table of pandas or Arrow need nothing."""
    if is_spark_row(x) or isinstance(x, Mapping):
        named = x.asDict() if is_spark_row(x) else x
        read = {
            name: clock.read(named[name], name, from_spark=is_spark_row(x))
            for name, clock in clocks.items()
            if name in named
        }
        return {**named, **read} if read else x
    if isinstance(x, list | tuple):
        return [on_clocks(one, clocks) for one in x]
    name, clock = next(iter(clocks.items()))  # a plain value is one of a lone feature
    return clock.read(x, name, from_spark=False)


def _mapped(change: Callable[[datetime.datetime], datetime.datetime], values: Any) -> Any:
    if isinstance(values, list | tuple):
        return [_mapped(change, one) for one in values]
    is_moment = isinstance(values, datetime.datetime) and values == values  # pandas's NaT is not
    return change(values) if is_moment else values
