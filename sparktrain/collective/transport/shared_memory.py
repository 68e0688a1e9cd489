"""Memory that ranks on one host can all map.

A region is an anonymous file (memfd) whose descriptor is passed over a Unix socket. It has no
name, so nothing outlives a killed process, and the size of /dev/shm does not limit it.
"""

from __future__ import annotations

import logging
import mmap
import os
import socket
import sys
import weakref
from pathlib import Path

import numpy as np

from sparktrain._util.arrays import Array

logger = logging.getLogger(__name__)


class Region:
    """Zeroed shared memory. Raises OSError, rather than faulting later, if there is too little."""

    def __init__(self, nbytes: int) -> None:
        self.descriptor = os.memfd_create("sparktrain")
        self.close = weakref.finalize(self, os.close, self.descriptor)
        os.posix_fallocate(self.descriptor, 0, nbytes)
        self.bytes: Array = np.frombuffer(mmap.mmap(self.descriptor, nbytes), np.uint8)
        self._address = _address(self.bytes)

    def offset_of(self, array: Array) -> int | None:
        offset = _address(array) - self._address
        return offset if 0 <= offset < len(self.bytes) else None


def map_for_reading(descriptor: int) -> Array:
    return np.frombuffer(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ), np.uint8)


def map_for_writing(descriptor: int) -> Array:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def machine_id() -> str:
    """The same for processes that compete for the same cores."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else socket.gethostname()


def host_id(probe_bytes: int) -> str | None:
    """The same for processes that may share memory; None if this one can't."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create") or not hasattr(os, "eventfd"):
        return None
    try:
        Region(probe_bytes).close()
        return f"{machine_id()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError as error:
        logger.info("This process can't share memory, so it uses TCP: %r", error)
        return None


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
