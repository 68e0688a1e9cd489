"""`LocalRuntime`: several ranks get a child process each, and the calling thread does the rest."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from sparktrain._util.blas import blas_threads
from sparktrain._util.logging import swallowed
from sparktrain.collective.rendezvous import addresses
from sparktrain.kernels import library
from sparktrain.pytorch.devices import borrowing_torch
from sparktrain.runtime.base import Partitions, Platform, Runtime
from sparktrain.runtime.link.driver_client import Address
from sparktrain.runtime.local.processes import ProcessJob
from sparktrain.runtime.settings import PREFIX, Settings
from sparktrain.runtime.task import Task, TaskRunner, task_resources
from sparktrain.worker.resources import Resources

logger = logging.getLogger(__name__)

T = TypeVar("T")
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

    @contextlib.contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        """It is locked while in use, so that a later fit can remove one whose owner was killed."""
        prefix = f"sparktrain-rows-{socket.gethostname()}-"  # a lock may hold on one host only
        folder = Path(tempfile.mkdtemp(prefix=prefix))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            _try_lock(folder, stack)
            # An empty one may be so new that its owner has yet to lock it.
            files = glob.glob(f"{prefix}*/*", root_dir=folder.parent)
            for other in {folder.parent / Path(file).parent for file in files}:
                with contextlib.ExitStack() as lock:
                    if _try_lock(other, lock):
                        shutil.rmtree(other, ignore_errors=True)
            yield folder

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


def _try_lock(folder: Path, stack: contextlib.ExitStack) -> bool:
    """Lock a folder until `stack` closes or the process ends. Return whether that worked."""
    with swallowed(logger, f"locking {folder}", ImportError, OSError, level=logging.DEBUG):
        import fcntl  # Windows has none

        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
