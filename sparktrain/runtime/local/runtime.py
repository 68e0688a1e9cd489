"""`LocalRuntime`: one task runs in the calling thread, and several in a child process each."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping

from sparktrain._util.blas import blas_threads
from sparktrain.collective.rendezvous import addresses
from sparktrain.kernels import library
from sparktrain.pytorch.devices import borrowing_torch
from sparktrain.runtime.base import Partitions, Platform, Runtime
from sparktrain.runtime.link.driver_client import Address
from sparktrain.runtime.local.processes import ProcessJob
from sparktrain.runtime.settings import PREFIX, Settings
from sparktrain.runtime.task import Task, TaskRunner, task_resources
from sparktrain.worker.resources import Resources

_LOOPBACK = "127.0.0.1"
_PLATFORM = Platform(
    is_spark=False,
    is_local=True,
    can_grow=False,
    allocates_dynamically=False,
    can_link=True,
    has_broadcasts=False,
    shares_disk=True,
    encrypts_disks=False,
    least_rows_per_worker=25_000,  # a new process takes a second or more to import its libraries
)

# A task sets the kernels and seeds torch for the whole process, so one thread at a time may.
_process_state = threading.RLock()


class LocalRuntime(Runtime):
    """Uses the cores that this process may use. It starts as many tasks as it is asked for.

    Args:
        conf: `spark.sparktrain.*` settings. They win over those in the environment variable
            SPARKTRAIN_SETTINGS, which has the form "timeout=30s memory=2g".
    """

    def __init__(self, conf: Mapping[str, str] | None = None) -> None:
        pairs = (one.partition("=") for one in os.environ.get("SPARKTRAIN_SETTINGS", "").split())
        given = {PREFIX + name.removeprefix(PREFIX): value for name, _, value in pairs}
        super().__init__(Settings.read({**given, **(conf or {})}), _PLATFORM)

    def offered_slots(self) -> int:
        return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

    def scratch_root(self) -> str:
        return tempfile.gettempdir()

    def empty_partitions(self, count: int) -> Partitions:
        return [()] * count

    def listen(self) -> tuple[socket.socket, Address]:
        server = addresses.listen(_LOOPBACK, self.settings.links.ports)
        return server, (_LOOPBACK, server.getsockname()[1])

    def start(
        self,
        partitions: Partitions,
        runner: TaskRunner,
        description: str,
        heartbeats: Address | None = None,
        on_done: Callable[[], None] | None = None,
    ) -> ProcessJob:
        cpus = self._cpus_for_each(len(partitions))
        return ProcessJob(partitions, runner, description, heartbeats, cpus, self.uses_kernels)

    @contextlib.contextmanager
    def task_in_driver(self, partitions: Partitions, *, trains: bool) -> Iterator[Task | None]:
        """A fit that finds another thread's task in this process gets a process of its own."""
        if len(partitions) != 1:
            yield None
            return
        resources = Resources(self._cpus_for_each(1), local_task=0)
        with contextlib.ExitStack() as stack:
            if _process_state.acquire(blocking=False):
                stack.callback(_process_state.release)
                stack.enter_context(_borrowed_process(resources.cpus, self.uses_kernels))
            elif trains:
                yield None
                return
            stack.callback(task_resources.reset, task_resources.set(resources))
            yield Task(0, partitions[0], resources, in_driver=True)

    def _cpus_for_each(self, tasks: int) -> int:
        share = max(self.offered_slots() // max(tasks, 1), 1)
        most = os.environ.get("OMP_NUM_THREADS", "")
        return min(share, int(most) or share) if most.isdecimal() else share


@contextlib.contextmanager
def _borrowed_process(cpus: int, uses_kernels: bool) -> Iterator[None]:
    """Set this process up as a worker's, and then put back what the user had."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(blas_threads(cpus))
        stack.callback(library.use, library.active())
        library.prefer(uses_kernels)
        stack.enter_context(borrowing_torch())
        yield
