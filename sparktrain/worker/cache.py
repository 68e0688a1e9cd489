"""`Cache`: one partition's state on its executor, and the step that advances it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sparktrain.collective import Group
from sparktrain.errors import DivergenceError
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.objective.objective import LOSS, WEIGHT
from sparktrain.objective.totals import Totals
from sparktrain.state.training import Fill, Section, StateKey, StateSlice, fill_anywhere, on_host
from sparktrain.worker.edits import ParameterEdits, summed_over_ranks, write_edits
from sparktrain.worker.feeder import StepBatches
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.step import (
    BatchesOf,
    LocalGradient,
    Reducer,
    Replicas,
    StepAttributes,
    StepBuffers,
    StepOptimizer,
    StepOptions,
    StepSums,
)
from sparktrain.worker.timing import Stopwatch


class _StepNumbers(NamedTuple):
    """What every step sums over the ranks, in one small all-reduce."""

    loss: float
    weight: float
    rows: float
    late_replicas: float
    squared_norm: float
    ranks_with_unused: float
    ranks_with_edits: float
    first_rank: float


@dataclass(frozen=True, kw_only=True)
class Cache:
    """The replicas, weights, gradients and optimizer state of one worker, as in BigDL.

    A step is `compute`, `reduce`, and then `apply` or `discard`. It is a transaction: nothing
    changes until `apply`, and the weights change on all ranks or on none.
    """

    spec: TrainingSpec
    group: Group
    parameters: FlatParameters
    buffers: StepBuffers
    edits: ParameterEdits
    replicas: Replicas
    reducer: Reducer
    optimizer: StepOptimizer
    attributes: StepAttributes | None = None
    devices: str | None = None  # as `FitProgress` has them

    @property
    def edited_frozen(self) -> set[str]:
        return self.edits.lasting

    def close(self) -> None:
        self.replicas.close()
        self.reducer.close()

    def weight_slices(self, *, replicated: bool) -> list[StateSlice]:
        """This rank's slices and, with `replicated`, what every rank holds whole.

        They are views, or copies of what lies on a GPU.
        """
        with self.optimizer.evaluating() as is_brief:
            slices = list(self.optimizer.weight_slices(replicated=replicated))
            slices += self._other_slices() if replicated else ()
            slices += self.attribute_slices() if replicated else ()
            if is_brief:
                slices = [one._replace(values=one.values.copy()) for one in slices]
        return on_host(slices)

    def slices(self, *, replicated: bool) -> list[StateSlice]:
        """The weights, and the optimizer's state."""
        weights = self.weight_slices(replicated=replicated)
        return [*weights, *on_host(self.optimizer.state_slices(replicated=replicated))]

    def attribute_slices(self) -> Iterable[StateSlice]:
        return self.attributes.slices() if self.attributes else ()

    def stored_best(self, fill: Fill, *, replicated: bool) -> list[StateSlice]:
        """Copies of this rank's `weight_slices` among the best weights that `fill` has."""
        others = self._other_slices() if replicated else ()
        own = on_host([*self.optimizer.weight_slices(replicated=replicated), *others])
        best = [
            one._replace(key=StateKey(Section.BEST, one.key.name), values=one.values.copy())
            for one in own
        ]
        # A frozen parameter that has changed only since is not among them.
        changed = [one for one in best if one.key.name in self.edited_frozen]
        fill([one._replace(key=StateKey(Section.FROZEN, one.key.name)) for one in changed])
        fill(best)
        if replicated and self.attributes:
            best += self.attributes.stored_slices(fill, Section.BEST)
        return best

    def load_frozen(self, fill: Fill) -> None:
        if self.spec.untrained:
            fill_anywhere(fill, self.parameters.frozen_slices())

    def load(self, fill: Fill) -> None:
        """Start from the state that `fill` writes into the slices, but for frozen weights."""
        if others := list(self._other_slices()):
            fill_anywhere(fill, others)
        self.optimizer.load(fill)
        self.buffers.publish()
        if self.attributes:
            self.attributes.load(fill)
        self.reducer.all_gather()
        self._await_peers()

    def compute(self, batches: StepBatches, options: StepOptions) -> LocalGradient:
        """Run forward and backward on this worker's rows."""
        results = self.replicas.compute(batches, options, self.reducer.overlap())
        return LocalGradient(options, results)

    def reduce(self, local: LocalGradient, extras: Iterable[float] = ()) -> StepSums:
        """Sum the gradient into this rank's slices, and its numbers and `extras` everywhere."""
        tables = self.reducer.reduce_scatter(local.replicas)
        unused = local.unused
        own = _StepNumbers(
            loss=sum(one.totals.item(LOSS) for one in local.replicas),
            weight=sum(one.totals.item(WEIGHT) for one in local.replicas),
            rows=local.rows,
            late_replicas=local.late_replicas,
            squared_norm=self.optimizer.squared_norm(tables),
            ranks_with_unused=bool(unused),
            ranks_with_edits=bool(self.edits.names),
            first_rank=self.group.rank if local.rows and not local.options.first_place else 0,
        )
        summed = self.reducer.sum([*own, *extras])
        total = _StepNumbers(*summed[: len(own)])
        sums = StepSums(
            step=local.options.step,
            scale=local.options.scale,
            loss=total.loss,
            weight=total.weight,
            rows=int(total.rows),
            squared_norm=total.squared_norm,
            tables=tables,
            unused=self._unused_everywhere(unused) if total.ranks_with_unused else unused,
            late_replicas=int(total.late_replicas),
            extras=summed[len(own) :],
            first_rank=int(total.first_rank),
            edited=bool(total.ranks_with_edits),
        )
        if local.options.may_overflow and sums.overflowed:
            return sums
        try:
            sums.check_finite(gradient=not self.optimizer.has_gradient_hooks)
        except DivergenceError:
            self.discard()
            raise
        return sums

    def apply(
        self,
        local: LocalGradient,
        sums: StepSums,
        rates: Rates,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """Update this rank's slices with the mean gradient, and gather everyone's."""
        if sums.edited:
            self._merge_edits(local.rows)
        self.edits.accept()
        rows = [one.rows for one in local.replicas], sums.rows, sums.first_rank
        if self.attributes:
            self.attributes.commit(rows[0], sums.step)
        if sums.weight and self.optimizer.runs_users_code:
            self._update_with_users_code(sums, rates, stopwatch, rows)
        else:
            if sums.weight:
                self._update(sums, rates, stopwatch)
            self.buffers.commit(*rows)
        if sums.edited:  # the next forward pass will write into the weights too
            self._await_peers()

    def discard(self) -> None:
        self.buffers.roll_back()
        self.edits.roll_back()

    def validate(self, batches: BatchesOf, on_progress: Callable[[], None]) -> Totals:
        """The totals of this worker's validation rows. It changes nothing."""
        unchanged = self.attributes.unchanged if self.attributes else contextlib.nullcontext
        with self.optimizer.evaluating(), unchanged():
            totals = self.replicas.validate(batches, on_progress)
            self.discard()
        return totals

    def _update(self, sums: StepSums, rates: Rates, stopwatch: Stopwatch | None) -> None:
        finite = self.optimizer.step(sums, rates)
        if stopwatch:
            stopwatch.lap("optimizer")
        if not self.reducer.all_gather(finite=finite):
            self._undo_update()
            raise DivergenceError.at("update", sums.step + 1)

    def _update_with_users_code(
        self,
        sums: StepSums,
        rates: Rates,
        stopwatch: Stopwatch | None,
        rows: tuple[list[int], int, int],
    ) -> None:
        """It sees the combined buffers, so that what it changes is alike on all ranks."""
        before = self.buffers.committed()
        self.buffers.commit(*rows)
        try:
            self._update(sums, rates, stopwatch)
        except DivergenceError:
            self.buffers.restore(before)
            raise
        self.buffers.publish()
        self.edits.accept(trained=self.spec.optimizers)

    def _other_slices(self) -> Iterator[StateSlice]:
        """The weights that are not in the flat buffer."""
        yield from self.parameters.table_slices()
        yield from self.buffers.slices()
        for name in sorted(self.edited_frozen):
            yield StateSlice.whole(StateKey(Section.WEIGHTS, name), self.parameters.views[name])

    def _unused_everywhere(self, unused: frozenset[str]) -> frozenset[str]:
        users = self.reducer.sum([name not in unused for name in self.spec.spans])
        return frozenset(name for name, n in zip(self.spec.spans, users, strict=True) if not n)

    def _merge_edits(self, rows: int) -> None:
        terms = summed_over_ranks(self.group, self.edits.terms(rows))
        for name, total in terms.items():
            write_edits(total, self.parameters.views[name].reshape(-1))
            if name not in self.spec.optimizers:
                self.edited_frozen.add(name)
        # These may be a master copy.
        for key, _, start, values in self.optimizer.weight_slices(replicated=False):
            if key.name in terms:
                write_edits(terms[key.name], values, start)

    def _await_peers(self) -> None:
        """Until this returns, they may be reading our weights."""
        self.reducer.sum([0.0])

    def _undo_update(self) -> None:
        self._await_peers()
        self.optimizer.roll_back()
        self.reducer.all_gather()
        self.discard()
