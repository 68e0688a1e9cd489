"""Dates and times as people write them. Each is rewritten as year|month|day, and then parsed."""

from __future__ import annotations

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.time_zones import wall_clock
from sparktrain.tabular.text.numbers import matches

ORDERS = "dmy", "mdy"
SEPARATORS = "-/."
SHORT_YEARS = range(1960, 2060)  # those that two digits stand for
WITH_TIME = r"(?i)[ t]\d\d?[:.]\d\d|\dt\d{4}"
# A month, or else a name such as that of the season 2011-12.
TWO_NUMBERS = r"^\d+[-/]\d+$"

_ISO = r"^[1-9]\d{3}-\d\d-\d\d$"  # the commonest form, which takes shorter paths
_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_MONTH = rf"({'|'.join(_MONTHS)})[a-z.]*"
_MONTH_NUMBER = "(0[1-9]|1[0-2])"
_DAY = r"(\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(\d{4}|\d\d)"
_REWRITES = (
    (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z.]*,? ", ""),
    # A month stands for its first day. Aug-62 is how spreadsheets write one, but Aug 12 is a day.
    (rf"^{_MONTH}(?:[-/]|,? ?')(\d\d)$", r"\2|\1|1"),
    (rf"^{_MONTH},?[-/ ]?(\d{{4}})$", r"\2|\1|1"),
    (rf"^(\d{{4}})[-/]{_MONTH_NUMBER}$", r"\1|\2|1"),
    (rf"^{_MONTH_NUMBER}[-/](\d{{4}})$", r"\2|\1|1"),
    (r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)", r"\1|\2|\3 \4:\5:\6"),
    (r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)", r"\1|\2|\3"),
    (rf"^{_DAY}[- /]?{_MONTH},?[- /]?{_YEAR}", r"\3|\2|\1"),
    (rf"^{_MONTH}[- ]{_DAY},?[- ]{_YEAR}", r"\3|\1|\2"),
)
_EITHER_ORDER = rf"^(\d\d?)[-/.](\d\d?)[-/.]{_YEAR}"
_REORDERED = {"dmy": r"\3|\2|\1", "mdy": r"\3|\1|\2"}
_DATE = r"^(?P<year>\d{4}|\d\d)\|(?P<month>\d\d?|[a-z]{3})\|(?P<day>\d\d?)"
_CLOCK = (
    r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
)
_ZONE = r"(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"


def resemble_dates(text: pa.Array) -> Array:
    """Which values have the form of a date, even if no calendar has that day."""
    return matches(_rewritten(text, "dmy"), _DATE + r"(?:[ t,]+\d\d?[:.]\d\d.*)?$")


def have_short_years(text: pa.Array) -> Array:
    return matches(_rewritten(text, "dmy"), r"^\d\d\|")


def have_separator(text: pa.Array, separators: str) -> Array:
    """Which values have one of these after their first number."""
    return matches(text, rf"^\D*\d+[{re.escape(separators)}]")


def parse(text: pa.Array, order: str, time_zone: str = "UTC") -> pa.Array:
    """Wall-clock times, with a null for what is none. An offset is converted to `time_zone`."""
    if matches(text, _ISO).all():
        with contextlib.suppress(pa.ArrowInvalid):  # for a day that no calendar has
            return text.cast(pa.timestamp("us"))
    pattern = rf"{_DATE}(?:[ t,]+{_CLOCK} ?{_ZONE})?$"
    fields = _fields(_rewritten(text, order), pattern)
    days, is_day = _days(fields)
    seconds, is_time = _seconds(fields)
    offsets = 3600 * _numbers(fields["hours"]) + 60 * _numbers(fields["minutes"])
    seconds -= np.where(matches(fields["sign"], "-"), -offsets, offsets)
    moments = days + np.round(seconds * 1e6).astype("timedelta64[us]")
    found = pa.array(moments, pa.timestamp("us"), mask=~(is_day & is_time))
    has_zone = matches(fields["utc"], ".") | matches(fields["sign"], ".")
    if not has_zone.any():
        return found
    return pc.if_else(has_zone, wall_clock(found.cast(pa.timestamp("us", "UTC")), time_zone), found)


def parse_times(text: pa.Array) -> pa.Array:
    """Times of day as hours since midnight, with a null for what is none."""
    # With one point and nothing else, such as 18.30, it is a number.
    fields = _fields(_tidied(pc.if_else(matches(text, r"^\d+\.\d+$"), None, text)), f"^{_CLOCK}$")
    seconds, is_time = _seconds(fields)
    return pa.array(seconds / 3600, mask=~(is_time & matches(fields["hour"], ".")))


def _tidied(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(text, "NFKC")), " +", " ")


def _rewritten(text: pa.Array, order: str) -> pa.Array:
    if matches(text, _ISO).all():
        return pc.replace_substring(text, "-", "|")
    text = _tidied(text)
    for pattern, replacement in (*_REWRITES, (_EITHER_ORDER, _REORDERED[order])):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def _fields(text: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Each named group. It is empty where it, or the whole pattern, did not match."""
    found = pc.extract_regex(text, pattern)
    parts = zip(found.type, found.flatten(), strict=True)
    return {field.name: part.fill_null("") for field, part in parts}


def _numbers(field: pa.Array) -> Array:
    """What is empty, or a name, gives 0."""
    digits = pc.if_else(matches(field, r"^\d"), pc.replace_substring(field, ",", "."), "0")
    return digits.cast(pa.float64()).to_numpy()


def _days(fields: dict[str, pa.Array]) -> tuple[Array, Array]:
    """The days, and which of them exist."""
    year, month, day = (_numbers(fields[x]).astype(np.int64) for x in ("year", "month", "day"))
    in_full = SHORT_YEARS.start + (year - SHORT_YEARS.start) % 100
    year = np.where(matches(fields["year"], "^..$"), in_full, year)
    month += pc.index_in(fields["month"], pa.array(["", *_MONTHS])).fill_null(0).to_numpy()
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    return days, (year > 0) & (month >= 1) & (month <= 12) & (days.astype(months.dtype) == months)


def _seconds(fields: dict[str, pa.Array]) -> tuple[Array, Array]:
    """The seconds since midnight, and which of them a clock can show."""
    hour, minute, second = (_numbers(fields[x]) for x in ("hour", "minute", "second"))
    has_half = matches(fields["half"], ".")
    is_time = (hour <= np.where(has_half, 12, 23)) & (minute < 60) & (second < 60)
    hour = np.where(has_half, hour % 12 + 12 * matches(fields["half"], "pm"), hour)
    return 3600 * hour + 60 * minute + second, is_time
