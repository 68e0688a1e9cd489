"""Which rows of a table have changed, and what they held when a snapshot began to read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.state.arrays import ROW_NUMBER, Hand, Reference, spans
from sparktrain.state.training import StateKey

_MOST_SAVED_SHARE = 4  # once one row in so many has been saved, training waits for the reader
_LEAST_SAVED_BYTES = 32 * 2**20  # but a small table, whose rows all change at once, never waits


class TableShare:
    """The rows of a table that one rank writes into snapshots, with their optimizer's state.

    Args:
        arrays: The table as this rank holds it, and each of its slots.
        is_steady: Whether only updates change it. Only then can it be read while training goes on.
        hand: For a sharded table, which of its rows those are.

    Attributes:
        changed: For each of its rows, whether that has changed since they were all written.
    """

    def __init__(
        self,
        name: str,
        arrays: Mapping[StateKey, Array],
        rows: range,
        *,
        is_steady: bool,
        hand: Hand | None = None,
    ) -> None:
        self.name = name
        self.arrays, self.rows, self.is_steady = arrays, rows, is_steady
        self.hand = hand or Hand(0, 1, len(next(iter(arrays.values()))))
        self.widths = {key: math.prod(array.shape[1:]) for key, array in arrays.items()}
        self.changed = np.zeros(len(rows), bool)
        self._saved: _SavedRows | None = None

    @property
    def is_pinned(self) -> bool:
        return self._saved is not None

    def row_bytes(self, keys: Iterable[StateKey]) -> int:
        return sum(self.widths[key] * self.arrays[key].dtype.itemsize for key in keys)

    def note_change(self, numbers: Array) -> None:
        """`numbers` rise. An update calls this before it changes those rows."""
        low, high = numbers.searchsorted((self.rows.start, self.rows.stop))
        own = numbers[low:high]
        self.changed[own - self.rows.start] = True
        if self._saved and not self._saved.add(own):
            self.unpin()

    def changed_rows(self) -> Array:
        return np.flatnonzero(self.changed).astype(ROW_NUMBER, copy=False) + self.rows.start

    def pin(self, await_reader: Callable[[], None]) -> None:
        """Until `unpin`, `read` gives the rows as they are now, whatever updates come."""
        self._saved = _SavedRows(self, await_reader) if self.is_steady else None

    def unpin(self) -> None:
        self._saved = None

    def read(self, key: StateKey, numbers: range | Array) -> Reference:
        """Some of its rows, in rising order, for another thread to read."""
        return _Rows(self.arrays[key], key, numbers, self._saved)


class _SavedRows:
    """Copy on write, by rows.

    It needs no lock. A row is saved before it changes, and the reader copies a row before it asks
    whether that was saved.
    """

    def __init__(self, share: TableShare, await_reader: Callable[[], None]) -> None:
        self._arrays, self._first, self._await_reader = share.arrays, share.rows.start, await_reader
        row_bytes = share.row_bytes(share.arrays)
        room = max(len(share.rows) // _MOST_SAVED_SHARE, _LEAST_SAVED_BYTES // max(row_bytes, 1))
        self._room = min(room, len(share.rows))
        self._places = np.zeros(len(share.rows), np.min_scalar_type(self._room))  # from 1
        self._count = 0
        # The system gives these memory only as they are filled.
        self._rows = {
            key: np.empty((self._room, *array.shape[1:]), array.dtype)
            for key, array in share.arrays.items()
        }

    def add(self, numbers: Array) -> bool:
        """Save the rows that aren't saved yet. If there is no room, wait and return False."""
        new = numbers[self._places[numbers - self._first] == 0]
        start, stop = self._count, self._count + len(new)
        if stop > self._room:
            self._await_reader()
            return False
        for key, array in self._arrays.items():
            self._rows[key][start:stop] = np.asarray(array.take(new, axis=0))
        self._places[new - self._first] = np.arange(start + 1, stop + 1)
        self._count = stop
        return True

    def restore(self, key: StateKey, numbers: range | Array, rows: Array) -> None:
        """Put the old values back into a copy of these rows."""
        if isinstance(numbers, range):
            places = self._places[numbers.start - self._first : numbers.stop - self._first].copy()
        else:
            places = self._places[numbers - self._first]
        saved = np.flatnonzero(places)
        rows[saved] = self._rows[key][places[saved] - 1]


class _Rows(Reference):
    """Some rows of a table, which may lie on a GPU."""

    def __init__(
        self, table: Array, key: StateKey, numbers: range | Array, saved: _SavedRows | None
    ) -> None:
        self._table, self._key, self._numbers, self._saved = table, key, numbers, saved
        self.shape, self.dtype = (len(numbers), *table.shape[1:]), table.dtype

    def chunks(self, start: int, stop: int) -> Iterator[Array]:
        width = max(math.prod(self.shape[1:]), 1)
        for low, high in spans(start // width, -(-stop // width), width * self.dtype.itemsize):
            rows = self._copy(self._numbers[low:high]).reshape(-1)
            yield rows[max(start - low * width, 0) : stop - low * width]

    def _copy(self, numbers: range | Array) -> Array:
        if isinstance(numbers, range):
            rows = np.array(self._table[numbers.start : numbers.stop])
        else:
            rows = np.asarray(self._table.take(numbers, axis=0))
        if self._saved:
            self._saved.restore(self._key, numbers, rows)
        return rows
