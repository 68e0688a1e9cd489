"""Layers that misbehave, or report what they see. Workers import this module."""

import os
import signal
import time
from pathlib import Path

import numpy as np

from sparktrain import nn


class Identity(nn.Module):
    def forward(self, x):
        return x

    def backward(self, grad):
        return grad


class Saboteur(Identity):
    """Acts in the backward pass of one step (from 1) on one rank."""

    def __init__(self, rank, step):
        self.target = step - 1, rank

    def backward(self, grad):
        step_and_rank = tuple(self.replica_context.stream[2:4])
        return self.sabotage(grad) if step_and_rank == self.target else grad


class Poisons(Saboteur):
    def sabotage(self, grad):
        return np.full_like(grad, np.inf)


class Raises(Saboteur):
    def sabotage(self, grad):
        raise ZeroDivisionError("the layer's own complaint")


class Sleeps(Saboteur):
    def sabotage(self, grad):
        time.sleep(3600)


class WaitsForFile(Saboteur):
    def __init__(self, rank, step, path):
        super().__init__(rank, step)
        self.path = str(path)

    def sabotage(self, grad):
        deadline = time.monotonic() + 30
        while not os.path.exists(self.path):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.path} never came")
            time.sleep(0.01)
        return grad


class CountsThreads(Identity):
    """Leaves a file named after its process and the threads that BLAS may use there."""

    def __init__(self, folder):
        self.folder = str(folder)

    def forward(self, x):
        Path(self.folder, f"{os.getpid()}-{blas_thread_count()}").touch()
        return x


def blas_thread_count():
    from threadpoolctl import threadpool_info

    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    return max(pool["num_threads"] for pool in pools if "scipy.libs" not in pool["filepath"])


class Counts(Identity):
    """Has a buffer of each aggregation."""

    def __init__(self):
        self.rows = nn.Buffer(0, aggregation="SUM")
        self.level = nn.Buffer(0.0, aggregation="MEAN")
        self.steps = nn.Buffer(0, aggregation="ONLY_FIRST_REPLICA")

    def forward(self, x):
        if self.training:
            self.rows.value += len(x)
            self.level.value += 0.5 * (x.mean() - self.level.value)
            self.steps.value += 1
        return x


class Stalls(Saboteur):
    """Sleeps once, and leaves a file to show it."""

    def __init__(self, rank, step, seconds, path):
        super().__init__(rank, step)
        self.seconds, self.path = seconds, str(path)

    def sabotage(self, grad):
        if not os.path.exists(self.path):
            Path(self.path).touch()
            time.sleep(self.seconds)
        return grad


class Dies(Saboteur):
    """Kills its Python worker, or the executor above it, once. `path` shows that it did."""

    def __init__(self, rank, step, path, executor=False):
        super().__init__(rank, step)
        self.path, self.executor = str(path), executor

    def sabotage(self, grad):
        if not os.path.exists(self.path):
            Path(self.path).write_text(str(time.time()))
            if self.executor:
                stat = Path(f"/proc/{os.getppid()}/stat").read_text()  # of PySpark's daemon
                os.kill(int(stat.rpartition(")")[2].split()[1]), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        return grad


class Freezes(Saboteur):
    """Stops its whole Python worker, once."""

    def __init__(self, rank, step, path):
        super().__init__(rank, step)
        self.path = str(path)

    def sabotage(self, grad):
        signal_once(self.path, signal.SIGSTOP)
        return grad


class Paced(Identity):
    """Makes each batch take a while, for as long as `path` is not there."""

    def __init__(self, seconds, path="/nowhere"):
        self.seconds, self.path = seconds, str(path)

    def forward(self, x):
        if not os.path.exists(self.path):
            time.sleep(self.seconds)
        return x


def signal_once(path, number):
    """To this process. `path` shows that it was sent."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), number)


class WaitsForItsCopy(Identity):
    """One task goes on only once Spark has started a second attempt of it, so both finish."""

    def __init__(self, folder):
        self.folder = str(folder)

    def backward(self, grad):
        if tuple(self.replica_context.stream[2:4]) == (6, 1):
            Path(self.folder, str(os.getpid())).touch()
            deadline = time.monotonic() + 60
            while len(os.listdir(self.folder)) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
        return grad


class Firewalled(Identity):
    """In a Python worker that has loaded it, no rank can dial another while `path` is there."""

    def __init__(self, path):
        self.path = str(path)

    def __setstate__(self, state):
        from sparktrain.collective.rendezvous import connections, join

        def dial(*arguments):
            if os.path.exists(state["path"]):
                raise ConnectionRefusedError("a firewall is in the way")
            return connections.dial(*arguments)

        vars(self).update(state)
        if os.environ.get("SPARK_PYTHON_RUNTIME"):
            join.dial = dial
