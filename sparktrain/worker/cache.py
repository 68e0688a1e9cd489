"""`Cache`: one worker's state, and the step that advances it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain

from sparktrain.collective import Group
from sparktrain.data.columns import Batch
from sparktrain.errors import DivergenceError
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.objective.objective import LOSS, WEIGHT
from sparktrain.objective.totals import Totals
from sparktrain.state.training import Fill, Section, StateKey, StateSlice, on_host
from sparktrain.worker.changes import TableShare
from sparktrain.worker.edits import sum_edits, write_edits
from sparktrain.worker.feeder import StepBatches
from sparktrain.worker.groups import FlatParameters, ParameterGroup, check_finite, update_groups
from sparktrain.worker.reducer import Reducer, bind_sum
from sparktrain.worker.replicas import Replicas
from sparktrain.worker.step import BatchesOf, LocalGradient, StepOptions, StepSums
from sparktrain.worker.timing import Stopwatch
from sparktrain.worker.untrained import Untrained


class Cache:
    """The replicas, weights, gradients and optimizer state of one worker, as in BigDL.

    A step is `fetch`, `compute`, `reduce`, and then `apply` or `discard`. It is a transaction:
    nothing changes until `apply`, and the weights change on all ranks or on none. All ranks call
    each.

    Attributes:
        group: The ranks.
        parameter_groups: All that the worker holds, `untrained` included, in the order of loading.
        devices: As `FitProgress` has them.
        fetches: Whether `fetch` has anything to do.
        looks_ahead: Whether it should be told of the following step.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        group: Group,
        *,
        parameters: FlatParameters,
        parameter_groups: Sequence[ParameterGroup],
        untrained: Untrained,
        replicas: Replicas,
        reducer: Reducer,
        devices: str | None,
    ) -> None:
        self.spec, self.group, self.devices = spec, group, devices
        self.parameters, self.parameter_groups = parameters, parameter_groups
        self.untrained, self.buffers, self.edits = untrained, untrained.buffers, untrained.edits
        self.replicas, self.reducer = replicas, reducer
        self.looks_ahead = any(one.looks_ahead for one in parameter_groups)
        self.fetches = any(one.fetches for one in parameter_groups)
        self._owned = [one for one in parameter_groups if one.is_owner]
        self._runs_users_code = any(one.runs_users_code for one in parameter_groups)
        self._shares: list[TableShare] = []
        self._sum_over_ranks = bind_sum(group)

    def close(self) -> None:
        self.replicas.close()
        self.reducer.close()

    def weight_slices(self, without: Container[StateKey] = ()) -> list[StateSlice]:
        """The model's weights that this rank owns: views, or copies of what lies on a GPU."""
        with self._evaluating() as is_brief:
            owned = (one for group in self._owned for one in group.weights())
            slices = on_host(one for one in owned if one.key not in without)
            return [x._replace(values=x.values.copy()) for x in slices] if is_brief else slices

    def slices(
        self, without: Container[StateKey] = (), *, with_optimizer: bool = True
    ) -> list[StateSlice]:
        """This rank's part of a snapshot: the weights and the optimizer's state that it owns."""
        weights = self.weight_slices(without)
        state = (one for group in self._owned if with_optimizer for one in group.state())
        return weights + on_host(one for one in state if one.key not in without)

    def track_tables(self, exposed: Container[str]) -> list[TableShare]:
        """Note from now on which rows of the tables change, and return this rank's shares of them.

        A forward pass may write to the `exposed` ones. So may the user's code in an update, and
        then there is no telling which rows.
        """
        known = (x for x in self.spec.tables if not (x in exposed and self._runs_users_code))
        tables = {name: name not in exposed for name in known}
        self._shares = [x for group in self.parameter_groups for x in group.track_tables(tables)]
        return self._shares

    def load(self, fill: Fill) -> None:
        """Start from the state that `fill` writes into slices, but for frozen weights."""
        for group in self.parameter_groups:
            group.load(fill)
        self.untrained.finish_loading(fill)
        self._share(True)
        self._await_peers()

    def load_best(self, fill: Fill) -> list[StateSlice]:
        """Copies of this rank's `weight_slices` among the best weights that `fill` has."""
        return [one for group in self._owned for one in group.load_best(fill)]

    def fetch(self, batches: StepBatches, following: StepBatches | None = None) -> None:
        """Get the weights that only other ranks hold. The next call must be for `following`."""
        own, ahead = list(chain(*batches)), None if following is None else list(chain(*following))
        for group in self.parameter_groups:
            group.fetch(own, ahead)

    def compute(self, batches: StepBatches, options: StepOptions) -> LocalGradient:
        """Run forward and backward on this worker's rows."""
        results = self.replicas.compute(batches, options, self.reducer.overlap())
        return LocalGradient.of(options, results)

    def reduce(self, local: LocalGradient, extras: Iterable[float] = ()) -> StepSums:
        """Sum the gradient onto the ranks that update, and its numbers and `extras` everywhere."""
        for group in self.parameter_groups:
            group.reduce(local.replicas)
        options, has_first_row = local.options, local.rows and not local.options.first_place
        own = [
            sum([one.totals.item(LOSS) for one in local.replicas]),
            sum([one.totals.item(WEIGHT) for one in local.replicas]),
            sum([group.squared_norm() for group in self._owned]),
            local.rows,
            local.late_replicas,
            self.group.rank if has_first_row else 0,
            bool(local.unused),
            bool(self.edits.names),
        ]
        summed = self._sum_over_ranks([*own, *extras])
        loss, weight, squared_norm, rows, late, first_rank, any_unused, edited = summed[: len(own)]
        sums = StepSums(
            step=options.step,
            scale=options.scale,
            loss=loss,
            weight=weight,
            rows=int(rows),
            squared_norm=squared_norm,
            unused=self._unused_everywhere(local.unused) if any_unused else local.unused,
            late_replicas=int(late),
            extras=summed[len(own) :],
            first_rank=int(first_rank),
            edited=bool(edited),
        )
        if math.isfinite(loss + squared_norm) or (options.may_overflow and sums.overflowed):
            return sums
        try:
            check_finite(self.parameter_groups, sums)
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
        """Update the weights with the mean gradient, and keep what the forward passes changed."""
        if sums.edited:
            self._merge_edits(local.rows)
        self.edits.accept()
        rows = [one.rows for one in local.replicas]
        if self.untrained.attributes:
            self.untrained.attributes.commit(rows, sums.step)
        if sums.weight and self._runs_users_code:
            # That code sees the combined buffers, so that what it changes is alike on all ranks.
            with self.buffers.undone_by(DivergenceError):
                self.buffers.commit(rows, sums.rows, sums.first_rank)
                self._update(sums, rates, stopwatch)
            self.buffers.publish()
            self.edits.accept(trained=self.spec.optimizers)
        else:
            if sums.weight:
                self._update(sums, rates, stopwatch)
            self.buffers.commit(rows, sums.rows, sums.first_rank)
        if sums.edited:  # the next forward pass will write into the weights too
            self._await_peers()

    def discard(self) -> None:
        """Undo what the open step's forward passes have changed."""
        self.buffers.roll_back()
        self.edits.roll_back()

    def validate(self, batches: BatchesOf, on_progress: Callable[[], None]) -> Totals:
        """The totals of this worker's validation rows. It changes nothing."""

        def fetched(replica: int, replicas: int) -> Iterable[Batch]:
            some = batches(replica, replicas)
            for group in self.parameter_groups:
                some = group.fetching(some)
            return some

        attributes = self.untrained.attributes
        with self._evaluating(), attributes.unchanged() if attributes else contextlib.nullcontext():
            totals = self.replicas.validate(fetched, on_progress)
            self.discard()
        return totals

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[bool]:
        with contextlib.ExitStack() as stack:
            changed = [stack.enter_context(group.evaluating()) for group in self.parameter_groups]
            yield any(changed)

    def _update(self, sums: StepSums, rates: Rates, stopwatch: Stopwatch | None) -> None:
        finite = update_groups(self.spec, self.parameter_groups, sums, rates, self._sum_over_ranks)
        if stopwatch:
            stopwatch.lap("optimizer")
        if not self._share(finite):
            self._await_peers()
            for group in self.parameter_groups:
                group.roll_back()
            self._share(True)
            self.discard()
            raise DivergenceError.at("update", sums.step + 1)

    def _share(self, finite: bool) -> bool:
        for group in self.parameter_groups:
            finite = group.share(finite)
        return finite

    def _unused_everywhere(self, unused: frozenset[str]) -> frozenset[str]:
        users = self._sum_over_ranks([name not in unused for name in self.spec.spans])
        return frozenset(name for name, n in zip(self.spec.spans, users, strict=True) if not n)

    def _merge_edits(self, rows: int) -> None:
        terms = sum_edits(self.group, self.edits.terms(rows))
        for name, total in terms.items():
            write_edits(total, self.parameters.views[name].reshape(-1))
            if name not in self.spec.optimizers:
                self.edits.lasting.add(name)
        for share in self._shares:
            if share.name in terms:
                width = share.widths[StateKey(Section.WEIGHTS, share.name)]
                share.note_change(terms[share.name].indices // width)
        for group in self.parameter_groups:  # it may keep a master copy
            for key, _, start, values in () if group is self.untrained else group.weights():
                if key.name in terms:
                    write_edits(terms[key.name], values, start)

    def _await_peers(self) -> None:
        """Wait for the other ranks, which until then may be reading our weights."""
        self._sum_over_ranks([0.0])
