"""Authenticated connections: dialling, and accepting callers without waiting for a silent one."""

from __future__ import annotations

import contextlib
import logging
import selectors
import socket
import threading
from collections.abc import Callable, Sequence

from sparktrain._util.logging import swallowed
from sparktrain.collective.rendezvous.security import Credentials

logger = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 30.0
_MOST_PENDING = 512


class Listener:
    """Calls `on_admit(rank, purpose, socket)` for each dialler that proves the secret.

    Each handshake has its own thread, so a port scanner or a silent probe delays nobody.
    """

    def __init__(
        self,
        servers: Sequence[socket.socket],
        credentials: Credentials,
        on_admit: Callable[[int, int, socket.socket], None],
    ) -> None:
        self._servers, self._credentials, self._on_admit = servers, credentials, on_admit
        self._pending: dict[socket.socket, threading.Thread] = {}
        self._lock = threading.Lock()
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, name="sparktrain-accept", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._wake.close()
        self._thread.join()
        with self._lock:
            pending = dict(self._pending)
            for sock in pending:
                hang_up(sock)
        for thread in pending.values():
            thread.join()
        for sock in (*self._servers, self._woken):
            sock.close()

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._woken, selectors.EVENT_READ)
            for server in self._servers:
                server.setblocking(False)
                selector.register(server, selectors.EVENT_READ, server)
            while True:
                for key, _ in selector.select():
                    if key.data is None:
                        return
                    with swallowed(logger, "accepting a caller that has gone", OSError):
                        self._start_handshake(key.data.accept()[0])

    def _start_handshake(self, sock: socket.socket) -> None:
        sock.settimeout(_HANDSHAKE_SECONDS)
        sock = self._credentials.wrap(sock, server=True)
        thread = threading.Thread(
            target=self._handshake, args=[sock], name="sparktrain-handshake", daemon=True
        )
        with self._lock:
            if len(self._pending) >= _MOST_PENDING:
                hang_up(next(iter(self._pending)))
            self._pending[sock] = thread
        thread.start()

    def _handshake(self, sock: socket.socket) -> None:
        try:
            claim = self._credentials.admit(sock)
        except OSError as error:
            logger.info("Turned a caller away: %r", error)
            claim = None
        with self._lock:
            del self._pending[sock]
            if claim:
                self._on_admit(*claim, sock)
            else:
                sock.close()


def dial(
    address: tuple[str, int] | str,
    credentials: Credentials,
    rank: int,
    purpose: int,
    timeout: float,
) -> socket.socket:
    """Connect to a TCP address, or to the name of a Unix socket, and prove the secret."""
    with contextlib.ExitStack() as on_failure:
        if isinstance(address, str):
            sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            sock.settimeout(timeout)
            sock.connect(address)
        else:
            sock = on_failure.enter_context(socket.create_connection(address, timeout))
        sock = on_failure.enter_context(credentials.wrap(sock, server=False))
        credentials.introduce(sock, rank, purpose)
        on_failure.pop_all()
    return sock


def hang_up(sock: socket.socket) -> None:
    """Wake any thread that is blocked on `sock`."""
    with swallowed(logger, "hanging up", OSError, level=logging.DEBUG):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # TLS's own would pull state from under it
