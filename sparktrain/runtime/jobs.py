"""A running job, and the one rule for how long the driver waits for it.

A job that has no slot is *queued*, for up to `queueTimeout`. One whose worker is shown to be frozen
is lost after `timeout`. One that is merely quiet may be healthy, so it gets ten times as long, and
any sign of life starts that time again.
"""

from __future__ import annotations

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from sparktrain.errors import ClusterError
from sparktrain.runtime.failures import NoSlotsError
from sparktrain.runtime.link.driver_server import DriverServer
from sparktrain.runtime.settings import Settings

T = TypeVar("T")
_QUEUE_NOTICE_SECONDS = 10.0  # a job that has waited this long for slots says so
_QUIET_TIMEOUTS = 10
_LEAST_QUIET_SECONDS = 60.0  # a new Python worker is quiet while it imports
_LOOK_SECONDS = 1.0


class Activity(NamedTuple):
    """What the scheduler knows of a job."""

    stages: int  # that have been submitted, and are not done
    running: int  # tasks
    counters: tuple[int, ...] = ()  # they change whenever Spark sees work done

    @property
    def is_queued(self) -> bool:
        return self.stages > 0 and self.running == 0


class Job(ABC, Generic[T]):
    """A job that has started. Leaving the `with` cancels whatever is still running.

    Attributes:
        resources: What `cancel` frees, once the tasks have gone.
    """

    def __init__(self, description: str) -> None:
        self.description = description
        self.resources = contextlib.ExitStack()

    def __enter__(self) -> Job[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @abstractmethod
    def done(self, wait_seconds: float = 0.0) -> bool: ...

    @abstractmethod
    def result(self) -> T:
        """Return the result of a job that is done, or raise its error."""

    @abstractmethod
    def activity(self) -> Activity | None:
        """Ask the scheduler how the job is doing. None means that it doesn't tell."""

    @abstractmethod
    def cancel(self) -> None: ...

    def awaits(self, attempt: int) -> bool:
        """Whether the job may still be waiting for this try of a task."""
        return True

    def find_leaving_executor(self) -> str | None:
        """Name an executor that runs one of the tasks, and is being decommissioned."""
        return None


class Deadlines:
    """The deadlines of one job. Its caller gives the time, so that tests can set it.

    Args:
        slots: Those that the job needs at once, if it needs more than any one.
        allowance: The seconds for which the job's work is known to give no sign of life.
    """

    def __init__(
        self,
        settings: Settings,
        notify: Callable[[str], None],
        description: str,
        began: float | None = None,
        *,
        slots: int = 1,
        allowance: float = 0.0,
    ) -> None:
        began = time.monotonic() if began is None else began
        self.timeout, self._queue_timeout = settings.links.timeout, settings.queue_timeout
        self._notify, self._description, self._slots = notify, description, slots
        self._quiet_limit = max(_QUIET_TIMEOUTS * self.timeout, _LEAST_QUIET_SECONDS) + allowance
        self._activity: Activity | None = None
        self._alive_at = began
        self._unqueued_at = began
        self._searched_at = began
        self._noticed = False

    def saw_life(self, at: float) -> None:
        self._alive_at = max(self._alive_at, at)

    def saw_work(self, at: float) -> None:
        """Note that the job runs, for a caller that knows so and leaves out `check`."""
        self.saw_life(at)
        self._unqueued_at = at

    def check(self, now: float, activity: Activity | None) -> None:
        """Raise once a deadline has passed. `activity` is None where Spark doesn't tell."""
        is_queued = activity is not None and activity.is_queued
        if is_queued or activity != self._activity:
            self.saw_life(now)
        self._activity = activity
        if is_queued:
            self.check_queued(now - self._unqueued_at)
            return
        self._unqueued_at = now
        limit = self._quiet_limit + (0 if activity else self._queue_timeout)
        if now - self._alive_at > limit:
            raise ClusterError(
                f"The job for {self._description} showed no sign of life for {limit:.0f} s."
            )

    def check_queued(self, seconds: float) -> None:
        """Give notice, or raise, if `seconds` is long to have waited for slots."""
        if seconds > self._queue_timeout:
            raise NoSlotsError(self._no_slots())
        if seconds > _QUEUE_NOTICE_SECONDS and not self._noticed:
            self._noticed = True
            together = f"{self._slots} task slots to be free at once"
            self._notify(f"Queued: waiting for {together if self._slots > 1 else 'a task slot'}.")

    def search_is_due(self, now: float) -> bool:
        """Whether to look for a frozen worker, which is so after each `timeout` of quiet."""
        if now - max(self._alive_at, self._searched_at) <= self.timeout:
            return False
        self._searched_at = now
        return True

    def _no_slots(self) -> str:
        within = f"within {self._queue_timeout:g} s"
        setting = "raise spark.sparktrain.queueTimeout"
        if self._slots == 1:
            return f"No task slot was free {within}. Stop other jobs, or {setting}."
        return (
            f"{self._slots} task slots were not free at once {within}. Stop other jobs, use fewer "
            f"workers or DistBelief, or {setting}."
        )


class JobWatch(Generic[T]):
    """Holds a running job to its `Deadlines`.

    Attributes:
        activity: What the scheduler said of the job at the last look.
    """

    def __init__(
        self,
        job: Job[T],
        deadlines: Deadlines,
        heartbeats: DriverServer | None,
        find_frozen_worker: Callable[[Callable[[], bool]], str | None],
    ) -> None:
        self.job, self.deadlines = job, deadlines
        self.activity: Activity | None = None
        self._heartbeats, self._find_frozen_worker = heartbeats, find_frozen_worker
        self._looked_at = time.monotonic()

    def check(self) -> None:
        """Raise if the job is to be given up. Call it often: it looks only once a second."""
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = now = time.monotonic()
        job, deadlines = self.job, self.deadlines
        if self._heartbeats:
            silent = self._heartbeats.take_silent(deadlines.timeout)
            # A host that vanishes leaves its links open, and Spark runs its tasks elsewhere.
            if silent and job.awaits(silent.attempt):
                raise frozen_error(f"Task {silent.attempt} ({silent.host})", deadlines.timeout)
            deadlines.saw_life(self._heartbeats.advanced_at)
        self.activity = job.activity()
        deadlines.check(now, self.activity)
        if deadlines.search_is_due(now) and (worker := self._find_frozen_worker(job.done)):
            raise ClusterError(f"{worker} is frozen: the system has stopped its process.")

    def wait(self, check: Callable[[], None] = lambda: None) -> T:
        """Wait for the job's result. `check` may raise to end the wait sooner."""
        while not self.job.done(_LOOK_SECONDS):
            self.check()
            check()
        return self.job.result()


def frozen_error(who: str, seconds: float) -> ClusterError:
    """Make the error for a task that is frozen whole, and so can't time its own batches."""
    return ClusterError(f"{who} was silent for {math.ceil(seconds)} s: it is frozen or cut off.")
