"""Triggers say when to stop, validate or checkpoint. Join them with `&` and `|`.

A trigger is a pure function of the fit's progress and history, both of which are in the
snapshot. So every rank decides alike, and a resumed fit decides as an unbroken one would.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from sparktrain._util.checks import instance, number, one_of, whole
from sparktrain._util.described import Described
from sparktrain._util.position import Entry, HistoryFolder, TrainingPosition
from sparktrain.errors import ConfigurationError

__all__ = [
    "EarlyStopping",
    "EveryEpoch",
    "EverySteps",
    "MaxEpochs",
    "MaxScore",
    "MaxSteps",
    "MaxTime",
    "MinLoss",
    "Trigger",
]


class Trigger(Described):
    """The base of triggers. A subclass defines `fires`."""

    def fires(self, position: TrainingPosition) -> bool:
        """Whether it is time. It may depend only on `position`: every rank asks for itself."""
        raise NotImplementedError(f"{type(self).__name__} must define fires(position).")

    def monitors(self) -> Sequence[str]:
        """The keys of the history that it reads. A fit that never measures one is refused."""
        return ()

    def last_step(self, position: TrainingPosition, steps_per_epoch: int) -> float:
        """A step by which it is sure to have fired, for progress bars and the length of rounds."""
        return math.inf

    def __and__(self, other: Trigger) -> Trigger:
        return _All(self, other)

    def __or__(self, other: Trigger) -> Trigger:
        return _Any(self, other)

    def __bool__(self) -> bool:
        raise ConfigurationError("Join triggers with & and |, not with `and` and `or`.")


class EveryEpoch(Trigger):
    """At the end of every `n`-th epoch."""

    def __init__(self, n: int = 1) -> None:
        self.n = whole("n", n)

    def fires(self, position: TrainingPosition) -> bool:
        return position.epoch_step == 0 and position.epoch > 0 and position.epoch % self.n == 0


class EverySteps(Trigger):
    """After every `n`-th step."""

    def __init__(self, n: int) -> None:
        self.n = whole("n", n)

    def fires(self, position: TrainingPosition) -> bool:
        return position.step // self.n > position.previous_step // self.n


class MaxEpochs(Trigger):
    """Once `n` epochs are finished."""

    def __init__(self, n: int) -> None:
        self.n = whole("epochs", n)

    def fires(self, position: TrainingPosition) -> bool:
        return position.epoch >= self.n

    def last_step(self, position: TrainingPosition, steps_per_epoch: int) -> float:
        return position.step - position.epoch_step + (self.n - position.epoch) * steps_per_epoch


class MaxSteps(Trigger):
    """Once `n` steps are finished."""

    def __init__(self, n: int) -> None:
        self.n = whole("steps", n)

    def fires(self, position: TrainingPosition) -> bool:
        return position.step >= self.n

    def last_step(self, position: TrainingPosition, steps_per_epoch: int) -> float:
        return self.n


class MaxTime(Trigger):
    """Once the fit has trained for `seconds`, not counting loading, queueing and lost work."""

    def __init__(self, seconds: float) -> None:
        self.seconds = number("seconds", seconds)

    def fires(self, position: TrainingPosition) -> bool:
        return position.seconds >= self.seconds and position.step > 0


class MinLoss(Trigger):
    """While the history's latest `monitor` is `value` or less."""

    def __init__(self, value: float, *, monitor: str = "loss") -> None:
        self.value = number("value", value, -math.inf)
        self._monitor = monitor

    def fires(self, position: TrainingPosition) -> bool:
        return _latest(position.history, self._monitor) <= self.value

    def monitors(self) -> Sequence[str]:
        return (self._monitor,)


class MaxScore(Trigger):
    """While the history's latest `monitor` is `value` or more."""

    def __init__(self, value: float, *, monitor: str = "val_accuracy") -> None:
        self.value = number("value", value, -math.inf)
        self._monitor = monitor

    def fires(self, position: TrainingPosition) -> bool:
        return _latest(position.history, self._monitor) >= self.value

    def monitors(self) -> Sequence[str]:
        return (self._monitor,)


class _Standing(NamedTuple):
    """What `EarlyStopping` makes of some entries of the history."""

    best_entry: int | None = None
    least: float = math.inf  # the best value, negated if more is better
    since: int = 0  # the measurements after the best


class EarlyStopping(Trigger, HistoryFolder):
    """Once `monitor` has been measured `patience` times without improving by over `min_delta`.

    Args:
        mode: "min" or "max". By default, names that end in loss, mae, mse, error, deviance or
            pinball are minimized.
        restore_best: Whether the fitted model has the weights of the best measurement, however
            the fit ends.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        self._monitor = instance("monitor", monitor, str, "'val_loss'")
        self.patience = whole("patience", patience)
        self.min_delta = number("min_delta", min_delta)
        falling = "loss", "mae", "mse", "error", "deviance", "pinball"
        usual = "min" if monitor.endswith(falling) else "max"
        self.mode = one_of("mode", mode or usual, ("min", "max"))
        self.restore_best = restore_best

    def fires(self, position: TrainingPosition) -> bool:
        return self._standing(position).since >= self.patience

    def monitors(self) -> Sequence[str]:
        return (self._monitor,)

    def best_entry(self, position: TrainingPosition) -> int | None:
        """The index in the history of the best measurement."""
        return self._standing(position).best_entry

    def _standing(self, position: TrainingPosition) -> _Standing:
        return self._fold(position.history, position.judged_from, _Standing(), self._take)

    def _take(self, standing: _Standing, at: int, entry: Entry) -> _Standing:
        if (value := entry.get(self._monitor)) is None:
            return standing
        value = value if self.mode == "min" else -value
        if value < standing.least - self.min_delta:
            return _Standing(at, value)
        return standing._replace(since=standing.since + 1)


class _Any(Trigger):
    """Fires when either part does."""

    def __init__(self, *parts: Trigger) -> None:
        self.parts = [instance("A trigger", one, Trigger, "triggers.MaxEpochs(5)") for one in parts]

    def __repr__(self) -> str:
        return f"({self.parts[0]!r} | {self.parts[1]!r})"

    def fires(self, position: TrainingPosition) -> bool:
        return any(part.fires(position) for part in self.parts)

    def last_step(self, position: TrainingPosition, steps_per_epoch: int) -> float:
        return min(part.last_step(position, steps_per_epoch) for part in self.parts)

    def monitors(self) -> Sequence[str]:
        return [key for part in self.parts for key in part.monitors()]


class _All(_Any):
    """Fires when both parts do."""

    def __repr__(self) -> str:
        return f"({self.parts[0]!r} & {self.parts[1]!r})"

    def fires(self, position: TrainingPosition) -> bool:
        return all(part.fires(position) for part in self.parts)

    def last_step(self, position: TrainingPosition, steps_per_epoch: int) -> float:
        return max(part.last_step(position, steps_per_epoch) for part in self.parts)


def best_judge(trigger: Trigger) -> EarlyStopping | None:
    """The first part of `trigger` that asks for the best weights to be restored."""
    if isinstance(trigger, EarlyStopping):
        return trigger if trigger.restore_best else None
    judges = map(best_judge, trigger.parts) if isinstance(trigger, _Any) else ()
    return next((judge for judge in judges if judge is not None), None)


def _latest(history: Sequence[Entry], key: str) -> float:
    return next((entry[key] for entry in reversed(history) if key in entry), math.nan)
