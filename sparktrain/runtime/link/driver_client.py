"""A task's end of its link to the driver."""

from __future__ import annotations

import functools
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from sparktrain.collective.rendezvous.connections import dial
from sparktrain.collective.rendezvous.security import Credentials, read_into
from sparktrain.errors import StorageError
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.messages import Message
from sparktrain.state.training import StateKey, StateSlice

logger = logging.getLogger(__name__)

T = TypeVar("T")
Address: TypeAlias = tuple[str, int]
_DIAL_SECONDS = 10.0
_ROOM_SECONDS = 0.1
_REDIAL_PAUSES = (0.0, 0.2, 1.0)

# Ordinary tasks send nothing but heartbeats, and share this secret of the driver's process.
HEARTBEAT_CREDENTIALS = Credentials.create()
# Behind a firewall each dial takes long, and every brief task would leave a thread waiting.
_dialling_to_beat = threading.Lock()


class DriverClient:
    """One authenticated socket, which the work and the heartbeat share. It dials at first use.

    If the link drops, it dials again and repeats the request, so each is safe to repeat. A copy of
    a rank that Spark has started beside the first never gets an answer.

    Args:
        number: A rank, or else a number that no other client has.
        attempt: The number of this try of the task.

    Attributes:
        host: This worker's address on the way to the driver.
        is_recalled: Whether the driver has asked for the round to end.
        is_busy: Whether the work is waiting for the driver.
    """

    def __init__(
        self, address: Address, credentials: Credentials, number: int, attempt: int, timeout: float
    ) -> None:
        self.host = ""
        self.is_recalled = False
        self.is_busy = False
        self._address, self._credentials = address, credentials
        self._number, self._attempt, self._timeout = number, attempt, timeout
        self._in_use = threading.Lock()
        self._snapshots = 0
        self._socket: socket.socket | None = None

    @property
    def has_connected(self) -> bool:
        return bool(self.host)

    def connect(self) -> None:
        self._request(lambda sock: None)

    def beat(self, *, advanced: bool) -> None:
        """Show that the process is alive, and say whether its work has advanced."""
        message = {"kind": "alive", "advanced": advanced}
        if self.has_connected:
            self._exchange(lambda sock: self._ask(sock, message))
        elif _dialling_to_beat.acquire(blocking=False):
            try:
                self._exchange(lambda sock: None)
            finally:
                _dialling_to_beat.release()

    def tell(self, kind: str, **content: object) -> None:
        """Send a message and wait for no answer, so that it may be lost with the link."""
        self._request(lambda sock: _send(sock, {"kind": kind, **content}))

    def ask(self, kind: str, **content: object) -> Message:
        return self._request(lambda sock: self._ask(sock, {"kind": kind, **content}))

    def swap(self, topic: str, info: Message) -> list[Message]:
        """Return what all ranks have said on a topic, with the address that each was `seen_at`."""
        return list(self.ask("swap", topic=topic, info=info)["infos"])

    def await_room(self, on_wait: Callable[[], None]) -> None:
        """Wait until the driver would take a snapshot, and leave the link free meanwhile."""
        while not self._exchange(lambda sock: self._ask(sock, {"kind": "room"}))["has_room"]:
            on_wait()
            time.sleep(_ROOM_SECONDS)

    def put(self, name: str, data: memoryview, offset: int) -> None:
        """Send part of a file for the driver's store."""
        for at in range(0, len(data), messages.FILE_BYTES):
            part = data[at : at + messages.FILE_BYTES]
            self._exchange(functools.partial(_put, name, offset + at, part))

    def read(
        self, name: str, offset: int, buffer: memoryview, on_progress: Callable[[], None]
    ) -> None:
        """Fetch part of a file of the round's first snapshot."""
        for at in range(0, len(buffer), messages.FILE_BYTES):
            part = buffer[at : at + messages.FILE_BYTES]
            self._request(functools.partial(_read, name, offset + at, part))
            on_progress()

    def deliver(
        self, message: Message, slices: Sequence[StateSlice], on_progress: Callable[[], None]
    ) -> None:
        """Send this rank's part of a snapshot."""

        def exchange(sock: socket.socket) -> None:
            offer = {"kind": "offer", "delivered": self._snapshots}
            if self._ask(sock, offer, on_progress)["wanted"]:
                _send(sock, message, slices, on_progress)
                _receive(sock)

        self._request(exchange)
        self._snapshots += 1

    def fetch(self, slices: Iterable[StateSlice], on_progress: Callable[[], None]) -> None:
        """Fill those of `slices` that the driver's snapshot has."""
        if not (wanted := {(key, start): values for key, _, start, values in slices}):
            return
        places = [(key, start, len(values)) for (key, start), values in wanted.items()]

        def exchange(sock: socket.socket) -> None:
            _send(sock, {"kind": "want", "places": places})
            for key, _, start, length, dtype in _receive(sock)["slices"]:
                values = wanted[StateKey.from_json(key), start]
                if (length, dtype) != (len(values), values.dtype.name):
                    raise messages.BadMessageError(f"{key} came as {length} x {dtype}")
                for chunk in messages.chunks(values):
                    read_into(sock, chunk)
                    on_progress()

        self._request(exchange)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _request(self, exchange: Callable[[socket.socket], T]) -> T:
        self.is_busy = True
        try:
            return self._exchange(exchange)
        finally:
            self.is_busy = False

    def _exchange(self, exchange: Callable[[socket.socket], T]) -> T:
        pauses = iter(_REDIAL_PAUSES)
        with self._in_use:
            while True:
                try:
                    return exchange(self._socket or self._connect())
                except OSError as error:
                    self.close()
                    if (pause := next(pauses, None)) is None or self._is_hopeless(error):
                        host, port = self._address
                        raise DriverLinkError(
                            f"Rank {self._number} has no link to the driver at {host} port {port}: "
                            f"{error}"
                        ) from None
                    logger.info("Task %d dials the driver again, after %r.", self._number, error)
                    time.sleep(pause)

    def _is_hopeless(self, error: OSError) -> bool:
        """Nothing listens any more, or a firewall has dropped the very first call."""
        is_first = not self.has_connected
        return isinstance(error, ConnectionRefusedError) or (
            is_first and isinstance(error, TimeoutError)
        )

    def _connect(self) -> socket.socket:
        seconds = min(self._timeout, _DIAL_SECONDS)
        self._socket = sock = dial(self._address, self._credentials, self._number, 0, seconds)
        self.host = sock.getsockname()[0]
        sock.settimeout(max(self._timeout, _DIAL_SECONDS))
        self._ask(sock, {"kind": "hello", "attempt": self._attempt})
        return sock

    def _ask(
        self, sock: socket.socket, message: Message, on_wait: Callable[[], None] = lambda: None
    ) -> Message:
        """Ask until the driver has an answer. It says within a second if it has none yet."""
        while True:
            _send(sock, message)
            answer = _receive(sock)
            self.is_recalled = answer["recalled"]
            if not answer.get("wait"):
                return answer
            on_wait()


def _send(
    sock: socket.socket,
    message: Message,
    slices: Sequence[StateSlice] = (),
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    for chunk in messages.encode(message, slices):
        sock.sendall(chunk)
        on_progress()


def _receive(sock: socket.socket) -> Message:
    message = messages.read_message(lambda into: read_into(sock, into))
    if "storage_error" in message:
        raise StorageError(message["storage_error"])
    return message


def _put(name: str, offset: int, data: memoryview, sock: socket.socket) -> None:
    _send(sock, {"kind": "put", "name": name, "offset": offset, "length": len(data)})
    sock.sendall(data)
    _receive(sock)


def _read(name: str, offset: int, buffer: memoryview, sock: socket.socket) -> None:
    _send(sock, {"kind": "read", "name": name, "offset": offset, "length": len(buffer)})
    _receive(sock)
    read_into(sock, buffer)
