"""`RingAllReduce`: synchronous training by workers that run together, in one job for each round."""

from __future__ import annotations

import contextlib
import logging
import math
import time
import warnings
from dataclasses import dataclass, field, fields, replace

from sparktrain._util.checks import instance, one_of, optional_whole, whole
from sparktrain.collective import AllReduceOptions
from sparktrain.collective.cross_tower.ops import check_packer
from sparktrain.collective.cross_tower.packers import Packer
from sparktrain.collective.options import check_algorithm, check_compression
from sparktrain.data.collate import Collator
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.errors import ConfigurationError
from sparktrain.pytorch.module import torch_modules
from sparktrain.runtime.base import Output
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.link.messages import Message
from sparktrain.runtime.link.snapshots import SnapshotAssembler
from sparktrain.runtime.memory import MemoryPlan, memory_demand
from sparktrain.runtime.ranks import OnEvent, RankJob, ShortOfSlots
from sparktrain.runtime.staging.store import ShardedRows
from sparktrain.state.arrays import AnyArray, Reference, StoredArray, load
from sparktrain.state.training import LARGE_BYTES, TOTALS, Section, Snapshot
from sparktrain.strategies.base import (
    Event,
    FitContext,
    OnUpdate,
    ProgressUpdate,
    Staffing,
    Strategy,
)
from sparktrain.strategies.ring.files import EMITTED
from sparktrain.strategies.ring.membership import Membership
from sparktrain.strategies.ring.round import RingRoundSpec
from sparktrain.strategies.ring.supplies import Supplies
from sparktrain.strategies.ring.task import Lacking, RingTask
from sparktrain.strategies.sharding import choose_sharded
from sparktrain.strategies.stragglers import DropStragglers
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.timing import TimedSnapshot

logger = logging.getLogger(__name__)

# Where snapshots go through Spark, each ends a round. A round's start and end are to take the
# usual share of its time, or the larger one where it would otherwise outlast the long round.
_BRIEF_ROUND_SECONDS, _LONG_ROUND_SECONDS = 5.0, 60.0
_USUAL_IDLE_SHARE, _MOST_IDLE_SHARE = 0.05, 0.2
_RESENT_BYTES = 2**20  # frozen weights of up to this size travel with each of many rounds
_TOTALS_BYTES = 2**26  # room for the metrics' totals, whose size only the workers know
_USUAL_TORCH_SLOTS, _MOST_TORCH_SLOTS = 2, 64  # an optimizer of torch may have preconditioners


@dataclass(frozen=True, kw_only=True)
class RingAllReduce(Strategy):
    """Every step sums the workers' gradients over their own sockets.

    Args:
        workers: How many to grow toward. By default the task slots, or fewer for little data.
        min_workers: The fewest to start or go on with when executors don't come in time.
        replicas: Copies of the network in a worker, each on its own thread.
        steps_per_round: Return to the driver, and start another job, this often. By default one
            round is the whole fit.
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
    """A `StrategyDriver`. The ranks report over their links to the driver, if they have any.

    With no links, or with a relay, a round gets its first snapshot by broadcast and returns its
    last as its result. Of a large state, only references travel in either way.
    """

    def __init__(self, options: RingAllReduce, context: FitContext) -> None:
        self._options, self._context, self._runtime = options, context, context.runtime
        self._comm = CommConfig(**{x.name: getattr(options, x.name) for x in fields(CommConfig)})
        if options.overlap and (obstacle := self._comm.obstacle_to_overlap(context.spec)):
            warnings.warn(f"overlap=True has no effect on this fit: {obstacle}.", stacklevel=6)
        self._linked = self._runtime.platform.can_link
        self._snapshot_bytes, self._most_snapshot_bytes = _snapshot_sizes(context)
        obstacle = "a worker has several replicas" if options.replicas > 1 else None
        self._sharded = choose_sharded(context.spec, obstacle, is_large=self._is_large)
        demand = memory_demand(context.spec, options.replicas, self._sharded)
        self._memory = MemoryPlan(self._runtime, demand)
        self._membership = Membership(
            self._runtime, options.workers, options.min_workers, self._memory
        )
        self._link_has_worked = False
        self._supplies = Supplies(self._runtime, context.store)
        self._idle_seconds = 0.0  # of the latest round

    def most_workers(self) -> int:
        workers = self._membership.most_workers()
        if self._memory.demand:
            self._check_memory(workers)
        return workers

    def prepare(self, snapshot: Snapshot) -> Snapshot:
        """A small state is held in memory. Of a large one, the ranks draw or read every array."""
        state = snapshot.state
        frozen_bytes = sum(array.nbytes for array in state.frozen.values())
        stores_frozen = frozen_bytes > (_RESENT_BYTES if self._has_short_rounds else LARGE_BYTES)
        held, spilled = {}, []
        for key, array in state.arrays().items():
            is_frozen = key.section is Section.FROZEN
            if key == TOTALS or not (stores_frozen if is_frozen else self._writes_state):
                held[key] = load(array)
            elif not _is_for_ranks(array, is_frozen=is_frozen):
                spilled.append(key)
        return replace(snapshot, state=self._context.store.spill(state.with_arrays(held), spilled))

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
        self._supplies.begin_attempt(data.load)

        def hear(event: TimedSnapshot | Message) -> None:
            nonlocal snapshot
            self._link_has_worked = self._links_state
            membership.worked()
            if isinstance(event, TimedSnapshot):
                snapshot = event.snapshot
                self._supplies.check_arrival(snapshot.state)
                on_update(event)
            else:
                on_update(ProgressUpdate(*event["update"]))

        with membership.noting_failure():
            while not schedule.finished(snapshot.progress):
                first, began = snapshot.progress, time.monotonic()
                try:
                    snapshot = self.prepare(snapshot)
                    lacking = self._run_round(data, collator, snapshot, hear)
                except ShortOfSlots as shortage:
                    membership.fell_short(has_waited=shortage.has_waited)
                    return
                except DriverLinkError as error:
                    self._go_on_unlinked(error)
                    continue
                if lacking:
                    self._supplies.provide(lacking, snapshot.state)
                    continue
                if snapshot.progress.step == first.step:
                    raise ConfigurationError(
                        f"{schedule.until!r} fires on the workers at step {first.step}, but not on "
                        "the driver. A trigger may depend only on the position it is given."
                    )
                self._supplies.note_round(is_last=schedule.finished(snapshot.progress))
                trained = snapshot.progress.seconds - first.seconds
                self._idle_seconds = time.monotonic() - began - trained
                if leaving := membership.leaving:
                    message = f"Leaving executor {leaving}, which is going away."
                    on_update(Event("decommission", message))
                if membership.is_changing():
                    return

    def close(self) -> None:
        self._supplies.release()

    @property
    def _links_state(self) -> bool:
        """Whether snapshots travel over the links, in the middle of a round."""
        return self._linked and not self._runtime.platform.has_relay

    @property
    def _round_seconds(self) -> float:
        """Where they don't. Standbys end with a round, and executors take a while to come."""
        if self._links_state:
            return math.inf
        usual = max(self._idle_seconds / _USUAL_IDLE_SHARE, _BRIEF_ROUND_SECONDS)
        longest = max(self._idle_seconds / _MOST_IDLE_SHARE, _LONG_ROUND_SECONDS)
        is_waiting = self._linked and self._membership.lacks_workers
        return longest if self._writes_state or is_waiting else min(usual, longest)

    @property
    def _has_short_rounds(self) -> bool:
        return not self._links_state or bool(self._options.steps_per_round)

    @property
    def _writes_state(self) -> bool:
        """Whether the ranks write their slices, rather than send them to the driver's memory."""
        return self._is_large or any(x in self._context.spec.optimizers for x in self._sharded)

    @property
    def _is_large(self) -> bool:
        most = LARGE_BYTES if self._links_state else self._runtime.result_limit()[0]
        return self._snapshot_bytes > most

    def _check_memory(self, workers: int) -> None:
        first = min(workers, self._runtime.slots() or workers)  # it grows as executors come
        if not self._options.workers:
            first = self._memory.most_workers(first)
        fewest = self._memory.fewest_workers(workers)
        self._memory.require(max(first, fewest, self._options.min_workers))

    def _go_on_unlinked(self, error: DriverLinkError) -> None:
        """Where the fit needs the link, or has a large state for one that has worked, raise.

        The fit then dials again.
        """
        is_costly = self._snapshot_bytes > self._runtime.result_limit()[0]
        can_meet = self._runtime.platform.has_barrier or self._options.workers == 1
        if not can_meet or (is_costly and self._link_has_worked):
            raise error
        self._linked = False
        advice = "The fit goes on in short rounds, with progress only between them."
        warnings.warn(f"{error}. {advice}", stacklevel=2)

    def _run_round(
        self, data: ShardedRows, collator: Collator, start: Snapshot, on_event: OnEvent
    ) -> Lacking | None:
        runtime, step, workers = self._runtime, start.progress.step, data.layout.workers
        logger.info("Starting a round of the ring at step %d, on %d workers.", step, workers)
        supplies, store = self._supplies, self._context.store
        references, rest = start.state.split()
        if self._options.steps_per_round and self._links_state:
            supplies.share_frozen(start.state)
        with contextlib.ExitStack() as stack:
            address = None
            if self._writes_state:
                address = stack.enter_context(store.open_round(start.state))
            task = RingTask(
                spec=self._context.spec,
                comm=self._comm,
                sharded=self._sharded,
                collator=collator,
                round_spec=self._round_spec(data, start),
                load=data.load,
                progress=start.progress,
                references=references,
                rest=None if self._links_state else stack.enter_context(runtime.broadcast(rest)),
                store=address,
                emits=supplies.emits,
                kept=supplies.kept_folder() if self._has_short_rounds else None,
                keeps_rows=supplies.keeps_rows,
                has_input=not (self._has_short_rounds and supplies.relies_on_kept_rows),
                demand=self._memory.demand,
                uses_kernels=runtime.uses_kernels,
            )
            stack.callback(self._membership.dismiss_standbys)
            may_move = not (task.has_input or runtime.platform.is_local)
            job = RankJob(
                runtime=runtime,
                partitions=data.frame if task.has_input else None,
                workers=workers,
                description=f"training by ring all-reduce from step {step}",
                work=task,
                linked=self._linked,
                must_advance=True,
                may_shrink=self._membership.may_shrink,
                unlinked_seconds=self._round_seconds + runtime.settings.links.timeout,
                assembler=SnapshotAssembler(start, workers, self._most_snapshot_bytes, store),
                claims=task.ranks_kept_here if may_move else None,
                output=Output(store.emitted.spark_path, EMITTED) if supplies.emits else None,
                recalls=self._membership.recalls,
            )
            result = job.run(on_event)[0]
        return result if isinstance(result, Lacking) else None

    def _round_spec(self, data: ShardedRows, start: Snapshot) -> RingRoundSpec:
        interval = self._runtime.settings.snapshot_interval
        return RingRoundSpec(
            schedule=self._context.schedule,
            plan=data.layout.plan,
            edited_frozen=start.state.frozen.keys() & start.state.weights.keys(),
            totals_size=0 if start.state.totals is None else len(start.state.totals),
            has_checked_labels=self._supplies.has_trained,
            stragglers=self._options.stragglers,
            most_steps=self._options.steps_per_round or math.inf,
            most_seconds=self._round_seconds,
            snapshot_seconds=interval if self._links_state else math.inf,
        )


def _is_for_ranks(array: AnyArray, *, is_frozen: bool) -> bool:
    """Whether a rank can come by the array itself. A model needs the very values that it froze."""
    if isinstance(array, StoredArray):
        return True
    return isinstance(array, Reference) and array.is_portable and not is_frozen


def _snapshot_sizes(context: FitContext) -> tuple[int, int]:
    """The bytes that a snapshot is likely to have, and the most that it may have."""
    spec, size = context.spec, context.spec.state_size()
    copies = 2 if context.schedule.keeps_best else 1
    known = copies * size.weights + size.optimizer
    # A forward pass may change frozen weights and constants.
    constants = sum(one.blueprint.constant_bytes for one in torch_modules(spec.root))
    most = known + _TOTALS_BYTES + copies * (size.frozen + constants)
    by_torch = size.weights if spec.has_torch_optimizer else 0
    return known + _USUAL_TORCH_SLOTS * by_torch, most + _MOST_TORCH_SLOTS * by_torch
