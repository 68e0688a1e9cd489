"""The ring on the driver: one job for each round."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparktrain.data.collate import Collator
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.errors import ConfigurationError
from sparktrain.pytorch.module import torch_modules
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.link.snapshots import SnapshotAssembler
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.ranks import RankJob, RankResults, ShortOfSlots
from sparktrain.runtime.staging.store import ShardedRows
from sparktrain.state.training import Snapshot, TrainingState
from sparktrain.strategies.base import Event, FitContext, ProgressUpdate, Staffing, Updates
from sparktrain.strategies.ring.membership import Membership
from sparktrain.strategies.ring.round import RingRoundSpec
from sparktrain.strategies.ring.task import RingTask
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.timing import TimedSnapshot

if TYPE_CHECKING:
    from sparktrain.strategies.ring.strategy import RingAllReduce

logger = logging.getLogger(__name__)

_UNLINKED_ROUND_SECONDS = 60.0
_TOTALS_BYTES = 2**26  # room for the metrics' totals, whose size only the workers know
_FOREIGN_SLOTS = 64  # and for another library's optimizer, whose state may have preconditioners


class RingDriver:
    """A `StrategyDriver`. Snapshots travel over the workers' links to the driver, if they have any.

    Without links, a round gets its first snapshot by broadcast and returns its last as its result.
    """

    def __init__(self, options: RingAllReduce, comm: CommConfig, context: FitContext) -> None:
        self._options, self._comm, self._context = options, comm, context
        self._cluster = context.cluster
        self._membership = Membership(self._cluster, options.workers, options.min_workers)
        self._linked = self._cluster.can_link
        self._link_has_worked = False
        size = context.spec.state_size()
        copies_of_weights = 2 if context.schedule.keeps_best else 1
        self._snapshot_bytes = copies_of_weights * size.weights + size.optimizer
        self._room = _TOTALS_BYTES + copies_of_weights * size.frozen  # forward may change those
        constants = sum(one.blueprint.constant_bytes for one in torch_modules(context.spec.root))
        self._room += copies_of_weights * constants  # and those
        if context.spec.has_torch_optimizer:
            self._room += _FOREIGN_SLOTS * size.weights

    def most_workers(self) -> int:
        workers = self._membership.most_workers()
        self._check_size()
        return workers

    def next_workers(self, plan: BatchPlan) -> Staffing:
        try:
            workers = self._membership.choose(plan, linked=self._linked)
        except DriverLinkError as error:
            self._go_on_unlinked(error)
            workers = self._membership.choose(plan, linked=False)
        return Staffing(workers, self._membership.target)

    def train(self, data: ShardedRows, collator: Collator, start: Snapshot) -> Updates:
        with contextlib.ExitStack() as stack:

            @functools.cache
            def broadcast_frozen() -> Any:
                frozen = TrainingState({}, frozen=start.state.frozen)
                return stack.enter_context(shipping.broadcast(self._cluster, frozen))

            try:
                yield from self._rounds(data, collator, start, broadcast_frozen)
            except Exception:
                self._membership.failed()
                raise

    def _rounds(
        self,
        data: ShardedRows,
        collator: Collator,
        start: Snapshot,
        broadcast_frozen: Callable[[], Any],
    ) -> Updates:
        snapshot = start
        while not self._context.schedule.finished(snapshot.progress):
            first_step = snapshot.progress.step
            frozen = broadcast_frozen() if self._broadcasts_frozen() else None
            try:
                with contextlib.closing(self._round(data, collator, snapshot, frozen)) as updates:
                    for update in updates:
                        if isinstance(update, TimedSnapshot):
                            snapshot = update.snapshot
                        self._link_has_worked = self._linked
                        self._membership.worked()
                        yield update
            except ShortOfSlots:
                self._membership.fell_short()
                return
            except DriverLinkError as error:
                self._go_on_unlinked(error)
                continue
            if snapshot.progress.step == first_step:
                raise ConfigurationError(
                    f"{self._context.schedule.until!r} fires on the workers at step {first_step}, "
                    "but not on the driver. A trigger may depend only on the position it is given."
                )
            if leaving := self._membership.leaving:
                yield Event("decommission", f"Leaving executor {leaving}, which is going away.")
            if self._membership.is_changing():
                return

    def _broadcasts_frozen(self) -> bool:
        """One broadcast serves many rounds, but unlike the link it passes through Spark's heap."""
        nbytes = self._context.spec.state_size().frozen
        if self._cluster.is_connect or not nbytes:
            return False
        if not self._linked:
            return True
        return bool(self._options.steps_per_round) and nbytes <= self._cluster.result_limit()[0]

    def _go_on_unlinked(self, error: DriverLinkError) -> None:
        """Or raise, where the fit can't do without the link. It then restarts, and dials again."""
        is_too_large = self._snapshot_bytes > self._cluster.result_limit()[0]
        if self._cluster.allocates_dynamically or (is_too_large and self._link_has_worked):
            raise error
        self._linked = False
        self._check_size()
        advice = "The fit goes on in rounds of about a minute, with progress only between them."
        warnings.warn(f"{error}. {advice}", stacklevel=2)

    def _check_size(self) -> None:
        if not self._linked:
            what = "With no link to the driver, each round would return"
            way_out = "let workers reach the driver (spark.sparktrain.driverLink, in classic Spark)"
            self._cluster.check_result_size(self._snapshot_bytes, what, way_out)

    def _round(
        self, data: ShardedRows, collator: Collator, start: Snapshot, frozen: Any
    ) -> Updates:
        cluster, step = self._cluster, start.progress.step
        logger.info(
            "Starting a round of the ring at step %d, on %d workers.", step, data.layout.workers
        )
        assembler = SnapshotAssembler(start, data.layout.workers, self._snapshot_bytes + self._room)
        with contextlib.ExitStack() as stack:
            state: Any = None if self._linked else start.state
            if state and frozen:
                state = replace(state, frozen={})
            if state and not cluster.is_connect:
                state = stack.enter_context(shipping.broadcast(cluster, state))
            task = RingTask(
                spec=self._context.spec,
                comm=self._comm,
                collator=collator,
                round_spec=self._round_spec(data, start),
                load=data.load,
                progress=start.progress,
                state=state,
                frozen=frozen,
                uses_kernels=cluster.uses_kernels,
            )
            stack.callback(self._membership.end_round)
            job = RankJob(
                cluster=cluster,
                frame=data.frame,
                workers=data.layout.workers,
                description=f"training by ring all-reduce from step {step}",
                work=task,
                linked=self._linked,
                must_advance=True,
                may_shrink=self._membership.may_shrink,
                unlinked_seconds=_UNLINKED_ROUND_SECONDS + cluster.settings.links.timeout,
                assembler=assembler,
                recalls=self._membership.recalls,
            )
            for event in stack.enter_context(contextlib.closing(job.events())):
                if isinstance(event, TimedSnapshot):
                    yield event
                elif isinstance(event, RankResults):
                    if not self._linked:
                        yield from filter(None, map(assembler.add, event.results))
                    if event.error:
                        raise event.error
                else:
                    yield ProgressUpdate(*event["update"])

    def _round_spec(self, data: ShardedRows, start: Snapshot) -> RingRoundSpec:
        interval = self._cluster.settings.snapshot_interval
        return RingRoundSpec(
            schedule=self._context.schedule,
            plan=data.layout.plan,
            edited_frozen=start.state.frozen.keys() & start.state.weights.keys(),
            totals_size=0 if start.state.totals is None else len(start.state.totals),
            stragglers=self._options.stragglers,
            most_steps=self._options.steps_per_round or math.inf,
            most_seconds=math.inf if self._linked else _UNLINKED_ROUND_SECONDS,
            snapshot_seconds=interval if self._linked else math.inf,
        )
