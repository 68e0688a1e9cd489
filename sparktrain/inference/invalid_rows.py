"""A null in place of an error, for each row that is itself the reason why it can't be scored."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Table
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.runtime.spark.frames.new_columns import Compute

_OF_NO_ROW = ConfigurationError, ImportError, MemoryError, NameError
_MOST_UNEXPLAINED = 10


@dataclass
class NullIfInvalid:
    """Finds the rows on which `compute` raises by halving them, so it needs no rules of its own.

    A row is at fault if our own checks refuse it, or if it fails right after a control has passed.

    Attributes:
        kind: The new column's type.
        never_null: A row with a null in one of these columns need not be tried.
        control: A call that raises only if the model is broken. It scores the latest good row.
    """

    compute: Compute
    kind: pa.DataType
    never_null: Sequence[str]
    control: Callable[[], object] | None = None
    has_warned: bool = False

    def __call__(self, table: Table) -> Iterator[pa.Array]:
        is_complete = np.ones(len(next(iter(table.values()))), bool)
        for name in self.never_null:
            is_complete &= table[name].is_valid().to_numpy(zero_copy_only=False)
        done = 0
        unexplained: list[Exception] = []
        for rows, values in self._score_valid(table, np.flatnonzero(is_complete), unexplained):
            places = np.full(rows[-1] + 1 - done, -1)
            places[rows - done] = np.arange(len(rows))
            yield values.cast(self.kind).take(pa.array(places, mask=places < 0))
            done = rows[-1] + 1
        if self.control is None:
            _require_few(unexplained)
        if done < len(is_complete):
            yield pa.nulls(len(is_complete) - done, self.kind)

    def _score_valid(
        self, table: Table, rows: Array, unexplained: list[Exception]
    ) -> Iterator[tuple[Array, pa.Array]]:
        """Yield the valid ones of the `rows` in order, some at a time, with their values."""
        is_checked = False
        while len(rows):
            try:
                for part in self.compute(_take_rows(table, rows)):
                    scored, rows = rows[: len(part)], rows[len(part) :]
                    self.control = functools.partial(self._score, _take_rows(table, scored[:1]))
                    yield scored, part
                return
            except _OF_NO_ROW:
                raise
            except Exception as error:
                if len(rows) > 1:
                    break
                if isinstance(error, DataError) or is_checked:
                    return self._warn(error)
                if self.control is None:
                    unexplained.append(error.with_traceback(None) if unexplained else error)
                    return self._warn(error)
            self.control()
            is_checked = True
        for half in np.array_split(rows, 2) if len(rows) else ():
            yield from self._score_valid(table, half, unexplained)

    def _score(self, table: Table) -> list[pa.Array]:
        return list(self.compute(table))

    def _warn(self, error: Exception) -> None:
        if not self.has_warned:
            warnings.warn(f"A row gets a null: {type(error).__name__}: {error}", stacklevel=1)
        self.has_warned = True


def _take_rows(table: Table, rows: Array) -> Table:
    return {name: column.take(rows) for name, column in table.items()}


def _require_few(errors: Sequence[Exception]) -> None:
    """No call has ever succeeded here. A device fails with a RuntimeError, and a value seldom."""
    if len(errors) >= _MOST_UNEXPLAINED or any(isinstance(x, RuntimeError) for x in errors):
        raise DataError(
            f"The model failed on every row that it was given, first with {errors[0]!r}. "
            'on_invalid="null" gives nulls only for rows that fail where others pass. Check the '
            "model, its collate and the executor."
        ) from errors[0]
