"""`Runtime`: all that a fit asks of the machines that it runs on, with or without Spark."""

from __future__ import annotations

import contextlib
import copy
import logging
import math
import socket
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa

from sparktrain._util.logging import swallowed
from sparktrain._util.scratch import temporary_folder
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.errors import StorageError
from sparktrain.runtime.failures import Restarts
from sparktrain.runtime.jobs import Deadlines, Job, JobWatch
from sparktrain.runtime.link.driver_client import HEARTBEAT_CREDENTIALS, Address
from sparktrain.runtime.link.driver_server import DriverServer
from sparktrain.runtime.link.linked_tasks import LinkedTasks
from sparktrain.runtime.link.snapshots import SnapshotAssembler
from sparktrain.runtime.settings import Settings
from sparktrain.runtime.task import Report, Task, TaskRunner
from sparktrain.storage.folder import Chunks, Folder

logger = logging.getLogger(__name__)

T = TypeVar("T")
# For Spark, a DataFrame. For the local runtime, a list with the Arrow batches of each partition.
Partitions: TypeAlias = Any


class Platform(NamedTuple):
    """What a runtime can do. It is found once, when the runtime is made."""

    is_spark: bool
    is_local: bool  # all tasks run on one machine
    can_grow: bool  # slots may come later
    allocates_dynamically: bool  # executors come when tasks wait for them
    can_link: bool  # tasks may dial the driver, or a relay for it
    has_relay: bool  # which takes only ranks and standbys, and no weights
    has_broadcasts: bool  # and accumulators
    shares_disk: bool  # the driver and all tasks may keep rows in the same plain files
    encrypts_disks: bool
    least_rows_per_worker: int  # with fewer, another worker costs more than it saves

    @property
    def has_barrier(self) -> bool:
        """Whether ranks start all at once, and can meet without the driver."""
        return self.is_spark and not self.allocates_dynamically


class Places(NamedTuple):
    """What the slots are spread over."""

    machines: int
    executors: int


class Output(NamedTuple):
    """A folder to which Spark adds a job's rows as Parquet, in subfolders by their first column."""

    path: str
    schema: pa.Schema


class Runtime(ABC):
    """Runs a function over partitions, and counts slots. `RankJob` runs ranks on it.

    Attributes:
        notify: Tells the user of a wait or a restart.
        uses_kernels: Whether tasks do. A fit turns it off for good if one of its workers can't.
    """

    def __init__(self, settings: Settings, platform: Platform) -> None:
        self.settings, self.platform = settings, platform
        self.notify: Callable[[str], None] = warnings.warn
        self.uses_kernels = settings.kernels

    def notifying(self, notify: Callable[[str], None]) -> Runtime:
        """Return a copy for one fit."""
        other = copy.copy(self)
        other.notify = notify
        return other

    @abstractmethod
    def offered_slots(self) -> int:
        """Count the slots that are there, or that the settings say are on their way."""

    def slots(self) -> int | None:
        """Count the tasks that can run at once. None means that only running them would tell."""
        return None

    def allocation_ratio(self) -> float:
        """Return the slots that dynamic allocation now brings for each task."""
        return 1.0

    def age(self) -> float:
        """Return the seconds that executors have had to start."""
        return math.inf

    def most_slots(self) -> int | None:
        """Return `slots`, or where they can't be counted a number that they don't exceed."""
        return self.slots()

    def places(self) -> Places | None:
        """Count where the slots are now. None means that it is not known."""
        return Places(1, 1) if self.platform.is_local else None

    def reading_paths(self) -> contextlib.AbstractContextManager[None]:
        """Go around the opening of a `Folder` whose path is to mean what it means here."""
        return contextlib.nullcontext()

    def scratch_folder(self) -> contextlib.AbstractContextManager[Path]:
        """Make a folder for a `with` block. Tasks see it too if the platform `shares_disk`."""
        return temporary_folder()

    def warehouse_folder(self, name: str) -> Folder:
        """A folder that a job's `Output` can go to, whichever machines its tasks run on."""
        raise StorageError("A worker's slices of the state are gone from the scratch folder.")

    def share(self, name: str, chunks: Chunks) -> str | None:
        """Give every executor a file, once for all later jobs. No other content may have its name.

        Returns its path if tasks share the driver's disk. If not, `find_shared` finds it.
        """
        raise StorageError(f"The workers can't read {name}.")

    @abstractmethod
    def empty_partitions(self, count: int) -> Partitions:
        """Make the input of a job of `count` tasks that read no rows."""

    @abstractmethod
    def listen(self) -> tuple[socket.socket, Address]:
        """Open a socket for tasks to dial, and return it with its address as they know it."""

    def serve(
        self,
        credentials: Credentials,
        *,
        ranks: int = 0,
        room: int = 0,
        assembler: SnapshotAssembler | None = None,
        patience: float = math.inf,
    ) -> LinkedTasks:
        """Listen to the ranks or the standbys of one job. `DriverServer` explains the arguments."""
        return DriverServer(
            self.listen(),
            credentials,
            ranks=ranks,
            room=room,
            assembler=assembler,
            patience=patience,
        )

    @abstractmethod
    def start(
        self,
        partitions: Partitions,
        runner: TaskRunner,
        description: str,
        heartbeats: Address | None = None,
        on_done: Callable[[], None] | None = None,
        output: Output | None = None,
    ) -> Job[list[Report]]:
        """Start a task for each partition. The job's result is their reports, in order."""

    @contextlib.contextmanager
    def rank_in_driver(self, workers: int) -> Iterator[Task | None]:
        """Yield the task of a lone rank if the calling thread is to run it, and otherwise None."""
        yield None

    @contextlib.contextmanager
    def supervised(self) -> Iterator[None]:
        """Go around all that one call of the user's asks of the runtime, clean-up included."""
        yield

    @contextlib.contextmanager
    def broadcast(self, value: Any) -> Iterator[Any]:
        """Yield a handle for tasks, which find `value` in its attribute of that name."""
        yield SimpleNamespace(value=value)

    def result_limit(self) -> tuple[float, str]:
        """Return the bytes that one job may return, and what sets that."""
        return math.inf, ""

    def check_result_size(self, nbytes: int, what: str, way_out: str) -> None:
        """Raise if one job can't return so much."""
        return

    def find_frozen_worker(self, is_needless: Callable[[], bool]) -> str | None:
        """Name a stopped process that a quiet job may be waiting for."""
        return None

    @abstractmethod
    def map(
        self,
        partitions: Partitions,
        work: Callable[[Task], T],
        description: str,
        *,
        restarts: bool = True,
    ) -> list[T]:
        """Return the small result of `work` for each partition, in order.

        Args:
            description: What the job does, such as "reading the data".
            restarts: False for a caller that starts again by itself after a lost worker.
        """

    def retry(self, description: str, attempt: Callable[[], T]) -> T:
        """Call `attempt` again after each lost worker, as far as `maxRestarts` allows."""
        restarts = Restarts(self.settings, f"The job for {description}")
        while True:
            try:
                return attempt()
            except Exception as error:
                restarts.allow(error)
                self.notify(f"Restarting the job for {description}. {error}")

    def hear_heartbeats(self) -> DriverServer:
        """Listen to ordinary tasks. It has no address if none can dial."""
        listening = None
        if self.platform.can_link and not self.platform.has_relay:
            with swallowed(logger, "listening for heartbeats", Exception):
                listening = self.listen()
        return DriverServer(listening, HEARTBEAT_CREDENTIALS)

    def watch(
        self,
        job: Job[T],
        heartbeats: DriverServer | None = None,
        *,
        slots: int = 1,
        allowance: float = 0.0,
    ) -> JobWatch[T]:
        """Hold a job to its `Deadlines`, which explains the arguments."""
        deadlines = Deadlines(
            self.settings, self.notify, job.description, slots=slots, allowance=allowance
        )
        return JobWatch(job, deadlines, heartbeats, self.find_frozen_worker)
