"""Cutting a table in two by a time column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sparktrain.data import kinds
from sparktrain.data.schema import Field, Schema
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.ml.options import Options
from sparktrain.tabular.fitting.rows import NO_TIME, Rows, Values

_TIME, _START = "sparktrain time", "sparktrain start"
LEAST_ROWS = 10  # fewer can't say when to stop


def check_time_column(schema: Schema, options: Options) -> None:
    if not options.timeCol:
        return
    column = schema[options.timeCol]
    if options.validationIndicatorCol:
        raise ConfigurationError(
            f"timeCol ({column.name!r}) and validationIndicatorCol "
            f"({options.validationIndicatorCol!r}) both choose the held-out rows. Set only one."
        )
    if column == schema[options.labelCol]:
        raise ConfigurationError(f"timeCol is the label {column.name!r}. Name the rows' time.")
    if column.kind not in (*kinds.MOMENTS, *kinds.NUMBERS):
        raise DataError(
            f"timeCol must hold dates, timestamps or numbers, but column {column.name!r} is a "
            f"{column.type_name}. Cast it to one of those."
        )


@dataclass(frozen=True)
class Times:
    """Some rows' times. A row without one counts as earlier than all others.

    Attributes:
        rows: They have the columns that the methods read.
        last: The latest time, or None if no row has one.
        is_late: Which rows lie after the cut. It is None if there are not two different times.
    """

    column: Field
    rows: Rows
    last: float | None
    is_late: Values | None

    @classmethod
    def of(
        cls, rows: Rows, name: str, share: float, group: str | None, *, strict: bool = False
    ) -> Times:
        """Cut off about this `share` of the timed rows. A `group` has its latest row's time."""
        column = rows.frame.schema[name]
        rows = rows.with_times(_TIME, column.name)
        if strict and (count := rows.where(rows[_TIME] <= NO_TIME).count()):
            raise DataError(
                f"Column {column.name!r} gives no time for {count:,} rows. Fill it, or set "
                'handleInvalid to "keep" or "skip".'
            )
        if group:
            rows = rows.with_column(_START, -rows.greatest_in_group(-rows[_TIME], group))
            rows = rows.with_column(_TIME, rows.greatest_in_group(rows[_TIME], group))
        else:
            rows = rows.with_column(_START, rows[_TIME])
        tally = rows.where(rows[_TIME] > NO_TIME).tally(_TIME, near=1 - share)
        times = sorted(tally)
        if len(times) < 2:
            return cls(column, rows, max(times, default=None), None)
        at, is_included = _cut([tally[time] for time in times], share)
        is_late = rows[_TIME] >= times[at] if is_included else rows[_TIME] > times[at]
        return cls(column, rows, times[-1], is_late)

    def is_after(self, time: float) -> Values:
        """Which rows are later than that, together with all of their group."""
        return self.rows[_START] > time

    def no_cut(self) -> DataError:
        found = "no time at all" if self.last is None else "the same time for all rows"
        return DataError(
            f"timeCol needs earlier rows to train on and later ones to hold out, but column "
            f"{self.column.name!r} gives {found}. Name a finer time, or fit without timeCol."
        )


def _cut(counts: list[int], share: float) -> tuple[int, bool]:
    """Find the time at which the latest `share` of the rows begins, and whether it goes with them.

    `counts` has the rows of each time in order. All rows of that time go to the side that brings
    the share nearer, unless that leaves nothing to train on or too little to validate on.
    """
    from_here = np.cumsum(counts[::-1])[::-1]
    wanted = max(round(share * from_here[0]), 1)
    at = int(np.flatnonzero(from_here >= wanted)[-1])
    without = from_here[at] - counts[at]
    is_nearer = from_here[at] - wanted <= wanted - without
    return at, at > 0 and bool(is_nearer or without < min(wanted / 2, LEAST_ROWS))
