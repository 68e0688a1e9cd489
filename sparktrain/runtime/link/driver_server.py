"""The driver's end of the links to one attempt's workers."""

from __future__ import annotations

import functools
import logging
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparktrain._util.logging import swallowed
from sparktrain.collective.rendezvous.connections import Listener, hang_up
from sparktrain.collective.rendezvous.join import PeerInfo
from sparktrain.collective.rendezvous.security import Credentials, read_into
from sparktrain.runtime.failures import Failure
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.messages import Message
from sparktrain.runtime.link.snapshots import SnapshotAssembler
from sparktrain.state.training import StateKey, StateSlice, TrainingState
from sparktrain.worker.timing import TimedSnapshot

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 1.0
_WAIT = {"wait": True}


@dataclass
class RankLink:
    """What the driver knows of a rank. The first try of its task to dial is the only one heard."""

    attempt: int
    socket: socket.socket
    thread: threading.Thread
    host: str  # as the driver sees it
    heard_at: float = field(default_factory=time.monotonic)
    dropped_at: float | None = None
    copied_at: float | None = None  # when another try of the task last asked to be heard
    snapshots: int = 0
    is_finished: bool = False


class DriverServer:
    """Serves each worker on a thread: swaps addresses, gives out a snapshot, takes in new ones.

    Attributes:
        events: It gets each `Failure`, each whole snapshot and each message of progress.
        ranks: Those that have dialled.
        copies: The sockets of further tries of their tasks, each of which waits in a slot.
        recalled: Set it to ask the ranks to end their round.
    """

    def __init__(
        self,
        server: socket.socket,
        workers: int,
        credentials: Credentials,
        assembler: SnapshotAssembler | None = None,
        patience: float = math.inf,
    ) -> None:
        """`patience` is how long workers may be held back before they are recalled."""
        self.events: queue.SimpleQueue[Failure | TimedSnapshot | Message | None]
        self.events = queue.SimpleQueue()
        self.ranks: dict[int, RankLink] = {}
        self.copies: set[socket.socket] = set()
        self.recalled = False
        self._workers, self._assembler = workers, assembler
        self._peers: dict[int, PeerInfo] = {}
        self._waiting_snapshots = 0
        self._patience = patience
        self._held_back_at: float | None = None
        self._closed = False
        self._changed = threading.Condition()
        self._served: dict[socket.socket, threading.Thread] = {}
        self._listener = Listener([server], credentials, self._admit)

    def wake(self) -> None:
        self.events.put(None)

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
        for sock, thread in self._served.items():
            hang_up(sock)
            thread.join()
            sock.close()

    def _admit(self, rank: int, purpose: int, sock: socket.socket) -> None:
        if rank >= self._workers:
            sock.close()
            return
        sock.settimeout(None)  # the driver watches `heard_at`, and closes
        thread = threading.Thread(
            target=self._serve, args=(rank, sock), name="sparktrain-server", daemon=True
        )
        self._served[sock] = thread
        thread.start()

    def _serve(self, rank: int, sock: socket.socket) -> None:
        link = None
        # Every link ends this way. If it ends early, its rank dials again or has died.
        kinds = OSError, KeyError, TypeError, ValueError
        with swallowed(logger, f"serving rank {rank}", *kinds, level=logging.DEBUG):
            link = self._greet(rank, sock)
            self._answer(link, sock, {})
            while True:
                message = messages.read_message(functools.partial(self._read, link, sock))
                self._handle(rank, link, sock, message)
        hang_up(sock)
        self.copies.discard(sock)
        with self._changed:
            if link and link.socket is sock:
                link.dropped_at = time.monotonic()

    def _greet(self, rank: int, sock: socket.socket) -> RankLink:
        """A copy is kept waiting. Were it to end well, Spark would kill the task that works."""
        thread = threading.current_thread()
        while True:
            attempt = messages.read_message(functools.partial(read_into, sock))["attempt"]
            new = RankLink(attempt, sock, thread, sock.getpeername()[0].removeprefix("::ffff:"))
            link = self.ranks.setdefault(rank, new)
            if link.attempt == attempt:
                break
            link.copied_at = time.monotonic()
            self.copies.add(sock)
            self._comes_true(lambda: False)
            sock.sendall(b"".join(messages.encode(_WAIT | {"recalled": False})))
        with self._changed:
            earlier_socket, earlier_thread = link.socket, link.thread
            link.socket, link.thread = sock, thread
            link.dropped_at = None
        if earlier_socket is not sock:  # one thread at a time speaks for a rank
            hang_up(earlier_socket)
            earlier_thread.join()
        return link

    def _handle(self, rank: int, link: RankLink, sock: socket.socket, message: Message) -> None:
        kind, answer = message["kind"], {}
        slices: list[StateSlice] = []
        if kind == "progress":
            self.events.put(message)
            return
        if kind == "meet":
            answer = self._swap(rank, message["peer"] | {"seen_at": link.host})
        elif kind == "want" and self._assembler:
            slices = _found(self._assembler.start.state, message["places"])
        elif kind == "offer":
            answer = self._weigh_offer(link, message["delivered"])
        elif kind == "snapshot" and self._assembler:
            self._assemble(self._assembler, link, sock, message)
        elif kind == "failure":
            link.is_finished = True
            self.events.put(Failure.find(message["failure"]))
        elif kind == "done":
            link.is_finished = True
        self._answer(link, sock, answer, slices)

    def _swap(self, rank: int, info: PeerInfo) -> Message:
        with self._changed:
            self._peers[rank] = info
            self._changed.notify_all()
        if not self._comes_true(lambda: len(self._peers) == self._workers):
            return _WAIT
        return {"peers": [self._peers[at] for at in range(self._workers)]}

    def _weigh_offer(self, link: RankLink, delivered: int) -> Message:
        if link.snapshots > delivered:  # only our receipt was lost
            return {"wanted": False}
        if self._comes_true(lambda: self._waiting_snapshots < 2):
            return {"wanted": True}
        with self._changed:
            self._held_back_at = self._held_back_at or time.monotonic()
            if time.monotonic() - self._held_back_at < self._patience:
                return _WAIT
        # The driver may be in a callback whose own Spark job waits for these very slots.
        self.recalled = True
        return {"wanted": True}

    def _assemble(
        self, assembler: SnapshotAssembler, link: RankLink, sock: socket.socket, message: Message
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
        """Within the time in which a worker expects its answer."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or condition(), _ANSWER_SECONDS)
            return condition()

    def _read(self, link: RankLink, sock: socket.socket, into: memoryview) -> None:
        for start in range(0, len(into), 2**22):
            read_into(sock, into[start : start + 2**22])
            link.heard_at = time.monotonic()

    def _answer(
        self,
        link: RankLink,
        sock: socket.socket,
        answer: Message,
        slices: Sequence[StateSlice] = (),
    ) -> None:
        for chunk in messages.encode(answer | {"recalled": self.recalled}, slices):
            sock.sendall(chunk)
            link.heard_at = time.monotonic()


def _found(state: TrainingState, places: list[list[Any]]) -> list[StateSlice]:
    slices = []
    for place, start, length in places:
        key = StateKey.from_json(place)
        if (values := state.elements(key, start, length)) is not None:
            slices.append(StateSlice(key, (), start, values))
    return slices
