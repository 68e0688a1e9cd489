"""Numbers, dates and timestamps. Each reaches the network as its place among quantile bins."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.kinds import MOMENTS, NUMBERS
from sparktrain.data.ragged import is_text
from sparktrain.data.time_zones import parse_wall_clock, wall_clock
from sparktrain.errors import DataError
from sparktrain.tabular.columns.base import (
    FIRST_KNOWN,
    TYPICAL_ROWS,
    UNKNOWN_SLOT,
    ColumnTotals,
    Feature,
    Graph,
    Observed,
    Parts,
    Summary,
    least_count,
    typical_places,
)
from sparktrain.tabular.columns.bins import quantile_edges, with_edges
from sparktrain.tabular.unknown import UnknownValues

_SOFT_LIMIT = 3.0
_MOST_STEPS = 64  # a number with more values is an amount
_MOST_LEVELS = 256
_LEAST_ROWS_TO_WARN = 30
_NAME_OF_CODE = re.compile(r"(?i:(^|[\W_])(id|code|zip|(zip|post)code))$|[a-z](Id|ID|Code)$")
_PLAIN_NUMBERS = float, int, np.float64, np.float32, np.int64, np.int32
_LARGEST_PLAIN = 2.0**63  # `numbers` reads NaN, and integers that Arrow has no type for
_DAY_MICROSECONDS = 86_400e6
_DAYS_BEFORE_1970 = 719_162.0  # since January 1 of the year 1
_THURSDAY = 3.0  # which 1970 began with


@dataclass(frozen=True, kw_only=True)
class QuantileColumn(Feature):
    """A column whose values each stand for one number or several.

    Attributes:
        edges: Those of each number's bins.
        distinct: How many different values the sample had.
    """

    edges: Sequence[list[float]] = ()
    distinct: int | None = None

    @property
    def sizes(self) -> dict[str, int]:
        return {"quantiles": len(self.edges)}

    @property
    def choices(self) -> float:
        return self.distinct if self.distinct and self.distinct <= _MOST_STEPS else math.inf

    def gap_place(self, edges: Sequence[float]) -> float:
        """A model that never saw a gap has learned nothing about one, so it gets the median."""
        return -1.0 if self.missing else (len(edges) - 1) / 2

    def numbers(self, values: pa.Array) -> Array:
        """A float64 matrix with a row for each value, and NaN for what is missing."""
        values = self.read(values)
        try:
            return self._numbers(values)
        except pa.ArrowException as error:
            problem = f"must hold a {self.role} in each row: {error}"
            raise DataError(f"Column {self.name!r} {problem}") from None

    def checked_numbers(self, values: pa.Array, unknown: UnknownValues | None) -> Array:
        numbers = self.numbers(values)
        self._note_gaps(int(np.isnan(numbers[:, 0]).sum()), unknown)
        return numbers

    def plain_numbers(self, value: Any) -> list[float] | None:
        """The `checked_numbers` of one record's value, if they are clear without Arrow."""
        is_usual_gap = value is None and self.missing and not self.rules.strict
        return [math.nan] * len(self.edges) if is_usual_gap else None

    def encode(self, values: pa.Array, dtype: np.dtype, unknown: UnknownValues | None) -> Parts:
        return self._parts(self.checked_numbers(values, unknown), dtype)

    def typical_parts(self, dtype: np.dtype) -> Parts:
        typical = self.typical or [[median] * TYPICAL_ROWS for median in self._medians]
        return self._parts(np.array(typical, float).T, dtype)

    def measure(self, values: pa.Array) -> ColumnTotals:
        numbers = self.numbers(values)
        finite = np.isfinite(numbers)
        return ColumnTotals(
            gaps=int(np.isnan(numbers[:, 0]).sum()),
            least=numbers.min(axis=0, where=finite, initial=np.inf).tolist(),
            most=numbers.max(axis=0, where=finite, initial=-np.inf).tolist(),
        )

    def fit(self, observed: Observed) -> Any:
        sample, totals = self.numbers(observed.sample).T, observed.totals
        ranges = zip(sample, totals.least, totals.most, strict=True)
        edges = [quantile_edges(*one, observed.bins) for one in ranges]
        distinct = len(np.unique(sample[0]))
        typical = list(map(_typical, sample, edges))
        return replace(
            self, missing=totals.gaps > 0, edges=edges, distinct=distinct, typical=typical
        )

    def or_ignored(self) -> Feature:
        is_constant = len(self.edges[0]) == 1 and not self.missing
        return self._ignored("it is the same in every row") if is_constant else self

    def grow(self, new: Summary, most_categories: int) -> Feature:
        ranges = zip(new.fitted.edges, new.totals.least, new.totals.most, strict=True)
        wanted = [[*edges, least, most] if least <= most else [] for edges, least, most in ranges]
        return replace(
            self,
            edges=list(map(with_edges, self.edges, wanted)),
            missing=self.missing or new.fitted.missing,
            distinct=self.distinct and max(self.distinct, new.fitted.distinct),
            typical=new.fitted.typical,
        )

    @property
    def _medians(self) -> Sequence[float]:
        return [edges[(len(edges) - 1) // 2] for edges in self.edges]

    def _numbers(self, values: pa.Array) -> Array:
        raise NotImplementedError

    def _parts(self, numbers: Array, dtype: np.dtype) -> Parts:
        is_gap = np.isnan(numbers[:, 0])
        places = [
            np.where(is_gap, self.gap_place(edges), np.interp(one, edges, range(len(edges))))
            for one, edges in zip(numbers.T, self.edges, strict=True)
        ]
        return {"quantiles": np.stack(places, axis=1, dtype=dtype)}

    def _onnx_input(self, graph: Graph, unit: str, codes: Sequence[float] = ()) -> str:
        """A column of doubles, as the encoding computes in. `Bins` finds all places at once."""
        value = graph.with_axis(graph.input(self.name, float, [], f"{unit}NaN is a missing value."))
        for code in filter(math.isfinite, codes):
            value = graph.op("Where", graph.op("Equal", value, code), np.nan, value)
        if not self.rules.strict:
            return value
        problem = f"Column {self.name!r} has a missing value"
        return graph.unless(graph.op("IsNaN", value), problem, value, float)


@dataclass(frozen=True, kw_only=True)
class NumberColumn(QuantileColumn):
    """A number, which may also reach the network scaled, and as a category.

    Attributes:
        center: Its median, alone in a list, if it is scaled. The quartiles give its `scale`.
        range: Its least and its greatest value, which others count as in scaling.
        levels: Its values, if it takes the same few again and again, as a tariff does.
    """

    role = text_kind = "number"
    _READABLE: ClassVar[Sequence[str]] = (*NUMBERS, "boolean", "string")

    center: Sequence[float] = ()
    scale: Sequence[float] = ()
    range: Sequence[float] = ()
    levels: Sequence[float] = ()

    @property
    def sizes(self) -> dict[str, int]:
        scaled = {"scaled": 1} if self.center else {}
        embedded = {"categories": FIRST_KNOWN + len(self.levels)} if self.levels else {}
        return super().sizes | scaled | embedded

    @property
    def unit(self) -> str:
        """For whoever feeds an ONNX file."""
        return "Hours since midnight. " * (
            self.spelling is not None and self.spelling.kind == "time"
        )

    def plain_numbers(self, value: Any) -> list[float] | None:
        is_plain = type(value) in _PLAIN_NUMBERS and -_LARGEST_PLAIN < value < _LARGEST_PLAIN
        return [value] if is_plain and value not in self._codes else super().plain_numbers(value)

    def level_slot(self, number: np.float64) -> int:
        """For one record."""
        return self._level_slots.get(number.astype(np.float32), UNKNOWN_SLOT)

    def fit(self, observed: Observed) -> NumberColumn:
        column: NumberColumn = super().fit(observed)
        if len(column.edges[0]) <= 2 or not observed.scales_numbers:
            return column
        sample = self.numbers(observed.sample)[:, 0]
        (least,), (most,) = observed.totals.least, observed.totals.most
        low, middle, high = np.percentile(sample[np.isfinite(sample)], [25, 50, 75])
        return replace(
            column,
            center=[float(middle)],
            scale=[float(high - low) or (most - least) / 2],
            range=[least, most],
            levels=_levels(sample, observed.bins + 2) if observed.embeds_levels else (),
        )

    def warning(self, observed: Observed) -> str | None:
        values = self.numbers(observed.sample)[:, 0]
        values = values[np.isfinite(values)]
        if len(values) < _LEAST_ROWS_TO_WARN or (values % 1).any():
            return None
        distinct, span = len(np.unique(values)), observed.totals.most[0] - observed.totals.least[0]
        if distinct == len(observed.sample) and span < 4 * observed.rows:
            return (
                "looks like a row number. If the rows were sorted, it gives away the label, and "
                "the scores are too good. Leave it out of featuresCols."
            )
        if distinct > 2 and _NAME_OF_CODE.search(self.name):
            return (
                "is named like a code, but is taken for an amount. List a code in categoricalCols."
            )
        return None

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        value = self._onnx_input(graph, self.unit, self._codes)
        op, parts = graph.op, {"quantiles": value}
        if self.center:
            scaled = op("Div", op("Sub", op("Clip", value, *self.range), self.center), self.scale)
            scaled = op("Where", op("IsNaN", value), 0.0, scaled)
            ratio = op("Div", scaled, _SOFT_LIMIT)
            length = op("Sqrt", op("Add", op("Mul", ratio, ratio), 1.0))
            parts["scaled"] = graph.cast(op("Div", scaled, length), np.float32)
        if self.levels:
            is_level = op("Equal", graph.cast(value, np.float32), np.array(self.levels, np.float32))
            slots = op("Where", is_level, list(self._level_slots.values()), UNKNOWN_SLOT)
            parts["categories"] = graph.summed(slots, 1, keep=True)
        return parts

    def _numbers(self, values: pa.Array) -> Array:
        return _floats(values)[:, None]

    def _parts(self, numbers: Array, dtype: np.dtype) -> Parts:
        parts = super()._parts(numbers, dtype)
        if self.center:
            scaled = scale_softly(numbers, self.center, self.scale, *self.range)
            parts["scaled"] = scaled.astype(dtype)
        if self.levels:
            # As floats, so that a column which has been through them keeps its levels.
            levels, given = np.array(self.levels, np.float32), numbers.astype(np.float32)
            at = np.minimum(np.searchsorted(levels, given), len(levels) - 1)
            parts["categories"] = np.where(levels[at] == given, at + FIRST_KNOWN, UNKNOWN_SLOT)
        return parts

    @property
    def _medians(self) -> Sequence[float]:
        return self.center or super()._medians

    @cached_property
    def _codes(self) -> list[float]:
        """The numbers, such as -999, that stood for a missing value in the training file."""
        return self.spelling.missing_numbers if self.spelling else []

    @cached_property
    def _level_slots(self) -> dict[Any, int]:
        return {x: at for at, x in enumerate(np.array(self.levels, np.float32), FIRST_KNOWN)}


@dataclass(frozen=True, kw_only=True)
class DateColumn(QuantileColumn):
    """Its numbers are the days since 1970, the day of the week and the day of the year."""

    role = text_kind = "date"
    _READABLE = (*MOMENTS, "string")

    @property
    def years(self) -> tuple[int, ...]:
        """The first and the last of training."""
        ends = (datetime.timedelta(self.edges[0][at]) for at in (0, -1))
        return tuple((datetime.date(1970, 1, 1) + days).year for days in ends)

    @property
    def has_times(self) -> bool:
        """Whether training had several times of day."""
        return any(len(of_hours) > 1 for of_hours in self.edges[3:])

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        days = self._onnx_input(graph, "Days since 1970-01-01. ")
        return {"quantiles": graph.joined(_calendar_in_onnx(graph, days))}

    def _numbers(self, values: pa.Array) -> Array:
        """A timestamp without a time zone is on the model's clock already."""
        if is_text(values.type):
            values = parse_wall_clock(values, self.rules.time_zone)
        elif getattr(values.type, "tz", None):
            values = wall_clock(values, self.rules.time_zone)
        moments = values.cast(pa.timestamp("us"), safe=False)
        days = _floats(moments.cast(pa.int64())) / _DAY_MICROSECONDS
        weekdays, days_of_year = pc.day_of_week(moments), pc.day_of_year(moments)
        return np.stack([days, _floats(weekdays), _floats(days_of_year)], axis=1)


@dataclass(frozen=True, kw_only=True)
class TimestampColumn(DateColumn):
    """Its numbers are those of a date, and the hour."""

    role = text_kind = "timestamp"

    def to_onnx(self, graph: Graph) -> dict[str, Any]:
        unit = f"Seconds since 1970-01-01 00:00, both by a clock in {self.rules.time_zone}. "
        op, seconds = graph.op, self._onnx_input(graph, unit)
        # Through whole microseconds, so that it rounds as in training.
        days = op("Div", op("Round", op("Mul", seconds, 1e6)), _DAY_MICROSECONDS)
        hours = op("Mul", op("Sub", days, op("Floor", days)), 24.0)
        return {"quantiles": graph.joined([*_calendar_in_onnx(graph, days), hours])}

    def _numbers(self, values: pa.Array) -> Array:
        numbers = super()._numbers(values)
        return np.column_stack([numbers, (numbers[:, 0] - np.floor(numbers[:, 0])) * 24])


def scale_softly(values: Array, center: Any, scale: Any, least: Any, most: Any) -> Array:
    """A missing value gives 0, and no value gives more than `_SOFT_LIMIT`."""
    scaled = (np.minimum(np.maximum(values, least), most) - center) / scale
    scaled[np.isnan(scaled)] = 0
    return scaled / np.hypot(1, scaled / _SOFT_LIMIT)


def _typical(sample: Array, edges: Sequence[float]) -> list[float | None]:
    """Gaps come last. Each number of a date has its own, so that all weekdays are among them."""
    values = np.clip(np.sort(sample)[typical_places(len(sample))], edges[0], edges[-1])
    return [None if math.isnan(one) else one for one in values.tolist()]


def _levels(sample: Array, fewest: int) -> Sequence[float]:
    with np.errstate(over="ignore"):
        values = sample.astype(np.float32)
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    frequent = distinct[counts >= least_count(len(sample))]
    return frequent.tolist() if fewest <= len(frequent) <= len(distinct) <= _MOST_LEVELS else ()


def _floats(values: pa.Array) -> Array:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _calendar_in_onnx(graph: Graph, days: str) -> list[str]:
    """The numbers of a date."""
    op, whole = graph.op, graph.op("Floor", days)

    def remainder(value: str, divisor: float) -> str:
        return op("Sub", value, op("Mul", op("Floor", op("Div", value, divisor)), divisor))

    # Take away whole cycles of 400, 100, 4 and 1 years. A cycle ends with its leap day.
    left = remainder(op("Add", whole, _DAYS_BEFORE_1970), 146_097.0)
    for length, most in ((36_524.0, 3.0), (1461.0, 24.0), (365.0, 3.0)):
        cycles = op("Min", op("Floor", op("Div", left, length)), most)
        left = op("Sub", left, op("Mul", cycles, length))
    return [days, remainder(op("Add", whole, _THURSDAY), 7.0), op("Add", left, 1.0)]
