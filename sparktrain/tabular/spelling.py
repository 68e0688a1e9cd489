"""How a column's text is read. A model stores it, so that scoring reads as training did."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.ragged import is_text
from sparktrain.errors import DataError
from sparktrain.tabular.text import dates, numbers

MISSING = "na", "n/a", "#n/a", "?", "nan", "null"
# These are missing among numbers and dates, but values in a category.
NO_AMOUNT = "none", "-", "--", "\u2013", "\u2014"
# Five words, or as much of a script that leaves no spaces.
WORDY = r"(\S+\s+){4}\S|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{10}"
TYPES = {
    "number": pa.float64(),
    "time": pa.float64(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "category": pa.string(),
    "text": pa.string(),
}


@dataclass(frozen=True)
class Spelling:
    """Plain JSON values. What is empty was never seen, and a value that needs it is an error.

    Attributes:
        kind: One of `TYPES`. A "time" of day gives hours since midnight, and a "timestamp" what
            the clock showed, with no zone. Free "text" stays as it is, even if it reads "N/A".
        decimal: The decimal mark.
        thousands: The mark between thousands.
        date_order: "dmy" or "mdy".
        date_separators: Those of the dates that needed the order. With none, it holds for all.
        missing: The words for a missing value, in lower case.
    """

    kind: str
    decimal: str = ""
    thousands: str = ""
    date_order: str = ""
    date_separators: str = ""
    missing: list[str] = field(default_factory=lambda: list(MISSING))

    @property
    def mark(self) -> str:
        """The decimal mark, also where only the mark between thousands shows it."""
        return self.decimal or numbers.OTHER_MARK.get(self.thousands, "")

    @property
    def missing_numbers(self) -> list[float]:
        codes = []
        for word in self.missing:
            with contextlib.suppress(ValueError):
                codes.append(float(word))
        return codes

    def read(self, text: pa.Array, name: str, time_zone: str) -> pa.Array:
        """The typed column. One that has a type already only loses its missing numbers."""
        if not (is_text(text.type) or pa.types.is_null(text.type)):
            return self._without_missing_numbers(text)
        if self.kind == "text":
            return text.cast(pa.string()).fill_null("")
        if self.kind == "category":
            return present(text, self.missing)
        distinct = present(text, [*self.missing, *NO_AMOUNT]).dictionary_encode()
        if self.kind == "number":
            values = self._numbers(distinct.dictionary, name)
        elif self.kind == "time":
            values = dates.parse_times(distinct.dictionary)
            _refuse(name, distinct.dictionary, values.is_null(), "is no time. Write it as 18:30.")
        else:
            values = self._moments(distinct.dictionary, name, time_zone)
        return values.take(distinct.indices)

    def _numbers(self, text: pa.Array, name: str) -> pa.Array:
        bare = numbers.bare(text)
        readings = {mark: numbers.parse(bare, mark) for mark in numbers.MARKS}
        values = pc.coalesce(*readings.values())
        _refuse(name, text, values.is_null(), "is no number. Correct it, or leave it empty.")
        way_out = "Write it as in training, or give the command line --decimal."
        if self.mark:
            values = readings[self.mark]
            problem = f"does not have the decimal mark {self.mark!r}. {way_out}"
            _refuse(name, text, values.is_null(), problem)
        differ = pc.not_equal(*readings.values())
        for mark in sorted({*numbers.MARKS} - {self.decimal, self.thousands}):
            doubtful = pc.and_(differ, pc.match_substring(bare, mark))
            _refuse(name, text, doubtful, f"could be a fraction or thousands. {way_out}")
        return self._without_missing_numbers(values)

    def _moments(self, text: pa.Array, name: str, time_zone: str) -> pa.Array:
        is_settled = np.full(len(text), bool(self.date_order))
        if self.date_separators:  # 01/02/2024 may well have another order than 31.01.2024 had
            is_settled &= dates.have_separator(text, self.date_separators)
        orders = [self.date_order] if is_settled.all() and self.date_order else dates.ORDERS
        readings = {order: dates.parse(text, order, time_zone) for order in orders}
        way_out = "Write it as 2024-01-31, or give the command line --date-order."
        doubtful = pc.and_(pc.not_equal(readings[orders[0]], readings[orders[-1]]), ~is_settled)
        _refuse(name, text, doubtful, f"could have the day or the month first. {way_out}")
        moments = readings[self.date_order] if self.date_order else pc.coalesce(*readings.values())
        in_order = f" in the order {self.date_order}" if self.date_order else ""
        _refuse(name, text, moments.is_null(), f"is no date{in_order}. {way_out}")
        return moments.cast(TYPES[self.kind], safe=False)

    def _without_missing_numbers(self, values: pa.Array) -> pa.Array:
        """A code such as -999 is missing also when it has been saved again as -999.00."""
        if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
            return values
        codes = pa.array(self.missing_numbers, pa.float64())
        is_code = pc.is_in(values.cast(pa.float64(), safe=False), codes)
        return pc.if_else(is_code, None, values)


def present(text: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Trim the values, and make null what is empty or one of the lower-case words in `missing`."""
    text = pc.utf8_trim_whitespace(text.cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(["", *missing])), None, text)


def guess_kind(text: pa.Array) -> str | None:
    """Which of "number", "date" and "timestamp" all present values look like, if any.

    Codes such as 02134 are no numbers.
    """
    if not (is_text(text.type) and len(text := present(text, MISSING + NO_AMOUNT).drop_null())):
        return None
    if not numbers.matches(text, r"\p{Nd}").all():
        return None
    if numbers.resemble_numbers(bare := numbers.bare(text)).all():
        return None if numbers.matches(bare, numbers.CODE).any() else "number"
    if pc.coalesce(*(dates.parse(text, order) for order in dates.ORDERS)).null_count:
        return None
    return "timestamp" if numbers.matches(text, dates.WITH_TIME).any() else "date"


def _refuse(name: str, text: pa.Array, is_bad: pa.Array, problem: str) -> None:
    for value in text.filter(is_bad)[:1].to_pylist():
        raise DataError(f"Column {name!r} has {value[:80]!r}, which {problem}")
