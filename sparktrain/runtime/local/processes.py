"""A job whose tasks are child processes.

A child is a new interpreter. A fork would inherit the locks and thread pools of torch, and
`multiprocessing` would run the user's script again. Its task and its report lie in files that have
no name, so neither side ever blocks on a pipe.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

from sparktrain._util.logging import PACKAGE_LOGGER, log_to_standard_error
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.errors import ClusterError
from sparktrain.kernels import library
from sparktrain.runtime.failures import Failure
from sparktrain.runtime.jobs import Activity, Job
from sparktrain.runtime.link.driver_client import HEARTBEAT_CREDENTIALS, Address, DriverClient
from sparktrain.runtime.pickling import serialize
from sparktrain.runtime.task import AbortJob, Report, Task, TaskRunner
from sparktrain.worker.resources import Resources

_POLL_SECONDS = 0.01
_ORPHAN_SECONDS = 0.2
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as it; it.serve(sys.argv[1])"


class _Assignment(NamedTuple):
    """What a child reads first. The user's objects follow, since loading those may fail."""

    index: int  # type: ignore[assignment]
    cpus: int
    uses_kernels: bool
    log_level: int
    heartbeats: Address | None
    credentials: Credentials


class ProcessJob(Job[list[Report]]):
    """Starts at once. It is done when all children have ended, or one has died."""

    def __init__(
        self,
        partitions: Sequence[Iterable[Any]],
        runner: TaskRunner,
        description: str,
        heartbeats: Address | None,
        cpus: int,
        uses_kernels: bool,
    ) -> None:
        import cloudpickle

        super().__init__(description)
        self._children: list[subprocess.Popen[bytes]] = []
        self._files: list[IO[bytes]] = []
        pickled, log_level = serialize(runner, cloudpickle), PACKAGE_LOGGER.getEffectiveLevel()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.cancel)
            for index, batches in enumerate(partitions):
                file = self.resources.enter_context(tempfile.TemporaryFile())
                link = heartbeats, HEARTBEAT_CREDENTIALS
                pickle.dump(_Assignment(index, cpus, uses_kernels, log_level, *link), file)
                file.write(pickled)
                cloudpickle.dump(batches, file)
                file.seek(0)
                self._files.append(file)
                self._children.append(_spawn(file, cpus))
            on_failure.pop_all()

    def done(self, wait_seconds: float = 0.0) -> bool:
        deadline = time.monotonic() + wait_seconds
        while True:
            codes = [child.poll() for child in self._children]
            if any(codes) or None not in codes:
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)

    def result(self) -> list[Report]:
        for index, child in enumerate(self._children):
            if child.returncode == os.EX_SOFTWARE and (failure := self._report(index).failure):
                raise failure.to_error()
            if code := child.returncode:
                how = f"by signal {-code}" if code < 0 else f"with exit code {code}"
                raise ClusterError(f"Lost a worker: the process of task {index} ended {how}.")
        return [self._report(index) for index in range(len(self._children))]

    def activity(self) -> Activity:
        return Activity(1, sum(child.poll() is None for child in self._children))

    def cancel(self) -> None:
        for child in self._children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with any helper that it has forked
        for child in self._children:
            child.wait()
        self.resources.close()

    def _report(self, index: int) -> Report:
        self._files[index].seek(0)
        if not isinstance(report := pickle.load(self._files[index]), Report):
            raise ClusterError(f"Lost a worker: the process of task {index} ended too soon.")
        return report


def _spawn(file: IO[bytes], cpus: int) -> subprocess.Popen[bytes]:
    # In a session of its own, a child doesn't get the terminal's Ctrl-C. The driver ends it.
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _MAIN, f"{os.getpid()},{file.fileno()}", *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        pass_fds=[file.fileno()],
        env=os.environ | {"OMP_NUM_THREADS": str(cpus)},
        start_new_session=True,
    )


def serve(parent_and_file: str) -> None:
    """Be a child: run the task in the file, and write its report over it."""
    parent, descriptor = map(int, parent_and_file.split(","))
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    with open(descriptor, "r+b") as file:
        given: _Assignment = pickle.load(file)
        log_to_standard_error(given.log_level)
        library.prefer(given.uses_kernels)
        try:
            report, code = _run(given, file), os.EX_OK
        except Exception as error:
            failure = error.failure if isinstance(error, AbortJob) else None
            report = Report(None, (), failure or Failure.of(error, given.index))
            code = os.EX_SOFTWARE
        file.seek(0)
        pickle.dump(report, file)
    os._exit(code)  # a thread may be stuck, and unloading torch takes a second


def _run(given: _Assignment, file: IO[bytes]) -> Report:
    runner: TaskRunner = pickle.load(file)
    index, link = given.index, None
    if given.heartbeats:
        link = DriverClient(given.heartbeats, given.credentials, index, index, runner.timeout)
    resources = Resources(given.cpus, local_task=index)
    return runner.run(Task(index, pickle.load(file), resources, attempt=index, link=link))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)
