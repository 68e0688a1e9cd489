"""What a step is told, and what its stages find."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from sparktrain._util.arrays import SparseRows
from sparktrain.data.columns import Batch
from sparktrain.errors import DivergenceError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.objective.totals import Totals

logger = logging.getLogger(__name__)

_FIRST, _LEAST, _MOST = 2.0**16, 2.0**-8, 2.0**24
_GROWTH_STEPS = 2000

SumOverRanks: TypeAlias = Callable[[Sequence[float]], list[float]]
# It is told an offset in the flat gradient, from which on backward will change nothing more.
OnFinal: TypeAlias = Callable[[int], None]
# Of the validation batches, it gives those of one replica, by its number and the number of all.
BatchesOf: TypeAlias = Callable[[int, int], Iterable[Batch]]


class StepOptions(NamedTuple):
    """How one worker computes the gradient of one step."""

    step: int  # the steps before this one
    rank: int  # in the fit, which for DistBelief is not that in the group
    scale: float  # the gradient's sum is multiplied by this, to stay near the size of one term
    patience: float = math.inf  # the seconds after which a replica gives up
    first_place: int = 0  # of its first row, in the step's whole batch
    batch_rows: int = 0  # of the step's whole batch
    may_overflow: bool = False  # whether a smaller `scale` is tried if the gradient is not finite


class ReplicaResult(NamedTuple):
    """What a replica got done. Its gradient covers exactly these rows."""

    rows: int
    totals: Totals
    tables: dict[str, SparseRows]  # the gradients of the sparse parameters
    unused: frozenset[str]  # the dense parameters that took no part
    seconds: float
    late: bool


class LocalGradient(NamedTuple):
    """What all replicas of one worker got done. The dense gradient is in the flat buffer."""

    options: StepOptions
    replicas: list[ReplicaResult]
    rows: int
    late_replicas: int
    unused: frozenset[str]  # by every replica

    @classmethod
    def of(cls, options: StepOptions, replicas: list[ReplicaResult]) -> LocalGradient:
        rows, late = sum([one.rows for one in replicas]), sum([one.late for one in replicas])
        unused = frozenset.intersection(*[one.unused for one in replicas])
        return cls(options, replicas, rows, late, unused)


class StepSums(NamedTuple):
    """A step's numbers, summed over all ranks. Every rank decides from these alone."""

    step: int
    scale: float
    loss: float
    weight: float
    rows: int
    squared_norm: float  # of the scaled gradient
    unused: frozenset[str]
    late_replicas: int = 0
    extras: Sequence[float] = ()  # the sums of the numbers that the caller sent along
    first_rank: int = 0  # the one that had the batch's first row
    edited: bool = False  # whether a forward pass may have changed a parameter

    @property
    def overflowed(self) -> bool:
        """Whether only the gradient is not finite."""
        return math.isfinite(self.loss) and not math.isfinite(self.squared_norm)

    def check_finite(self, *, gradient: bool = True) -> None:
        if not math.isfinite(self.loss):
            raise DivergenceError.at("loss", self.step + 1)
        if gradient and not math.isfinite(self.squared_norm):
            raise DivergenceError.at("gradient", self.step + 1)


class LossScale:
    """Dynamic loss scaling (Micikevicius et al. 2018), so that float16 gradients don't vanish.

    It is a factor on the loss, which the optimizer divides out. Without float16 it does nothing.
    A step whose gradient overflows is computed again at half the scale, and not skipped, so every
    batch is trained on. All ranks decide from the same sums.

    Attributes:
        value: None while it is at its first value.
    """

    def __init__(self, spec: TrainingSpec, value: float | None = None) -> None:
        self.is_on, self.value = spec.scales_loss, value

    @property
    def factor(self) -> float:
        return (self.value or _FIRST) if self.is_on else 1.0

    def apply(self, options: StepOptions) -> StepOptions:
        if not self.is_on:
            return options
        factor = self.factor
        return options._replace(scale=options.scale * factor, may_overflow=factor > _LEAST)

    def accepts(self, sums: StepSums) -> bool:
        """Lower the scale and return False if the step must be computed again."""
        if self.is_on and sums.overflowed:
            self.value = self.factor / 2
            logger.info("Step %d overflowed. The loss scale is now %g.", sums.step + 1, self.value)
            return False
        return True

    def after_step(self, steps: int) -> None:
        if self.is_on and steps % _GROWTH_STEPS == 0:
            self.value = min(self.factor * 2, _MOST)
