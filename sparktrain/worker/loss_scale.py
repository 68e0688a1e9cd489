"""Dynamic loss scaling (Micikevicius et al. 2018), which keeps float16 gradients from vanishing."""

from __future__ import annotations

import logging

from sparktrain.fit.spec import TrainingSpec
from sparktrain.worker.step import StepOptions, StepSums

logger = logging.getLogger(__name__)

_FIRST, _LEAST, _MOST = 2.0**16, 2.0**-8, 2.0**24
_GROWTH_STEPS = 2000


class LossScale:
    """A factor on the loss, which the optimizer divides out. Without float16 it does nothing.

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

    def applied(self, options: StepOptions) -> StepOptions:
        if not self.is_on:
            return options
        factor = self.factor
        return options._replace(scale=options.scale * factor, may_overflow=factor > _LEAST)

    def accepts(self, sums: StepSums) -> bool:
        """False if the step must be computed again, with the scale that this has lowered."""
        if self.is_on and sums.overflowed:
            self.value = self.factor / 2
            logger.info("Step %d overflowed. The loss scale is now %g.", sums.step + 1, self.value)
            return False
        return True

    def after_step(self, steps: int) -> None:
        if self.is_on and steps % _GROWTH_STEPS == 0:
            self.value = min(self.factor * 2, _MOST)
