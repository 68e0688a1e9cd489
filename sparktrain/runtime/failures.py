"""Carrying a failure from a worker to the driver, and the one rule for trying again."""

from __future__ import annotations

import json
import re
import socket
import traceback
import uuid
from dataclasses import asdict, dataclass
from types import FrameType

from sparktrain._util.user_code import is_users_file
from sparktrain.collective.rendezvous.addresses import PortsTakenError
from sparktrain.collective.transport.alarms import PeerRaisedError, UnreachableError
from sparktrain.errors import (
    ClusterError,
    CollectiveError,
    CollectiveMismatchError,
    SparkTrainError,
    WorkerError,
)
from sparktrain.runtime.settings import Settings

MARKER = "sparktrain-failure:"
# It stands before a failure in Spark's error, so that no text of a user's can pass for one.
TAG = uuid.uuid4().hex


class DriverLinkError(ClusterError):
    """A worker could not reach the driver's listener, or was cut off from it."""


class InputLostError(ClusterError):
    """The executor stopped sending a task its rows. Spark knows why."""


class KilledForMemoryError(ClusterError):
    """The cluster's manager has killed an executor that outgrew its container."""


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


_LASTING = CollectiveMismatchError, PortsTakenError, NoSlotsError, SparkDiedError
_EFFECTS = (
    "CollectiveError",
    "CollectiveTimeoutError",
    "InputLostError",
    "PeerRaisedError",
    "UnreachableError",
)


def _our_errors(base: type[SparkTrainError] = SparkTrainError) -> dict[str, type[SparkTrainError]]:
    """Find by name the kinds of error that reach the driver as themselves."""
    ours = (one for one in base.__subclasses__() if one.__module__.startswith("sparktrain."))
    return {base.__name__: base} | {k: v for one in ours for k, v in _our_errors(one).items()}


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
    is_stuck: bool = False  # the work goes on running, on a thread that can't be stopped

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Failure:
        host, kind = socket.gethostname(), type(error).__name__
        trace = "".join(traceback.format_exception(error))[-20_000:]
        if type(error) is _our_errors().get(kind):
            return cls(kind, str(error), rank, host, trace, getattr(error, "rank", None))
        frames = traceback.extract_tb(error.__traceback__)
        # The line that a user can mend is seldom the last, which is in torch or a tokenizer.
        frame = next((one for one in reversed(frames) if is_users_file(one.filename)), frames[-1])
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
        return cls("WorkerError", message, rank, host, "".join(stack.format()), is_stuck=True)

    @classmethod
    def find(cls, text: str, tag: str = "") -> Failure | None:
        found = re.search(f"{tag}{MARKER}([0-9a-f]+)", text)
        return cls(**json.loads(bytes.fromhex(found[1]))) if found else None

    def encode(self) -> str:
        """Hexadecimal survives all that Spark does to a message."""
        return MARKER + json.dumps(asdict(self)).encode().hex()

    @property
    def is_cause(self) -> bool:
        """Whether it is surely no mere effect of another rank's failure."""
        return self.kind not in _EFFECTS

    def to_error(self) -> SparkTrainError:
        """Make the error that the driver raises."""
        kind = _our_errors().get(self.kind, WorkerError)
        if kind in (WorkerError, PeerRaisedError):
            rank = self.rank if self.culprit is None else self.culprit
            return WorkerError(self.message, rank=rank, host=self.host, traceback=self.traceback)
        if issubclass(kind, CollectiveError):
            return kind(self.message, rank=self.culprit)
        return kind(self.message)

    def to_exception(self, tag: str) -> RuntimeError:
        """Make the error that a task raises, with the driver's `TAG`."""
        return RuntimeError(f"{self.message}\n{tag}{self.encode()}")


def is_cut_off(error: BaseException) -> bool:
    """Whether a worker could not connect to another, or to the driver."""
    return isinstance(error, UnreachableError | DriverLinkError)


def is_loss(error: BaseException | None) -> bool:
    """Whether a worker or a link has gone. No new attempt mends the user's code or settings."""
    return isinstance(error, ClusterError | CollectiveError) and not isinstance(error, _LASTING)


class Restarts:
    """Work that lost a worker or a link starts again, up to `maxRestarts` times without progress.

    Args:
        what: The work, as the subject of a sentence.
    """

    def __init__(self, settings: Settings, what: str, step: int = 0) -> None:
        self._most, self._what = settings.max_restarts, what
        self._failures = 0
        self._reached = step

    def allow(self, error: Exception, step: int = 0) -> None:
        """Raise `error`, unless the work may start again. It had come as far as `step`."""
        # A new executor is as small as the last, so it helps only work that was getting on.
        if not is_loss(error) or (
            isinstance(error, KilledForMemoryError) and step <= self._reached
        ):
            raise error
        self._failures = 1 if step > self._reached else self._failures + 1
        self._reached = step
        if self._failures > self._most:
            raise ClusterError(
                f"{error}\n{self._what} gave up after {self._most} restarts without progress "
                "(spark.sparktrain.maxRestarts). The workers' logs may say more. If a batch "
                "or a UDF is only slow, raise spark.sparktrain.timeout."
            ) from None
