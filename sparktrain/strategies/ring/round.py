"""What one rank of the ring does in one round: loading, steps, validation and snapshots."""

from __future__ import annotations

import contextlib
import enum
import functools
import logging
import math
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain._util.blas import blas_threads
from sparktrain._util.logging import swallowed
from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.collective.transport.alarms import PeerRaisedError
from sparktrain.data.collate import Collator
from sparktrain.data.shards.layout import TRAINING, VALIDATION
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.data.shards.shard import BatchReader, Shard
from sparktrain.errors import DivergenceError
from sparktrain.fit.copies import own_copy
from sparktrain.fit.schedule import FitSchedule, Scores
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels import library
from sparktrain.objective.totals import Totals
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.snapshots import snapshot_message
from sparktrain.runtime.staging.store import ShardLoader
from sparktrain.runtime.task import Task
from sparktrain.state.progress import FitProgress, Work
from sparktrain.state.training import TOTALS, Section, StateSlice, copy_to
from sparktrain.strategies.base import ProgressUpdate
from sparktrain.strategies.build import build_cache
from sparktrain.strategies.stragglers import Deadline, DropStragglers
from sparktrain.worker.cache import Cache
from sparktrain.worker.feeder import Feeder, StepRows
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.step import LocalGradient, LossScale, StepOptions, StepSums
from sparktrain.worker.timing import PhaseTimes, Stopwatch

logger = logging.getLogger(__name__)

_SNAPSHOT_SHARE = 0.04  # of the fit's time, at most
_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class RingRoundSpec:
    """What all ranks are told of a round. It ends with the fit, or at the first limit."""

    schedule: FitSchedule
    plan: BatchPlan
    edited_frozen: Collection[str] = ()  # as `ParameterEdits.lasting` has them
    totals_size: int = 0  # of the array of totals in the round's first snapshot
    stragglers: DropStragglers | None = None
    most_steps: float = math.inf
    most_seconds: float = math.inf
    snapshot_seconds: float = math.inf  # infinite where only a round's end can deliver one


class Due(enum.IntEnum):
    """What rank 0 has decided is to follow a step."""

    NOTHING = 0
    SNAPSHOT = 1
    END = 2


class RingRound:
    """Takes steps on one rank, in lockstep with the others. It is the schedule's `Evaluator`.

    Every decision is made from numbers that all ranks share, so they all make the same calls.
    """

    def __init__(
        self,
        cache: Cache,
        feeder: Feeder,
        spec: RingRoundSpec,
        progress: FitProgress,
        shards: Sequence[Shard],
        driver: DriverLink,
        stopwatch: Stopwatch,
    ) -> None:
        """`shards` has this rank's training rows, and then its validation rows if there are any."""
        self._cache, self._spec, self._progress = cache, spec, progress
        self._feeder = feeder
        self._shards, self._driver, self._stopwatch = shards, driver, stopwatch
        self._group, self._objective = cache.group, cache.spec.objective
        self._leads = self._group.rank == 0
        share = spec.plan.shares(self._group.size)[self._group.rank]
        self._reader = BatchReader(share, shards[TRAINING])
        self._deadline = Deadline(spec.stragglers, progress.deadline)
        self._loss_scale = LossScale(cache.spec, progress.loss_scale)
        progress.total_steps = spec.schedule.total_steps(progress, spec.plan.steps)
        progress.devices = cache.devices

        stopwatch.interlude("loading")
        self._group.barrier()
        stopwatch.interlude("waiting")
        cache.untrained.load_frozen(driver.fill)
        cache.edits.lasting.update(spec.edited_frozen)
        cache.load(driver.fill)
        if progress.signature:
            cache.replicas.adopt(progress.signature)
        self._best: list[StateSlice] = []
        if progress.best_entry is not None:
            self._best = cache.load_best(driver.fill)
        self._totals = self._first_totals()  # of this rank's rows, since the history's last entry
        self._following: StepRows | None = None
        self._has_checked_labels = False

    def run(self) -> None:
        spec, progress = self._spec, self._progress
        last_step = progress.step + spec.most_steps
        last_second = progress.seconds + spec.most_seconds
        self._stopwatch.interlude("loading")
        self._clock = time.perf_counter() - progress.seconds
        self._snapshot_at = time.perf_counter() + spec.snapshot_seconds
        with np.errstate(all="ignore"):  # a step checks for non-finite values itself
            while not spec.schedule.finished(progress):
                try:
                    due = self._step()
                except DivergenceError:
                    # A peer that leaves the last barrier first raises the same error.
                    with swallowed(logger, "delivering the last good weights", PeerRaisedError):
                        self._deliver()
                    raise
                checkpoint_due = spec.schedule.checkpoint_due(progress)
                spent = progress.step >= last_step or progress.seconds >= last_second
                if spent or due is Due.END:
                    break
                if checkpoint_due and spec.snapshot_seconds == math.inf:
                    break
                if (due or checkpoint_due) and not spec.schedule.finished(progress):
                    self._deliver()
        self._deliver()

    def training_scores(self) -> Scores:
        totals, self._totals = self._sum_totals(self._totals), self._objective.zeros()
        return self._objective.results(totals)

    def validation_scores(self) -> Scores:
        if len(self._shards) == 1:
            return {}
        batches = functools.partial(self._feeder.validation_batches, self._shards[VALIDATION])
        totals = self._cache.validate(batches, self._driver.tick)
        self._stopwatch.interlude("validation")
        totals = self._sum_totals(totals)
        self._stopwatch.interlude("waiting")
        return self._objective.results(totals)

    def keep_best(self) -> None:
        self._best = copy_to(Section.BEST, self._cache.weight_slices())

    def _first_totals(self) -> Totals:
        if not (self._leads and self._spec.totals_size):
            return self._objective.zeros()
        stored = np.zeros(self._spec.totals_size)
        self._driver.fill([StateSlice.whole(TOTALS, stored)])
        return Totals.from_array(stored)

    def _sum_totals(self, own: Totals) -> Totals:
        """Sum the totals of all ranks, each of which must call this."""
        arrays = all_gather_trees(self._group, own.to_array())
        return sum(map(Totals.from_array, arrays), self._objective.zeros())

    def _check_labels(self) -> None:
        """Check all labels against the first batch's outputs, before any is trained on."""
        self._has_checked_labels = True
        self._progress.signature = self._cache.replicas.signature
        if not self._feeder.collator.function:
            self._cache.replicas.check_labels(self._feeder.labels(self._shards, self._driver.tick))
            self._stopwatch.lap("loading")

    def _step(self) -> Due:
        cache, plan, progress = self._cache, self._spec.plan, self._progress
        planned = plan.rows_before(progress.epoch_step + 1) - plan.rows_before(progress.epoch_step)
        local, sums = self._gradient(planned)
        seconds, due = sums.extras[:2]
        cache.apply(local, sums, cache.spec.rates(progress.position), self._stopwatch)
        self._stopwatch.lap("communication")
        self._stopwatch.end_step(local.rows)

        for replica in local.replicas:
            self._totals += replica.totals
        dropped = planned - sums.rows if self._spec.stragglers else None
        work = Work(1, sums.rows, sums.loss, sums.weight, seconds, dropped)
        self._loss_scale.after_step(progress.step + 1)
        progress.loss_scale = self._loss_scale.value
        self._spec.schedule.advance(progress, work, plan.steps, self)
        self._driver.tick()
        if self._leads:
            self._driver.show(progress)
        return Due(round(due))

    def _gradient(self, batch_rows: int) -> tuple[LocalGradient, StepSums]:
        """Compute and sum the gradient, again if it overflows or too many replicas are late."""
        cache, progress = self._cache, self._progress
        rank, size = self._group.rank, self._group.size
        began = self._stopwatch.begin_step(progress.step)
        rows = self._following or self._rows(0)
        self._following = self._rows(1) if self._feeder.works_ahead else None
        if self._feeder.collator.function:
            self._stopwatch.lap("loading")
        batches = self._feeder.batches(rows, self._following)
        self._stopwatch.lap("collate" if self._feeder.collator.function else "loading")

        patience = self._deadline.seconds
        options = StepOptions(
            progress.step, rank, 1 / batch_rows, patience, rows.first_place, batch_rows
        )
        while True:
            local = cache.compute(batches, self._loss_scale.apply(options))
            self._stopwatch.lap("compute")
            if not self._has_checked_labels:
                self._check_labels()
            sums = cache.reduce(local, self._clocks(local, began))
            ready, replicas = sums.extras[2 : 2 + size], sums.extras[2 + size :]
            # Time on a socket may be the link's or the peer's, so compare when ranks were ready.
            self._stopwatch.lap("communication", waited=max(ready) - ready[rank])
            if self._loss_scale.accepts(sums):
                if self._deadline.accepts(sums.late_replicas, size * len(local.replicas), replicas):
                    return local, sums
                options = options._replace(patience=math.inf)
            cache.discard()
            began = time.perf_counter()

    def _rows(self, ahead: int) -> StepRows:
        progress = self._progress
        epochs, step = divmod(progress.epoch_step + ahead, self._spec.plan.steps)
        rows = self._reader.rows(progress.epoch + epochs, step)
        return StepRows(rows, progress.step + ahead, self._reader.share.places(step).start)

    def _clocks(self, local: LocalGradient, began: float) -> list[float]:
        """The numbers that ride on a step's sum. Each is zero on all ranks but one.

        They are the seconds of training and what is `Due`, both by rank 0's clock; the seconds into
        the step at which each rank was ready; and, if stragglers may be dropped, each replica's.
        """
        rank, size, now = self._group.rank, self._group.size, time.perf_counter()
        clocks = [0.0] * (2 + size)
        clocks[2 + rank] = now - began
        if self._leads:
            due = Due.SNAPSHOT if now >= self._snapshot_at else Due.NOTHING
            clocks[:2] = now - self._clock, Due.END if self._driver.is_recalled() else due
        if self._spec.stragglers:
            seconds = np.zeros((size, len(local.replicas)))
            seconds[rank] = [replica.seconds for replica in local.replicas]
            clocks += seconds.reshape(-1).tolist()
        return clocks

    def _deliver(self) -> None:
        began = time.perf_counter()
        slices = [*self._cache.slices(), *self._best]
        totals = self._sum_totals(self._totals)
        if self._leads:
            slices.append(StateSlice.whole(TOTALS, totals.to_array()))
        self._driver.deliver(self._progress, slices, self._stopwatch.take())
        self._group.barrier()  # so that the slowest rank's cost is counted
        self._stopwatch.interlude("snapshots")
        now = time.perf_counter()
        self._snapshot_at = now + max(self._spec.snapshot_seconds, (now - began) / _SNAPSHOT_SHARE)


@dataclass(frozen=True, kw_only=True)
class RingTask:
    """The work of a round's `RankJob`: load the shard, build the `Cache`, and take steps."""

    spec: TrainingSpec
    comm: CommConfig
    collator: Collator
    round_spec: RingRoundSpec
    load: ShardLoader
    progress: FitProgress
    state: Any  # with no link: a broadcast of the first `TrainingState`
    frozen: Any  # a broadcast of a state that has only the frozen weights, if they travel apart
    uses_kernels: bool

    def __call__(self, task: Task, group: Group) -> Any:
        """Run the round. With no link, return this rank's part of the last snapshot."""
        library.require(self.uses_kernels)
        resources, stopwatch = task.resources, Stopwatch(group.rank)
        shards = self.load(task.batches, group.rank, task.tick)
        parts = self.spec, self.collator, self.round_spec, self.progress
        spec, collator, round_spec, progress = own_copy(parts) if task.in_driver else parts
        replicas, labels = self.comm.replicas, collator.columns.label_columns
        driver = DriverLink(task, self.state, self.frozen, len(progress.history))
        with contextlib.ExitStack() as stack:
            stack.enter_context(blas_threads(resources.threads_per_replica(replicas)))
            row_format = shards[TRAINING].format
            # A spare core would make the feeder fork, and a breakpoint can't stop in a fork.
            cpus = 1 if task.in_driver else resources.cpus
            feeder = Feeder(spec, collator, row_format, replicas=replicas, cpus=cpus)
            stack.callback(feeder.close)
            cache = build_cache(spec, self.comm, group, resources, labels)
            stack.callback(cache.close)
            RingRound(cache, feeder, round_spec, progress, shards, driver, stopwatch).run()
        return task.result


class DriverLink:
    """A rank reaches the driver over its task's link, or by the job's broadcasts and result."""

    def __init__(self, task: Task, state: Any, frozen: Any, entries: int) -> None:
        self.tick = task.tick
        self._task, self._link, self._state, self._frozen = task, task.link, state, frozen
        self._entries_shown = entries
        self._entries_delivered = entries
        self._shown_at = 0.0

    def fill(self, slices: Iterable[StateSlice]) -> None:
        """Write the round's first snapshot into `slices`."""
        if self._frozen:
            slices = list(slices)
            self._frozen.value.fill(slices)
            slices = [one for one in slices if one.key.section is not Section.FROZEN]
        if self._link:
            self._link.fetch(slices, self.tick)
        else:
            self._state.value.fill(slices)

    def is_recalled(self) -> bool:
        """Whether the driver wants the round to end, so that the workers can change."""
        return self._link is not None and self._link.is_recalled

    def show(self, progress: FitProgress) -> None:
        now = time.monotonic()
        entries = progress.history[self._entries_shown :]
        if self._link and (entries or now - self._shown_at > _PROGRESS_SECONDS):
            first, warned = self._entries_shown, self._task.take_warnings()
            update = ProgressUpdate(
                progress.step, progress.loss, first, entries, warned, progress.devices
            )
            self._link.tell("progress", update=update)
            self._entries_shown = len(progress.history)
            self._shown_at = now

    def deliver(self, progress: FitProgress, slices: list[StateSlice], times: PhaseTimes) -> None:
        """Hand over this rank's part of a snapshot."""
        leads = self._task.index == 0
        message = snapshot_message(
            progress if leads else None, self._entries_delivered, times, self._task.take_warnings()
        )
        if self._link:
            self._link.deliver(message, slices, self.tick)
            self._entries_delivered = len(progress.history)
        else:
            self._task.result = b"".join(messages.encode(message, slices))
