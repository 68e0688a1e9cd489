"""Ranks on one host give each other a mailbox in shared memory, before their first frame."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Mapping

from sparktrain._util.arrays import Array
from sparktrain._util.logging import swallowed
from sparktrain.collective.transport.links import INLINE_BYTES
from sparktrain.collective.transport.shared_memory import Region, map_for_writing
from sparktrain.errors import CollectiveError
from sparktrain.kernels import library
from sparktrain.kernels.mailbox import CONTENTS_AT

logger = logging.getLogger(__name__)


def swap_mailboxes(
    rank: int, sockets: Mapping[int, socket.socket], timeout: float
) -> dict[int, tuple[Array, Array]]:
    """By peer, our inbox and theirs. A pair in which either rank has none uses its socket."""
    inboxes, pairs = {}, {}
    try:
        for peer, sock in sockets.items():
            sock.settimeout(timeout or None)
            inboxes[peer] = inbox = _new_inbox()
            socket.send_fds(sock, [b"m"], [inbox.descriptor] if inbox else [])
        for peer, sock in sockets.items():
            _, descriptors, _, _ = socket.recv_fds(sock, 1, 1)
            for descriptor in descriptors:
                if inbox := inboxes[peer]:
                    pairs[peer] = inbox.bytes, map_for_writing(descriptor)
                os.close(descriptor)
    except OSError as error:
        raise CollectiveError(
            f"Rank {rank} lost rank {peer} while they were connecting: {error}.", rank=peer
        ) from None
    return pairs


def _new_inbox() -> Region | None:
    if library.active():
        with swallowed(logger, "allocating a mailbox", OSError):
            return Region(CONTENTS_AT + INLINE_BYTES)
    return None
