"""The one rule for how long the driver waits for a job.

A job that has no slot is *queued*, for up to `queueTimeout`. One whose worker is shown to be frozen
is lost after `timeout`. One that is merely quiet may be healthy, so it gets ten times as long, and
any sign of life starts that time again.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from sparktrain.errors import ClusterError
from sparktrain.runtime.failures import NoSlotsError
from sparktrain.runtime.link.heartbeats import Heartbeats
from sparktrain.runtime.settings import Settings
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.frozen_workers import find_frozen_worker
from sparktrain.runtime.spark.jobs import SparkJob
from sparktrain.runtime.spark.jvm import Activity

_QUEUE_NOTICE_SECONDS = 10.0  # a job that has waited this long for slots says so
_QUIET_TIMEOUTS = 10
_LEAST_QUIET_SECONDS = 60.0  # a new Python worker is quiet while it imports
_LOOK_SECONDS = 1.0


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
        began: float,
        *,
        slots: int = 1,
        allowance: float = 0.0,
    ) -> None:
        self._timeout, self._queue_timeout = settings.links.timeout, settings.queue_timeout
        self._notify, self._description, self._slots = notify, description, slots
        self._quiet_limit = max(_QUIET_TIMEOUTS * self._timeout, _LEAST_QUIET_SECONDS) + allowance
        self._activity: Activity | None = None
        self._alive_at = began
        self._unqueued_at = began
        self._searched_at = began
        self._noticed = False

    def saw_life(self, at: float) -> None:
        self._alive_at = max(self._alive_at, at)

    def saw_work(self, at: float) -> None:
        """For a caller that knows better than Spark, and so leaves out `check`."""
        self.saw_life(at)
        self._unqueued_at = at

    def check(self, now: float, activity: Activity | None) -> None:
        """Raises once a deadline has passed. `activity` is None where Spark doesn't tell."""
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
        """The job has waited this long for its slots."""
        if seconds > self._queue_timeout:
            raise NoSlotsError(self._no_slots())
        if seconds > _QUEUE_NOTICE_SECONDS and not self._noticed:
            self._noticed = True
            together = f"{self._slots} task slots to be free at once"
            self._notify(f"Queued: waiting for {together if self._slots > 1 else 'a task slot'}.")

    def search_is_due(self, now: float) -> bool:
        """Whether to look for a frozen worker, which is so after each `timeout` of quiet."""
        if now - max(self._alive_at, self._searched_at) <= self._timeout:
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


class JobWatch:
    """Holds a running job to its `Deadlines`, which explains the arguments.

    Attributes:
        activity: What Spark said of the job at the last look.
    """

    def __init__(
        self,
        cluster: Cluster,
        job: SparkJob,
        heartbeats: Heartbeats | None = None,
        *,
        slots: int = 1,
        allowance: float = 0.0,
    ) -> None:
        self._cluster, self._job, self._heartbeats = cluster, job, heartbeats
        self._looked_at = time.monotonic()
        self.activity: Activity | None = None
        self.deadlines = Deadlines(
            cluster.settings,
            cluster.notify,
            job.description,
            self._looked_at,
            slots=slots,
            allowance=allowance,
        )

    def check(self) -> None:
        """Raises if the job is to be given up. Call it often: it looks only once a second."""
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = now = time.monotonic()
        if self._heartbeats:
            silent = self._heartbeats.take_silent()
            # A host that vanishes leaves its links open, and Spark runs its tasks elsewhere.
            if silent and self._cluster.jvm.is_running(silent.task) is not False:
                name = f"Task {silent.task} ({silent.host})"
                raise frozen(name, self._cluster.settings.links.timeout)
            self.deadlines.saw_life(self._heartbeats.advanced_at)
        self.activity = self._job.activity()
        self.deadlines.check(now, self.activity)
        if self.deadlines.search_is_due(now):
            self._search()

    def wait(self, check: Callable[[], None] = lambda: None) -> None:
        """Until the job has ended, well or not. `check` may raise to end the wait sooner."""
        while not self._job.done(_LOOK_SECONDS):
            self.check()
            check()

    def _search(self) -> None:
        if worker := find_frozen_worker(self._cluster, self._job.done):
            raise ClusterError(f"{worker} is frozen: the system has stopped its process.")


def frozen(who: str, seconds: float) -> ClusterError:
    """A task times its own batches. This is for one that is frozen whole."""
    return ClusterError(f"{who} was silent for {math.ceil(seconds)} s: it is frozen or cut off.")
