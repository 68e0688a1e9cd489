"""Carrying a failure from a worker to the driver, and telling Spark's own failures apart."""

from __future__ import annotations

import json
import os
import re
import socket
import sysconfig
import traceback
import uuid
from dataclasses import asdict, dataclass
from types import FrameType
from typing import Any

from sparktrain import errors
from sparktrain.collective.rendezvous.addresses import PortsTakenError
from sparktrain.collective.rendezvous.join import UnreachableError
from sparktrain.collective.transport.alarms import PeerRaisedError
from sparktrain.data.shards.shard import RowsChangedError
from sparktrain.errors import ClusterError, CollectiveError, SparkTrainError, WorkerError
from sparktrain.kernels.library import KernelsUnavailableError
from sparktrain.runtime.spark.end_reasons import is_loss, reason_for

MARKER = "sparktrain-failure:"
# It stands before a failure in Spark's error, so that no text of a user's can pass for one.
TAG = uuid.uuid4().hex
_TOO_FEW_SLOTS = re.compile(r"([\w.]+\.BarrierJobSlotsNumberCheckFailed: )?\[SPARK-24819\]")
_FATAL = re.compile(r"java\.lang\.(OutOfMemoryError|StackOverflowError)[^\n]{0,80}")


class DriverLinkError(ClusterError):
    """A worker could not reach the driver's listener, or was cut off from it."""


class InputLostError(ClusterError):
    """The executor stopped sending a task its rows. Spark knows why."""


_EFFECTS = (
    "CollectiveError",
    "CollectiveTimeoutError",
    "InputLostError",
    "PeerRaisedError",
    "UnreachableError",
)
_KINDS: dict[str, type[SparkTrainError]] = {
    kind.__name__: kind
    for kind in (
        *vars(errors).values(),
        DriverLinkError,
        InputLostError,
        KernelsUnavailableError,
        PeerRaisedError,
        PortsTakenError,
        RowsChangedError,
        UnreachableError,
    )
    if isinstance(kind, type) and issubclass(kind, SparkTrainError)
}


@dataclass(frozen=True)
class Failure:
    """An error on a worker, as plain data.

    It has one form on every road to the driver: a socket, a row of a job's result, or the message
    of a task's exception. That is `encode`, which `find` reads back.
    """

    kind: str
    message: str
    rank: int
    host: str
    traceback: str = ""
    culprit: int | None = None  # the rank at fault, if it is another

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Failure:
        host, kind = socket.gethostname(), type(error).__name__
        trace = "".join(traceback.format_exception(error))[-20_000:]
        if isinstance(error, SparkTrainError) and kind in _KINDS:
            return cls(kind, str(error), rank, host, trace, getattr(error, "rank", None))
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((one for one in reversed(frames) if _is_users(one.filename)), frames[-1])
        message = (
            f"{kind}: {str(error)[:2000]}\n  on rank {rank} ({host}), in "
            f"{frame.name}, {frame.filename} line {frame.lineno}. See `.traceback` for more."
        )
        return cls("WorkerError", message, rank, host, trace)

    @classmethod
    def of_silence(cls, stuck_in: FrameType, rank: int, seconds: float) -> Failure:
        stack = traceback.extract_stack(stuck_in)
        host = socket.gethostname()
        message = (
            f"Rank {rank} ({host}) was silent for {seconds:g} s, in {stack[-1].name}, "
            f"{stack[-1].filename} line {stack[-1].lineno}. If one batch may take that long, raise "
            "spark.sparktrain.timeout."
        )
        return cls("WorkerError", message, rank, host, "".join(stack.format()))

    @classmethod
    def find(cls, text: str, tag: str = "") -> Failure | None:
        found = re.search(f"{tag}{MARKER}([0-9a-f]+)", text)
        return cls(**json.loads(bytes.fromhex(found[1]))) if found else None

    def encode(self) -> str:
        """Hexadecimal survives all that Spark does to a message."""
        return MARKER + json.dumps(asdict(self)).encode().hex()

    @property
    def is_cause(self) -> bool:
        """False if it may be only the effect of another rank's failure."""
        return self.kind not in _EFFECTS

    def to_error(self) -> SparkTrainError:
        """For the driver to raise."""
        kind = _KINDS.get(self.kind, WorkerError)
        if kind in (WorkerError, PeerRaisedError):
            rank = self.rank if self.culprit is None else self.culprit
            return WorkerError(self.message, rank=rank, host=self.host, traceback=self.traceback)
        if issubclass(kind, CollectiveError):
            return kind(self.message, rank=self.culprit)
        return kind(self.message)

    def to_exception(self, tag: str) -> RuntimeError:
        """For a task to raise, with the driver's `TAG`."""
        return RuntimeError(f"{self.message}\n{tag}{self.encode()}")


def _is_users(filename: str) -> bool:
    """The line that a user can mend is seldom the last, which is in torch or a tokenizer."""
    ours = os.path.dirname(os.path.dirname(__file__))
    libraries = ours + os.sep, sysconfig.get_path("stdlib") + os.sep, "<frozen"
    return not (filename.startswith(libraries) or re.search(r"-packages|pyspark\.zip", filename))


def failure_report(error: BaseException) -> str:
    """For an ordinary task to return as a row, since Spark would run one that raised again."""
    from pyspark import TaskContext

    task = TaskContext.get().partitionId()  # type: ignore[union-attr]
    return Failure.of(error, task).encode()


def read_report(text: str) -> Any:
    """A task's JSON, on the driver. Raises if it is a `failure_report`."""
    if text.startswith(MARKER) and (failure := Failure.find(text)):
        raise failure.to_error()
    return json.loads(text)


def translate(error: BaseException) -> BaseException:
    """Our error for a failed Spark job, or Spark's own if the user's query is at fault."""
    if failure := Failure.find(str(error), TAG):
        return failure.to_error()
    reason = reason_for(error)
    if is_loss(reason):
        cause = reason.splitlines()[0].partition(" Consider setting")[0]
        return ClusterError(f"Spark lost a worker: {cause[:300]}")
    if _TOO_FEW_SLOTS.match(reason):
        return NoSlotsError(
            "Spark refused the barrier job, since the cluster has fewer task slots than the job "
            "has workers. Set workers= lower, or start executors."
        )
    if fatal := _FATAL.match(reason):
        return SparkDiedError.of(fatal[0])
    return error


def is_transient(error: BaseException) -> bool:
    """Whether another attempt could go better. Never so for the user's code, data or settings."""
    if isinstance(
        error, errors.CollectiveMismatchError | PortsTakenError | NoSlotsError | SparkDiedError
    ):
        return False
    return isinstance(error, ClusterError | CollectiveError)


def is_cut_off(error: BaseException) -> bool:
    """Whether a worker could not connect to another, or to the driver."""
    return isinstance(error, UnreachableError | DriverLinkError)


class NoSlotsError(ClusterError):
    """We have waited for task slots as long as we may."""


class SparkDiedError(ClusterError):
    """Spark's JVM, or its context, is gone."""

    @classmethod
    def of(cls, cause: str | None = None) -> SparkDiedError:
        how = f"died of {cause}" if cause else "died, or its session was stopped"
        return cls(
            f"Spark's JVM {how}. The usual causes are a heap too small for the query (raise "
            "spark.driver.memory or spark.executor.memory), and a row that is huge or deeply "
            "nested. Spark's log may say more. Start a new session to go on."
        )
