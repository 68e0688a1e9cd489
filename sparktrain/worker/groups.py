"""Parameter groups. Each kind says which rank holds what, and how that is summed and updated."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.collective import Group
from sparktrain.data.columns import Batch
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.optim.adam import cannot_overflow
from sparktrain.optim.optimizer import Step
from sparktrain.state.training import Fill, Section, StateSlice, copy_to, fill_anywhere
from sparktrain.worker.changes import TableShare
from sparktrain.worker.step import ReplicaResult, StepSums, SumOverRanks

_NO_SCRATCH = np.empty(0)  # each group brings its own, on its device


class FlatParameters:
    """The dense, trained parameters end to end in one buffer, and their gradients in another.

    Args:
        allocate: Makes the flat buffers. The other parameters lie on the same device.
        sharded: The tables that it has no room for.

    Attributes:
        views: Every other parameter by name, for layers to compute on.
        whole_tables: The names of those that are sparse and trained.
        row_gradients: The summed gradient of each of those, in the open step.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        allocate: Callable[[int, np.dtype], Array] = np.zeros,
        sharded: Container[str] = (),
    ) -> None:
        self.weights = allocate(sum(spec.dense_sizes), spec.dtype)
        self.gradient = allocate(sum(spec.dense_sizes), spec.dtype)
        self.row_gradients: dict[str, SparseRows] = {}
        self.views = spec.views(self.weights)
        self.whole_tables = [name for name in spec.tables if name not in sharded]
        for name in [*self.whole_tables, *(x for x in spec.untrained if x not in sharded)]:
            parameter = spec.parameters[name]
            dtype = spec.dtype if parameter.dtype is None else parameter.dtype
            self.views[name] = np.zeros(parameter.shape, dtype, like=self.weights)


class Update(NamedTuple):
    """What all groups are told of one step's update."""

    sums: StepSums
    factor: float  # which makes the summed gradient a mean, clipped by norm
    steps: Mapping[int, Step]  # by the id of each optimizer
    total_steps: int | None
    may_diverge: bool  # if not, the update needs no check, and will not be rolled back


class ParameterGroup:
    """Parameters that the ranks hold in one way. This base class holds none.

    All ranks call `load`, `fetch`, `reduce`, `update` and `share` in the same order, so those may
    be collective.

    Attributes:
        is_owner: Whether this rank answers for what it holds, in snapshots and in the gradient's
            norm. Each element has exactly one owner.
        runs_users_code: Whether `update` may read and change buffers and frozen parameters too.
        fetches: Whether it has a `fetch` of its own.
        looks_ahead: Whether that can make use of the following step's batches.
    """

    is_owner = True
    runs_users_code = False
    fetches = looks_ahead = False

    def weights(self) -> Iterable[StateSlice]:
        """Views of the weights that this rank keeps in full precision."""
        return ()

    def state(self) -> Iterable[StateSlice]:
        """Views of the optimizer's state that this rank holds."""
        return ()

    def track_tables(self, tables: Mapping[str, bool]) -> list[TableShare]:
        """Note from now on which rows change, of those of these tables that it updates.

        `tables` says of each whether updates are all that changes it.
        """
        return []

    def load(self, fill: Fill) -> None:
        """Start from the state that `fill` writes into slices."""
        fill_anywhere(fill, [*self.weights(), *self.state()])

    def load_best(self, fill: Fill) -> list[StateSlice]:
        """Copies of this rank's `weights` among the best ones that `fill` has."""
        fill(best := copy_to(Section.BEST, self.weights()))
        return best

    def evaluating(self) -> contextlib.AbstractContextManager[bool]:
        """Hold the model's weights within the block, and yield whether training's differ."""
        return contextlib.nullcontext(False)

    def fetch(self, batches: Sequence[Batch], following: Sequence[Batch] | None) -> None:
        """Get from other ranks the weights that a step's batches need."""

    def fetching(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        """Give each of the validation batches once the weights that it needs are here."""
        return batches

    def reduce(self, replicas: Sequence[ReplicaResult]) -> None:
        """Sum the gradient over all replicas, onto the ranks that update with it."""

    def squared_norm(self) -> float:
        """The squared norm of the summed gradient that this rank holds."""
        return 0.0

    @property
    def has_gradient_hooks(self) -> bool:
        """Whether it has `run_hooks`, which may yet mend a gradient that is not finite."""
        return False

    def run_hooks(self, sums: StepSums) -> StepSums:
        """Run the user's hooks on the summed gradient, and return its new sums."""
        return sums

    def clip(self, limit: float) -> None:
        """Limit each element of the summed gradient."""

    def update(self, update: Update) -> bool:
        """Take the optimizer's step. False if that left a weight that is not finite."""
        return True

    def share(self, finite: bool) -> bool:
        """Pass new weights on to the ranks that compute with them. True if all were `finite`."""
        return finite

    def roll_back(self) -> None:
        """Undo any update since `reduce`, in the weights. The optimizer's state stays as it is."""


class ReplicatedGroup(ParameterGroup):
    """Parameters that every rank holds whole, and changes alike. The first rank owns them."""

    def __init__(self, ranks: Group) -> None:
        self.is_owner = ranks.rank == 0


def check_finite(groups: Sequence[ParameterGroup], sums: StepSums) -> None:
    """Raise `DivergenceError` if no update can be made from these sums."""
    sums.check_finite(gradient=not any(group.has_gradient_hooks for group in groups))


def update_groups(
    spec: TrainingSpec,
    groups: Sequence[ParameterGroup],
    sums: StepSums,
    rates: Rates,
    sum_over_ranks: SumOverRanks,
) -> bool:
    """Clip the mean gradient and update this rank's weights. False if one did not stay finite.

    `groups` are in the order in which they load. They update in the opposite order, so that the
    user's code, which loads last, always sees all the weights of one step.
    """
    for group in groups:
        if group.runs_users_code and group.has_gradient_hooks:
            sums = group.run_hooks(sums)
            if not math.isfinite(sums.squared_norm):
                return False

    factor = _clip(spec, groups, sums, sum_over_ranks)
    steps, may_diverge = {}, False
    for optimizer, rate in zip(spec.distinct_optimizers, rates.by_optimizer, strict=True):
        steps[id(optimizer)] = Step(sums.step + 1, rate, _NO_SCRATCH)
        may_diverge |= not cannot_overflow(optimizer, rate, factor, sums.squared_norm)
    update, finite = Update(sums, factor, steps, rates.total_steps, may_diverge), True
    for group in reversed(groups):
        finite &= group.update(update)
    return finite


def _clip(
    spec: TrainingSpec,
    groups: Sequence[ParameterGroup],
    sums: StepSums,
    sum_over_ranks: SumOverRanks,
) -> float:
    """Clip by value. Returns the factor that makes the gradient a mean, clipped by norm."""
    factor = 1 / (sums.scale * sums.weight)
    squared_norm = sums.squared_norm
    if spec.clip_value is not None:
        for group in groups:
            group.clip(spec.clip_value / factor)
        if spec.clip_norm is not None:
            owned = sum(group.squared_norm() for group in groups if group.is_owner)
            (squared_norm,) = sum_over_ranks([owned])
    if spec.clip_norm is not None:
        norm = factor * math.sqrt(squared_norm)
        factor *= min(1.0, spec.clip_norm / (norm + 1e-6))
    return 1.0 if abs(factor - 1) < 1e-15 else factor
