"""What the driver knows of one job's tasks from their links, wherever those end."""

from __future__ import annotations

import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from sparktrain.runtime.failures import Failure
from sparktrain.runtime.link.driver_client import Address
from sparktrain.runtime.link.messages import Message
from sparktrain.worker.timing import TimedSnapshot

ANSWER_SECONDS = 1.0  # a task that waits for an answer is told so, and asks again, this often

Tasks = TypeVar("Tasks", bound="LinkedTasks")
LinkEvent: TypeAlias = Failure | TimedSnapshot | Message | None


@dataclass(kw_only=True)
class TaskState:
    """The first try of a task to dial is the only one heard. Times are by `time.monotonic`."""

    attempt: int
    host: str  # as the listener sees it
    heard_at: float = field(default_factory=time.monotonic)
    dropped_at: float | None = None
    copied_at: float | None = None  # when another try of the task last asked to be heard
    is_finished: bool = False


class LinkedTasks(ABC):
    """Leaving the `with` hangs up on them.

    Attributes:
        address: Where they dial, if they can.
        events: It gets each `Failure`, each whole snapshot and each message of progress.
        tasks: Those that have dialled, by their numbers. An ordinary task leaves when it hangs up.
        recalled: Set it to ask the ranks to end their round.
    """

    address: Address | None
    tasks: Mapping[int, TaskState]

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[LinkEvent] = queue.SimpleQueue()
        self.recalled = False

    def __enter__(self: Tasks) -> Tasks:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wake(self) -> None:
        self.events.put(None)

    def is_drained(self) -> bool:
        """Whether all that the tasks have sent so far has been taken from `events`."""
        return self.events.empty()

    @abstractmethod
    def count_heard(self, seconds: float) -> int:
        """Count the tasks heard within so many seconds. Standbys stay as long as this is asked."""

    @abstractmethod
    def count_copies(self) -> int:
        """Count the further tries of the ranks, each of which waits in a slot."""

    def snapshot_taken(self) -> None:
        """Call this once a snapshot from `events` has been dealt with."""
        return

    @abstractmethod
    def close(self) -> None: ...
