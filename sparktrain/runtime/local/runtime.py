"""`LocalRuntime`: several ranks get a child process each, and the calling thread does the rest."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from sparktrain._util.blas import blas_threads
from sparktrain.collective.rendezvous import addresses
from sparktrain.kernels import library
from sparktrain.pytorch.devices import borrowing_torch
from sparktrain.runtime.base import Output, Partitions, Platform, Runtime
from sparktrain.runtime.link.driver_client import Address
from sparktrain.runtime.local.processes import ProcessJob
from sparktrain.runtime.settings import PREFIX, Settings
from sparktrain.runtime.task import Task, TaskRunner, task_resources
from sparktrain.worker.resources import Resources

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"
_PLATFORM = Platform(
    is_spark=False,
    is_local=True,
    can_grow=False,
    allocates_dynamically=False,
    can_link=True,
    has_relay=False,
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
        output: Output | None = None,
    ) -> ProcessJob:
        """Only ranks come here. They read the staged files, and dial the driver by themselves."""
        ranks = len(partitions)
        return ProcessJob(ranks, runner, description, self._cpus_for_each(ranks), self.uses_kernels)

    def map(
        self,
        partitions: Partitions,
        work: Callable[[Task], T],
        description: str,
        *,
        restarts: bool = True,
    ) -> list[T]:
        with self._working_here() as (resources, _):
            tasks = (Task(*one, resources, in_driver=True) for one in enumerate(partitions))
            return list(map(work, tasks))

    @contextlib.contextmanager
    def rank_in_driver(self, workers: int) -> Iterator[Task | None]:
        """A fit that finds another thread's task in this process gets a process of its own."""
        if workers > 1:
            yield None
            return
        with self._working_here() as (resources, is_alone):
            yield Task(0, (), resources, in_driver=True) if is_alone else None

    @contextlib.contextmanager
    def _working_here(self) -> Iterator[tuple[Resources, bool]]:
        """Set this process up as a worker's, unless another thread has, and yield whether we did.

        Afterwards it is as the user had it.
        """
        resources = Resources(self._cpus_for_each(1), local_task=0)
        with contextlib.ExitStack() as stack:
            stack.callback(task_resources.reset, task_resources.set(resources))
            if is_alone := _process_state.acquire(blocking=False):
                stack.callback(_process_state.release)
                stack.enter_context(blas_threads(resources.cpus))
                stack.callback(library.use, library.active())
                library.prefer(self.uses_kernels)
                stack.enter_context(borrowing_torch())
            yield resources, is_alone

    def _cpus_for_each(self, tasks: int) -> int:
        share = max(self.offered_slots() // max(tasks, 1), 1)
        most = os.environ.get("OMP_NUM_THREADS", "")
        return min(share, int(most) or share) if most.isdecimal() else share
