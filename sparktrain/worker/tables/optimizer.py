"""An optimizer's step on some rows of a table."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array, SparseRows, stayed_finite
from sparktrain.optim.fused import bind_fused_rows
from sparktrain.optim.optimizer import Optimizer, Slots, fresh_table_state
from sparktrain.worker.groups import Update


class RowOptimizer:
    """Holds the optimizer's state of a table, and changes only the rows that have a gradient."""

    def __init__(self, optimizer: Optimizer, table: Array) -> None:
        self._optimizer, self._table = optimizer, table
        self.slots = fresh_table_state(optimizer, table)
        self._kernel = bind_fused_rows(optimizer, table, self.slots)
        self._before: SparseRows | None = None

    def begin_step(self) -> None:
        self._before = None

    def update(self, gradient: SparseRows, update: Update) -> bool:
        """`gradient` has each row once, and is spent. False if a weight did not stay finite."""
        step = update.steps[id(self._optimizer)]._replace(row_wise=True)
        if self._kernel:
            self._before = gradient  # which the kernel leaves the old rows in
            return self._kernel(gradient, update.factor, step)

        table, indices, shape = self._table, gradient.indices, gradient.rows.shape
        before = table.take(indices, axis=0)
        self._before = SparseRows(indices, before)

        weights = before.flatten()
        state = Slots({slot: x.take(indices, axis=0).ravel() for slot, x in self.slots.items()})
        step = step._replace(scratch=np.empty_like(weights))
        scaled = np.asarray((gradient.rows * update.factor).ravel(), like=weights)
        self._optimizer.update(weights, scaled, state, step)

        table[indices] = weights.reshape(shape)
        for slot, whole in self.slots.items():
            whole[indices] = state[slot].reshape(len(indices), *whole.shape[1:])
        return stayed_finite(before.ravel(), weights)

    def roll_back(self) -> None:
        if self._before:
            self._table[self._before.indices] = self._before.rows
