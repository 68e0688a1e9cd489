"""How an ordinary task shows the driver that it is alive, and whether its work advances.

Spark can't tell a slow Python worker from a frozen one. So a task dials the driver, and sends one
byte at each beat. A task that can't dial works all the same, and is only watched less closely.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from sparktrain._util.logging import swallowed
from sparktrain.collective.rendezvous.connections import Listener, dial, hang_up
from sparktrain.collective.rendezvous.security import Credentials
from sparktrain.runtime.spark.cluster import Cluster

logger = logging.getLogger(__name__)

T = TypeVar("T")
_PROPERTY = "sparktrain.heartbeats"  # a job's local property, which says where to dial
_ALIVE, _ADVANCED, _DISMISSED = b".", b"+", b"x"
_MOST_LINKS = 256  # each takes one of the driver's file descriptors
_DIAL_SECONDS = 10.0
_SHUN_SECONDS = 60.0

# Spark logs a job's properties, so the secret travels in the task's function instead.
SECRET = Credentials.create().secret
_drivers_credentials = Credentials(SECRET)
# When each address was last dialled in vain. Behind a firewall, each try would leave a thread.
_unanswered: dict[tuple[str, int], float] = {}


@dataclass
class TaskLink:
    """What the driver knows of a task that has dialled."""

    task: int  # Spark's number for this try of it
    host: str
    heard_at: float


class Heartbeats:
    """The driver's end, for the jobs that are given its `properties`.

    Attributes:
        advanced_at: When a task last began, or said that its work had advanced.
    """

    def __init__(self, cluster: Cluster, most_links: int = _MOST_LINKS) -> None:
        self.properties: dict[str, str] = {}
        self.advanced_at = 0.0
        self._timeout, self._most_links = cluster.settings.links.timeout, most_links
        self._links: dict[socket.socket, TaskLink] = {}
        self._lock = threading.Lock()
        self._listener: Listener | None = None
        if cluster.can_link:
            with swallowed(logger, "listening for heartbeats", Exception):
                server, address = cluster.listen()
                self._listener = Listener([server], Credentials(SECRET), self._admit)
                self.properties[_PROPERTY] = json.dumps([*address, min(self._timeout / 10, 1.0)])

    def alive(self) -> set[int]:
        """The tasks that are beating."""
        with self._lock:
            since = self._hear() - self._timeout
            return {link.task for link in self._links.values() if link.heard_at >= since}

    def take_silent(self) -> TaskLink | None:
        """A task that has been silent for the time-out. Each is given once."""
        with self._lock:
            since = self._hear() - self._timeout
            for sock, link in self._links.items():
                if link.heard_at < since:
                    self._dismiss(sock)
                    return link
        return None

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        with self._lock:
            for sock in list(self._links):
                self._dismiss(sock)

    def _admit(self, task: int, purpose: int, sock: socket.socket) -> None:
        with self._lock, swallowed(logger, "admitting a task that has gone", OSError):
            self.advanced_at = self._hear()
            sock.setblocking(False)
            self._links[sock] = TaskLink(task, sock.getpeername()[0], self.advanced_at)
            if len(self._links) > self._most_links:
                self._dismiss(sock)

    def _hear(self) -> float:
        """Read the beats that have come, and return the time."""
        now = time.monotonic()
        for sock, link in list(self._links.items()):
            try:
                beats = sock.recv(2**16)
            except BlockingIOError:
                continue
            except OSError:
                beats = b""
            link.heard_at = now
            if _ADVANCED in beats:
                self.advanced_at = now
            if not beats:  # the task has ended or died, and Spark knows which
                self._dismiss(sock)
        return now

    def _dismiss(self, sock: socket.socket) -> None:
        del self._links[sock]
        with sock, swallowed(logger, "dismissing a task", OSError, level=logging.DEBUG):
            sock.send(_DISMISSED)


class Pulse:
    """A task's end of the link. Unless it `insists`, it shuns an address that just timed out."""

    def __init__(self, *, insists: bool = False) -> None:
        from pyspark import TaskContext

        context = TaskContext.get()
        described = context and context.getLocalProperty(_PROPERTY)
        self._task = context.taskAttemptId() if context else 0
        self._insists = insists
        self._credentials = _drivers_credentials
        self._driver = json.loads(described) if described else None
        self._socket: socket.socket | None = None
        self._advanced = False
        self._ended = False

    def tick(self) -> None:
        self._advanced = True

    def run(self) -> bool:
        """Beat until `end`, or until the driver has heard enough. False if it never answered."""
        if not self._driver:
            return False
        host, port, seconds = self._driver
        while not self._ended and (sock := self._dial((host, port))):
            self._socket = sock
            with sock, swallowed(logger, "beating", OSError, level=logging.DEBUG):
                sock.settimeout(seconds)
                if self._beat(sock) == _DISMISSED:
                    break
        return self._socket is not None

    def end(self) -> None:
        self._ended = True
        if self._socket:
            hang_up(self._socket)

    def _dial(self, address: tuple[str, int]) -> socket.socket | None:
        now = time.monotonic()
        if now - _unanswered.get(address, -math.inf) < _SHUN_SECONDS and not self._insists:
            return None
        _unanswered[address] = now
        try:
            sock = dial(address, self._credentials, self._task, 0, _DIAL_SECONDS)
        except TimeoutError:
            return None
        except OSError as error:
            logger.debug("Could not dial the driver for heartbeats: %r", error)
            sock = None
        _unanswered.pop(address, None)
        return sock

    def _beat(self, sock: socket.socket) -> bytes:
        """Returns the driver's last word, which is empty if the link dropped."""
        while not self._ended:
            advanced, self._advanced = self._advanced, False
            sock.sendall(_ADVANCED if advanced else _ALIVE)
            with contextlib.suppress(TimeoutError):
                return sock.recv(1)
        return b""


def note_secret(secret: bytes) -> None:
    """Each job's function tells it to the Python worker that runs it."""
    global _drivers_credentials
    _drivers_credentials = Credentials(secret)


@contextlib.contextmanager
def beating() -> Iterator[Callable[[], None]]:
    """Around a task's work. It yields what the work calls whenever it has advanced."""
    pulse = Pulse()
    threading.Thread(target=pulse.run, name="sparktrain-pulse", daemon=True).start()
    try:
        yield pulse.tick
    finally:
        pulse.end()


def ticking(items: Iterable[T], tick: Callable[[], None]) -> Iterator[T]:
    for item in items:
        tick()
        yield item
