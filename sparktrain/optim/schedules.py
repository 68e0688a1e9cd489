"""Learning-rate schedules: an optimizer's `schedule=`.

As in PyTorch they count epochs, unless given `unit="step"`.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sparktrain._util.checks import instance, number, one_of, whole
from sparktrain._util.position import Entry, HistoryFolder, TrainingPosition
from sparktrain.errors import ConfigurationError
from sparktrain.optim.optimizer import Schedule


class _Counted(Schedule):
    """A function of the epochs or the steps that are finished."""

    def __init__(self, unit: str) -> None:
        self.unit = one_of("unit", unit, ("epoch", "step"))

    def rate(self, base: float, position: TrainingPosition) -> float:
        return self._at(base, getattr(position, self.unit))

    def _at(self, base: float, count: int) -> float:
        raise NotImplementedError


class LinearLR(_Counted):
    """A warm-up: the rate's factor goes from `start_factor` to `end_factor` in `total_iters`."""

    def __init__(
        self,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        *,
        unit: str = "epoch",
    ) -> None:
        super().__init__(unit)
        self.start_factor = number("start_factor", start_factor, most=1)
        self.end_factor = number("end_factor", end_factor, most=1)
        self.total_iters = whole("total_iters", total_iters)

    def _at(self, base: float, count: int) -> float:
        done = min(count / self.total_iters, 1)
        return base * (self.start_factor + (self.end_factor - self.start_factor) * done)


class WarmupLR(Schedule):
    """The rate rises in a line over the first `fraction` of the fit's steps, and then decays.

    Args:
        decay: "linear" or "cosine", down to zero at the end of the fit, or None.
    """

    unit = "step"

    def __init__(self, fraction: float = 0.1, decay: str | None = "linear") -> None:
        self.fraction = number("fraction", fraction, most=1)
        self.decay = one_of("decay", decay, ("linear", "cosine", None))

    def rate(self, base: float, position: TrainingPosition) -> float:
        if (total := position.total_steps) is None:
            raise ConfigurationError(
                f"{self!r} needs to know how long the fit is, but until= sets no last step. Add "
                "epochs=, or triggers.MaxSteps."
            )
        warm = round(self.fraction * total)
        if position.step < warm:
            return base * (position.step + 1) / warm
        done = min((position.step - warm) / max(total - warm, 1), 1)
        if self.decay == "cosine":
            return base * (1 + math.cos(math.pi * done)) / 2
        return base * (1 - done) if self.decay else base


class StepLR(_Counted):
    """Multiplies the rate by `gamma` after every `step_size`."""

    def __init__(self, step_size: int, gamma: float = 0.1, *, unit: str = "epoch") -> None:
        super().__init__(unit)
        self.step_size = whole("step_size", step_size)
        self.gamma = number("gamma", gamma)

    def _at(self, base: float, count: int) -> float:
        return base * self.gamma ** (count // self.step_size)


class MultiStepLR(_Counted):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(self, milestones: Sequence[int], gamma: float = 0.1, *, unit: str = "epoch"):
        super().__init__(unit)
        self.milestones = sorted(_milestones(milestones))
        self.gamma = number("gamma", gamma)

    def _at(self, base: float, count: int) -> float:
        return base * self.gamma ** bisect.bisect_right(self.milestones, count)


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` after each epoch or step."""

    def __init__(self, gamma: float, *, unit: str = "epoch") -> None:
        super().__init__(1, gamma, unit=unit)


class PolynomialLR(_Counted):
    """`lr * (1 - t / total_iters) ** power`, and then zero."""

    def __init__(self, total_iters: int = 5, power: float = 1.0, *, unit: str = "epoch") -> None:
        super().__init__(unit)
        self.total_iters = whole("total_iters", total_iters)
        self.power = number("power", power)

    def _at(self, base: float, count: int) -> float:
        return float(base * max(1 - count / self.total_iters, 0) ** self.power)


class CosineAnnealingLR(_Counted):
    """Half a cosine from the rate down to `eta_min` in `T_max`. As in PyTorch, it then rises."""

    def __init__(self, T_max: int, eta_min: float = 0.0, *, unit: str = "epoch") -> None:
        super().__init__(unit)
        self.T_max = whole("T_max", T_max)
        self.eta_min = number("eta_min", eta_min)

    def _at(self, base: float, count: int) -> float:
        height = (1 + math.cos(math.pi * count / self.T_max)) / 2
        return self.eta_min + (base - self.eta_min) * height


class _Plateau(NamedTuple):
    """Where `ReduceLROnPlateau` stands after some entries of the history."""

    rate: float
    best: float
    stalled: int = 0
    cooling: int = 0


class ReduceLROnPlateau(Schedule, HistoryFolder):
    """Multiplies the rate by `factor` when `monitor` has stalled for over `patience` entries."""

    def __init__(
        self,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        eps: float = 1e-8,
        *,
        monitor: str = "val_loss",
    ) -> None:
        self.mode = one_of("mode", mode, ("min", "max"))
        self.factor = number("factor", factor, below=1)
        self.patience = whole("patience", patience, 0)
        self.threshold = number("threshold", threshold)
        self.threshold_mode = one_of("threshold_mode", threshold_mode, ("rel", "abs"))
        self.cooldown = whole("cooldown", cooldown, 0)
        self.min_lr = number("min_lr", min_lr)
        self.eps = number("eps", eps)
        self._monitor = instance("monitor", monitor, str, "'loss'")

    def rate(self, base: float, position: TrainingPosition) -> float:
        first = _Plateau(base, math.inf if self.mode == "min" else -math.inf)
        return self._fold(position.history, 0, first, self._take).rate

    def monitors(self) -> Sequence[str]:
        return (self._monitor,)

    def _take(self, plateau: _Plateau, at: int, entry: Entry) -> _Plateau:
        if (value := entry.get(self._monitor)) is None:
            return plateau
        rate, best, stalled, cooling = plateau
        sign = 1 if self.mode == "min" else -1
        relative = self.threshold_mode == "rel"
        bar = best * (1 - sign * self.threshold) if relative else best - sign * self.threshold
        if sign * value < sign * bar:
            best, stalled = value, 0
        else:
            stalled += 1
        if cooling:
            return _Plateau(rate, best, 0, cooling - 1)
        if stalled <= self.patience:
            return _Plateau(rate, best, stalled)
        lower = max(rate * self.factor, self.min_lr)
        return _Plateau(lower if rate - lower > self.eps else rate, best, 0, self.cooldown)


class SequentialLR(Schedule):
    """One schedule after another. The next takes over at each milestone, and counts from there."""

    def __init__(self, schedulers: Sequence[Schedule], milestones: Sequence[int]) -> None:
        instance("schedulers", schedulers, (list, tuple), "[optim.LinearLR(), optim.StepLR(10)]")
        self.schedulers = [
            instance("A schedule", x, Schedule, "optim.StepLR(10)") for x in schedulers
        ]
        self.milestones = _milestones(milestones)
        if len(milestones) != len(schedulers) - 1 or self.milestones != sorted(milestones):
            raise ConfigurationError(
                f"{len(schedulers)} schedules need {len(schedulers) - 1} rising milestones, not "
                f"{milestones!r}."
            )
        units = set(_units(self))
        if len(units) > 1:
            raise ConfigurationError("The schedules of a SequentialLR need the same unit=.")
        self.unit = units.pop() if units else "epoch"

    def rate(self, base: float, position: TrainingPosition) -> float:
        count = getattr(position, self.unit)
        at = bisect.bisect_right(self.milestones, count)
        start = self.milestones[at - 1] if at else 0
        first = bisect.bisect_right(position.history, start, key=operator.itemgetter(self.unit))
        since: dict[str, Any] = {self.unit: count - start, "history": position.history[first:]}
        if position.total_steps is not None and self.unit == "step":
            ends = [*self.milestones, position.total_steps]
            since["total_steps"] = ends[at] - start
        return self.schedulers[at].rate(base, position._replace(**since))

    def monitors(self) -> Sequence[str]:
        return [key for part in self.schedulers for key in part.monitors()]


def _units(schedule: Schedule) -> Iterator[str]:
    if isinstance(schedule, SequentialLR):
        for part in schedule.schedulers:
            yield from _units(part)
    elif unit := getattr(schedule, "unit", None):
        yield one_of("unit", unit, ("epoch", "step"))


def _milestones(given: Sequence[int]) -> list[int]:
    instance("milestones", given, (list, tuple, range), "[10, 20]")
    return [whole("A milestone", one, 0) for one in given]
