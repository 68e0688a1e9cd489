"""A step's update where no replica is: on DistBelief's driver."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sparktrain._util.arrays import Array
from sparktrain.errors import DivergenceError
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.state.training import Section, StateKey, StateSlice, TrainingState
from sparktrain.worker.edits import ParameterEdits
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.step import StepOptimizer, StepSums


@dataclass(frozen=True)
class LoneUpdate:
    """The ring's update, on a rank that owns everything. Write the gradient into `parameters`."""

    spec: TrainingSpec
    parameters: FlatParameters
    buffers: Mapping[str, Array]
    edits: ParameterEdits
    optimizer: StepOptimizer

    def stepped(self, state: TrainingState, sums: StepSums, rates: Rates) -> TrainingState:
        optimizer = self.optimizer
        if optimizer.runs_users_code:
            self.edits.lasting.update(state.weights.keys() & self.spec.untrained)
        state.fill(self._other_slices())
        optimizer.load(state.fill)
        sums.check_finite(gradient=not optimizer.has_gradient_hooks)
        if not optimizer.step(sums, rates):
            raise DivergenceError.at("update", sums.step + 1)
        self.edits.accept(trained=self.spec.optimizers)
        slices = [*optimizer.weight_slices(replicated=True), *self._other_slices()]
        new = TrainingState.from_slices([*slices, *optimizer.state_slices(replicated=True)])
        weights = state.weights | new.weights
        return replace(state, weights=weights, optimizer=new.optimizer, foreign=new.foreign)

    def _other_slices(self) -> list[StateSlice]:
        others = {name: self.parameters.views[name] for name in sorted(self.edits.lasting)}
        others |= {**self.parameters.tables, **self.buffers}
        return [StateSlice.whole(StateKey(Section.WEIGHTS, x), one) for x, one in others.items()]
