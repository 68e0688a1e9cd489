"""Swapping small frames through shared memory, as c/mailbox.c describes. The twin is the socket."""

from __future__ import annotations

from sparktrain._util.arrays import Array
from sparktrain.kernels.calls import Call, NativeFunction, SignatureError

SENT, RECEIVED = 1, 2  # the bits of a swap's result
CONTENTS_AT = 128  # in a mailbox, after its state and the header that it expects
MOST_SWAPS = 2**16  # in one operation
_SEQUENCE_BYTES = 8

_swap_frames = NativeFunction(
    "swap_frames",
    {
        "inbox": "out uint8[box_bytes]",
        "outbox": "out uint8[box_bytes]",
        "headers": "uint8[2, header_bytes]",
        "contents": "uint8[content_bytes]",
        "patience": "float64[1]",
        "number": "int",
        "descriptor": "int",
    },
    "int",
)


def bind_swap(
    inbox: Array,
    outbox: Array,
    headers: Array,
    contents: Array,
    patience: Array,
    number: int,
    descriptor: int,
) -> Call:
    """Deliver `contents` to one peer's mailbox, while waiting for another peer to fill ours.

    Args:
        headers: That of the frame to send, and that of the one to receive. Both begin with the
            operation's sequence number.
        patience: The seconds after which it gives up.
        number: Of this swap in its operation.
        descriptor: The socket on which the frame would arrive otherwise.
    """
    fits = _SEQUENCE_BYTES <= headers.shape[-1] <= CONTENTS_AT - _SEQUENCE_BYTES
    fits &= CONTENTS_AT + contents.nbytes <= outbox.nbytes and number in range(MOST_SWAPS)
    if not fits or any(box.ctypes.data % 8 for box in (inbox, outbox)):
        raise SignatureError(f"A frame of {contents.nbytes} bytes doesn't suit these mailboxes.")
    return _swap_frames.bind(inbox, outbox, headers, contents, patience, number, descriptor)
