"""A worker's end of its link to the driver."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sparktrain.collective.rendezvous.connections import dial
from sparktrain.collective.rendezvous.join import PeerInfo
from sparktrain.collective.rendezvous.security import Credentials, read_into
from sparktrain.runtime.failures import DriverLinkError
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.messages import Message
from sparktrain.state.training import StateKey, StateSlice

logger = logging.getLogger(__name__)

T = TypeVar("T")
_DIAL_SECONDS = 10.0
_REDIAL_PAUSES = (0.0, 0.2, 1.0)


class DriverClient:
    """One authenticated socket, which the work and the watchdog's heartbeat share.

    If the link drops, it dials again and repeats the request, so each is safe to repeat. A copy of
    a task that Spark has started beside the first never gets past the constructor.

    Attributes:
        host: This worker's address on the way to the driver.
        is_recalled: Whether the driver has asked for the round to end.
    """

    def __init__(
        self,
        address: tuple[str, int],
        credentials: Credentials,
        rank: int,
        attempt: int,
        timeout: float,
    ) -> None:
        """`attempt` is Spark's number for this try of the task."""
        self.in_use = threading.Lock()
        self.host = ""
        self.is_recalled = False
        self._address, self._credentials = address, credentials
        self._rank, self._attempt, self._timeout = rank, attempt, timeout
        self._snapshots = 0
        self._socket: socket.socket | None = None
        self._request(lambda sock: None)

    def tell(self, kind: str, **content: object) -> None:
        """Without waiting for an answer, so the message may be lost with the link."""
        self._request(lambda sock: _send(sock, {"kind": kind, **content}))

    def ask(self, kind: str, **content: object) -> Message:
        return self._request(lambda sock: self._ask(sock, {"kind": kind, **content}))

    def meet(self, info: PeerInfo) -> list[PeerInfo]:
        return list(self.ask("meet", peer=info)["peers"])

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
        wanted = {(key, start): values for key, _, start, values in slices}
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
        pauses = iter(_REDIAL_PAUSES)
        with self.in_use:
            while True:
                try:
                    return exchange(self._socket or self._connect())
                except OSError as error:
                    self.close()
                    if (pause := next(pauses, None)) is None or self._is_hopeless(error):
                        host, port = self._address
                        raise DriverLinkError(
                            f"Rank {self._rank} has no link to the driver at {host} port {port}: "
                            f"{error}"
                        ) from None
                    logger.info("Rank %d dials the driver again, after %r.", self._rank, error)
                    time.sleep(pause)

    def _is_hopeless(self, error: OSError) -> bool:
        """Nothing listens any more, or a firewall has dropped the very first call."""
        is_first = not self.host
        return isinstance(error, ConnectionRefusedError) or (
            is_first and isinstance(error, TimeoutError)
        )

    def _connect(self) -> socket.socket:
        seconds = min(self._timeout, _DIAL_SECONDS)
        self._socket = sock = dial(self._address, self._credentials, self._rank, 0, seconds)
        self.host = sock.getsockname()[0]
        sock.settimeout(max(self._timeout, _DIAL_SECONDS))
        self._ask(sock, {"kind": "hello", "attempt": self._attempt})
        return sock

    def _ask(
        self, sock: socket.socket, message: Message, on_wait: Callable[[], None] = lambda: None
    ) -> Message:
        """The driver answers within a second, if only to say that we should ask again."""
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
    return messages.read_message(lambda into: read_into(sock, into))
