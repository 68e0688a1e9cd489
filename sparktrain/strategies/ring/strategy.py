"""`RingAllReduce`: synchronous training by workers that run together, in one job for each round."""

from __future__ import annotations

import contextlib
import logging
import math
import warnings
from dataclasses import dataclass, field, fields, replace
from typing import Any

from sparktrain._util.checks import instance, one_of, optional_whole, whole
from sparktrain.collective import AllReduceOptions
from sparktrain.collective.cross_tower.ops import check_packer
from sparktrain.collective.cross_tower.packers import Packer
from sparktrain.collective.options import check_algorithm, check_compression
from sparktrain.data.collate import Collator
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.errors import ConfigurationError
from sparktrain.pytorch.module import torch_modules
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.link.messages import Message
from sparktrain.runtime.link.snapshots import SnapshotAssembler
from sparktrain.runtime.ranks import OnEvent, RankJob, ShortOfSlots
from sparktrain.runtime.staging.store import ShardedRows
from sparktrain.state.training import Snapshot, TrainingState
from sparktrain.strategies.base import (
    Event,
    FitContext,
    OnUpdate,
    ProgressUpdate,
    Staffing,
    Strategy,
)
from sparktrain.strategies.ring.membership import Membership
from sparktrain.strategies.ring.round import RingRoundSpec, RingTask
from sparktrain.strategies.stragglers import DropStragglers
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.timing import TimedSnapshot

logger = logging.getLogger(__name__)

_UNLINKED_ROUND_SECONDS = 60.0
_TOTALS_BYTES = 2**26  # room for the metrics' totals, whose size only the workers know
_TORCH_SLOTS = 64  # and for an optimizer of torch's, whose state may have preconditioners


@dataclass(frozen=True, kw_only=True)
class RingAllReduce(Strategy):
    """Every step sums the workers' gradients over their own sockets.

    Args:
        workers: How many to grow toward. By default the task slots, or fewer for little data.
        min_workers: The fewest to start or go on with when executors don't come in time.
        replicas: Copies of the network in a worker, each on its own thread.
        steps_per_round: Return to the driver, which broadcasts the weights again, this often. By
            default one round is the whole fit.
        algorithm: "auto", "ring", "halving_doubling" or "hierarchical".
        packer: Which gradients travel together. The default is `BucketByBytes()`.
        compression: "bfloat16" halves the traffic.
        options: A hint and a time-out for all collective operations of the fit.
        overlap: Whether to send packs while backward is running. By default, on slow links.
        stragglers: A `DropStragglers`. It needs two or more replicas.
    """

    workers: int | None = None
    min_workers: int = 1
    replicas: int = 1
    steps_per_round: int | None = None
    algorithm: str = "auto"
    packer: Packer | None = None
    compression: str | None = None
    options: AllReduceOptions = field(default_factory=AllReduceOptions)
    overlap: bool | None = None
    stragglers: DropStragglers | None = None

    def __post_init__(self) -> None:
        optional_whole("workers", self.workers, whole("min_workers", self.min_workers))
        optional_whole("steps_per_round", self.steps_per_round)
        whole("replicas", self.replicas)
        check_algorithm(self.algorithm)
        check_packer(self.packer)
        check_compression(self.compression)
        one_of("overlap", self.overlap, (None, True, False))
        if instance("options", self.options, AllReduceOptions, "st.AllReduceOptions()").wait_for:
            raise ConfigurationError("wait_for is for a loop of your own. Leave it out in a fit.")
        if self.stragglers:
            instance("stragglers", self.stragglers, DropStragglers, "st.DropStragglers()")
            if self.replicas == 1:
                raise ConfigurationError(
                    "The ring drops replicas, never ranks, so stragglers= needs replicas of 2 or "
                    "more, not 1. Set replicas=, or use DistBelief."
                )

    def driver(self, context: FitContext) -> RingDriver:
        return RingDriver(self, context)


class RingDriver:
    """A `StrategyDriver`. Snapshots travel over the workers' links to the driver, if they have any.

    Without links, a round gets its first snapshot by broadcast and returns its last as its result.
    """

    def __init__(self, options: RingAllReduce, context: FitContext) -> None:
        self._options, self._context, self._runtime = options, context, context.runtime
        self._comm = CommConfig(**{x.name: getattr(options, x.name) for x in fields(CommConfig)})
        if options.overlap and (obstacle := self._comm.obstacle_to_overlap(context.spec)):
            warnings.warn(f"overlap=True has no effect on this fit: {obstacle}.", stacklevel=6)
        self._membership = Membership(self._runtime, options.workers, options.min_workers)
        self._linked = self._runtime.platform.can_link
        self._link_has_worked = False
        size = context.spec.state_size()
        copies_of_weights = 2 if context.schedule.keeps_best else 1
        self._snapshot_bytes = copies_of_weights * size.weights + size.optimizer
        self._room = _TOTALS_BYTES + copies_of_weights * size.frozen  # forward may change those
        constants = sum(one.blueprint.constant_bytes for one in torch_modules(context.spec.root))
        self._room += copies_of_weights * constants  # and those
        if context.spec.has_torch_optimizer:
            self._room += _TORCH_SLOTS * size.weights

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

    def train(
        self, data: ShardedRows, collator: Collator, start: Snapshot, on_update: OnUpdate
    ) -> None:
        schedule, membership, snapshot = self._context.schedule, self._membership, start
        frozen = None

        def hear(event: TimedSnapshot | Message) -> None:
            nonlocal snapshot
            self._link_has_worked = self._linked
            membership.worked()
            if isinstance(event, TimedSnapshot):
                snapshot = event.snapshot
                on_update(event)
            else:
                on_update(ProgressUpdate(*event["update"]))

        with contextlib.ExitStack() as stack, membership.noting_failure():
            while not schedule.finished(snapshot.progress):
                first_step = snapshot.progress.step
                if not frozen and self._broadcasts_frozen():
                    only_frozen = TrainingState({}, frozen=start.state.frozen)
                    frozen = stack.enter_context(self._runtime.broadcast(only_frozen))
                try:
                    self._run_round(data, collator, snapshot, frozen, hear)
                except ShortOfSlots:
                    membership.fell_short()
                    return
                except DriverLinkError as error:
                    self._go_on_unlinked(error)
                    continue
                if snapshot.progress.step == first_step:
                    raise ConfigurationError(
                        f"{schedule.until!r} fires on the workers at step {first_step}, but not on "
                        "the driver. A trigger may depend only on the position it is given."
                    )
                if leaving := membership.leaving:
                    message = f"Leaving executor {leaving}, which is going away."
                    on_update(Event("decommission", message))
                if membership.is_changing():
                    return

    def _broadcasts_frozen(self) -> bool:
        """One broadcast serves many rounds, but unlike the link it passes through Spark's heap."""
        nbytes = self._context.spec.state_size().frozen
        if not (self._runtime.platform.has_broadcasts and nbytes):
            return False
        if not self._linked:
            return True
        return bool(self._options.steps_per_round) and nbytes <= self._runtime.result_limit()[0]

    def _go_on_unlinked(self, error: DriverLinkError) -> None:
        """Where the fit can't do without the link, this raises, and the fit dials again."""
        is_too_large = self._snapshot_bytes > self._runtime.result_limit()[0]
        if not self._runtime.platform.has_barrier or (is_too_large and self._link_has_worked):
            raise error
        self._linked = False
        self._check_size()
        advice = "The fit goes on in rounds of about a minute, with progress only between them."
        warnings.warn(f"{error}. {advice}", stacklevel=2)

    def _check_size(self) -> None:
        if not self._linked:
            what = "With no link to the driver, each round would return"
            way_out = "let workers reach the driver (spark.sparktrain.driverLink, in classic Spark)"
            self._runtime.check_result_size(self._snapshot_bytes, what, way_out)

    def _run_round(
        self, data: ShardedRows, collator: Collator, start: Snapshot, frozen: Any, on_event: OnEvent
    ) -> None:
        runtime, step = self._runtime, start.progress.step
        logger.info(
            "Starting a round of the ring at step %d, on %d workers.", step, data.layout.workers
        )
        assembler = SnapshotAssembler(start, data.layout.workers, self._snapshot_bytes + self._room)
        with contextlib.ExitStack() as stack:
            state = None
            if not self._linked:
                rest = replace(start.state, frozen={}) if frozen else start.state
                state = stack.enter_context(runtime.broadcast(rest))
            task = RingTask(
                spec=self._context.spec,
                comm=self._comm,
                collator=collator,
                round_spec=self._round_spec(data, start),
                load=data.load,
                progress=start.progress,
                state=state,
                frozen=frozen,
                uses_kernels=runtime.uses_kernels,
            )
            stack.callback(self._membership.dismiss_standbys)
            job = RankJob(
                runtime=runtime,
                partitions=data.frame,
                workers=data.layout.workers,
                description=f"training by ring all-reduce from step {step}",
                work=task,
                linked=self._linked,
                must_advance=True,
                may_shrink=self._membership.may_shrink,
                unlinked_seconds=_UNLINKED_ROUND_SECONDS + runtime.settings.links.timeout,
                assembler=assembler,
                recalls=self._membership.recalls,
            )
            job.run(on_event)

    def _round_spec(self, data: ShardedRows, start: Snapshot) -> RingRoundSpec:
        interval = self._runtime.settings.snapshot_interval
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
