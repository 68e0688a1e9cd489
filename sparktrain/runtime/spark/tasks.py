"""Our side of a Python worker of Spark: loading a job, and running its task."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import os
import pickle
import secrets
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from sparktrain._util.logging import log_to_standard_error
from sparktrain.collective.rendezvous.addresses import host_of
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.kernels import library
from sparktrain.pytorch.devices import release_memory
from sparktrain.runtime.link.driver_client import DriverClient
from sparktrain.runtime.outbox import note_encryption
from sparktrain.runtime.task import AbortJob, Barrier, Task, TaskRunner, task_resources
from sparktrain.worker.resources import Resources

# A job's local property, since the tasks of a cached frame run again as part of later jobs.
HEARTBEATS_PROPERTY = "sparktrain.heartbeats"
REPORT = pa.field("report", pa.binary())


class DriverFacts(NamedTuple):
    """What a task can't find out by itself, so that each job's function brings it along."""

    log_level: int
    is_local: bool
    uses_kernels: bool
    encrypts_disks: bool
    secret: bytes  # of the heartbeats. Spark logs a job's properties, so it isn't among them.
    failure_tag: str


_facts: DriverFacts
# The functions that stay loaded, so that the next task starts warm, with the stage that used each.
_loaded: dict[str, tuple[Any, int]] = {}


def load(token: str, payload: Any, facts: tuple[Any, ...]) -> Any:
    """Load a job's function from bytes, or a broadcast of them, that came through Spark itself."""
    from pyspark import TaskContext

    global _facts
    _facts = DriverFacts(*facts)
    log_to_standard_error(_facts.log_level)
    note_encryption(_facts.encrypts_disks)
    library.prefer(_facts.uses_kernels)
    context: Any = TaskContext.get()
    if context is None:  # on a Connect server's own machine
        _freeze_imports()
        return pickle.loads(payload)
    gpus, stage = context.resources().get("gpu"), context.stageId()
    local_task = context.partitionId() if _facts.is_local else None
    task_resources.set(Resources(context.cpus(), tuple(gpus.addresses) if gpus else (), local_task))

    if token in _loaded:
        work = _loaded[token][0]
    else:
        # One stage may score with several models, and then needs them all.
        for other in [other for other, (_, used_in) in _loaded.items() if used_in != stage]:
            del _loaded[other]
            release_memory()
        work = pickle.loads(payload if isinstance(payload, bytes) else payload.value)
        _freeze_imports()
    if getattr(work, "stays_loaded", False):
        _loaded[token] = work, stage
    return work


def forget() -> None:
    """Drop the functions that have stayed loaded."""
    _loaded.clear()
    release_memory()


def current_task(batches: Iterable[Any], timeout: float, *, in_barrier: bool = False) -> Task:
    """Describe the task that this Python worker is running."""
    from pyspark import BarrierTaskContext, TaskContext

    context: Any = (BarrierTaskContext if in_barrier else TaskContext).get()
    index, attempt = context.partitionId(), context.taskAttemptId()
    task = Task(index, batches, task_resources.get(), attempt=attempt)
    if in_barrier:
        task.barrier = Barrier(host_of(context.getTaskInfos()[index].address), context.allGather)
    if address := context.getLocalProperty(HEARTBEATS_PROPERTY):
        host, port = json.loads(address)
        # Two maps in one stage share the task's number, though each has a process of its own.
        number = secrets.randbits(32)
        task.link = DriverClient((host, port), Credentials(_facts.secret), number, attempt, timeout)
    return task


@dataclass(frozen=True)
class ArrowTask:
    """A function for `mapInArrow`. It yields the task's output, and then a row with its report."""

    runner: TaskRunner
    schema: pa.Schema  # of the output, without the report
    in_barrier: bool = False

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        task = current_task(batches, self.runner.timeout, in_barrier=self.in_barrier)
        try:
            report = self.runner.run(task)
        except AbortJob as abort:
            raise abort.failure.to_exception(_facts.failure_tag) from None
        names = [*self.schema.names, REPORT.name]
        for batch in () if report.failure and not report.result else task.output:
            yield pa.record_batch([*batch.columns, pa.nulls(len(batch), REPORT.type)], names)
        nothing = [pa.nulls(1, field.type) for field in self.schema]
        yield pa.record_batch([*nothing, pa.array([pickle.dumps(report)], REPORT.type)], names)


def name_stopped_workers(task: Task) -> list[str]:
    """Name this executor's Python workers that the system has stopped, as by SIGSTOP."""
    states, parents = {}, {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):  # the process has ended
            state, parent, *_ = path.read_bytes().rpartition(b")")[2].split()
            states[int(path.parent.name)] = state
            parents[int(path.parent.name)] = int(parent)
    executor = parents.get(os.getppid())  # it has a daemon for each kind of worker
    stopped = (pid for pid, state in states.items() if state == b"T")
    ours = (pid for pid in stopped if parents.get(parents[pid], -1) == executor)
    return [f"Python worker {pid} ({socket.gethostname()})" for pid in ours]


@functools.cache  # once in a process; gc.get_freeze_count would walk through all that is frozen
def _freeze_imports() -> None:
    """PySpark collects garbage after each task, which takes 50 ms over all imported modules."""
    gc.collect()
    gc.freeze()
