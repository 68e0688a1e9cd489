"""The driver's half of DistBelief: what it broadcasts, and how a round's sum changes that."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from sparktrain._util.arrays import Array, SparseRows, stayed_finite
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.errors import DivergenceError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.objective.objective import LOSS
from sparktrain.optim.optimizer import Optimizer, Slots, Step, fresh_state
from sparktrain.state.training import OptimizerState, Section, StateKey, TrainingState
from sparktrain.strategies.build import LoneUpdate
from sparktrain.strategies.distbelief.compression import Layer, MirroredState, Rounded, TableMirror
from sparktrain.strategies.distbelief.local_round import LocalRoundSpec
from sparktrain.strategies.distbelief.updates import RoundSum, Term, TermKey
from sparktrain.worker.buffers import buffer_rules
from sparktrain.worker.edits import write_edits
from sparktrain.worker.step import StepSums

_LARGE_TABLE_BYTES = 2**18  # a smaller one costs less to send whole than in a broadcast of its own


class ParameterServer:
    """Holds the fit's `state`. That is replaced, never changed, so snapshots may share it."""

    def __init__(
        self, spec: TrainingSpec, plan: BatchPlan, state: TrainingState, outer: Optimizer | None
    ) -> None:
        self._spec, self._plan, self._outer = spec, plan, outer
        self._buffer_rules = buffer_rules(spec)
        optimizer = {
            name: _slots(one, state.weights[name], state.optimizer.get(name, {}))
            for name, one in spec.optimizers.items()
        }
        self.state = replace(state, optimizer=optimizer)
        self._frozen = Layer(
            {StateKey(Section.FROZEN, name): x for name, x in state.frozen.items()}
        )
        self._mirrors: dict[tuple[bool, bool], TableMirror] = {}

    def keep_best(self) -> None:
        self.state = replace(self.state, best=self.state.weights)

    def mirror(self, round_spec: LocalRoundSpec | None) -> MirroredState:
        """What a round's tasks start from. A round of validation has no spec."""
        steps_locally = round_spec is not None and not round_spec.sends_gradient
        compressed = round_spec is not None and round_spec.compressed
        sections = [Section.WEIGHTS]
        if steps_locally:
            sections += [Section.OPTIMIZER, Section.FOREIGN]
        tables: dict[StateKey, Array] = {}
        others: dict[StateKey, Array | Rounded] = {}
        for key, array in self.state.items():
            if key.section not in sections:
                continue
            if key.name in self._spec.tables and array.nbytes >= _LARGE_TABLE_BYTES:
                tables[key] = array
            else:
                rounded = compressed and key.name in self._spec.optimizers
                others[key] = Rounded.of(array) if rounded else array
        layers = [Layer(others, retired=True)]
        if tables:
            kind = steps_locally, compressed
            mirror = self._mirrors.setdefault(kind, TableMirror(compressed=compressed))
            layers += mirror.layers(tables)
        return MirroredState(layers, self._frozen if self._frozen.arrays else None)

    def apply(
        self, round_spec: LocalRoundSpec, start: TrainingState, total: RoundSum, staleness: int
    ) -> None:
        """Take in a round that began from `start`. Nothing changes unless all of it is good."""
        if not total.weight:
            return
        edited = self._apply_edits(total)
        with np.errstate(all="ignore"):  # the result is checked
            if round_spec.sends_gradient:
                shares = total.rows / round_spec.rows(self._plan)
                edited |= self._buffers(total, shares)
                self.state = self._step(round_spec, total, edited)
                return
            shares = total.weight / round_spec.rows(self._plan)
            state = self._average(round_spec, start, total, shares, staleness)
        frozen = {name: x for name, x in edited.items() if name not in self._spec.optimizers}
        self.state = replace(state, weights=state.weights | frozen | self._buffers(total, shares))

    def _apply_edits(self, total: RoundSum) -> dict[str, Array]:
        """Return copies of the parameters that forward passes changed, with those changes."""
        edited = {}
        for (term, name, _), edits in total.terms.items():
            if term is Term.EDIT:
                edited[name] = (self.state.frozen | self.state.weights)[name].copy()
                write_edits(edits, edited[name].reshape(-1))
        return edited

    def _step(
        self, round_spec: LocalRoundSpec, total: RoundSum, edited: dict[str, Array]
    ) -> TrainingState:
        """Take the step of the ring, as a rank that owns everything."""
        spec, terms = self._spec, total.terms
        parameters = self._update.parameters
        parameters.gradient[:] = terms[TermKey(Term.GRADIENT)]
        parameters.row_gradients = {name: terms[TermKey(Term.TABLE, name)] for name in spec.tables}
        users = zip(spec.spans, terms[TermKey(Term.USED)], strict=True)
        sums = StepSums(
            step=round_spec.step,
            scale=1 / round_spec.rows(self._plan),
            loss=total.totals.item(LOSS),
            weight=total.weight,
            rows=total.rows,
            squared_norm=self._update.squared_norm(),
            unused=frozenset(name for name, count in users if not count),
        )
        before = replace(self.state, weights=self.state.weights | edited)
        return self._update.step(before, sums, round_spec.rates[0])

    def _average(
        self,
        round_spec: LocalRoundSpec,
        start: TrainingState,
        total: RoundSum,
        shares: float,
        staleness: int,
    ) -> TrainingState:
        state = replace(self.state, optimizer=self._mean_state(start, total, shares))
        state = replace(state, foreign=_torch_state(total) or state.foreign)
        # Rounds that overlap make much the same move, and added in full they would overshoot.
        divisor = shares * (1 + staleness)
        changes = {
            name: _whole(total.terms[TermKey(Term.WEIGHT_CHANGE, name)], state.weights[name])
            / divisor
            for name in self._spec.optimizers
        }
        if self._outer and not round_spec.warms_up:
            state = _outer_step(state, self._outer, round_spec.outer_rate, changes)
        else:
            moved = {name: np.asarray(state.weights[name] + x) for name, x in changes.items()}
            state = replace(state, weights=state.weights | moved)
        for name in changes:
            if not stayed_finite(self.state.weights[name], state.weights[name]):
                raise DivergenceError.at("update", round_spec.step + round_spec.steps)
        return state

    def _mean_state(self, start: TrainingState, total: RoundSum, shares: float) -> OptimizerState:
        mean: OptimizerState = {}
        for name, slots in start.optimizer.items():
            touched = total.terms.get(TermKey(Term.TOUCHED, name))
            for slot, first in slots.items():
                summed = total.terms[TermKey(Term.STATE, name, slot)]
                kept = total.terms.get(TermKey(Term.STATE_KEPT, name, slot))
                if touched is None:
                    values = (summed if kept is None else summed + kept * first) / shares
                else:
                    # A worker that left a row alone counts with the row's first value.
                    idle = np.maximum(shares - touched.rows, 0).reshape(-1, *[1] * (first.ndim - 1))
                    kept = idle if kept is None else idle + kept.rows
                    values = self.state.optimizer[name][slot].copy()
                    values[touched.indices] = (summed.rows + kept * first[touched.indices]) / shares
                mean.setdefault(name, {})[slot] = np.asarray(values)
        return mean

    def _buffers(self, total: RoundSum, shares: float) -> dict[str, Array]:
        changed = {}
        for (kind, name, _), term in total.terms.items():
            if kind is Term.BUFFER:  # what has no rule is a layer's attributes, from one worker
                rule, old = self._buffer_rules.get(name), self.state.weights
                changed[name] = rule.apply(old[name], term, shares) if rule else term
        return changed

    @cached_property
    def _update(self) -> LoneUpdate:
        return LoneUpdate(self._spec, self.state)


def _torch_state(total: RoundSum) -> dict[str, Array]:
    """Average torch's state. It is empty without the first worker's, which has its structure."""
    state = {key.name: x for key, x in total.terms.items() if key.term is Term.TORCH_STATE}
    for key, summed in total.terms.items() if state else ():
        if key.term is Term.MOMENT:
            state[key.name] = summed / total.terms[TermKey(Term.MOMENT_SHARE, key.name)].item()
    return state


def _slots(optimizer: Optimizer, weights: Array, stored: dict[str, Array]) -> dict[str, Array]:
    """The optimizer's slots for one parameter: those that are stored, and else fresh ones."""
    fresh = fresh_state(optimizer, weights)
    return {slot: stored.get(slot, first) for slot, first in fresh.items()}


def _whole(term: Array | SparseRows, like: Array) -> Array:
    if not isinstance(term, SparseRows):
        return term
    whole = np.zeros_like(like)
    whole[term.indices] = term.rows
    return whole


def _outer_step(
    state: TrainingState, outer: Optimizer, rate: float, changes: dict[str, Array]
) -> TrainingState:
    """Treats the workers' mean change as a negative gradient, and takes one step with it."""
    weights, outer_state = dict(state.weights), {}
    number = state.outer_rounds + 1
    for name, change in changes.items():
        weights[name] = weights[name].copy()
        kept = state.outer.get(name) or outer.slots_for_weights(weights[name])
        stored = _slots(outer, weights[name], kept)
        outer_state[name] = {slot: values.copy() for slot, values in stored.items()}
        slots = Slots({slot: values.reshape(-1) for slot, values in outer_state[name].items()})
        flat = weights[name].reshape(-1)
        outer.update(flat, -change.reshape(-1), slots, Step(number, rate, np.empty_like(flat)))
    return replace(state, weights=weights, outer=outer_state, outer_rounds=number)
