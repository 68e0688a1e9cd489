"""Python's `datetime`s in rows to score, which often have no time zone.

Spark reads one without a zone by the machine's clock, and `collect` gives such. A timestamp of
pandas, numpy or Arrow it reads by the session's clock, and `toPandas` gives those.
"""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from sparktrain.data.in_memory import is_spark_row
from sparktrain.data.time_zones import python_zone
from sparktrain.errors import DataError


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
        """The same, for a caller's values. One without a zone may be on the machine's clock."""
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
