"""Noticing, inside a task, that its work has stopped advancing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

from sparktrain.runtime.failures import Failure


class Watchdog:
    """The work calls `tick` on one thread, while another is in `watch`."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self._advanced_at = time.monotonic()

    def tick(self) -> None:
        self._advanced_at = time.monotonic()

    def watch(
        self,
        thread: threading.Thread,
        ended: threading.Event,
        on_beat: Callable[[], None] = lambda: None,
    ) -> Failure | None:
        """Wait for `ended`, unless `thread` is silent too long. Then say where it is stuck."""
        while not ended.wait(min(self._timeout / 10, 1.0)):
            on_beat()
            silent = time.monotonic() - self._advanced_at > self._timeout
            if silent and (frame := sys._current_frames().get(thread.ident or 0)):
                return Failure.of_silence(frame, self._rank, self._timeout)
        return None
