"""Running a Spark action on its own thread, so that we can watch it and cancel it alone."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from sparktrain._util.logging import swallowed
from sparktrain.runtime.failures import SparkDiedError
from sparktrain.runtime.jobs import Activity, Job
from sparktrain.runtime.spark.end_reasons import raise_if_killed_for_memory, translate
from sparktrain.runtime.spark.jvm import Jvm

logger = logging.getLogger(__name__)

T = TypeVar("T")
_CANCEL_SECONDS = 30.0
_GROUP = "spark.jobGroup.id"


class SparkJob(Job[T]):
    """Starts at once.

    `properties` are for this job's tasks alone. Among SQL settings, the session's own win.
    """

    def __init__(
        self,
        jvm: Jvm,
        description: str,
        action: Callable[[], T],
        on_done: Callable[[], None] | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> None:
        from pyspark import InheritableThread

        super().__init__(description)
        self._jvm, self._spark, self._is_connect = jvm, jvm.spark, jvm.is_absent
        self._executors: set[str] | None = None
        self._reported: Activity | None = None  # by Spark Connect
        self._tag = f"sparktrain-{uuid.uuid4().hex}"
        self._properties = dict(properties or {})
        self._group = self._tag
        self._began = time.time()
        self._error: BaseException | None = None
        self._done, self._on_done = threading.Event(), on_done
        kind: Any = threading.Thread if self._is_connect else InheritableThread
        self._thread = kind(target=lambda: self._run(description, action))
        self._thread.name, self._thread.daemon = "sparktrain-job", True
        self._thread.start()

    def __exit__(self, *raised: Any) -> None:
        self.cancel()
        raise_if_killed_for_memory(raised[1], self._spark, lambda: self._jvm.losses(self._began))

    def done(self, wait_seconds: float = 0.0) -> bool:
        # PySpark's own start of the thread calls the JVM, and ends the thread if that is gone.
        return self._done.wait(wait_seconds) or not self._thread.is_alive()

    def result(self) -> T:
        if not self._done.is_set():
            raise SparkDiedError.of()
        if self._error:
            raise translate(self._error) from None
        return self._result

    def activity(self) -> Activity | None:
        if self._is_connect:
            return self._reported
        return self._jvm.activity(self._tag) or self._tracked_activity()

    def awaits(self, attempt: int) -> bool:
        return self._jvm.is_running(attempt) is not False

    def find_leaving_executor(self) -> str | None:
        self._executors = self._executors or self._jvm.executors(self._tag) or set()
        leaving = (one for one in self._executors if self._jvm.takes_tasks(one) is False)
        return min(leaving, default=None)

    def cancel(self) -> None:
        deadline = time.monotonic() + _CANCEL_SECONDS
        # Again and again, since Spark may not have heard of the job yet.
        while not self.done() and time.monotonic() < deadline:
            with swallowed(logger, "cancelling a job, perhaps of a stopped context", Exception):
                if self._is_connect:
                    self._spark.interruptTag(self._tag)
                else:
                    self._spark.sparkContext.cancelJobsWithTag(self._tag)
            self.done(0.1)
        self._thread.join(1.0)
        self.resources.close()

    def _run(self, description: str, action: Callable[[], T]) -> None:
        logger.debug("Starting a job: %s.", description)
        try:
            if self._is_connect:
                self._spark.addTag(self._tag)
            else:
                context = self._spark.sparkContext
                context.addJobTag(self._tag)
                self._group = context.getLocalProperty(_GROUP) or self._tag
                context.setLocalProperty(_GROUP, self._group)
                context.setJobDescription(f"sparktrain: {description}")
                for name, value in self._properties.items():
                    context.setLocalProperty(name, value)
            with self._hearing_progress():
                self._result = action()
        except BaseException as error:
            logger.debug("A job ended with %s: %s.", type(error).__name__, description)
            self._error = error
        finally:
            self._done.set()
            if self._on_done:
                self._on_done()

    def _tracked_activity(self) -> Activity:
        """Ask the public tracker, which is slow, and knows only the job's group."""
        tracker = self._spark.sparkContext.statusTracker()
        jobs = map(tracker.getJobInfo, tracker.getJobIdsForGroup(self._group))
        ours = {stage for job in jobs if job for stage in job.stageIds}
        active = map(tracker.getStageInfo, sorted(ours.intersection(tracker.getActiveStageIds())))
        stages = [stage for stage in active if stage]
        completed = tuple(stage.numCompletedTasks for stage in stages)
        return Activity(len(stages), sum(stage.numActiveTasks for stage in stages), completed)

    @contextlib.contextmanager
    def _hearing_progress(self) -> Iterator[None]:
        """From Spark 4, Connect reports each query's progress on the thread that runs it."""
        spark = self._spark
        if not (self._is_connect and hasattr(spark, "registerProgressHandler")):
            yield
            return

        def hear(stages: Any, inflight_tasks: int, **_: object) -> None:
            if threading.current_thread() is self._thread:
                begun = [stage for stage in stages or () if not stage.done]
                done = tuple(x.num_completed_tasks + x.num_bytes_read for x in stages or ())
                self._reported = Activity(len(begun), inflight_tasks, done)

        spark.registerProgressHandler(hear)
        try:
            yield
        finally:
            spark.removeProgressHandler(hear)


@contextlib.contextmanager
def own_interrupts() -> Iterator[None]:
    """Set aside PySpark's handler of Ctrl-C, which would cancel other people's jobs too."""
    handler = signal.getsignal(signal.SIGINT)
    ours = threading.current_thread() is threading.main_thread()
    ours = ours and getattr(handler, "__module__", "").startswith("pyspark")
    if ours:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, handler)
