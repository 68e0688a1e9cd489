"""What one rank of the ring does in one round: loading, steps, validation and snapshots."""

from __future__ import annotations

import enum
import functools
import logging
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain._util.logging import swallowed
from sparktrain.collective.group import all_gather_trees
from sparktrain.collective.transport.alarms import PeerRaisedError
from sparktrain.data.shards.layout import TRAINING, VALIDATION
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.data.shards.shard import BatchReader, Shard
from sparktrain.errors import DivergenceError
from sparktrain.fit.schedule import FitSchedule, Scores
from sparktrain.objective.totals import Totals
from sparktrain.state.progress import FitProgress, Work
from sparktrain.state.training import TOTALS, StateSlice
from sparktrain.strategies.ring.snapshots import SNAPSHOT_SHARE, DriverLink, SentSnapshots
from sparktrain.strategies.stragglers import Deadline, DropStragglers
from sparktrain.worker.cache import Cache
from sparktrain.worker.feeder import Feeder, StepBatches, StepRows
from sparktrain.worker.step import LocalGradient, LossScale, StepOptions, StepSums
from sparktrain.worker.timing import Stopwatch

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RingRoundSpec:
    """What all ranks are told of a round. It ends with the fit, or at the first limit."""

    schedule: FitSchedule
    plan: BatchPlan
    edited_frozen: Collection[str] = ()  # as `ParameterEdits.lasting` has them
    totals_size: int = 0  # of the array of totals in the round's first snapshot
    has_checked_labels: bool = False  # in an earlier round on the same shards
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
        snapshots: SentSnapshots,
        stopwatch: Stopwatch,
    ) -> None:
        """`shards` has this rank's training rows, and then its validation rows if there are any."""
        self._cache, self._spec, self._progress = cache, spec, progress
        self._feeder, self._snapshots = feeder, snapshots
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
        snapshots.begin(progress)
        self._totals = self._first_totals()  # of this rank's rows, since the history's last entry
        self._following: StepRows | None = None  # which the feeder is working on
        self._collated: tuple[StepRows, StepBatches] | None = None  # of the next step
        self._has_checked_labels = False

    def run(self) -> None:
        spec, progress = self._spec, self._progress
        last_step = progress.step + spec.most_steps
        last_second = progress.seconds + spec.most_seconds
        self._stopwatch.interlude("loading")
        self._clock = time.perf_counter() - progress.seconds
        self._snapshot_at = time.perf_counter() + spec.snapshot_seconds
        try:
            with np.errstate(all="ignore"):  # a step checks for non-finite values itself
                self._take_steps(last_step, last_second)
            self._take_snapshot()
            self._snapshots.finish()
        except BaseException:
            with swallowed(logger, "finishing a checkpoint that was under way", Exception):
                self._snapshots.finish()
            raise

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
        self._snapshots.keep_best()

    def _take_steps(self, last_step: float, last_second: float) -> None:
        spec, progress = self._spec, self._progress
        while not spec.schedule.finished(progress):
            try:
                due = self._step()
            except DivergenceError:
                # A peer that leaves the last barrier first raises the same error.
                with swallowed(logger, "delivering the last good weights", PeerRaisedError):
                    self._take_snapshot()
                    self._snapshots.finish()
                    self._group.barrier()  # the driver stops listening soon after the first error
                raise
            checkpoint_due = spec.schedule.checkpoint_due(progress)
            is_spent = progress.step >= last_step or progress.seconds >= last_second
            if is_spent or due is Due.END or spec.schedule.finished(progress):
                return
            if checkpoint_due and spec.snapshot_seconds == math.inf:
                return
            if due or checkpoint_due:
                self._take_snapshot()
            self._snapshots.after_step()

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
            shards = () if self._spec.has_checked_labels else self._shards
            self._cache.replicas.check_labels(self._feeder.labels(shards, self._driver.tick))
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
        rows, batches = self._collated or self._collate(0)
        self._collated = self._collate(1) if cache.looks_ahead else None
        cache.fetch(batches, self._collated and self._collated[1])
        if cache.fetches:
            self._stopwatch.lap("communication")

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

    def _collate(self, ahead: int) -> tuple[StepRows, StepBatches]:
        """Each call is for the step after that of the call before."""
        rows = self._following or self._rows(ahead)
        self._following = self._rows(ahead + 1) if self._feeder.works_ahead else None
        if self._feeder.collator.function:
            self._stopwatch.lap("loading")
        batches = self._feeder.batches(rows, self._following)
        self._stopwatch.lap("collate" if self._feeder.collator.function else "loading")
        return rows, batches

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
            is_time = now >= self._snapshot_at and self._snapshots.has_rested(now)
            due = Due.SNAPSHOT if is_time else Due.NOTHING
            clocks[:2] = now - self._clock, Due.END if self._driver.is_recalled() else due
        if self._spec.stragglers:
            seconds = np.zeros((size, len(local.replicas)))
            seconds[rank] = [replica.seconds for replica in local.replicas]
            clocks += seconds.reshape(-1).tolist()
        return clocks

    def _take_snapshot(self) -> None:
        began, schedule = time.perf_counter(), self._spec.schedule
        totals = self._sum_totals(self._totals)
        slices = [StateSlice.whole(TOTALS, totals.to_array())] if self._leads else []
        resumable = schedule.checkpoint is not None or not schedule.finished(self._progress)
        self._snapshots.take(self._progress, slices, resumable=resumable)
        self._group.barrier()  # so that the slowest rank's cost is counted
        self._stopwatch.interlude("snapshots")
        now = time.perf_counter()
        self._snapshot_at = now + max(self._spec.snapshot_seconds, (now - began) / SNAPSHOT_SHARE)
