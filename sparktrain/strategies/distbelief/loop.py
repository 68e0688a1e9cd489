"""DistBelief's loop on the driver: keep rounds in flight, apply them, and follow the schedule."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from sparktrain.fit.schedule import FitSchedule, Scores
from sparktrain.objective.objective import LOSS, OutputSignature
from sparktrain.objective.totals import Totals
from sparktrain.optim.optimizer import Optimizer, scheduled_rate
from sparktrain.state.progress import Work
from sparktrain.state.training import Snapshot, TrainingState
from sparktrain.strategies.distbelief.local_round import LocalRoundSpec
from sparktrain.strategies.distbelief.mirroring import MirroredState
from sparktrain.strategies.distbelief.parameter_server import ParameterServer
from sparktrain.strategies.distbelief.task import RoundTask
from sparktrain.strategies.distbelief.updates import RoundSum
from sparktrain.strategies.stragglers import Deadline, DropStragglers
from sparktrain.worker.timing import PhaseTimes, TimedSnapshot

logger = logging.getLogger(__name__)

_WARM_ROUND_STEPS = 64
_ALONE = (
    "The objective needs the whole of each batch, and DistBelief's workers can't see each other's "
    "rows. So one worker takes all the steps, which is exact but slow. To use all workers, train "
    "with RingAllReduce, or with a single loss that returns (total, count)."
)


class DownpourOptions(NamedTuple):
    """The options of `DistBelief` that shape its rounds."""

    local_steps: int
    outer_optimizer: Optimizer | None
    staleness: int
    warm_start_steps: int
    compression: str | None
    stragglers: DropStragglers | None


class RoundScheduler(Protocol):
    """Runs a `RoundTask` on all workers. A round with no spec scores the validation rows."""

    def launch(
        self,
        spec: LocalRoundSpec | None,
        mirrored: MirroredState,
        signature: OutputSignature | None,
    ) -> RoundSum:
        """Start a round. Its sum fills as the workers' updates arrive."""

    def prepare(self, spec: LocalRoundSpec) -> None:
        """A hint that this round is the next, given while the driver would be idle."""

    def has_ended(self, total: RoundSum, deadline: Deadline) -> bool:
        """Whether the sum is final. Raises the round's failure."""

    def wait(self) -> None:
        """Until something may have changed."""

    def take_times(self) -> list[PhaseTimes]:
        """Of the rounds that have ended since the last call."""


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
        options: DownpourOptions,
        schedule: FitSchedule,
        task: RoundTask,
        start: Snapshot,
        scheduler: RoundScheduler,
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
        total = self._scheduler.launch(None, self._server.mirrored(None), self._progress.signature)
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
        total = self._scheduler.launch(spec, self._server.mirrored(spec), self._progress.signature)
        return _Round(spec, self._server.state, total)

    def _try_to_apply(self, ended: _Round) -> bool:
        """True if anything changed."""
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
