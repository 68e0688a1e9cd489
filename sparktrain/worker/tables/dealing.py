"""Dealing out the rows of stored tables, whatever number of ranks wrote them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.collective.engine import Engine
from sparktrain.state.arrays import Hand
from sparktrain.state.training import Fill, StateKey, StateSlice

_PORTION_VALUES = 2**23  # two blocks of first weights, so that few are drawn twice


class DealtArray(NamedTuple):
    """A table or one of its slots, and the room for this rank's `hand` of it."""

    key: StateKey
    hand: Hand
    own: Array


class _Portion(NamedTuple):
    """Adjacent rows that one rank reads. They begin with a row of rank 0."""

    of: DealtArray
    rows: range

    def read(self, fill: Fill) -> list[Array]:
        """Each rank's rows."""
        key, hand, own = self.of
        values = np.empty((len(self.rows), own.shape[1]), own.dtype)
        shape = hand.table_rows, own.shape[1]
        fill([StateSlice(key, shape, self.rows.start * own.shape[1], values.reshape(-1))])
        return [np.ascontiguousarray(values[rank :: hand.size]) for rank in range(hand.size)]

    def destination(self) -> Array:
        _, hand, own = self.of
        start = self.rows.start // hand.size
        return own[start : start + len(self.rows[hand.rank :: hand.size])]


def deal(engine: Engine, arrays: Iterable[DealtArray], fill: Fill) -> None:
    """Each row is read, or drawn, by one rank, which sends it to its owner. All ranks call it."""
    portions = [portion for array in arrays for portion in _portions(array)]
    for start in range(0, len(portions), engine.size):
        turn = dict(enumerate(portions[start : start + engine.size]))  # by the rank that reads it
        outgoing: list[list[Array]] = [[] for _ in range(engine.size)]
        if engine.rank in turn:
            outgoing = [[rows] for rows in turn[engine.rank].read(fill)]
        incoming = [[turn[x].destination()] if x in turn else [] for x in range(engine.size)]
        engine.all_to_all(outgoing, incoming, engine.config())


def _portions(array: DealtArray) -> Iterator[_Portion]:
    _, hand, own = array
    length = max(_PORTION_VALUES // (own.shape[1] * hand.size), 1) * hand.size
    for start in range(0, hand.table_rows, length):
        yield _Portion(array, range(start, min(start + length, hand.table_rows)))
