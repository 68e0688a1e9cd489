"""A job whose ranks are child processes.

A child is a new interpreter. A fork would inherit the locks and thread pools of torch, and
`multiprocessing` would run the user's script again. The work and the reports lie in files that have
no name, so neither side ever blocks on a pipe.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from typing import IO, Any, NoReturn

from sparktrain._util.logging import PACKAGE_LOGGER, log_to_standard_error
from sparktrain.errors import ClusterError, ConfigurationError
from sparktrain.kernels import library
from sparktrain.runtime.failures import Failure
from sparktrain.runtime.jobs import Activity, Job
from sparktrain.runtime.pickling import serialize_by
from sparktrain.runtime.task import AbortJob, Report, Task, TaskRunner
from sparktrain.worker.resources import Resources

_POLL_SECONDS = 0.01
_ORPHAN_SECONDS = 0.2
_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from {} import serve; serve{}"

_is_child = False


class ProcessJob(Job[list[Report]]):
    """Starts at once. It is done when all children have ended, or one has died."""

    def __init__(
        self, ranks: int, runner: TaskRunner, description: str, cpus: int, uses_kernels: bool
    ) -> None:
        if _is_child:  # or each child would start children of its own, without end
            raise ConfigurationError(
                "A worker's process can't start workers. It imports the modules that your classes "
                "come from, so move a fit at the top level of one into a function."
            )
        super().__init__(description)
        self._children: list[subprocess.Popen[bytes]] = []
        self._reports: list[IO[bytes]] = []
        with contextlib.ExitStack() as on_failure, tempfile.TemporaryFile() as work:
            on_failure.callback(self.cancel)
            work.write(serialize_by(_dumps, (runner, uses_kernels)))
            work.flush()
            for rank in range(ranks):
                self._reports.append(self.resources.enter_context(tempfile.TemporaryFile()))
                self._children.append(_spawn(rank, cpus, work, self._reports[rank]))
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
        reports = []
        for rank, (child, file) in enumerate(zip(self._children, self._reports, strict=True)):
            if (code := child.returncode) is None:  # a later one has died
                continue
            file.seek(0)
            if code < 0 or not (pickled := file.read()):
                how = f"by signal {-code}" if code < 0 else f"with exit code {code}"
                raise ClusterError(f"Lost a worker: the process of rank {rank} ended {how}.")
            reports.append(pickle.loads(pickled))
            if code:
                raise reports[-1].failure.to_error()
        return reports

    def activity(self) -> Activity:
        return Activity(1, sum(child.poll() is None for child in self._children))

    def cancel(self) -> None:
        for child in self._children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with any helper that it has forked
        for child in self._children:
            child.wait()
        self.resources.close()


def _dumps(value: Any) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Keeps the file names of the user's code, which cloudpickle drops and errors show."""

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, types.CodeType):
                return marshal.loads, (marshal.dumps(obj),)
            return super().reducer_override(obj)

    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def _spawn(rank: int, cpus: int, work: IO[bytes], report: IO[bytes]) -> subprocess.Popen[bytes]:
    files = work.fileno(), report.fileno()
    arguments = rank, cpus, *files, os.getpid(), PACKAGE_LOGGER.getEffectiveLevel()
    # As on Spark, all ranks must agree on the hash of a string, and so on the order of a set.
    environment = {"PYTHONHASHSEED": "0", **os.environ, "OMP_NUM_THREADS": str(cpus)}
    environment.setdefault("PYTHONBREAKPOINT", f"{__name__}.refuse_breakpoint")
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _MAIN.format(__name__, arguments), *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        pass_fds=files,
        env=environment,
        start_new_session=True,  # so it doesn't get the terminal's Ctrl-C. The driver ends it.
    )


def serve(rank: int, cpus: int, work: int, report: int, parent: int, log_level: int) -> NoReturn:
    """Be a child: run the task in the file `work`, and write how it ended to the file `report`."""
    global _is_child
    _is_child = True
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    log_to_standard_error(log_level)
    try:
        with mmap.mmap(work, 0, access=mmap.ACCESS_READ) as pickled:
            runner, uses_kernels = pickle.loads(pickled)
        library.prefer(uses_kernels)
        ended, code = runner.run(Task(rank, (), Resources(cpus, local_task=rank))), 0
    except AbortJob as abort:
        ended, code = Report(None, (), abort.failure), 1
    except (Exception, SystemExit) as error:  # loading the work imports the user's modules
        ended, code = Report(None, (), Failure.of(error, rank)), 1
    with open(report, "wb") as file:
        file.write(pickle.dumps(ended))
    os._exit(code)  # a thread may be stuck, and unloading torch takes a second


def refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    raise ConfigurationError(
        "breakpoint() can't stop in a worker's process, which has no terminal. With "
        "strategy=st.RingAllReduce(workers=1), the fit runs in your own."
    )


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)
