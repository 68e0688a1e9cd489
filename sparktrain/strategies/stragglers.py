"""Dropping the slowest replicas' work, after BigDL."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sparktrain._util.checks import number, whole
from sparktrain._util.described import Described
from sparktrain.state.progress import DeadlineState

logger = logging.getLogger(__name__)

_RELAXATION = 1.5


@dataclass(frozen=True, kw_only=True)
class DropStragglers(Described):
    """Lets a replica give up on work that takes unusually long. The fit is then not repeatable.

    Args:
        fraction: The deadline is the time that would have dropped this share of recent replicas.
        max_fraction: If a greater share is late, the fit waits for them and the deadline relaxes.
        window: The steps (ring) or rounds (DistBelief) between changes of the deadline.
        warmup: The steps or rounds before the first deadline.
    """

    fraction: float = 0.05
    max_fraction: float = 0.25
    window: int = 20
    warmup: int = 5

    def __post_init__(self) -> None:
        number("fraction", self.fraction, below=1)
        number("max_fraction", self.max_fraction, self.fraction, below=1)
        whole("window", self.window)
        whole("warmup", self.warmup)


class Deadline:
    """How long a replica may take, judged by earlier ones. Without a policy there is no limit.

    It keeps what it learns in `state`, which is part of the fit's progress.
    """

    def __init__(self, policy: DropStragglers | None, state: DeadlineState) -> None:
        self._policy, self._state = policy, state

    @property
    def seconds(self) -> float:
        return self._state.seconds

    def tolerates(self, late: int, replicas: int) -> bool:
        most = self._policy.max_fraction * replicas if self._policy else 0
        return late <= most

    def accepts(self, late: int, replicas: int, seconds: Iterable[float]) -> bool:
        """Judge a step or a round, in which the replicas took these times.

        If too many were late, the deadline relaxes, and the work must be redone without one.
        """
        if not self.tolerates(late, replicas):
            logger.debug("%d of %d replicas were late, so their work is redone.", late, replicas)
            self._state.seconds *= _RELAXATION
            return False
        if self._policy:
            self._observe(self._policy, seconds)
        return True

    def _observe(self, policy: DropStragglers, seconds: Iterable[float]) -> None:
        state = self._state
        state.times += seconds
        state.observations += 1
        since_warmup = state.observations - policy.warmup
        if since_warmup >= 0 and since_warmup % policy.window == 0:
            state.seconds = float(np.quantile(state.times, 1 - policy.fraction, method="higher"))
            state.times = []
