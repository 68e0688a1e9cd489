"""The driver's end of the links to one job's tasks."""

from __future__ import annotations

import functools
import logging
import math
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sparktrain._util.logging import swallowed
from sparktrain.collective.rendezvous.connections import Listener, hang_up
from sparktrain.collective.rendezvous.security import Credentials, read_into
from sparktrain.errors import StorageError
from sparktrain.runtime.failures import Failure
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.driver_client import Address
from sparktrain.runtime.link.linked_tasks import ANSWER_SECONDS, LinkedTasks, TaskState
from sparktrain.runtime.link.messages import Message
from sparktrain.runtime.link.snapshots import SnapshotAssembler
from sparktrain.state.training import StateKey, StateSlice, TrainingState

logger = logging.getLogger(__name__)

_MOST_LINKS = 256  # of ordinary tasks. Each takes a thread and a file descriptor.
_WAIT = {"wait": True}


@dataclass(kw_only=True)
class TaskLink(TaskState):
    """A task, and what serves it."""

    socket: socket.socket
    thread: threading.Thread
    snapshots: int = 0


class DriverServer(LinkedTasks):
    """Serves each task on a thread. All send heartbeats, and ranks also meet and send snapshots.

    Args:
        listening: A socket and its address, or None where no task can dial.
        ranks: How many there are, or 0 for ordinary tasks.
        room: The ordinary tasks that must be heard. Any number of others may be turned away.
        patience: How long tasks may hold their slots for a driver that is busy with other things,
            such as a callback whose own job needs those slots.

    Attributes:
        advanced_at: When a task last began, or said that its work had advanced.
    """

    def __init__(
        self,
        listening: tuple[socket.socket, Address] | None,
        credentials: Credentials,
        *,
        ranks: int = 0,
        room: int = 0,
        assembler: SnapshotAssembler | None = None,
        patience: float = math.inf,
    ) -> None:
        super().__init__()
        self.address = listening[1] if listening else None
        self.tasks: dict[int, TaskLink] = {}
        self.advanced_at = 0.0
        self._copies: set[socket.socket] = set()
        self._ranks, self._room, self._assembler = ranks, max(room, _MOST_LINKS), assembler
        self._infos: dict[str, dict[int, Message]] = {}  # by topic, and then by rank
        self._waiting_snapshots = 0
        self._patience = patience
        self._held_back_at: float | None = None
        self._counted_at = time.monotonic()
        self._closed = False
        self._changed = threading.Condition()
        self._served: dict[socket.socket, threading.Thread] = {}
        self._listener = Listener(listening[:1] if listening else [], credentials, self._admit)

    def count_copies(self) -> int:
        return len(self._copies)

    def count_heard(self, seconds: float) -> int:
        self._counted_at = time.monotonic()
        since = self._counted_at - max(seconds, 2 * ANSWER_SECONDS)
        return sum(link.heard_at >= since for link in self.tasks.copy().values())

    def take_silent(self, seconds: float) -> TaskLink | None:
        """Hang up on a task that has been silent for so long, and return it."""
        for number, link in self.tasks.copy().items():
            if time.monotonic() - link.heard_at > seconds:
                self.tasks.pop(number, None)
                hang_up(link.socket)
                return link
        return None

    def snapshot_taken(self) -> None:
        """Workers are held back while the driver is two snapshots behind, as on slow storage."""
        with self._changed:
            self._waiting_snapshots -= 1
            self._held_back_at = None
            self._changed.notify_all()

    def close(self) -> None:
        self._listener.close()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            served = dict(self._served)
            for sock in served:
                hang_up(sock)
        for thread in served.values():
            thread.join()

    def _admit(self, rank: int, purpose: int, sock: socket.socket) -> None:
        if rank >= self._ranks if self._ranks else len(self._served) >= self._room:
            sock.close()
            return
        sock.settimeout(None)  # the driver watches `heard_at`, and closes
        thread = threading.Thread(
            target=self._serve, args=(rank, sock), name="sparktrain-server", daemon=True
        )
        self._served[sock] = thread
        self.advanced_at = time.monotonic()
        thread.start()

    def _serve(self, rank: int, sock: socket.socket) -> None:
        link = None
        # Every link ends this way. If it ends early, its task dials again or has died.
        kinds = OSError, KeyError, TypeError, ValueError
        with swallowed(logger, f"serving task {rank}", *kinds, level=logging.DEBUG):
            link = self._greet(rank, sock)
            self._answer(link, sock, {})
            while True:
                message = messages.read_message(functools.partial(self._read, link, sock))
                self._handle(rank, link, sock, message)
        hang_up(sock)
        self._copies.discard(sock)
        with self._changed:
            if link and link.socket is sock:
                link.dropped_at = time.monotonic()
                if not self._ranks:  # the task has ended or died, and its job knows which
                    self.tasks.pop(rank, None)
            del self._served[sock]
            _reset(sock)

    def _greet(self, rank: int, sock: socket.socket) -> TaskLink:
        """Keep a copy of a task waiting. Were it to end well, Spark would kill the first."""
        thread = threading.current_thread()
        while True:
            attempt = messages.read_message(functools.partial(read_into, sock))["attempt"]
            host = sock.getpeername()[0].removeprefix("::ffff:")
            new = TaskLink(attempt=attempt, host=host, socket=sock, thread=thread)
            link = self.tasks.setdefault(rank, new)
            if link.attempt == attempt:
                break
            link.copied_at = time.monotonic()
            self._copies.add(sock)
            self._comes_true(lambda: False)
            sock.sendall(b"".join(messages.encode(_WAIT | {"recalled": False})))
        with self._changed:
            earlier_socket, earlier_thread = link.socket, link.thread
            link.socket, link.thread = sock, thread
            link.dropped_at = None
            self.tasks[rank] = link
        if earlier_socket is not sock:  # one thread at a time speaks for a rank
            hang_up(earlier_socket)
            earlier_thread.join()
        return link

    def _handle(self, rank: int, link: TaskLink, sock: socket.socket, message: Message) -> None:
        kind, answer = message["kind"], {}
        slices: list[StateSlice] = []
        if kind == "progress":
            self.events.put(message)
            return
        if kind in ("put", "read", "discard") and self._assembler:
            self._serve_file(self._assembler, link, sock, message)
            return
        if kind == "alive" and message["advanced"]:
            self.advanced_at = time.monotonic()
        elif kind == "stand by" and time.monotonic() - self._counted_at < self._patience:
            self._comes_true(lambda: False)
            answer = _WAIT
        elif kind == "swap":
            answer = self._swap(message["topic"], rank, message["info"] | {"seen_at": link.host})
        elif kind == "room":
            answer = {"has_room": self._waiting_snapshots < 2 or self._has_lost_patience()}
        elif kind == "want" and self._assembler:
            slices = _find_slices(self._assembler.start.state, message["places"])
        elif kind == "offer":
            answer = self._weigh_offer(link, message["delivered"])
        elif kind == "snapshot" and self._assembler:
            self._assemble(self._assembler, link, sock, message)
        elif kind == "end":
            link.is_finished = True
            self.events.put(Failure.find(message["failure"]))
        self._answer(link, sock, answer, slices)

    def _swap(self, topic: str, rank: int, info: Message) -> Message:
        with self._changed:
            infos = self._infos.setdefault(topic, {})
            infos[rank] = info
            self._changed.notify_all()
        if not self._comes_true(lambda: len(infos) == self._ranks):
            return _WAIT
        return {"infos": [infos[at] for at in range(self._ranks)]}

    def _weigh_offer(self, link: TaskLink, delivered: int) -> Message:
        if link.snapshots > delivered:  # only our receipt was lost
            return {"wanted": False}
        has_room = self._comes_true(lambda: self._waiting_snapshots < 2)
        return {"wanted": True} if has_room or self._has_lost_patience() else _WAIT

    def _has_lost_patience(self) -> bool:
        """Note that a rank is held back. Once that has lasted too long, the round is to end."""
        with self._changed:
            self._held_back_at = self._held_back_at or time.monotonic()
            if time.monotonic() - self._held_back_at < self._patience:
                return False
        self.recalled = True
        return True

    def _serve_file(
        self, assembler: SnapshotAssembler, link: TaskLink, sock: socket.socket, message: Message
    ) -> None:
        """Pass some bytes of a large state on, between a rank and the disk."""
        kind, name = message["kind"], message["name"]
        if not 0 <= (length := message.get("length", 0)) <= messages.FILE_BYTES:
            raise messages.BadMessageError(f"a message claims {length} bytes of a file")
        data = memoryview(bytearray(length))
        try:
            if kind == "read":
                assembler.start_files[name].read_into(message["offset"], data)
            elif kind == "put":
                self._read(link, sock, data)
                assembler.store.receive(name, message["offset"], data)
            else:
                assembler.store.discard(name)
        except StorageError as error:
            self._answer(link, sock, {"storage_error": str(error)})
            return
        self._answer(link, sock, {})
        if kind == "read":
            sock.sendall(data)

    def _assemble(
        self, assembler: SnapshotAssembler, link: TaskLink, sock: socket.socket, message: Message
    ) -> None:
        # Allocate under the lock, and read outside it: one stalled rank holds up no other.
        with self._changed:
            places = assembler.reserve(message)
        for place in places:
            self._read(link, sock, place)
        with self._changed:
            link.snapshots += 1
            if whole := assembler.complete(message):
                self.events.put(whole)
                self._waiting_snapshots += 1

    def _comes_true(self, condition: Callable[[], bool]) -> bool:
        """Wait for `condition`, but only for the time in which a worker expects its answer."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or condition(), ANSWER_SECONDS)
            return condition()

    def _read(self, link: TaskLink, sock: socket.socket, into: memoryview) -> None:
        for start in range(0, len(into), 2**22):
            read_into(sock, into[start : start + 2**22])
            link.heard_at = time.monotonic()

    def _answer(
        self,
        link: TaskLink,
        sock: socket.socket,
        answer: Message,
        slices: Sequence[StateSlice] = (),
    ) -> None:
        for chunk in messages.encode(answer | {"recalled": self.recalled}, slices):
            sock.sendall(chunk)
            link.heard_at = time.monotonic()


def _reset(sock: socket.socket) -> None:
    """Close abruptly. After an orderly close, a peer whose window is full would go on waiting."""
    with sock, swallowed(logger, "resetting a link", OSError, level=logging.DEBUG):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _find_slices(state: TrainingState, places: list[list[Any]]) -> list[StateSlice]:
    slices = []
    for place, start, length in places:
        key = StateKey.from_json(place)
        if (array := state.find(key)) is not None:
            slices.append(StateSlice(key, (), start, array.reshape(-1)[start : start + length]))
    return slices
