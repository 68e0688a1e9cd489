"""Looking on the executors for Python workers that the system has stopped, as by SIGSTOP.

One that runs a user's UDF, or that stopped before our code began, sends no heartbeats to miss.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from sparktrain._util.logging import swallowed
from sparktrain.runtime.spark import shipping
from sparktrain.runtime.spark.cluster import Cluster
from sparktrain.runtime.spark.jobs import SparkJob

logger = logging.getLogger(__name__)

_SEARCH_SECONDS = 10.0
_MOST_TASKS = 256

# A stopped worker may be another job's, and must not cost a slow one all of its restarts.
_reported: set[str] = set()


def find_frozen_worker(cluster: Cluster, is_needless: Callable[[], bool]) -> str | None:
    """The name of one that was not found before. The search needs a free slot, and is brief."""
    tasks = min(cluster.slots() or 1, _MOST_TASKS)
    deadline = time.monotonic() + _SEARCH_SECONDS
    found: set[str] = set()
    with (
        swallowed(logger, "looking for frozen workers", Exception),
        shipping.task(cluster, _search) as task,
    ):
        names = cluster.spark.range(tasks, numPartitions=tasks).mapInArrow(task, "name string")
        with SparkJob(cluster, "looking for frozen workers", names.collect) as job:
            while not job.done(0.1):
                if is_needless() or time.monotonic() > deadline:
                    return None
            found = {row.name for row in job.result()} - _reported
    _reported.update(found)
    return min(found, default=None)


def _search(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for _ in batches:  # Spark discards a Python worker that leaves input unread
        pass
    host = socket.gethostname()
    names = [f"Python worker {pid} ({host})" for pid in _stopped_siblings()]
    yield pa.record_batch([pa.array(names, pa.string())], ["name"])


def _stopped_siblings() -> list[int]:
    """Among all that this executor has started. It has a daemon for each kind of worker."""
    states, parents = {}, {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):  # the process has ended
            state, parent, *_ = path.read_bytes().rpartition(b")")[2].split()
            states[int(path.parent.name)] = state
            parents[int(path.parent.name)] = int(parent)
    executor = parents.get(os.getppid())
    stopped = (pid for pid, state in states.items() if state == b"T")
    return [pid for pid in stopped if parents.get(parents[pid], -1) == executor]
