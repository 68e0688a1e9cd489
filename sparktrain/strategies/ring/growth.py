"""When a ring that is short of workers takes on more."""

from __future__ import annotations

import math

_MOST_DOUBLINGS = 4


class Growth:
    """Each change of size costs a shuffle and a new round, so it must not come too often.

    Slots that come one by one are taken together, after `patience`. After a growth that did not
    last, the next one waits for `patience` too, and twice as long after each further one. The
    caller gives the time, so that tests can set it.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._first_held_at: float | None = None
        self._grew_at = -math.inf
        self._resumes_at = -math.inf
        self._setbacks = 0

    def is_paused(self, now: float) -> bool:
        return now < self._resumes_at

    def is_due(self, now: float, held: int, missing: int) -> bool:
        """Whether to grow now, by the `held` slots of the `missing` ones."""
        if not held:
            self._first_held_at = None
            return False
        if self._first_held_at is None:
            self._first_held_at = now
        return held >= missing or now - self._first_held_at >= self._patience

    def grew(self, now: float) -> None:
        self._first_held_at = None
        self._grew_at = now

    def back_off(self, now: float) -> None:
        """Pause after a growth that failed before it began."""
        self.grew(now)
        self.shrank(now)

    def shrank(self, now: float) -> None:
        """The ring has fewer workers than it had, or than it was to grow to."""
        self._first_held_at = None
        if now - self._grew_at > self._patience * 2**_MOST_DOUBLINGS:
            self._setbacks = 0
            return
        self._resumes_at = now + self._patience * 2 ** min(self._setbacks, _MOST_DOUBLINGS)
        self._setbacks += 1
