"""Running a Spark action on its own thread, so that we can watch it and cancel it alone."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from sparktrain.spark.cluster import Cluster
from sparktrain.spark.failures import translate

T = TypeVar("T")
QUEUE_NOTICE_SECONDS = 10.0  # a job that has waited this long for slots says so
_CANCEL_SECONDS = 30.0
# Set for our jobs alone, unless the session sets it. Spark's 64 MiB take fresh memory for each
# batch. And with any limit it weighs the batch after each row, which is slow for narrow rows.
_ARROW_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_SMALL_BATCHES, _NO_LIMIT = "4m", str(2**31 - 1)


class Job(Generic[T]):
    """Starts at once. Leaving the `with` cancels whatever is still running.

    `narrow` says that the rows which Python reads hold no arrays.
    """

    def __init__(
        self,
        cluster: Cluster,
        description: str,
        action: Callable[[], T],
        on_done: Callable[[], None] | None = None,
        *,
        narrow: bool = False,
    ) -> None:
        from pyspark import InheritableThread

        self._cluster, self._tag = cluster, f"sparktrain-{uuid.uuid4().hex}"
        self._batch_bytes = _NO_LIMIT if narrow else _SMALL_BATCHES
        self._error: BaseException | None = None
        self._done, self._on_done = threading.Event(), on_done
        kind: Any = threading.Thread if cluster.is_connect else InheritableThread
        self._thread = kind(target=lambda: self._run(description, action))
        self._thread.name, self._thread.daemon = "sparktrain-job", True
        self._thread.start()

    def __enter__(self) -> Job[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def done(self, wait_seconds: float = 0.0) -> bool:
        return self._done.wait(wait_seconds)

    def result(self) -> T:
        while not self.done(1.0):
            pass
        if self._error:
            raise translate(self._error) from None
        return self._result

    def has_running_tasks(self) -> bool:
        return self._cluster.running_tasks(self._tag) > 0

    def cancel(self) -> None:
        deadline = time.monotonic() + _CANCEL_SECONDS
        # Again and again, since Spark may not have heard of the job yet.
        while not self.done() and time.monotonic() < deadline:
            with contextlib.suppress(Exception):  # the context may have been stopped
                if self._cluster.is_connect:
                    self._cluster.spark.interruptTag(self._tag)
                else:
                    self._cluster.spark.sparkContext.cancelJobsWithTag(self._tag)
            self.done(0.1)
        self._thread.join(1.0)

    def _run(self, description: str, action: Callable[[], T]) -> None:
        try:
            if self._cluster.is_connect:
                self._cluster.spark.addTag(self._tag)
            else:
                context = self._cluster.spark.sparkContext
                context.addJobTag(self._tag)
                context.setJobDescription(f"sparktrain: {description}")
                context.setLocalProperty(_ARROW_BATCH_BYTES, self._batch_bytes)
            self._result = action()
        except BaseException as error:
            self._error = error
        finally:
            self._done.set()
            if self._on_done:
                self._on_done()


def run_job(
    cluster: Cluster, description: str, action: Callable[[], T], *, narrow: bool = False
) -> T:
    with Job(cluster, description, action, narrow=narrow) as job:
        return job.result()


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
