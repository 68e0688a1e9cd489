"""How ranks tell each other that something is wrong.

Each link has a second socket for notes, since a note can't be put into the middle of a span. A
rank that fails tells its peers, and they tell theirs, so all raise the first cause at once.
"""

from __future__ import annotations

import logging
import math
import select
import socket
import ssl
import threading
import time

from sparktrain._util.logging import swallowed
from sparktrain.collective.transport.headers import NOTE_BYTES, AlarmMessage, Signal
from sparktrain.errors import CollectiveError, CollectiveMismatchError, CollectiveTimeoutError

logger = logging.getLogger(__name__)


class PeerRaisedError(CollectiveError):
    """Another rank's own code raised. That rank reports the cause."""


class UnreachableError(CollectiveError):
    """A rank could not connect to another, as happens behind a firewall."""


_ERRORS: dict[Signal, type[CollectiveError]] = {
    Signal.LOST: CollectiveError,
    Signal.TIMED_OUT: CollectiveTimeoutError,
    Signal.DISAGREED: CollectiveMismatchError,
    Signal.RAISED: PeerRaisedError,
    Signal.UNREACHABLE: UnreachableError,
}
_SIGNALS: dict[type, Signal] = {error: signal for signal, error in _ERRORS.items()}
_LAST_WORDS_SECONDS = 1.0


class Alarms:
    """A rank's second socket to each peer, which carries failures and signs of life."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket], names: list[str]) -> None:
        self.left: set[int] = set()
        self.work_heard_at = -math.inf
        self._work_heard: dict[int, str] = {}
        self._heard_at: dict[int, float] = {}
        self._rank, self._names = rank, names
        self._sockets: dict[int, socket.socket] = {}
        self._partial: dict[int, bytes] = {}
        self._held_up_by: dict[int, tuple[int, float]] = {}
        # An operation may be waiting in the background while the caller shows signs of life.
        self._lock = threading.RLock()
        self.add(sockets)

    def add(self, sockets: dict[int, socket.socket]) -> None:
        for peer, sock in sockets.items():
            sock.setblocking(False)
            self._heard_at[peer], self._partial[peer] = -math.inf, b""
        with self._lock:
            self._sockets |= sockets

    def name(self, rank: int) -> str:
        return f"rank {rank} ({self._names[rank]})"

    def descriptors(self) -> dict[int, int]:
        with self._lock:
            return {sock.fileno(): peer for peer, sock in self._sockets.items()}

    def listen(self, peer: int) -> None:
        """Read what `peer` has said, and raise if it failed or vanished."""
        with self._lock:
            self._read_notes(peer)

    def explain(self, peer: int) -> CollectiveError:
        """Why the link to `peer` broke. Its last note may still be on the way."""
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        try:
            while (left := deadline - time.monotonic()) > 0:
                poller = select.poll()
                with self._lock:
                    if peer not in self._sockets:
                        break
                    poller.register(self._sockets[peer], select.POLLIN)
                poller.poll(left * 1000)
                self.listen(peer)
        except CollectiveError as error:
            return error
        if peer not in self.left:
            return self.lost(peer)
        return CollectiveMismatchError(
            f"Rank {peer} finished while rank {self._rank} was still in a collective operation "
            "with it. Every rank must make the same calls, in the same order.",
            rank=peer,
        )

    def lost(self, peer: int) -> CollectiveError:
        message = f"Rank {self._rank} lost its link to {self.name(peer)}, which may have died."
        return CollectiveError(message, rank=peer)

    def culprit(self, peer: int) -> int:
        """The rank at the end of the chain of waits that starts at `peer`."""
        rank, until = self._held_up_by.get(peer, (peer, 0.0))
        return rank if time.monotonic() < until and rank != self._rank else peer

    def silent(self, since: float) -> int | None:
        """The peer that has said nothing for longest, if it has said nothing after `since`."""
        peer = min(self._sockets, key=self._heard_at.__getitem__, default=None)
        return peer if peer is not None and self._heard_at[peer] < since else None

    def blame(self, rank: int, seconds: float) -> None:
        """Tell peers who holds this rank up. They believe it for `seconds`, in case it freezes."""
        self.tell(AlarmMessage(Signal.WAITING, rank, f"{seconds * 1000:.0f}"))

    def tell(self, note: AlarmMessage) -> None:
        data = note.encode()
        with self._lock:
            for sock in self._sockets.values():
                # Unread notes pile up. Stop while there is room for a farewell and a whole note.
                poller = select.poll()
                poller.register(sock, select.POLLOUT)
                if poller.poll(0):
                    with swallowed(logger, "sending a note", OSError, level=logging.DEBUG):
                        sock.send(data)

    def close(self, error: BaseException | None) -> None:
        farewell = self._farewell(error).encode()
        with self._lock:
            sockets, self._sockets = self._sockets, {}
        for sock in sockets.values():
            with swallowed(logger, "saying farewell", OSError, level=logging.DEBUG):
                sock.send(farewell)
            # Closing on unread bytes would send a reset.
            with swallowed(logger, "draining a socket", OSError, level=logging.DEBUG):
                sock.recv(1 << 20)
            sock.close()

    def _read_notes(self, peer: int) -> None:
        while peer in self._sockets:
            try:
                data = self._sockets[peer].recv(NOTE_BYTES - len(self._partial[peer]))
            except (BlockingIOError, ssl.SSLWantReadError):
                return
            except OSError as error:
                logger.info("The link to rank %d broke: %r", peer, error)
                data = b""
            if not data:
                raise self.lost(peer)
            self._partial[peer] += data
            if len(self._partial[peer]) == NOTE_BYTES:
                note = AlarmMessage.decode(self._partial[peer])
                self._partial[peer] = b""
                self._heed(peer, note)

    def _farewell(self, error: BaseException | None) -> AlarmMessage:
        if error is None:
            return AlarmMessage(Signal.LEAVING, self._rank)
        if isinstance(error, CollectiveError):
            rank = self._rank if error.rank is None else error.rank
            return AlarmMessage(_SIGNALS.get(type(error), Signal.LOST), rank, str(error))
        text = f"{type(error).__name__} on {self.name(self._rank)}: {error}"
        return AlarmMessage(Signal.RAISED, self._rank, text)

    def _heed(self, peer: int, note: AlarmMessage) -> None:
        self._heard_at[peer] = time.monotonic()
        if note.signal is Signal.LEAVING:
            self.left.add(peer)
            self._sockets.pop(peer).close()
        elif note.signal is Signal.WORKING:
            if note.rank != self._rank and note.text > self._work_heard.get(note.rank, ""):
                self._work_heard[note.rank] = note.text
                self.work_heard_at = time.monotonic()
                if len(self._partial) < len(self._names) - 1:  # or all have heard it themselves
                    self.tell(note)
        elif note.signal is not Signal.WAITING:
            raise _ERRORS[note.signal](note.text, rank=note.rank)
        elif 0 <= note.rank < len(self._names) and note.text.isdecimal():
            self._held_up_by[peer] = note.rank, time.monotonic() + int(note.text[:6]) / 1000
