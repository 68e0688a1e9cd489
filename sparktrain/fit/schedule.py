"""The schedule of a fit: when it validates and stops, its history, and its best weights.

The ring's workers follow it after every step, and DistBelief's driver after every round.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

from sparktrain.state.progress import UNRECORDED, FitProgress, Period, Work
from sparktrain.state.training import Snapshot
from sparktrain.triggers import EveryEpoch, Trigger, best_judge

Scores: TypeAlias = dict[str, float]


class Evaluator(Protocol):
    """What the schedule asks of a strategy, which holds the weights and the rows."""

    def training_scores(self) -> Scores:
        """The metrics of the rows trained on since the last call."""

    def validation_scores(self) -> Scores:
        """The loss and metrics of the current weights. Empty without validation rows."""

    def keep_best(self) -> None:
        """Keep the current weights as the best."""


@dataclass(frozen=True, kw_only=True)
class FitSchedule:
    """The batch size and the triggers of one fit."""

    batch_size: int
    until: Trigger
    validate: Trigger = field(default_factory=EveryEpoch)
    checkpoint: Trigger | None = None
    drop_last: bool = False

    @property
    def keeps_best(self) -> bool:
        return best_judge(self.until) is not None

    def monitors(self) -> list[tuple[Trigger, str]]:
        """Each key of the history that a trigger reads, with that trigger."""
        triggers = [one for one in (self.until, self.validate, self.checkpoint) if one is not None]
        return [(trigger, key) for trigger in triggers for key in trigger.monitors()]

    def total_steps(self, progress: FitProgress, steps_per_epoch: int) -> int | None:
        """The step by which the fit is sure to have ended, if there is one."""
        last = self.until.last_step(progress.position, steps_per_epoch)
        return int(last) if last < math.inf else None

    def finished(self, progress: FitProgress) -> bool:
        return bool(self.until.fires(progress.position))

    def checkpoint_due(self, progress: FitProgress) -> bool:
        if self.checkpoint is None:
            return False
        return bool(self.checkpoint.fires(progress.position)) or self.finished(progress)

    def advance(
        self, progress: FitProgress, work: Work, steps_per_epoch: int, evaluator: Evaluator
    ) -> None:
        """Count `work`, and make an entry in the history if one is due."""
        epoch = progress.epoch + 1
        progress.count(work, steps_per_epoch)
        validates = self.validate.fires(progress.position) or self.finished(progress)
        if progress.epoch_step and not validates:
            return

        training = evaluator.training_scores()
        validation = evaluator.validation_scores() if validates else {}
        progress.history.append(_entry(progress, epoch, training, validation))
        if not validates and self.finished(progress):
            # The entry itself ended the fit, and a fit always ends with a validation.
            progress.history[-1] = _entry(progress, epoch, training, evaluator.validation_scores())
        progress.period = Period(progress.seconds)

        newest = len(progress.history) - 1
        if self._best_entry(progress) == newest:
            progress.best_entry = newest
            evaluator.keep_best()

    def resumed(self, snapshot: Snapshot) -> tuple[Snapshot, str | None]:
        """A checkpoint's snapshot with the best weights of this schedule, and any notice of it.

        The fit that wrote it may have judged by another rule, or by none.
        """
        progress, state = snapshot.progress.copy(), snapshot.state
        wanted = self._best_entry(progress)
        if wanted is not None and progress.best_entry in (wanted, UNRECORDED):
            progress.best_entry = wanted
            return Snapshot(progress, state), None

        if wanted is not None:
            # Of all the entries, only one made at this very step has weights that we hold.
            current = progress.history[-1]["step"] == progress.step
            progress.judged_from = len(progress.history) - current
        progress.best_entry = self._best_entry(progress)
        state = replace(state, best={} if progress.best_entry is None else state.weights)
        if progress.best_entry == wanted:
            return Snapshot(progress, state), None
        notice = (
            "The checkpoint doesn't hold the weights of the best measurement so far, so "
            f"EarlyStopping looks only at step {progress.step} and later."
        )
        return Snapshot(progress, state), notice

    def _best_entry(self, progress: FitProgress) -> int | None:
        judge = best_judge(self.until)
        return None if judge is None else judge.best_entry(progress.position)


def _entry(progress: FitProgress, epoch: int, training: Scores, validation: Scores) -> Scores:
    period = progress.period
    seconds = progress.seconds - period.began
    entry: Scores = {"epoch": epoch, "step": progress.step, "rows": period.rows}
    entry |= training
    entry["loss"] = period.mean_loss
    entry |= {f"val_{name}": score for name, score in validation.items()}
    entry |= {"seconds": seconds, "rows_per_second": period.rows / max(seconds, 1e-9)}
    return entry | period.extras
