"""The sharded optimizer: a rank holds the state of its own slices, and updates only those."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseRows, even_bounds, stayed_finite
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.optim.adam import cannot_overflow
from sparktrain.optim.fused import Update, bind_fused, bind_fused_rows
from sparktrain.optim.layerwise import LayerwiseOptimizer, Norms
from sparktrain.optim.optimizer import Optimizer, Slots, Step, fresh_state
from sparktrain.state.training import Fill, Section, StateKey, StateSlice, fill_anywhere
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.step import StepSums

logger = logging.getLogger(__name__)

BLOCK_BYTES = 256 * 1024  # an optimizer's many passes over a block all hit the cache

# State that only decays would turn denormal, which is many times slower to compute on. It is
# zeroed well before: at a decay of 0.4 a step, the margin lasts from one flush to the next.
_FLUSH_STEPS = 32
_FLUSH_MARGIN = 1e13


class _Slice(NamedTuple):
    """Adjacent elements that one optimizer updates."""

    optimizer: Optimizer
    weights: Array
    gradient: Array
    state: Slots

    def cut(self, start: int, stop: int) -> _Slice:
        state = Slots({slot: values[start:stop] for slot, values in self.state.items()})
        return _Slice(self.optimizer, self.weights[start:stop], self.gradient[start:stop], state)

    def blocks(self, most_bytes: int) -> list[_Slice]:
        count = math.ceil(self.weights.nbytes / most_bytes)
        edges = even_bounds(len(self.weights), count)
        return [self.cut(edges[at], edges[at + 1]) for at in range(count)]


class _ParameterSlice(NamedTuple):
    """The part of one parameter, from element `start` on, that this rank owns."""

    name: str
    start: int
    part: _Slice


class ShardedOptimizer:
    """A `StepOptimizer` for the `owned` spans of the dense weights, and for all sparse ones.

    Args:
        sum_over_ranks: For norms. The default is for a rank that owns everything.
        leads: True on one rank, which counts the sparse gradients in the norm.
        master: Whether the flat weights get rounded. A private copy then keeps the full precision.
        block_bytes: The most that an optimizer is given at once.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        parameters: FlatParameters,
        owned: Iterable[tuple[int, int]],
        sum_over_ranks: Callable[[Sequence[float]], list[float]] = list,
        *,
        leads: bool = True,
        master: bool = False,
        block_bytes: int = BLOCK_BYTES,
    ) -> None:
        self._spec, self._sum_over_ranks, self._leads = spec, sum_over_ranks, leads
        self._block_bytes = block_bytes
        self._slices: list[_Slice] = []
        self._by_parameter: list[_ParameterSlice] = []
        self._rounded: list[Array] = []  # with a master, the flat weights of each slice
        for start, stop, optimizer in _spans_by_optimizer(spec, owned):
            weights = parameters.weights[start:stop]
            if master:
                self._rounded.append(weights)
                weights = weights.copy()
            state = fresh_state(optimizer, weights)
            whole = _Slice(optimizer, weights, parameters.gradient[start:stop], state)
            self._slices.append(whole)
            for name, low, high in _overlaps(spec, start, stop):
                part = whole.cut(low - start, high - start)
                self._by_parameter.append(_ParameterSlice(name, low - spec.spans[name][0], part))
        self._bound = frozenset[str](), self._bind(self._slices)  # by the parameters left out
        self._layerwise = [
            name for name in spec.spans if isinstance(spec.optimizers[name], LayerwiseOptimizer)
        ]
        self._tables = parameters.tables
        self._table_state = {
            name: fresh_state(spec.optimizers[name], table) for name, table in self._tables.items()
        }
        self._row_updates = {
            name: bind_fused_rows(spec.optimizers[name], table, self._table_state[name])
            for name, table in self._tables.items()
        }
        longest = min(block_bytes // spec.dtype.itemsize + 1, len(parameters.weights))
        self._scratch = np.empty_like(parameters.weights, shape=longest)
        self._weights_before = np.empty_like(self._scratch)
        self._updated: list[_Slice] = []
        self._guarded = True  # whether this step's update is checked, and can be undone
        self._rows_before: dict[str, SparseRows] = {}

    @property
    def runs_users_code(self) -> bool:
        return False

    @property
    def has_gradient_hooks(self) -> bool:
        return False

    def evaluating(self) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(False)

    def squared_norm(self, tables: Mapping[str, SparseRows]) -> float:
        return self._squared_norm(tables)

    def step(self, sums: StepSums, rates: Rates) -> bool:
        factor = self._clip(sums)
        rated = list(zip(self._spec.distinct_optimizers, rates.by_optimizer, strict=True))
        steps = {
            id(optimizer): Step(sums.step + 1, rate, self._scratch) for optimizer, rate in rated
        }
        self._updated.clear()
        self._guarded = not all(
            cannot_overflow(optimizer, rate, factor, sums.squared_norm) for optimizer, rate in rated
        )
        finite = self._step_foreign(sums, factor, rates.total_steps)
        finite &= self._step_element_wise(steps, factor, sums.unused)
        if self._layerwise:
            finite &= self._step_layerwise(steps, factor, sums.unused)
        for name, gradient in sums.tables.items():
            if not self._spec.optimizers[name].is_foreign:
                finite &= self._step_rows(name, gradient, factor, steps)

        if (sums.step + 1) % _FLUSH_STEPS == 0:
            self._flush_tiny_values()
        self._publish()
        return finite

    def roll_back(self) -> None:
        for block in self._updated:
            block.weights[:] = block.gradient
        for name, rows in self._rows_before.items():
            self._tables[name][rows.indices] = rows.rows
        self._publish()

    def load(self, fill: Fill) -> None:
        weights = self.weight_slices(replicated=True)
        fill_anywhere(fill, [*weights, *self._slot_slices(replicated=True)])
        self._publish()

    def weight_slices(self, *, replicated: bool) -> Iterator[StateSlice]:
        for name, start, part in self._by_parameter:
            shape = self._spec.parameters[name].shape
            yield StateSlice(StateKey(Section.WEIGHTS, name), shape, start, part.weights)

    def state_slices(self, *, replicated: bool) -> Iterator[StateSlice]:
        return self._slot_slices(replicated=replicated)

    def _slot_slices(self, *, replicated: bool) -> Iterator[StateSlice]:
        for name, start, part in self._by_parameter:
            shape = self._spec.parameters[name].shape
            for slot, values in part.state.items():
                yield StateSlice(StateKey(Section.OPTIMIZER, name, slot), shape, start, values)
        if replicated:
            for name, state in self._table_state.items():
                for slot, values in state.items():
                    yield StateSlice.whole(StateKey(Section.OPTIMIZER, name, slot), values)

    def _publish(self) -> None:
        for rounded, master in zip(self._rounded, self._slices, strict=False):
            rounded[:] = master.weights

    def _squared_norm(self, tables: Mapping[str, SparseRows]) -> float:
        total = sum(float(np.dot(one.gradient, one.gradient)) for one in self._slices)
        if tables and self._leads:
            total += sum(float(np.vdot(one.rows, one.rows)) for one in tables.values())
        return total

    def _clip(self, sums: StepSums) -> float:
        """Clip by value. Returns the factor that makes the gradient a mean, clipped by norm."""
        factor = 1 / (sums.scale * sums.weight)
        squared_norm = sums.squared_norm
        if self._spec.clip_value is not None:
            limit = self._spec.clip_value / factor
            for one in self._slices:
                np.clip(one.gradient, -limit, limit, out=one.gradient)
            for table in sums.tables.values():
                np.clip(table.rows, -limit, limit, out=table.rows)
            if self._spec.clip_norm is not None:
                (squared_norm,) = self._sum_over_ranks([self._squared_norm(sums.tables)])
        if self._spec.clip_norm is not None:
            norm = factor * math.sqrt(squared_norm)
            factor *= min(1.0, self._spec.clip_norm / (norm + 1e-6))
        return 1.0 if abs(factor - 1) < 1e-15 else factor

    def _step_foreign(self, sums: StepSums, factor: float, total_steps: int | None) -> bool:
        """Only a rank that holds all weights can run another library's optimizer."""
        return True

    def _step_element_wise(
        self, steps: dict[int, Step], factor: float, unused: frozenset[str]
    ) -> bool:
        if unused != self._bound[0]:
            used = [one.part for one in self._by_parameter if one.name not in unused]
            self._bound = unused, self._bind(used if unused else self._slices)
        finite = True
        for block, update in self._bound[1]:
            finite &= update(factor, steps[id(block.optimizer)])
        return finite

    def _bind(self, slices: Iterable[_Slice]) -> list[tuple[_Slice, Update]]:
        """A kernel takes a whole slice in one pass, and an optimizer's `update` a block."""
        bound: list[tuple[_Slice, Update]] = []
        for one in slices:
            if one.optimizer.is_foreign or isinstance(one.optimizer, LayerwiseOptimizer):
                continue
            if update := bind_fused(one.optimizer, one.weights, one.state, one.gradient):
                bound.append((one, functools.partial(self._update_fused, one, update)))
            else:
                blocks = one.blocks(self._block_bytes)
                bound += [(x, functools.partial(self._update_block, x)) for x in blocks]
        return bound

    def _update_fused(self, part: _Slice, update: Update, factor: float, step: Step) -> bool:
        self._updated.append(part)
        return update(factor, step)

    def _update_block(self, block: _Slice, factor: float, step: Step) -> bool:
        optimizer, weights, gradient, _ = block
        if factor != 1:
            gradient *= factor
        return self._update(block, optimizer.update, _fitted(step, weights))

    def _step_layerwise(
        self, steps: dict[int, Step], factor: float, unused: Container[str]
    ) -> bool:
        blocks = [
            (self._layerwise.index(name), part.optimizer, block)
            for name, _, part in self._by_parameter
            if isinstance(part.optimizer, LayerwiseOptimizer) and name not in unused
            for block in part.blocks(self._block_bytes)
        ]
        squares = np.zeros((len(self._layerwise), len(Norms._fields)))
        for at, optimizer, (_, weights, gradient, state) in blocks:
            gradient *= factor
            step = _fitted(steps[id(optimizer)], weights)
            optimizer.find_direction(weights, gradient, state, step)
            squares[at] += np.dot(weights, weights), np.dot(gradient, gradient)
        summed = self._sum_over_ranks(squares.reshape(-1).tolist())
        norms = np.sqrt(summed).reshape(squares.shape).tolist()
        finite = True
        for at, optimizer, block in blocks:
            step = _fitted(steps[id(optimizer)], block.weights)
            finite &= self._update(block, optimizer.apply_direction, step, Norms(*norms[at]))
        return finite

    def _update(self, block: _Slice, update: Callable[..., None], *arguments: object) -> bool:
        """The spent gradient then keeps the old weights for `roll_back`: it is still in cache."""
        if not self._guarded:
            update(block.weights, block.gradient, block.state, *arguments)
            return True
        before = self._weights_before[: len(block.weights)]
        before[:] = block.weights
        update(block.weights, block.gradient, block.state, *arguments)
        block.gradient[:] = before
        self._updated.append(block)
        return stayed_finite(before, block.weights)

    def _step_rows(
        self, name: str, gradient: SparseRows, factor: float, steps: dict[int, Step]
    ) -> bool:
        optimizer = self._spec.optimizers[name]
        table = self._tables[name]
        table_state = self._table_state[name]
        indices, shape = gradient.indices, gradient.rows.shape
        step = steps[id(optimizer)]._replace(row_wise=True)
        if update := self._row_updates[name]:
            self._rows_before[name] = gradient  # which the kernel leaves the old rows in
            try:
                return update(gradient, factor, step)
            except IndexError:
                logger.debug("The gradient of %s counts from the end, which numpy can do.", name)

        before = table.take(indices, axis=0)
        self._rows_before[name] = SparseRows(indices, before)

        weights = before.flatten()
        state = Slots({slot: x.take(indices, axis=0).ravel() for slot, x in table_state.items()})
        step = step._replace(scratch=np.empty_like(weights))
        scaled = np.asarray((gradient.rows * factor).ravel(), like=weights)
        optimizer.update(weights, scaled, state, step)

        table[indices] = weights.reshape(shape)
        for slot, values in state.items():
            table_state[slot][indices] = values.reshape(shape)
        return stayed_finite(before.ravel(), weights)

    def _flush_tiny_values(self) -> None:
        least = np.finfo(self._spec.dtype).tiny * _FLUSH_MARGIN
        for one in self._slices:
            for block in () if one.optimizer.is_foreign else one.blocks(self._block_bytes):
                for values in (block.weights, *block.state.values()):
                    values *= np.abs(values, out=self._scratch[: len(values)]) >= least


def _fitted(step: Step, weights: Array) -> Step:
    return Step(step.number, step.lr, step.scratch[: len(weights)])


def _overlaps(spec: TrainingSpec, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
    """Each parameter that reaches into this span of the flat buffer, and the span they share."""
    for name, (first, last) in spec.spans.items():
        low, high = max(first, start), min(last, stop)
        if low < high:
            yield name, low, high


def _spans_by_optimizer(
    spec: TrainingSpec, owned: Iterable[tuple[int, int]]
) -> list[tuple[int, int, Optimizer]]:
    """The owned spans, cut only where the optimizer changes."""
    found: list[tuple[int, int, Optimizer]] = []
    for start, stop in sorted(owned):
        for name, low, high in _overlaps(spec, start, stop):
            optimizer = spec.optimizers[name]
            if found and found[-1][1] == low and found[-1][2] is optimizer:
                low = found.pop()[0]
            found.append((low, high, optimizer))
    return found
