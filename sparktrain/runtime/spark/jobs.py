"""Running a Spark action on its own thread, so that we can watch it and cancel it alone."""

from __future__ import annotations

import contextlib
import logging
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from sparktrain._util.logging import swallowed
from sparktrain.errors import DataError
from sparktrain.runtime.failures import SparkDiedError, translate
from sparktrain.runtime.spark.cluster import DEFAULT_ARROW_BATCH_ROWS, Cluster
from sparktrain.runtime.spark.jvm import Activity
from sparktrain.runtime.spark.versions import arrow_calls

logger = logging.getLogger(__name__)

T = TypeVar("T")
_CANCEL_SECONDS = 30.0
_GROUP = "spark.jobGroup.id"
# `in_bounded_batches` has done it already, and with any limit Spark weighs a batch after each row.
_UNWEIGHED_BATCHES = {"spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1)}


class SparkJob(Generic[T]):
    """Starts at once. Leaving the `with` cancels whatever is still running.

    `properties` are for this job's tasks alone. Among SQL settings, the session's own win.
    """

    def __init__(
        self,
        cluster: Cluster,
        description: str,
        action: Callable[[], T],
        on_done: Callable[[], None] | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> None:
        from pyspark import InheritableThread

        self.description = description
        self._cluster = cluster
        self._reported: Activity | None = None  # by Spark Connect
        self._tag = f"sparktrain-{uuid.uuid4().hex}"
        self._properties = dict(properties or {})
        if cluster.arrow_batch_rows <= DEFAULT_ARROW_BATCH_ROWS:
            self._properties |= _UNWEIGHED_BATCHES
        self._group = self._tag
        self._error: BaseException | None = None
        self._done, self._on_done = threading.Event(), on_done
        kind: Any = threading.Thread if cluster.is_connect else InheritableThread
        self._thread = kind(target=lambda: self._run(description, action))
        self._thread.name, self._thread.daemon = "sparktrain-job", True
        self._thread.start()

    def __enter__(self) -> SparkJob[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def done(self, wait_seconds: float = 0.0) -> bool:
        # PySpark's own start of the thread calls the JVM, and ends the thread if that is gone.
        return self._done.wait(wait_seconds) or not self._thread.is_alive()

    def result(self) -> T:
        """Of a job that is done."""
        if not self._done.is_set():
            raise SparkDiedError.of()
        if self._error:
            raise translate(self._error) from None
        return self._result

    def activity(self) -> Activity | None:
        """None where Spark doesn't tell."""
        if self._cluster.is_connect:
            return self._reported
        return self._cluster.jvm.activity(self._tag) or self._tracked_activity()

    def executors(self) -> set[str]:
        """Those that run its tasks, as far as Spark tells."""
        return self._cluster.jvm.executors(self._tag) or set()

    def cancel(self) -> None:
        deadline = time.monotonic() + _CANCEL_SECONDS
        # Again and again, since Spark may not have heard of the job yet.
        while not self.done() and time.monotonic() < deadline:
            with swallowed(logger, "cancelling a job, perhaps of a stopped context", Exception):
                if self._cluster.is_connect:
                    self._cluster.spark.interruptTag(self._tag)
                else:
                    self._cluster.spark.sparkContext.cancelJobsWithTag(self._tag)
            self.done(0.1)
        self._thread.join(1.0)

    def _run(self, description: str, action: Callable[[], T]) -> None:
        logger.debug("Starting a job: %s.", description)
        try:
            if self._cluster.is_connect:
                self._cluster.spark.addTag(self._tag)
            else:
                context = self._cluster.spark.sparkContext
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
        """By the public tracker, which is slow, and knows only the job's group."""
        tracker = self._cluster.spark.sparkContext.statusTracker()
        jobs = map(tracker.getJobInfo, tracker.getJobIdsForGroup(self._group))
        ours = {stage for job in jobs if job for stage in job.stageIds}
        active = map(tracker.getStageInfo, sorted(ours.intersection(tracker.getActiveStageIds())))
        stages = [stage for stage in active if stage]
        completed = tuple(stage.numCompletedTasks for stage in stages)
        return Activity(len(stages), sum(stage.numActiveTasks for stage in stages), completed)

    @contextlib.contextmanager
    def _hearing_progress(self) -> Iterator[None]:
        """From Spark 4, Connect reports each query's progress on the thread that runs it."""
        spark: Any = self._cluster.spark
        if not (self._cluster.is_connect and hasattr(spark, "registerProgressHandler")):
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
def supervised(cluster: Cluster) -> Iterator[None]:
    """Around all that one call of the user's asks of Spark, clean-up included."""
    try:
        with _own_interrupts(), arrow_calls():
            yield
    except Exception as error:
        # Once the JVM is gone, any call fails, each in a way of its own.
        if isinstance(error, SparkDiedError | DataError) or cluster.is_alive():
            raise
        raise SparkDiedError.of() from error


@contextlib.contextmanager
def _own_interrupts() -> Iterator[None]:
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
