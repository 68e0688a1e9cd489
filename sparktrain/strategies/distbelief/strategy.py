"""`DistBelief`: training in ordinary jobs, through broadcasts and an accumulator."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Generator
from dataclasses import dataclass, replace

from sparktrain._util.checks import instance, optional_whole, whole
from sparktrain.collective.options import check_compression
from sparktrain.data.collate import Collator
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.errors import ConfigurationError
from sparktrain.fit.schedule import FitSchedule, Scores
from sparktrain.fit.spec import TrainingSpec
from sparktrain.objective.objective import LOSS
from sparktrain.objective.totals import Totals
from sparktrain.optim.checking import check_optimizer
from sparktrain.optim.optimizer import Optimizer, scheduled_rate
from sparktrain.runtime.memory import MemoryPlan, memory_demand, require_on_driver
from sparktrain.runtime.slots import first_slots
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.staging.store import ShardedRows
from sparktrain.state.progress import Work
from sparktrain.state.training import Snapshot, TrainingState
from sparktrain.strategies.base import FitContext, OnUpdate, Staffing, Strategy, workers_for
from sparktrain.strategies.distbelief.block_store import BlockStore
from sparktrain.strategies.distbelief.compression import WIRE_BITS
from sparktrain.strategies.distbelief.local_round import LocalRoundSpec
from sparktrain.strategies.distbelief.parameter_server import ParameterServer
from sparktrain.strategies.distbelief.scheduler import SparkRoundScheduler
from sparktrain.strategies.distbelief.task import RoundTask
from sparktrain.strategies.distbelief.updates import RoundSum
from sparktrain.strategies.sharding import choose_sharded
from sparktrain.strategies.stragglers import Deadline, DropStragglers
from sparktrain.worker.timing import TimedSnapshot

logger = logging.getLogger(__name__)

_WARM_ROUND_STEPS = 64
_ALONE = (
    "The objective needs the whole of each batch, and DistBelief's workers can't see each other's "
    "rows. So one worker takes all the steps, which is exact but slow. To use all workers, train "
    "with RingAllReduce, or with a single loss that returns (total, count)."
)


@dataclass(frozen=True, kw_only=True)
class DistBelief(Strategy):
    """Each round, the driver broadcasts the weights and sums what the workers learned.

    Its workers need not run together, or reach each other (Dean et al. 2012).

    Args:
        workers: By default the task slots, or fewer for little data. It may exceed the slots.
        local_steps: The steps that each worker takes by itself in a round. With 1, gradients are
            summed and the fit equals the ring's.
        outer_optimizer: Applies the workers' mean change, as if it were minus a gradient. By
            default the change is added as it is.
        staleness: How many further rounds may be in flight, on older weights.
        warm_start_steps: The first steps, which one worker takes alone on whole batches.
        replicas: Copies of the network in a worker, each on its own thread.
        compression: "bfloat16" halves the traffic.
        stragglers: A `DropStragglers`.
    """

    workers: int | None = None
    local_steps: int = 64
    outer_optimizer: Optimizer | None = None
    staleness: int = 0
    warm_start_steps: int = 0
    replicas: int = 1
    compression: str | None = None
    stragglers: DropStragglers | None = None

    def __post_init__(self) -> None:
        optional_whole("workers", self.workers)
        whole("local_steps", self.local_steps)
        whole("staleness", self.staleness, 0)
        whole("warm_start_steps", self.warm_start_steps, 0)
        whole("replicas", self.replicas)
        check_compression(self.compression)
        if self.stragglers is not None:
            instance("stragglers", self.stragglers, DropStragglers, "st.DropStragglers()")
        if self.outer_optimizer is not None:
            instance("outer_optimizer", self.outer_optimizer, Optimizer, "optim.SGD(0.7, 0.9)")
            if self.outer_optimizer.is_foreign:
                raise ConfigurationError(
                    "outer_optimizer must be one of sparktrain.optim, such as optim.SGD(0.7, 0.9)."
                )
            check_optimizer(self.outer_optimizer)
            if self.local_steps == 1:
                raise ConfigurationError(
                    "With local_steps=1 the trainer's own optimizer steps on the driver. Leave out "
                    "outer_optimizer, or raise local_steps."
                )

    def driver(self, context: FitContext) -> DistBeliefDriver:
        if self.outer_optimizer and self.outer_optimizer.schedule:
            schedule = self.outer_optimizer.schedule
            for key in sorted(set(schedule.monitors()) - context.scores):
                raise ConfigurationError(
                    f"outer_optimizer's {schedule!r} watches {key!r}, but this fit measures only "
                    f"{sorted(context.scores)}. Pass validation=, add the metric, or set monitor=."
                )
        _refuse_what_needs_the_ring(context.spec)
        return DistBeliefDriver(self, context)


def _refuse_what_needs_the_ring(spec: TrainingSpec) -> None:
    choose_sharded(spec, "DistBelief gives each worker all weights", is_large=False)
    if any(spec.optimizers[name].row_slots for name in spec.tables):
        raise ConfigurationError(
            "Adagrad(rowwise=True) doesn't work with DistBelief. Use RingAllReduce, or leave out "
            "rowwise=."
        )


class DistBeliefDriver:
    """A `StrategyDriver`. It cuts the staged rows into blocks, and runs `Downpour` on them."""

    def __init__(self, options: DistBelief, context: FitContext) -> None:
        if not isinstance(context.runtime, SparkRuntime):
            raise ConfigurationError(
                "DistBelief needs Spark's broadcasts and accumulators, and these rows are not in "
                "Spark. Use RingAllReduce, or pass spark.createDataFrame(rows)."
            )
        self._options, self._context, self._runtime = options, context, context.runtime
        self._most_workers = 1

    def most_workers(self) -> int:
        runtime, wanted = self._runtime, self._options.workers
        if not runtime.platform.has_broadcasts:
            raise ConfigurationError(
                "DistBelief needs broadcasts and accumulators, which Spark Connect lacks. Use "
                "RingAllReduce, or a classic session."
            )
        self._check_size(wanted or 1)
        demand = memory_demand(self._context.spec, self._options.replicas)
        require_on_driver(demand)
        MemoryPlan(runtime, demand).require(1)
        self._most_workers = wanted or runtime.offered_slots()
        if not (wanted or runtime.platform.allocates_dynamically):
            self._most_workers = first_slots(runtime, self._most_workers) or 1
        return self._most_workers

    def prepare(self, snapshot: Snapshot) -> Snapshot:
        """The driver is the parameter server, so it holds the whole state, however large."""
        return replace(snapshot, state=snapshot.state.loaded())

    def next_workers(self, plan: BatchPlan) -> Staffing:
        """The workers never change, since their tasks take turns on whatever slots there are."""
        workers = self._options.workers or workers_for(
            self._runtime.platform, plan, self._most_workers
        )
        return Staffing(workers, workers)

    def train(
        self, data: ShardedRows, collator: Collator, start: Snapshot, on_update: OnUpdate
    ) -> None:
        context, settings = self._context, self._runtime.settings
        if context.schedule.finished(start.progress):
            return
        self._check_size(data.layout.workers)
        with contextlib.ExitStack() as stack:
            store = BlockStore(self._runtime, context.spec, data, collator, stack)
            task = RoundTask(
                spec=context.spec,
                replicas=self._options.replicas,
                layout=data.layout,
                collator=collator,
                labels_checked=store.labels_checked,
                memory=settings.memory,
                timeout=settings.links.timeout,
                uses_kernels=self._runtime.uses_kernels,
                most_update_bytes=self._runtime.result_limit()[0] / data.layout.workers,
            )
            scheduler = SparkRoundScheduler(self._runtime, store, task)
            stack.callback(scheduler.release_caches)
            stack.callback(scheduler.close)
            loop = Downpour(self._options, context.schedule, task, start, scheduler)
            for snapshot in loop.snapshots():
                on_update(snapshot)

    def close(self) -> None:
        """`train` leaves nothing behind."""

    def _check_size(self, workers: int) -> None:
        """Refuse dense updates that are too large. A task checks its own sparse ones."""
        options, spec = self._options, self._context.spec
        size, limit = spec.state_size(), self._runtime.result_limit()[0]
        steps_locally = options.local_steps > 1 or options.warm_start_steps
        nbytes = size.dense + size.dense_optimizer if steps_locally else size.dense
        compressed = nbytes * WIRE_BITS // (8 * spec.dtype.itemsize)
        nbytes = compressed if options.compression else nbytes

        ways_out = {
            f"workers={limit // max(nbytes, 1)}": nbytes <= limit,
            'compression="bfloat16"': compressed * workers <= limit,
            "RingAllReduce, whose updates don't pass through Spark": True,
        }
        self._runtime.check_result_size(
            nbytes * workers,
            f"With {workers} workers, each DistBelief round would return",
            "use " + " or ".join(way for way, fits in ways_out.items() if fits),
        )


@dataclass(eq=False)
class _Round:
    """A round that has been launched, and is not yet counted in the fit's progress."""

    spec: LocalRoundSpec
    start: TrainingState
    total: RoundSum
    staleness: int = 0  # the rounds applied since its weights were broadcast
    applied: bool = False


class Downpour:
    """Downpour SGD (Dean et al. 2012), with bounded staleness. It is the schedule's `Evaluator`.

    Rounds are applied as they end, and counted in the order in which they were launched. If a
    round fails, the fit starts again from the last snapshot, which every counted round yields.
    """

    def __init__(
        self,
        options: DistBelief,
        schedule: FitSchedule,
        task: RoundTask,
        start: Snapshot,
        scheduler: SparkRoundScheduler,
    ) -> None:
        self._options, self._schedule, self._scheduler = options, schedule, scheduler
        self._spec, self._plan = task.spec, task.layout.plan
        self._has_validation_rows = task.layout.has_validation_rows
        self._progress = start.progress.copy()
        self._progress.total_steps = schedule.total_steps(self._progress, self._plan.steps)
        self._progress.devices = None
        self._server = ParameterServer(task.spec, self._plan, start.state, options.outer_optimizer)
        self._objective, stored = task.spec.objective, start.state.totals
        self._totals = self._objective.zeros() if stored is None else Totals.from_array(stored)
        self._needs_whole_batches = False
        self._warnings: list[str] = []
        self._deadline = Deadline(options.stragglers, self._progress.deadline)  # for one step
        self._rounds: list[_Round] = []
        self._clock = time.perf_counter() - self._progress.seconds

    def snapshots(self) -> Generator[TimedSnapshot, None, None]:
        while not self._schedule.finished(self._progress):
            if self._rounds and self._rounds[0].applied:
                self._count(self._rounds.pop(0))
                state = replace(self._server.state, totals=self._totals.to_array())
                snapshot = Snapshot(self._progress.copy(), state)
                warned, self._warnings = self._warnings, []
                yield TimedSnapshot(snapshot, self._scheduler.take_times(), warned)
            elif self._has_room() and (spec := self._next_spec()):
                self._rounds.append(self._launch(spec))
                if upcoming := self._next_spec():
                    self._scheduler.prepare(upcoming)
            elif not any(map(self._try_to_apply, self._rounds)):
                self._scheduler.wait()

    def training_scores(self) -> Scores:
        totals, self._totals = self._totals, self._objective.zeros()
        return self._objective.results(totals)

    def validation_scores(self) -> Scores:
        if not self._has_validation_rows:
            return {}
        total = self._scheduler.launch(None, self._server.mirror(None), self._progress.signature)
        while not self._scheduler.has_ended(total, self._deadline):
            self._scheduler.wait()
        self._warnings += total.warnings
        return self._objective.results(total.totals)

    def keep_best(self) -> None:
        self._server.keep_best()

    def _has_room(self) -> bool:
        alone = any(one.spec.alone for one in self._rounds)
        return len(self._rounds) <= (0 if alone else self._options.staleness)

    def _next_spec(self) -> LocalRoundSpec | None:
        """The round after those in flight. None if they may well end the fit."""
        options, now = self._options, self._progress.position
        ahead = sum(one.spec.steps for one in self._rounds)
        step = now.step + ahead
        epochs_ahead, epoch_step = divmod(now.epoch_step + ahead, self._plan.steps)
        warms_up = step < options.warm_start_steps
        alone = warms_up or self._needs_whole_batches

        most = options.local_steps
        last = self._schedule.until.last_step(now, self._plan.steps)
        if warms_up:
            most = max(most, _WARM_ROUND_STEPS)
            last = min(last, options.warm_start_steps)
        if last <= step and self._rounds:
            return None
        steps = int(min(most, self._plan.steps - epoch_step, max(last - step, 1)))

        epoch = now.epoch + epochs_ahead
        positions = [
            now._replace(step=step + at, epoch=epoch, epoch_step=epoch_step + at)
            for at in range(steps)
        ]
        outer = options.outer_optimizer
        return LocalRoundSpec(
            step=step,
            epoch=epoch,
            epoch_step=epoch_step,
            rates=tuple(map(self._spec.rates, positions)),
            outer_rate=scheduled_rate(outer, positions[0]) if outer else 1.0,
            sends_gradient=options.local_steps == 1 and not warms_up,
            alone=alone,
            warms_up=warms_up,
            compressed=options.compression is not None,
            patience=math.inf if alone else self._deadline.seconds * steps,
        )

    def _launch(self, spec: LocalRoundSpec) -> _Round:
        logger.debug("Launching a round of %d steps from step %d.", spec.steps, spec.step)
        total = self._scheduler.launch(spec, self._server.mirror(spec), self._progress.signature)
        return _Round(spec, self._server.state, total)

    def _try_to_apply(self, ended: _Round) -> bool:
        """Apply or relaunch a round if it has ended, and return whether anything changed."""
        if ended.applied or not self._scheduler.has_ended(ended.total, self._deadline):
            return False
        pending = [one for one in self._rounds if not one.applied]
        older = pending[: pending.index(ended)]
        if any(one.staleness + at >= self._options.staleness for at, one in enumerate(older)):
            return False  # going first would make an older round too stale

        spec, total = ended.spec, ended.total
        if total.needs_whole_batches:
            self._go_on_alone(ended)
            return True
        step_seconds = [seconds / spec.steps for seconds in total.all_seconds()]
        if not (spec.alone or self._deadline.accepts(total.late, total.workers, step_seconds)):
            self._rounds[self._rounds.index(ended)] = self._launch(replace(spec, patience=math.inf))
            return True
        self._server.apply(spec, ended.start, total, ended.staleness)
        # It may wait a while to be counted, which needs only the totals.
        self._progress.signature = self._progress.signature or total.signature
        self._progress.devices = self._progress.devices or total.devices
        total.terms = {}
        self._warnings += total.warnings
        ended.applied = True
        pending.remove(ended)
        for other in pending:
            other.staleness += 1
        return True

    def _go_on_alone(self, split: _Round) -> None:
        """Take a round again on one worker, as all later ones: only so is the objective kept."""
        if not self._needs_whole_batches:
            self._warnings.append(_ALONE)
        self._needs_whole_batches = True
        self._warnings += split.total.warnings
        spec = replace(split.spec, alone=True, patience=math.inf)
        self._rounds[self._rounds.index(split)] = self._launch(spec)

    def _count(self, applied: _Round) -> None:
        options, total = self._options, applied.total
        self._totals += total.totals
        work = Work(
            steps=applied.spec.steps,
            rows=total.rows,
            loss=total.totals.item(LOSS),
            weight=total.weight,
            ended_at=time.perf_counter() - self._clock,
            dropped_rows=applied.spec.rows(self._plan) - total.rows if options.stragglers else None,
            staleness=applied.staleness if options.staleness else None,
        )
        self._schedule.advance(self._progress, work, self._plan.steps, self)
