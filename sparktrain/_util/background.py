"""Work that goes on beside training, one piece at a time and in order."""

from __future__ import annotations

import threading
from collections.abc import Callable

_POLL_SECONDS = 0.2


class Background:
    """One thread submits and waits. The first error of any piece is raised there, from then on.

    The threads are daemons, unlike an executor's, so that storage that hangs can't stop an exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._last: threading.Thread | None = None
        self._errors: list[Exception] = []

    @property
    def is_busy(self) -> bool:
        return self._last is not None and self._last.is_alive()

    def submit(self, work: Callable[[], object]) -> None:
        def run(before: threading.Thread | None) -> None:
            if before:
                before.join()
            try:
                work()
            except Exception as error:
                self._errors.append(error)

        self._last = threading.Thread(target=run, args=[self._last], name=self._name, daemon=True)
        self._last.start()

    def check(self) -> None:
        if self._errors:
            raise self._errors[0]

    def wait(self, on_wait: Callable[[], None] = lambda: None) -> None:
        while self._last and self.is_busy:
            self._last.join(_POLL_SECONDS)
            on_wait()
        self.check()
