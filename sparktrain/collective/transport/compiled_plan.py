"""A plan of small frames that has run before, reduced to its system calls and sums.

A training step pushes the interpreter out of the processor's cache, so that the general code of
`Mesh` costs more than moving the bytes does. The frames are the same, so a rank may leave the
compiled plan at any point, and its peers need not know. Ranks on one host that are both here at
once hand a frame over in shared memory, with no system call at all.
"""

from __future__ import annotations

import logging
import os
import socket
import ssl
import time
from collections.abc import Mapping

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.collective.algorithms import Exchange, Plan
from sparktrain.collective.transport.headers import (
    CALL_BYTES,
    HEADER_BYTES,
    Route,
    SegmentPlace,
    encode_header,
)
from sparktrain.collective.transport.links import Payload, SharedMemoryLink, SocketLink
from sparktrain.kernels import library, mailbox
from sparktrain.kernels.calls import Call
from sparktrain.kernels.mailbox import RECEIVED, SENT

logger = logging.getLogger(__name__)

_BOTH = SENT | RECEIVED


class CompiledPlan:
    """A plan with its views and headers prepared, for an operation that every step repeats."""

    def __init__(self, plan: Plan, payload: Payload, links: Mapping[int, SocketLink]) -> None:
        self._plan = plan
        self._moves: list[_Move] = []
        for number, exchange in enumerate(plan[: mailbox.MOST_SWAPS]):
            if (move := _move(exchange, number, payload, links)) is None:
                break
            self._moves.append(move)
        self._rest = plan[len(self._moves) :]

    def follow(self, call: bytes, combine: np.ufunc, seconds: float) -> Plan:
        """Go on while peers answer as before, within `seconds`. Returns what is left to do."""
        for at, move in enumerate(self._moves):
            if (done := move.run(call, combine, seconds)) != _BOTH:
                send, receive, *others = self._plan[at]
                left = None if done & SENT else send, None if done & RECEIVED else receive
                return [Exchange(*left, *others), *self._plan[at + 1 :]]  # type: ignore[arg-type]
        return self._rest


class _Move:
    """One exchange."""

    def __init__(
        self,
        links: tuple[SocketLink, SocketLink],
        places: tuple[SegmentPlace, SegmentPlace],
        spans: tuple[Array, Array],
        number: int,
        combines: bool,
    ) -> None:
        """Each pair has what is sent, and then what is received."""
        (self._out, into), (sent, due), (ours, self._target) = links, places, spans
        self._socket, self._combines, self._nbytes = into.socket, combines, ours.nbytes
        self._sent_place, self._due_place = encode_header(b"", *sent), encode_header(b"", *due)
        inline = (ours if sent.where == Route.INLINE else ours[:0]).view(np.uint8)
        self._inline = inline.data
        is_inline = due.where == Route.INLINE
        self._landing = bytearray(HEADER_BYTES + due.nbytes * is_inline)
        if isinstance(into, SharedMemoryLink) and not is_inline:
            self._from_socket = into.peer_bytes(due).view(ours.dtype)
        else:
            self._from_socket = np.frombuffer(self._landing, ours.dtype, offset=HEADER_BYTES)

        self._swap: Call | None = None
        if library.active() and into.inbox is not None and self._out.outbox is not None:
            blank = bytes(CALL_BYTES)
            self._headers = bytearray(blank + self._sent_place + blank + self._due_place)
            self._patience = np.zeros(1)
            self._swap = mailbox.bind_swap(
                into.inbox,
                self._out.outbox,
                np.frombuffer(self._headers, np.uint8).reshape(2, -1),
                inline,
                self._patience,
                number,
                into.socket.fileno(),
            )
            contents = into.inbox[mailbox.CONTENTS_AT :][: due.nbytes]
            self._from_inbox = contents.view(ours.dtype) if is_inline else self._from_socket

    def run(self, call: bytes, combine: np.ufunc, seconds: float) -> int:
        """Returns which of `SENT` and `RECEIVED` it got done."""
        done, source = 0, None
        if self._swap and seconds:
            self._headers[:CALL_BYTES] = call
            self._headers[HEADER_BYTES : HEADER_BYTES + CALL_BYTES] = call
            self._patience[0] = seconds
            done = self._swap()
            source = self._from_inbox if done & RECEIVED else None
            seconds = 0  # the mailbox has been waited at
        if done & SENT or self._send(call):
            done |= SENT
            self._out.frames_sent += 1
            self._out.bytes_sent += self._nbytes
            if source is None and self._receive(call, seconds):
                source = self._from_socket
        if source is None:
            return done
        if self._combines:
            combine(self._target, source, out=self._target)
        else:
            self._target[...] = source
        return done | RECEIVED

    def _send(self, call: bytes) -> bool:
        frame = b"".join((call, self._sent_place, self._inline))
        try:
            count = self._out.socket.send(frame)
        except OSError as error:  # the general code sends again, and reports a lasting failure
            logger.debug("Left a compiled plan: %r", error)
            return False
        if count < len(frame):
            self._out.sent_ahead = count
        return count == len(frame)

    def _receive(self, call: bytes, seconds: float) -> bool:
        """Any other frame than the expected one stays on the socket."""
        landing = self._landing
        if not _has_arrived(self._socket, landing, seconds):
            return False
        return landing.startswith(call + self._due_place) and bool(self._socket.recv_into(landing))


def _has_arrived(sock: socket.socket, landing: bytearray, seconds: float) -> bool:
    """Whether a frame of this size is there."""
    deadline = time.perf_counter() + seconds
    while True:
        try:
            return sock.recv_into(landing, 0, socket.MSG_PEEK) == len(landing)
        except BlockingIOError:
            if time.perf_counter() >= deadline:
                return False
            os.sched_yield()
        except OSError as error:
            logger.debug("Left a compiled plan: %r", error)
            return False


def _move(
    exchange: Exchange, number: int, payload: Payload, links: Mapping[int, SocketLink]
) -> _Move | None:
    send, receive, flat = exchange.send, exchange.receive, payload.flat
    if not (send and receive) or exchange.lead or len(send.spans) + len(receive.spans) > 2:
        return None
    out, into = links[send.peer], links[receive.peer]
    if payload.compressed or any(isinstance(one.socket, ssl.SSLSocket) for one in (out, into)):
        return None
    ours = flat[slice(*send.spans[0])]
    target = flat[slice(*receive.spans[0])]
    sent = payload.lent.get((send.peer, *send.spans[0])) or _inline(out, ours)
    due = payload.borrowed.get((receive.peer, *receive.spans[0])) or _inline(into, target)
    if not (sent and due):
        return None
    return _Move((out, into), (sent, due), (ours, target), number, exchange.combines)


def _inline(link: SocketLink, span: Array) -> SegmentPlace | None:
    fits = span.nbytes <= link.small_bytes
    return SegmentPlace(Route.INLINE, 0, 0, span.nbytes) if fits else None
