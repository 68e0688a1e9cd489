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
        # Not the thread itself: Ctrl-C during a `join` makes Python take a live thread for ended.
        self._ended = threading.Event()
        self._ended.set()
        self._errors: list[Exception] = []

    @property
    def is_busy(self) -> bool:
        return not self._ended.is_set()

    def submit(self, work: Callable[[], object]) -> None:
        before, ended = self._ended, threading.Event()

        def run() -> None:
            before.wait()
            try:
                work()
            except Exception as error:
                self._errors.append(error)
            finally:
                ended.set()

        thread = threading.Thread(target=run, name=self._name, daemon=True)
        try:
            self._ended = ended
            thread.start()
        except BaseException:
            if thread not in threading.enumerate() and not ended.is_set():  # it will never run
                self._ended = before
            raise

    def check(self) -> None:
        if self._errors:
            raise self._errors[0]

    def wait(self, on_wait: Callable[[], None] = lambda: None) -> None:
        while not self._ended.wait(_POLL_SECONDS):
            on_wait()
        self.check()
