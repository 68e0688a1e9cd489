"""Timestamps on the clock of a Spark session, whose time zone has a name of Java's."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
import time
import zoneinfo

import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.ragged import is_list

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
    """The same values. Timestamps, also inside arrays, get their zone's name in Arrow."""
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
