"""A forked process that answers one request at a time, and never outlives its parent."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from sparktrain._util.logging import swallowed

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

logger = logging.getLogger(__name__)

_ORPHAN_SECONDS = 0.1


class HelperProcess:
    """Runs `work` on each request. Only bytes pass between the two processes.

    The worker's watchdog is the deadline of `answer`, as it would be of `work` itself.
    """

    def __init__(self, work: Callable[[bytes], bytes]) -> None:
        from multiprocessing import Pipe

        self._pipe, theirs = Pipe()
        parent = os.getpid()
        with warnings.catch_warnings():  # of threads, none of whose locks `work` takes
            warnings.simplefilter("ignore", DeprecationWarning)
            self.pid = os.fork()
        if not self.pid:
            self._pipe.close()
            _serve(work, theirs, parent)
        theirs.close()
        self.close = weakref.finalize(self, _end, self.pid, self._pipe, parent)

    def ask(self, request: bytes) -> None:
        with swallowed(logger, "asking the helper process", OSError):  # `answer` will tell
            self._pipe.send_bytes(request)

    def answer(self) -> bytes | None:
        """None if `work` raised, or the process died."""
        try:
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            return None


def _serve(work: Callable[[bytes], bytes], pipe: Connection, parent: int) -> NoReturn:
    try:
        # It holds copies of the parent's sockets, which peers must see closed if that is killed.
        threading.Thread(target=_exit_if_orphaned, args=(parent,), daemon=True).start()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # the threads of its pool were not forked
        while True:
            pipe.send_bytes(work(pipe.recv_bytes()))
    finally:
        os._exit(0)


def _exit_if_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_SECONDS)
    os._exit(0)


def _end(pid: int, pipe: Connection, parent: int) -> None:
    if os.getpid() != parent:  # a later helper has collected its copy of this object
        return
    pipe.close()
    with swallowed(logger, "ending the helper process", OSError, level=logging.DEBUG):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
