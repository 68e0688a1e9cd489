"""Tables that every rank holds whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from sparktrain._util.arrays import SparseRows, even_bounds
from sparktrain.collective import Group
from sparktrain.collective.cross_tower.values import sum_sparse
from sparktrain.fit.spec import TrainingSpec
from sparktrain.state.training import Section, StateKey, StateSlice, slices_of
from sparktrain.worker.changes import TableShare
from sparktrain.worker.groups import FlatParameters, ReplicatedGroup, Update
from sparktrain.worker.step import ReplicaResult
from sparktrain.worker.tables.optimizer import RowOptimizer


class ReplicatedTables(ReplicatedGroup):
    """Every rank holds the whole tables and their state, and updates the rows that any has used.

    Tables whose rows have the same shape are merged and sent as if stacked into one, so that a
    step makes few calls however many there are.
    """

    def __init__(self, spec: TrainingSpec, parameters: FlatParameters, ranks: Group) -> None:
        super().__init__(ranks)
        self._parameters, self._engine = parameters, ranks.engine
        self._tables = {name: parameters.views[name] for name in parameters.whole_tables}
        self._optimizers = {
            name: RowOptimizer(spec.optimizers[name], table)
            for name, table in self._tables.items()
            if not spec.optimizers[name].is_foreign
        }
        by_shape: dict[tuple[int, ...], dict[str, int]] = {}
        for name, table in self._tables.items():
            by_shape.setdefault(table.shape[1:], {})[name] = len(table)
        self._stacks = list(map(_Stack, by_shape.values()))
        self._shares: dict[str, TableShare] = {}

    def weights(self) -> list[StateSlice]:
        return slices_of(Section.WEIGHTS, self._tables)

    def state(self) -> Iterator[StateSlice]:
        for name, optimizer in self._optimizers.items():
            for slot, values in optimizer.slots.items():
                yield StateSlice.whole(StateKey(Section.OPTIMIZER, name, slot), values)

    def track_tables(self, tables: Mapping[str, bool]) -> list[TableShare]:
        """Every rank has all the rows, so each can write an even share of them."""
        rank, size = self._engine.rank, self._engine.size
        for name in filter(tables.__contains__, self._optimizers):
            table, slots = self._tables[name], self._optimizers[name].slots
            arrays = {StateKey(Section.WEIGHTS, name): table}
            arrays |= {StateKey(Section.OPTIMIZER, name, slot): x for slot, x in slots.items()}
            rows = range(*even_bounds(len(table), size)[rank : rank + 2])
            self._shares[name] = TableShare(name, arrays, rows, is_steady=tables[name])
        return list(self._shares.values())

    def reduce(self, replicas: Sequence[ReplicaResult]) -> None:
        """Sum the rows' gradients. Each sum has a row once, and the rows in rising order."""
        for optimizer in self._optimizers.values():
            optimizer.begin_step()
        parts = [[part for one in replicas for part in x.parts(one.tables)] for x in self._stacks]
        totals = sum_sparse(self._engine, parts, self._engine.config())
        sums: dict[str, SparseRows] = {}
        for stack, total in zip(self._stacks, totals, strict=True):
            sums |= stack.split(total)
        self._parameters.row_gradients = {name: sums[name] for name in self._tables}

    def squared_norm(self) -> float:
        return sum(
            [float(np.vdot(x.rows, x.rows)) for x in self._parameters.row_gradients.values()]
        )

    def clip(self, limit: float) -> None:
        for gradient in self._parameters.row_gradients.values():
            np.clip(gradient.rows, -limit, limit, out=gradient.rows)

    def update(self, update: Update) -> bool:
        finite = True
        for name, optimizer in self._optimizers.items():
            gradient = self._parameters.row_gradients[name]
            if share := self._shares.get(name):
                share.note_change(gradient.indices)
            finite &= optimizer.update(gradient, update)
        return finite

    def roll_back(self) -> None:
        for optimizer in self._optimizers.values():
            optimizer.roll_back()


class _Stack:
    """Some tables, one after another."""

    def __init__(self, rows: Mapping[str, int]) -> None:
        edges = list(itertools.accumulate(rows.values(), initial=0))
        self._spans = dict(zip(rows, itertools.pairwise(edges), strict=True))
        self._edges = np.array(edges)

    def parts(self, gradients: Mapping[str, SparseRows]) -> list[SparseRows]:
        return [
            SparseRows(gradients[name].indices + start, gradients[name].rows)
            for name, (start, _) in self._spans.items()
        ]

    def split(self, total: SparseRows) -> dict[str, SparseRows]:
        found = itertools.pairwise(total.indices.searchsorted(self._edges).tolist())
        return {
            name: SparseRows(total.indices[low:high] - start, total.rows[low:high])
            for (name, (start, _)), (low, high) in zip(self._spans.items(), found, strict=True)
        }
