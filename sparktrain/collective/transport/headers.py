"""The fixed-size header before every span on a link, and the notes on an alarm socket.

No length from a peer is ever allocated: the receiver knows what it expects, and compares.
"""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

from sparktrain.collective.options import Reduction
from sparktrain.errors import CollectiveError, CollectiveMismatchError

OPERATIONS = (
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "broadcast",
    "barrier",
    "reduce",
    "all_to_all",
)
METHODS = ("direct", "ring", "halving_doubling", "hierarchical", "tree")
_ALL_TO_ALL = OPERATIONS.index("all_to_all")

_CALL = struct.Struct("<QBBB?cBQQQ")
_PLACE = struct.Struct("<BIQQ")
SEQUENCE_BYTES = 8
CALL_BYTES = _CALL.size
HEADER_BYTES = _CALL.size + _PLACE.size


class Call(NamedTuple):
    """What a rank believes the group is doing. All ranks must agree on all of it."""

    sequence: int
    operation: str
    method: str
    reduction: int
    compressed: bool
    kind: bytes
    itemsize: int
    length: int
    root: int = 0
    layout: int = 0  # a checksum of whatever else the caller needs agreed, such as shapes

    def encode(self) -> bytes:
        codes = OPERATIONS.index(self.operation), METHODS.index(self.method)
        return _CALL.pack(self.sequence, *codes, *self[3:])

    @classmethod
    def decode(cls, data: bytes) -> Call:
        sequence, operation, method, *rest = _CALL.unpack(data)
        if operation >= len(OPERATIONS) or method >= len(METHODS) or rest[0] >= len(Reduction):
            raise CollectiveError("A peer sent a frame that is not ours.")
        return cls(sequence, OPERATIONS[operation], METHODS[method], *rest)

    def __str__(self) -> str:
        if self.operation == "all_to_all":
            layout = f", shapes and dtypes {self.layout:x}" if self.layout else ""
            return f"all_to_all({self.length} bytes{layout}) as its operation {self.sequence}"
        kind = {b"f": "float", b"i": "int", b"u": "uint", b"b": "bool"}.get(self.kind, "type")
        details = [f"{self.length} x {kind}{self.itemsize * 8}", self.method]
        if "reduce" in self.operation or self.reduction > 0:
            details.append(Reduction(self.reduction).name)
        if self.method == "tree":
            details.append(f"root {self.root}")
        if self.compressed:
            details.append("bfloat16")
        if self.layout:
            details.append(f"shapes and devices {self.layout:x}")
        return f"{self.operation}({', '.join(details)}) as its operation {self.sequence}"


def encode_all_to_all(sequence: int, nbytes: int, layout: int) -> bytes:
    """The call of one parcel. Its two ranks must agree on it, and no others see it."""
    return _CALL.pack(sequence, _ALL_TO_ALL, 0, 0, False, b"u", 1, nbytes, 0, layout)


class Route(enum.IntEnum):
    """How a segment's bytes travel."""

    INLINE = 0  # the bytes follow on the socket
    SHARED = 1  # they lie in a region of shared memory, and the sender wants a receipt
    LENT = 2  # they lie there, and it wants none


class SegmentPlace(NamedTuple):
    """The part of a header that tells a receiver where a segment's bytes are."""

    where: int
    region: int
    offset: int
    nbytes: int


def encode_header(call: bytes, where: int, region: int, offset: int, nbytes: int) -> bytes:
    return call + _PLACE.pack(where, region, offset, nbytes)


def decode_header(
    header: bytes | bytearray, call: bytes, rank: int, peer: int, most: int
) -> SegmentPlace:
    """Where a frame's bytes are, if it belongs to `call` and holds at most `most` of them."""
    if header[:CALL_BYTES] != call:
        ours, theirs = Call.decode(call), Call.decode(bytes(header[:CALL_BYTES]))
        raise CollectiveMismatchError(
            f"Ranks disagree: rank {rank} called {ours}, but rank {peer} called {theirs}. "
            "Every rank must make the same calls, in the same order.",
            rank=peer,
        )
    place = SegmentPlace(*_PLACE.unpack_from(header, CALL_BYTES))
    least = 1 if place.where == Route.SHARED else most  # staged bytes come a segment at a time
    if place.where > Route.LENT or not least <= place.nbytes <= most:
        raise CollectiveError(f"Rank {peer} sent a damaged frame: {place}.", rank=peer)
    return place


class Signal(enum.IntEnum):
    """The kinds of message on an alarm socket."""

    WAITING = 0  # the sender is alive, and held up by `rank`; the text is a life in ms
    LEAVING = 1
    LOST = 2
    TIMED_OUT = 3
    DISAGREED = 4
    RAISED = 5
    WORKING = 6  # `rank` is getting on with long work of its own; the text tells notes apart
    UNREACHABLE = 7


_NOTE = struct.Struct("<Bi763s")
NOTE_BYTES = _NOTE.size


class AlarmMessage(NamedTuple):
    """One message on an alarm socket."""

    signal: Signal
    rank: int
    text: str = ""

    def encode(self) -> bytes:
        return _NOTE.pack(self.signal, self.rank, self.text.encode(errors="replace"))

    @classmethod
    def decode(cls, data: bytes) -> AlarmMessage:
        signal, rank, text = _NOTE.unpack(data)
        if signal >= len(Signal):
            raise CollectiveError("A peer sent a note that is not ours.")
        return cls(Signal(signal), rank, text.rstrip(b"\0").decode(errors="replace"))
