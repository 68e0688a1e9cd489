"""The replicated optimizer: every rank holds all state, and takes the same whole step."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Protocol

from sparktrain._util.arrays import Array, SparseRows, stayed_finite
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.state.training import Fill, StateSlice
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.sharded_optimizer import BLOCK_BYTES, ShardedOptimizer
from sparktrain.worker.step import Gradients, StepSums


class ForeignUpdate(Protocol):
    """The part of an update that is another library's: its hooks on gradients, and optimizers."""

    has_gradient_hooks: bool

    @property
    def has_modes(self) -> bool:
        """Whether `evaluating` is needed."""

    def hook(self, gradients: Gradients, step: int) -> Gradients: ...

    def step(self, gradients: Gradients, step: int, total_steps: int | None) -> None:
        """Update the parameters of its optimizers, after `step` earlier steps."""

    def evaluating(self) -> contextlib.AbstractContextManager[None]: ...

    def state_slices(self) -> Iterator[StateSlice]: ...

    def load(self, fill: Fill) -> None: ...


class ReplicatedOptimizer(ShardedOptimizer):
    """A `StepOptimizer` for a gradient that has been summed whole, as in PyTorch's DDP.

    No weight ever travels, which suits a GPU. And it can run optimizers that need whole parameters.

    Args:
        leads: True on one rank, which speaks for all in the gradient's norm.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        parameters: FlatParameters,
        foreign: ForeignUpdate | None = None,
        *,
        leads: bool = True,
        block_bytes: int = BLOCK_BYTES,
    ) -> None:
        super().__init__(spec, parameters, [(0, len(parameters.weights))], block_bytes=block_bytes)
        self._gradient, self._foreign, self._speaks = parameters.gradient, foreign, leads
        self._foreign_slices = [one for one in self._slices if one.optimizer.is_foreign]
        self._foreign_tables = [name for name in spec.tables if spec.optimizers[name].is_foreign]
        self._has_diverged = False

    @property
    def runs_users_code(self) -> bool:
        return self._foreign is not None

    @property
    def has_gradient_hooks(self) -> bool:
        return bool(self._foreign and self._foreign.has_gradient_hooks)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[bool]:
        # After a divergence the optimizer's state is not finite, so only the weights are good.
        if self._foreign and self._foreign.has_modes and not self._has_diverged:
            with self._foreign.evaluating():
                yield True
        else:
            yield False

    def step(self, sums: StepSums, rates: Rates) -> bool:
        if self.has_gradient_hooks:
            sums = self._hooked(sums)
            if not math.isfinite(sums.squared_norm):
                self._updated.clear()
                self._rows_before.clear()
                return False
        return super().step(sums, rates)

    def roll_back(self) -> None:
        self._has_diverged = True
        super().roll_back()

    def squared_norm(self, tables: Mapping[str, SparseRows]) -> float:
        return super().squared_norm(tables) if self._speaks else 0.0

    def load(self, fill: Fill) -> None:
        super().load(fill)
        if self._foreign:
            self._foreign.load(fill)

    def weight_slices(self, *, replicated: bool) -> Iterator[StateSlice]:
        if replicated:
            yield from super().weight_slices(replicated=True)

    def state_slices(self, *, replicated: bool) -> Iterator[StateSlice]:
        if replicated:
            yield from super().state_slices(replicated=True)
            if self._foreign:
                yield from self._foreign.state_slices()

    def _hooked(self, sums: StepSums) -> StepSums:
        """The sums of the mean gradient, after the user's hooks."""
        assert self._foreign
        factor = 1 / (sums.scale * sums.weight)
        self._gradient *= factor
        dense = self._spec.views(self._gradient)
        tables = dict(sums.tables)
        for table in tables.values():
            table.rows *= factor
        used = {name: x for name, x in dense.items() if name not in sums.unused}
        touched = {name: x for name, x in tables.items() if len(x.indices)}
        hooked = self._foreign.hook({**used, **touched}, sums.step)
        unused = frozenset(dense.keys() - hooked.keys())
        for name in unused - sums.unused:
            dense[name].fill(0)
        for name, table in tables.items():
            rows = hooked.get(name)
            tables[name] = (
                rows
                if isinstance(rows, SparseRows)
                else SparseRows(table.indices[:0], table.rows[:0])
            )
        squared_norm = self._squared_norm(tables)
        return sums._replace(
            scale=1 / sums.weight, squared_norm=squared_norm, tables=tables, unused=unused
        )

    def _step_foreign(self, sums: StepSums, factor: float, total_steps: int | None) -> bool:
        if not self._foreign:
            return True
        # An optimizer may keep the gradient that it is given, so it gets new memory.
        dense = self._spec.views(self._gradient * factor) if self._foreign_slices else {}
        gradients: dict[str, Array | SparseRows] = {
            name: gradient for name, gradient in dense.items() if name not in sums.unused
        }
        for one in self._foreign_slices:  # the spent gradient keeps the weights for `roll_back`
            one.gradient[:] = one.weights
            self._updated.append(one)
        for name in self._foreign_tables:
            indices, rows = sums.tables[name].indices, sums.tables[name].rows
            self._rows_before[name] = SparseRows(indices, self._tables[name].take(indices, axis=0))
            if len(indices):
                gradients[name] = SparseRows(indices, rows * factor)

        self._foreign.step(gradients, sums.step, total_steps)

        changes = [(one.gradient, one.weights) for one in self._foreign_slices]
        for name in self._foreign_tables:
            before = self._rows_before[name]
            changes.append((before.rows, self._tables[name].take(before.indices, axis=0)))
        return all(stayed_finite(before, after) for before, after in changes)
