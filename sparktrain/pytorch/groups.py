"""The parameter group of torch's optimizers and of hooks on gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from sparktrain._util.arrays import Array, SparseRows, stayed_finite
from sparktrain.collective import Group
from sparktrain.fit.spec import TrainingSpec
from sparktrain.pytorch.update import TorchUpdate
from sparktrain.state.training import Fill, StateSlice
from sparktrain.worker.dense import spans_by_optimizer
from sparktrain.worker.groups import ParameterGroup, ReplicatedGroup, Update
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.step import ReplicaResult, StepSums


class TorchGroup(ReplicatedGroup):
    """Holds the state of torch's optimizers, which need whole parameters, and takes their step.

    Args:
        holders: The replicated groups that hold the weights, and that sum and clip the gradient.
    """

    runs_users_code = True

    def __init__(
        self,
        spec: TrainingSpec,
        parameters: FlatParameters,
        ranks: Group,
        holders: Sequence[ParameterGroup],
        torch_update: TorchUpdate,
    ) -> None:
        super().__init__(ranks)
        self._spec, self._parameters = spec, parameters
        self._holders, self._torch = holders, torch_update
        self._dense = [
            (parameters.weights[start:stop], parameters.gradient[start:stop])
            for start, stop, optimizer in spans_by_optimizer(spec, [(0, len(parameters.weights))])
            if optimizer.is_foreign
        ]
        self._tables = [name for name in spec.tables if spec.optimizers[name].is_foreign]
        self._before: list[tuple[Array, Array | slice, Array]] = []  # where, and the old weights
        self._has_diverged = False

    def state(self) -> Iterator[StateSlice]:
        return self._torch.state_slices()

    def load(self, fill: Fill) -> None:
        self._torch.load(fill)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[bool]:
        # After a divergence the optimizer's state is not finite, so only the weights are good.
        differs = self._torch.has_modes and not self._has_diverged
        with self._torch.evaluating() if differs else contextlib.nullcontext():
            yield differs

    def reduce(self, replicas: Sequence[ReplicaResult]) -> None:
        self._before = []

    @property
    def has_gradient_hooks(self) -> bool:
        return self._torch.has_gradient_hooks

    def run_hooks(self, sums: StepSums) -> StepSums:
        """The hooks see the mean gradient. One that they set to None counts as unused."""
        factor, tables = 1 / (sums.scale * sums.weight), self._parameters.row_gradients
        self._parameters.gradient *= factor
        for table in tables.values():
            table.rows *= factor
        dense = self._spec.views(self._parameters.gradient)
        used = {name: x for name, x in dense.items() if name not in sums.unused}
        touched = {name: x for name, x in tables.items() if len(x.indices)}
        hooked = self._torch.hook({**used, **touched}, sums.step)
        unused = frozenset(dense.keys() - hooked.keys())
        for name in unused - sums.unused:
            dense[name].fill(0)
        for name, table in tables.items():
            rows, none = hooked.get(name), SparseRows(table.indices[:0], table.rows[:0])
            tables[name] = rows if isinstance(rows, SparseRows) else none
        squared_norm = sum(group.squared_norm() for group in self._holders)
        return sums._replace(scale=1 / sums.weight, squared_norm=squared_norm, unused=unused)

    def update(self, update: Update) -> bool:
        parameters, sums = self._parameters, update.sums
        # An optimizer may keep the gradient that it is given, so it gets new memory.
        dense = self._spec.views(parameters.gradient * update.factor) if self._dense else {}
        gradients: dict[str, Array | SparseRows] = {
            name: gradient for name, gradient in dense.items() if name not in sums.unused
        }
        self._before = []
        for weights, spent in self._dense:
            spent[:] = weights
            self._before.append((weights, slice(None), spent))
        for name in self._tables:
            table, touched = parameters.views[name], parameters.row_gradients[name]
            self._before.append((table, touched.indices, table.take(touched.indices, axis=0)))
            if len(touched.indices):
                gradients[name] = SparseRows(touched.indices, touched.rows * update.factor)
        self._torch.step(gradients, sums.step, update.total_steps)
        return all(stayed_finite(old, weights[where]) for weights, where, old in self._before)

    def roll_back(self) -> None:
        self._has_diverged = True
        for weights, where, old in self._before:
            weights[where] = old
