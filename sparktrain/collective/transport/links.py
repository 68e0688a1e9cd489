"""Moving spans between two ranks, over a socket or through shared memory.

Sending and receiving are generators, so that one thread can do both at once. They yield None
after making progress, and what to poll for when they can't. A span moves in *segments*, each
combined with the receiver's array while it is still in the cache.
"""

from __future__ import annotations

import logging
import os
import socket
import ssl
from array import array as int_array
from collections.abc import Generator, Sequence
from select import POLLIN, POLLOUT
from typing import TypeAlias

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.collective.transport.headers import (
    HEADER_BYTES,
    Route,
    SegmentPlace,
    decode_header,
    encode_header,
)
from sparktrain.collective.transport.shared_memory import Region, map_for_reading
from sparktrain.errors import CollectiveError
from sparktrain.kernels import bfloat16

logger = logging.getLogger(__name__)

Wait: TypeAlias = tuple[int, int]  # a file descriptor and poll events
Transfer: TypeAlias = Generator[Wait | None, None, None]

STAGING_SLOTS = 4
INLINE_BYTES = 16 * 1024  # up to here, one write to the socket beats any other way


class Payload:
    """The array of one operation, and how it travels."""

    def __init__(self, flat: Array, compressed: bool, settles: bool, region: int, offset: int):
        self.flat, self.compressed, self.settles = flat, compressed, settles
        self.region, self.offset = region, offset  # where `flat` is shared, unless region is 0
        self.wire_dtype = np.dtype(np.uint16) if compressed else flat.dtype
        self.call = b""
        # Spans that were read where they lie, by peer, start and stop.
        self.lent: dict[tuple[int, int, int], SegmentPlace] = {}
        self.borrowed: dict[tuple[int, int, int], SegmentPlace] = {}

    def pieces(self, start: int, stop: int) -> list[Array]:
        """Views of the bytes of a span, in order."""
        return [self.flat[start:stop].view(np.uint8)]

    def outgoing(self, start: int, stop: int) -> list[Array]:
        """The bytes that travel for a span."""
        if not self.compressed:
            return self.pieces(start, stop)
        values = self.flat[start:stop]
        encoded = bfloat16.encode(values)
        bfloat16.from_bfloat16(encoded, values, False)  # a sender keeps what its receiver gets
        return [encoded.view(np.uint8)]

    def absorb(self, start: int, raw: Array, combine: np.ufunc | None) -> int:
        """Take in the bytes of the elements from `start` on. Returns where they end."""
        values = raw.view(self.wire_dtype)
        target = self.flat[start : start + len(values)]
        if self.compressed and combine in (None, np.add):
            bfloat16.from_bfloat16(values, target, bool(combine))
        elif combine:
            combine(target, bfloat16.decode(values) if self.compressed else values, out=target)
        else:
            target[:] = values
        return start + len(values)


class Parcel(Payload):
    """Packed arrays that travel to one peer, or from it, as if their bytes lay end to end."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        super().__init__(_NOTHING, False, True, 0, 0)
        self._parts = [np.frombuffer(array, np.uint8) for array in arrays if array.size]
        self.nbytes = sum(map(len, self._parts))

    def pieces(self, start: int, stop: int) -> list[Array]:
        if stop - start == self.nbytes:
            return self._parts
        found = []
        for part in self._parts:
            if start < len(part) and stop > 0:
                found.append(part[max(start, 0) : stop])
            start, stop = start - len(part), stop - len(part)
        return found

    def absorb(self, start: int, raw: Array, combine: np.ufunc | None) -> int:
        at = 0
        for piece in self.pieces(start, start + len(raw)):
            piece[:] = raw[at : at + len(piece)]
            at += len(piece)
        return start + at


class SocketLink:
    """A link whose spans all travel on a TCP or TLS socket.

    Attributes:
        small_bytes: Up to this size, a span is sure to travel in one frame with its header.
        sent_ahead: The first bytes of the next frame, which a compiled plan has sent already.
        inbox: With `outbox`, the mailboxes in shared memory, if the link has any.
    """

    inbox: Array | None = None
    outbox: Array | None = None

    def __init__(self, sock: socket.socket, rank: int, peer: int, segment_bytes: int) -> None:
        sock.setblocking(False)
        self.rank, self.peer = rank, peer
        self.bytes_sent = self.frames_sent = 0
        self.socket = sock
        self.small_bytes, self.sent_ahead = min(INLINE_BYTES, segment_bytes), 0
        self._segment_bytes = segment_bytes
        self._header = bytearray(HEADER_BYTES)
        self._landing = np.empty(segment_bytes, np.uint8)

    def send(self, payload: Payload, spans: tuple[tuple[int, int], ...]) -> Transfer:
        for start, stop in spans:
            self.frames_sent += 1
            self.bytes_sent += (stop - start) * payload.wire_dtype.itemsize
            yield from self._send_span(payload, start, stop)

    def receive(
        self, payload: Payload, spans: tuple[tuple[int, int], ...], combine: np.ufunc | None
    ) -> Transfer:
        itemsize = payload.wire_dtype.itemsize
        for start, stop in spans:
            while True:
                yield from self._read_header()
                due = (stop - start) * itemsize
                place = decode_header(self._header, payload.call, self.rank, self.peer, due)
                if place.where == Route.INLINE:
                    yield from self._receive_inline(payload, start, stop, combine)
                    break
                start = self._receive_shared(payload, start, place, combine)
                if start == stop:
                    break
                yield None

    def settle(self) -> Transfer:
        """Finish when the peer no longer reads the array that was sent."""
        yield from ()

    def close(self) -> None:
        self.socket.close()

    def _send_span(self, payload: Payload, start: int, stop: int) -> Transfer:
        itemsize = payload.wire_dtype.itemsize
        nbytes = (stop - start) * itemsize
        header = encode_header(payload.call, Route.INLINE, 0, 0, nbytes)
        if nbytes <= 4 * INLINE_BYTES:
            body = [piece.data for piece in payload.outgoing(start, stop)]
            yield from self._write(memoryview(b"".join([header, *body])))
            return
        yield from self._write(memoryview(header))
        stride = self._segment_bytes // itemsize
        for at in range(start, stop, stride):
            for piece in payload.outgoing(at, min(at + stride, stop)):
                yield from self._write(piece.data)
            yield None

    def _receive_inline(
        self, payload: Payload, start: int, stop: int, combine: np.ufunc | None
    ) -> Transfer:
        if not (combine or payload.compressed):
            for piece in payload.pieces(start, stop):
                yield from self._read(piece.data)
            return
        itemsize = payload.wire_dtype.itemsize
        while start < stop:
            raw = self._landing[: min(stop - start, self._segment_bytes // itemsize) * itemsize]
            yield from self._read(raw.data)
            start = payload.absorb(start, raw, combine)
            if start < stop:
                yield None

    def _receive_shared(
        self, payload: Payload, start: int, place: SegmentPlace, combine: np.ufunc | None
    ) -> int:
        raise CollectiveError(f"Rank {self.peer} sent a damaged frame: {place}.", rank=self.peer)

    def _read_header(self) -> Transfer:
        return self._read(memoryview(self._header))

    def _write(self, data: memoryview) -> Transfer:
        data, self.sent_ahead = data[self.sent_ahead :], 0
        while data:
            try:
                data = data[self.socket.send(data) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                yield self.socket.fileno(), POLLOUT
            else:
                if data:
                    yield None

    def _read(self, into: memoryview) -> Transfer:
        while into:
            try:
                count = self.socket.recv_into(into)
            except (BlockingIOError, ssl.SSLWantReadError):
                yield self.socket.fileno(), POLLIN
                continue
            if not count:
                raise ConnectionResetError("the connection was closed")
            into = into[count:]
            if into:
                yield None


class SharedMemoryLink(SocketLink):
    """A link on which the Unix socket only says where in shared memory a span lies.

    An array born in shared memory is read where it is. Any other is copied, a segment at a time,
    through a few staging slots (region 0). The receiver counts each frame that it has finished
    reading on an eventfd. System calls order the memory accesses, on any processor.
    """

    def __init__(
        self,
        sock: socket.socket,
        rank: int,
        peer: int,
        segment_bytes: int,
        regions: dict[int, Region],
    ) -> None:
        super().__init__(sock, rank, peer, segment_bytes)
        self._regions = regions
        self._staging: Region | None = None
        self._introduced: set[int] = set()
        self._receipts = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._unread = self._staged = 0
        self._lent = False
        self._peer_regions: dict[int, Array] = {}
        self._peer_receipts = -1
        self._arrived: list[int] = []

    def settle(self) -> Transfer:
        if self._lent:
            self._lent = False
            yield from self._await_receipts(0)

    def close(self) -> None:
        super().close()
        for descriptor in (self._receipts, self._peer_receipts, *self._arrived):
            if descriptor >= 0:
                os.close(descriptor)
        self._staging = self.inbox = self.outbox = None
        self._peer_regions.clear()

    def peer_bytes(self, place: SegmentPlace) -> Array:
        return self._peer_regions.get(place.region, _NOTHING)[place.offset :][: place.nbytes]

    def _send_span(self, payload: Payload, start: int, stop: int) -> Transfer:
        itemsize = payload.wire_dtype.itemsize
        nbytes = (stop - start) * itemsize
        if nbytes <= self.small_bytes:
            return super()._send_span(payload, start, stop)
        if payload.region and not payload.compressed:
            self._lent |= payload.settles
            where = Route.SHARED if payload.settles else Route.LENT
            place = SegmentPlace(where, payload.region, payload.offset + start * itemsize, nbytes)
            if where == Route.LENT:
                payload.lent[self.peer, start, stop] = place
            return self._point_to(payload, self._regions[payload.region], place)
        try:
            self._staging = self._staging or Region(STAGING_SLOTS * self._segment_bytes)
        except OSError as error:
            logger.debug("No shared memory to stage in, so the socket carries the bytes: %r", error)
            return super()._send_span(payload, start, stop)
        return self._stage(payload, start, stop, self._staging)

    def _stage(self, payload: Payload, start: int, stop: int, staging: Region) -> Transfer:
        stride = self._segment_bytes // payload.wire_dtype.itemsize
        for at in range(start, stop, stride):
            yield from self._await_receipts(STAGING_SLOTS - 1)
            offset = end = self._staged % STAGING_SLOTS * self._segment_bytes
            for piece in payload.outgoing(at, min(at + stride, stop)):
                staging.bytes[end : end + len(piece)] = piece
                end += len(piece)
            self._staged += 1
            yield from self._point_to(
                payload, staging, SegmentPlace(Route.SHARED, 0, offset, end - offset)
            )
            yield None

    def _point_to(self, payload: Payload, region: Region, place: SegmentPlace) -> Transfer:
        header = memoryview(encode_header(payload.call, *place))
        while place.region not in self._introduced:
            try:
                sent = socket.send_fds(self.socket, [header], [region.descriptor, self._receipts])
            except BlockingIOError:
                yield self.socket.fileno(), POLLOUT
            else:
                header = header[sent:]
                self._introduced.add(place.region)
        self._unread += place.where == Route.SHARED
        yield from self._write(header)

    def _await_receipts(self, unread: int) -> Transfer:
        while self._unread > unread:
            try:
                self._unread -= os.eventfd_read(self._receipts)
            except BlockingIOError:
                yield self._receipts, POLLIN

    def _read_header(self) -> Transfer:
        into = memoryview(self._header)
        while into:
            try:
                count, extras, _, _ = self.socket.recvmsg_into([into], _DESCRIPTOR_SPACE)
            except BlockingIOError:
                yield self.socket.fileno(), POLLIN
                continue
            if not count:
                raise ConnectionResetError("the connection was closed")
            for _, _, descriptors in extras:
                self._arrived += int_array("i", descriptors)
            into = into[count:]

    def _receive_shared(
        self, payload: Payload, start: int, place: SegmentPlace, combine: np.ufunc | None
    ) -> int:
        if len(self._arrived) == 2:
            self._adopt(place.region)
        raw = self.peer_bytes(place)
        if len(raw) != place.nbytes or place.nbytes % payload.wire_dtype.itemsize:
            return super()._receive_shared(payload, start, place, combine)
        stop = payload.absorb(start, raw, combine)
        if place.where == Route.SHARED:
            os.eventfd_write(self._peer_receipts, 1)
        else:
            payload.borrowed[self.peer, start, stop] = place
        return stop

    def _adopt(self, region: int) -> None:
        memory, receipts = self._arrived
        self._peer_regions[region] = map_for_reading(memory)
        self._arrived = []
        os.close(memory)
        if self._peer_receipts >= 0:
            os.close(self._peer_receipts)
        self._peer_receipts = receipts


_DESCRIPTOR_SPACE = socket.CMSG_SPACE(2 * int_array("i").itemsize)
_NOTHING = np.empty(0, np.uint8)
