"""The groups of the dense parameters, whose weights every rank has in its flat buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, even_spans, stayed_finite
from sparktrain.collective import Group
from sparktrain.fit.spec import TrainingSpec
from sparktrain.optim import fused
from sparktrain.optim.layerwise import LayerwiseOptimizer, Norms
from sparktrain.optim.optimizer import Optimizer, Slots, Step, fresh_state
from sparktrain.state.training import Section, StateKey, StateSlice
from sparktrain.worker.groups import FlatParameters, ParameterGroup, ReplicatedGroup, Update
from sparktrain.worker.reducer import Reducer, RingReducer, bind_sum
from sparktrain.worker.step import ReplicaResult, SumOverRanks

_BLOCK_BYTES = 256 * 1024  # an optimizer's many passes over a block all hit the cache
_GPU_BLOCK_BYTES = 128 * 2**20  # launching a kernel costs as much as some megabytes do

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

    def blocks(self, most: int) -> list[_Slice]:
        return [self.cut(*span) for span in even_spans(0, len(self.weights), most)]


class _DenseGroup(ParameterGroup):
    """Holds the optimizer's state for some spans of the flat buffer, and updates those.

    Args:
        sum_over_spans: Adds up numbers from each of the ranks that hold different spans.
        keeps_master: Whether to update a private copy, since the flat weights get rounded.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        parameters: FlatParameters,
        reducer: Reducer,
        spans: Iterable[tuple[int, int]],
        sum_over_spans: SumOverRanks,
        *,
        keeps_master: bool = False,
    ) -> None:
        self._spec, self._reducer, self._sum_over_spans = spec, reducer, sum_over_spans
        self._slices: list[_Slice] = []
        self._parts: list[tuple[str, int, _Slice]] = []  # of each parameter, from an element on
        self._masters: list[tuple[Array, Array]] = []  # each, with the flat weights that it fills
        for start, stop, optimizer in spans_by_optimizer(spec, spans):
            weights = parameters.weights[start:stop]
            if keeps_master:
                self._masters.append((weights.copy(), weights))
                weights = self._masters[-1][0]
            state = fresh_state(optimizer, weights)
            whole = _Slice(optimizer, weights, parameters.gradient[start:stop], state)
            self._slices.append(whole)
            for name, low, high in _overlaps(spec, start, stop):
                part = whole.cut(low - start, high - start)
                self._parts.append((name, low - spec.spans[name][0], part))
        self._layerwise = [
            name for name in spec.spans if isinstance(spec.optimizers[name], LayerwiseOptimizer)
        ]
        is_on_host = isinstance(parameters.weights, np.ndarray)
        self._block = (_BLOCK_BYTES if is_on_host else _GPU_BLOCK_BYTES) // spec.dtype.itemsize
        longest = min(self._block, len(parameters.weights))
        self._scratch = np.empty_like(parameters.weights, shape=longest)
        self._weights_before = np.empty_like(self._scratch)
        self._updated: list[_Slice] = []  # the spent gradient of each holds its old weights
        self._bind(frozenset())

    def weights(self) -> Iterator[StateSlice]:
        for name, start, part in self._parts:
            shape = self._spec.parameters[name].shape
            yield StateSlice(StateKey(Section.WEIGHTS, name), shape, start, part.weights)

    def state(self) -> Iterator[StateSlice]:
        for name, start, part in self._parts:
            shape = self._spec.parameters[name].shape
            for slot, values in part.state.items():
                yield StateSlice(StateKey(Section.OPTIMIZER, name, slot), shape, start, values)

    def reduce(self, replicas: Sequence[ReplicaResult]) -> None:
        self._updated = []
        self._reducer.reduce()

    def squared_norm(self) -> float:
        return sum([float(np.dot(one.gradient, one.gradient)) for one in self._slices])

    def clip(self, limit: float) -> None:
        for one in self._slices:
            np.clip(one.gradient, -limit, limit, out=one.gradient)

    def update(self, update: Update) -> bool:
        if update.sums.unused != self._left_out:
            self._bind(update.sums.unused)
        self._updated, finite = [], True
        for part, kernel in self._fused:
            self._updated.append(part)
            finite &= kernel(update.factor, update.steps[id(part.optimizer)])
        for block in self._blocks:
            if update.factor != 1:
                np.multiply(block.gradient, update.factor, out=block.gradient)
            finite &= self._update_block(block, update, block.optimizer.update)
        if self._layerwise:
            finite &= self._update_layerwise(update)
        if (update.sums.step + 1) % _FLUSH_STEPS == 0:
            self._flush_tiny_values()
        return finite

    def roll_back(self) -> None:
        for block in self._updated:
            block.weights[:] = block.gradient

    def _bind(self, left_out: frozenset[str]) -> None:
        """Prepare the update. A kernel takes a whole slice, and an optimizer's `update` a block."""
        self._left_out = left_out
        self._fused: list[tuple[_Slice, fused.Update]] = []
        self._blocks: list[_Slice] = []
        used = [part for name, _, part in self._parts if name not in left_out]
        for one in used if left_out else self._slices:
            if one.optimizer.is_foreign or isinstance(one.optimizer, LayerwiseOptimizer):
                continue
            if kernel := fused.bind_fused(one.optimizer, one.weights, one.state, one.gradient):
                self._fused.append((one, kernel))
            else:
                self._blocks += one.blocks(self._block)

    def _update_layerwise(self, update: Update) -> bool:
        blocks = [
            (self._layerwise.index(name), part.optimizer, block)
            for name, _, part in self._parts
            if isinstance(part.optimizer, LayerwiseOptimizer) and name not in self._left_out
            for block in part.blocks(self._block)
        ]
        squares = np.zeros((len(self._layerwise), len(Norms._fields)))
        for at, optimizer, block in blocks:
            _, weights, gradient, state = block
            gradient *= update.factor
            optimizer.find_direction(weights, gradient, state, self._step_for(block, update))
            squares[at] += np.dot(weights, weights), np.dot(gradient, gradient)
        summed = self._sum_over_spans(squares.reshape(-1).tolist())
        norms = np.sqrt(summed).reshape(squares.shape).tolist()
        finite = True
        for at, optimizer, block in blocks:
            finite &= self._update_block(
                block, update, optimizer.apply_direction, Norms(*norms[at])
            )
        return finite

    def _update_block(
        self, block: _Slice, update: Update, rule: Callable[..., None], *arguments: object
    ) -> bool:
        """Run `rule`. The spent gradient, still in cache, keeps the weights for `roll_back`."""
        _, weights, gradient, state = block
        step = self._step_for(block, update)
        if not update.may_diverge:
            rule(weights, gradient, state, step, *arguments)
            return True
        before = self._weights_before[: len(weights)]
        before[:] = weights
        rule(weights, gradient, state, step, *arguments)
        gradient[:] = before
        self._updated.append(block)
        return stayed_finite(before, weights)

    def _step_for(self, block: _Slice, update: Update) -> Step:
        step = update.steps[id(block.optimizer)]
        return Step(step.number, step.lr, self._scratch[: len(block.weights)])

    def _flush_tiny_values(self) -> None:
        least = np.finfo(self._spec.dtype).tiny * _FLUSH_MARGIN
        for one in self._slices:
            for block in () if one.optimizer.is_foreign else one.blocks(self._block):
                for values in (block.weights, *block.state.values()):
                    values *= np.abs(values, out=self._scratch[: len(values)]) >= least


class ShardedDense(_DenseGroup):
    """Each rank updates its own slices and holds only their optimizer state, as in BigDL and ZeRO.

    The update lies between the two halves of the gradient's all-reduce.
    """

    def __init__(
        self, spec: TrainingSpec, parameters: FlatParameters, ranks: Group, reducer: RingReducer
    ) -> None:
        self._halves, self._flat = reducer.halves, parameters.weights
        owned, rounds = self._halves.owned, self._halves.compressed
        super().__init__(spec, parameters, reducer, owned, bind_sum(ranks), keeps_master=rounds)
        firsts = [
            [start for start, stop in self._halves.owned_by(rank) if start < stop][:1]
            for rank in range(ranks.size)
        ]
        self._own_first = firsts[ranks.rank]
        self._all_firsts = np.array([at for first in firsts for at in first], np.intp)
        self._unmarked: Array | None = None  # the own first weight, while a NaN takes its place

    def share(self, finite: bool) -> bool:
        for master, rounded in self._masters:
            rounded[:] = master
        # The bad news travels as a NaN at a known place, which saves every step a collective.
        if not finite:
            self._unmarked = self._flat[self._own_first]
            self._flat[self._own_first] = np.nan
        self._halves.all_gather()
        return finite and not any(map(math.isnan, self._flat.take(self._all_firsts).tolist()))

    def roll_back(self) -> None:
        if self._unmarked is not None:  # no update has saved it, if its parameter was unused
            self._flat[self._own_first], self._unmarked = self._unmarked, None
        super().roll_back()


class ReplicatedDense(_DenseGroup, ReplicatedGroup):
    """Every rank gets the whole summed gradient and takes the same whole step, as in torch's DDP.

    No weight ever travels, which suits a GPU, and an optimizer may need whole parameters.
    """

    def __init__(
        self, spec: TrainingSpec, parameters: FlatParameters, ranks: Group, reducer: Reducer
    ) -> None:
        _DenseGroup.__init__(self, spec, parameters, reducer, [(0, len(parameters.weights))], list)
        ReplicatedGroup.__init__(self, ranks)
        self._sum_over_ranks = bind_sum(ranks)

    def share(self, finite: bool) -> bool:
        return not self._sum_over_ranks([not finite])[0]


def spans_by_optimizer(
    spec: TrainingSpec, spans: Iterable[tuple[int, int]]
) -> list[tuple[int, int, Optimizer]]:
    """These spans of the flat buffer, cut only where the optimizer changes."""
    found: list[tuple[int, int, Optimizer]] = []
    for start, stop in sorted(spans):
        for name, low, high in _overlaps(spec, start, stop):
            optimizer = spec.optimizers[name]
            if found and found[-1][1] == low and found[-1][2] is optimizer:
                low = found.pop()[0]
            found.append((low, high, optimizer))
    return found


def _overlaps(spec: TrainingSpec, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
    """Each parameter that reaches into this span of the flat buffer, and the span they share."""
    for name, (first, last) in spec.spans.items():
        low, high = max(first, start), min(last, stop)
        if low < high:
            yield name, low, high
