"""The life of every task: its heartbeat, watchdog, input, warnings and failure."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from sparktrain._util.blas import blas_threads
from sparktrain._util.logging import swallowed
from sparktrain.collective import Group
from sparktrain.errors import DivergenceError
from sparktrain.pytorch.devices import release_memory
from sparktrain.runtime.failures import DriverLinkError, Failure, InputLostError
from sparktrain.runtime.link.driver_client import DriverClient
from sparktrain.runtime.link.snapshots import DirectLink
from sparktrain.worker.resources import Resources

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 20
_CAUSE_FIRST_SECONDS = 2.0

task_resources: contextvars.ContextVar[Resources] = contextvars.ContextVar("task_resources")


def current_resources() -> Resources:
    """Return what this thread's task was given. Outside a task, that is one core."""
    return task_resources.get(Resources())


class Barrier(NamedTuple):
    """How the tasks of a barrier job can meet without the driver."""

    host: str
    all_gather: Callable[[str], list[str]]


class Task:
    """What a job's work is given, once for each partition.

    Attributes:
        index: The number of the partition, which for a rank is its rank.
        batches: The partition's input. Reading it counts as advancing.
        attempt: A number that no other try of any of the job's tasks has.
        link: The link to the driver, if there is one.
        is_relayed: Whether that link ends at a relay, which takes no weights.
        in_driver: Whether the task runs in the thread that the user called us from.
        group: The ranks of a job of ranks, once they have met.
        output: Rows that the work leaves for a lazy map. They go out once all input is read.
        result: What the work returned. A work that sets it sooner delivers it even if it fails.
    """

    def __init__(
        self,
        index: int,
        batches: Iterable[Any],
        resources: Resources,
        *,
        attempt: int = 0,
        link: DriverClient | DirectLink | None = None,
        barrier: Barrier | None = None,
        in_driver: bool = False,
    ) -> None:
        self.index, self.resources, self.attempt = index, resources, attempt
        self.link, self.barrier, self.in_driver = link, barrier, in_driver
        self.is_relayed = False
        self.batches = iter(batches) if in_driver else self._read(batches)
        self.group: Group | None = None
        self.output: Iterable[pa.RecordBatch] = ()
        self.result: Any = None
        self.advanced_at = time.monotonic()
        self._caught: list[warnings.WarningMessage] = []
        self._ticking = threading.Lock()

    @property
    def state_link(self) -> DriverClient | DirectLink | None:
        """The link that snapshots travel over. With none, they go through Spark."""
        return None if self.is_relayed else self.link

    def tick(self) -> None:
        """Show that the work is advancing, so that nobody takes it for a hang."""
        self.advanced_at = time.monotonic()
        if self.group:
            with self._ticking:
                self.group.engine.mesh.keep_alive()

    @contextlib.contextmanager
    def recording_warnings(self) -> Iterator[None]:
        """Keep the user's warnings for the driver, since few people read an executor's log."""
        with warnings.catch_warnings(record=True) as self._caught:
            warnings.simplefilter("default", UserWarning)
            yield

    def take_warnings(self) -> list[str]:
        """Return the warnings that were recorded since the last call."""
        messages = {str(one.message) for one in self._caught if one.category is UserWarning}
        self._caught.clear()
        return sorted(messages)[:_MOST_WARNINGS]

    def _read(self, batches: Iterable[Any]) -> Iterator[Any]:
        # A Python worker outlives its executor, or a failed fetch, and must not blame the user.
        try:
            for batch in batches:
                self.tick()
                yield batch
        except (EOFError, OSError, pa.ArrowInvalid) as error:
            raise InputLostError(f"Task {self.index} stopped getting its rows: {error!r}") from None


class Report(NamedTuple):
    """How a task ended. It reaches the driver as the job's result, and never over a socket."""

    result: Any
    warnings: Sequence[str]
    failure: Failure | None


class AbortJob(Exception):
    """A rank has failed, and only the end of its process will free the others."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class TaskRunner:
    """Runs `work` in a task. An error is reported and not raised, or Spark would try again.

    Attributes:
        must_advance: Whether the work calls `Task.tick`, and so is stuck after `timeout` without.
        is_rank: Whether other tasks wait for this one, so that the driver must hear of its end.
    """

    work: Callable[[Task], Any]
    timeout: float
    must_advance: bool = False
    is_rank: bool = False

    def run(self, task: Task) -> Report:
        with self._beating(task), task.recording_warnings(), blas_threads(task.resources.cpus):
            failure = self._watch(task) if self.must_advance else self._call(task)
            if self.is_rank:
                _tell_end(task, failure)
        if not (failure and (self.must_advance or self.is_rank)):
            for _ in task.batches:  # Spark discards a Python worker that leaves input unread
                pass
        if self.is_rank:
            release_memory()  # only now is no traceback holding the work's tensors
        return Report(task.result, task.take_warnings(), failure)

    def _call(self, task: Task) -> Failure | None:
        task_resources.set(task.resources)
        try:
            task.result = self.work(task)
        except BaseException as error:
            logger.info("Task %d failed: %r", task.index, error)
            return Failure.of(error, task.index)
        return None

    def _watch(self, task: Task) -> Failure | None:
        """Python can't stop a thread, so the work gets one that can be left behind."""
        ended: list[Failure | None] = []
        thread = threading.Thread(
            target=lambda: ended.append(self._call(task)), name="sparktrain-work", daemon=True
        )
        thread.start()
        while thread.is_alive():
            thread.join(self._beat_seconds)
            if self.is_rank and _is_waiting(task):
                task.advanced_at = time.monotonic()
            is_silent = time.monotonic() - task.advanced_at > self.timeout
            if is_silent and (frame := sys._current_frames().get(thread.ident or 0)):
                return Failure.of_silence(frame, task.index, self.timeout)
        return ended[0]

    @contextlib.contextmanager
    def _beating(self, task: Task) -> Iterator[None]:
        """Spark can't tell a slow Python worker from a frozen one, but heartbeats can."""
        ended = threading.Event()

        def beat() -> None:
            told = task.advanced_at
            while not ended.is_set():
                advanced, told = task.advanced_at != told, task.advanced_at
                try:
                    if isinstance(task.link, DriverClient):
                        task.link.beat(advanced=advanced)
                except DriverLinkError as error:
                    logger.info("A heartbeat was lost: %s", error)
                    if not self.is_rank:  # it works all the same, and is watched less closely
                        return
                ended.wait(self._beat_seconds)
            if isinstance(task.link, DriverClient):
                task.link.close()

        threading.Thread(target=beat, name="sparktrain-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    @property
    def _beat_seconds(self) -> float:
        return min(self.timeout / 10, 1.0)


def _is_waiting(task: Task) -> bool:
    """Whether a rank is in a wait that has its own deadline, as while it meets the others."""
    with_driver = isinstance(task.link, DriverClient) and task.link.is_busy
    return with_driver or task.group is None or task.group.engine.mesh.busy


def _tell_end(task: Task, failure: Failure | None) -> None:
    """Tell the driver how a rank ended, by the link or else by failing the whole job."""
    # All ranks diverge together, so the job can end in peace, with its last snapshot.
    ends_in_peace = not failure or failure.kind == DivergenceError.__name__
    is_told = False
    if isinstance(task.link, DriverClient) and task.link.has_connected:
        # The driver would end the job on hearing of it, and that snapshot may be the job's result.
        news = "" if not failure or (ends_in_peace and task.is_relayed) else failure.encode()
        with swallowed(logger, "telling the driver of the end", DriverLinkError):
            task.link.ask("end", failure=news)
            is_told = True
    if not failure or ends_in_peace:
        return
    if failure.is_stuck or not is_told:
        # Spark tells only of the first task to raise, which should be the cause.
        time.sleep(0 if failure.is_cause else _CAUSE_FIRST_SECONDS)
        raise AbortJob(failure)


def read_reports(reports: Iterable[bytes | Report], warned: set[str] | None = None) -> list[Any]:
    """Return the tasks' results, give their warnings, and raise the first failure."""
    warned, results = set() if warned is None else warned, []
    for one in reports:
        report: Report = one if isinstance(one, Report) else pickle.loads(one)
        if report.failure:
            raise report.failure.to_error()
        warn_once(report.warnings, warned)
        results.append(report.result)
    return results


def warn_once(messages: Iterable[str], warned: set[str]) -> None:
    """Give those of the tasks' warnings that aren't in `warned` yet."""
    for message in messages:
        if message not in warned and len(warned) < _MOST_WARNINGS:
            warned.add(message)
            warnings.warn(message, stacklevel=2)
