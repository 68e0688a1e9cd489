"""A rank's hands of several sharded tables, as one array."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from sparktrain._util.arrays import Array, aligned_empty, all_below
from sparktrain.fit.spec import TrainingSpec
from sparktrain.state.arrays import Hand
from sparktrain.state.training import Section, StateKey
from sparktrain.worker.tables.optimizer import RowOptimizer


class Stack:
    """Tables of one width and one optimizer, so that a step makes few calls however many there are.

    Each table starts at the same row on every rank. So a row of any rank has a *key*: its owner
    times the stack's length, plus its place there. Sorted keys are grouped by their owners.

    Attributes:
        hands: Which rows of each table this rank holds.
        changed: For each row, as `TableShare.changed`.
        optimizer: None for frozen tables.
    """

    def __init__(self, spec: TrainingSpec, names: Sequence[str], rank: int, size: int) -> None:
        self.hands = {x: Hand(rank, size, spec.parameters[x].shape[0]) for x in names}
        longest = (hand._replace(rank=0).length for hand in self.hands.values())
        self._edges = np.array([0, *itertools.accumulate(longest)])
        self._starts = dict(zip(names, self._edges.tolist(), strict=False))
        self._size = size
        self.rows = aligned_empty((self._edges[-1], spec.parameters[names[0]].shape[1]), spec.dtype)
        self.changed = np.full(len(self.rows), False)
        optimizer = spec.optimizers.get(names[0])
        self.optimizer = RowOptimizer(optimizer, self.rows) if optimizer else None

    def __len__(self) -> int:
        return len(self.rows)

    def span(self, name: str) -> slice:
        return slice(self._starts[name], self._starts[name] + self.hands[name].length)

    def arrays(self, name: str) -> dict[StateKey, Array]:
        """Views of this rank's rows of a table, and of their optimizer's state."""
        own = self.span(name)
        if not self.optimizer:
            return {StateKey(Section.FROZEN, name): self.rows[own]}
        slots = self.optimizer.slots.items()
        state = {StateKey(Section.OPTIMIZER, name, slot): x[own] for slot, x in slots}
        return {StateKey(Section.WEIGHTS, name): self.rows[own]} | state

    def keys(self, ids: Sequence[tuple[str, Array]]) -> Array:
        """The keys of some ids of each table, end to end."""
        numbers, at = np.empty(sum(len(some) for _, some in ids), np.int64), 0
        for name, some in ids:
            rows = self.hands[name].table_rows
            # The layer reports a bad id once its batch has its turn.
            valid = some if all_below(some, rows) else some.clip(0, rows - 1)
            np.add(valid, self._starts[name] * self._size, out=numbers[at : at + len(some)])
            at += len(some)
        places = numbers // self._size
        owners = numbers - places * self._size
        keys: Array = owners * len(self) + places
        return keys

    def by_table(self, places: Array) -> Mapping[str, Array]:
        """Split rising places in the stack into each table's, counted within its hand."""
        spans = itertools.pairwise(places.searchsorted(self._edges).tolist())
        tables = zip(self._starts.items(), spans, strict=True)
        return {name: places[low:high] - start for (name, start), (low, high) in tables}


def make_stacks(spec: TrainingSpec, names: Sequence[str], rank: int, size: int) -> list[Stack]:
    alike: dict[tuple[int, int], list[str]] = {}
    for name in names:
        kind = spec.parameters[name].shape[1], id(spec.optimizers.get(name))
        alike.setdefault(kind, []).append(name)
    return [Stack(spec, some, rank, size) for some in alike.values()]
