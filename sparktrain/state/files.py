"""The files that a large state lies in. Each is written once, and never changes."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeAlias

from sparktrain._util.forks import renew_in_children
from sparktrain.errors import StorageError

# Fills a buffer with the bytes of the file of some name, from an offset on.
FileReader: TypeAlias = Callable[[str, int, memoryview], None]

# What is read, hashed or sent at once. It bounds the memory of whoever only passes a state on.
CHUNK_BYTES = 8 * 2**20


class StateFile:
    """A file whose checksum is compared before the first of its bytes is used.

    It is pickled as a reference. A task that gets one reads it at `path` or by `reader`, and
    compares the checksum unless the driver has.

    Args:
        name: No other file of the same state has it.
        path: Where it lies for the driver, if no other file will ever lie there.
        opener: Gives it as a local file, in place of `path`.
        location: For messages.
    """

    def __init__(
        self,
        name: str,
        size: int,
        sha256: str,
        path: str | None = None,
        opener: Callable[[], BinaryIO] | None = None,
        location: str | None = None,
    ) -> None:
        self.name, self.size, self.sha256, self.path = name, size, sha256, path
        self.location = location or path or name
        self.reader: FileReader | None = None
        self.is_verified = False
        self._opener = opener
        self._held: BinaryIO | None = None
        self._lock = threading.RLock()
        renew_in_children(self)

    @classmethod
    def in_memory(cls, name: str, data: bytes, sha256: str, location: str) -> StateFile:
        def read(name: str, offset: int, buffer: memoryview) -> None:
            buffer[:] = memoryview(data)[offset : offset + len(buffer)]

        file = cls(name, len(data), sha256, location=location)
        file.reader = read
        return file

    def __reduce__(self) -> tuple[Any, ...]:
        known = {"is_verified": self.is_verified}
        return StateFile, (self.name, self.size, self.sha256, self.path), known

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def is_at(self, path: str | None) -> bool:
        """Whether this process can read it there."""
        if path is None or not os.access(path, os.R_OK):
            return False
        return os.path.getsize(path) == self.size

    def hold(self) -> BinaryIO:
        """Keep it open from now on, so that it can be read even once it has been removed."""
        with self._lock, self._reporting():
            if self._held is None:
                self.adopt(self._opener() if self._opener else self._open_path())
            assert self._held
            return self._held

    def adopt(self, copy: BinaryIO) -> None:
        """Read this open file from now on."""
        self._held = copy
        weakref.finalize(self, copy.close)

    def verify(self, on_progress: Callable[[], None] = lambda: None) -> None:
        with self._lock:
            if self.is_verified:
                return
            checksum = hashlib.sha256()
            for chunk in self._chunks():
                checksum.update(chunk)
                on_progress()
            if checksum.hexdigest() != self.sha256:
                raise self.damaged()
            self.is_verified = True

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.verify()
        self.peek(offset, buffer)

    def peek(self, offset: int, buffer: memoryview) -> None:
        """Read bytes whose checksum may not have been compared yet."""
        if offset < 0 or offset + len(buffer) > self.size:
            raise self.damaged()
        if self.reader:
            self.reader(self.name, offset, buffer)
            return
        with self._reporting(), self._opened() as file:
            if os.fstat(file.fileno()).st_size != self.size:
                raise self.damaged()
            while len(buffer):
                if not (count := os.preadv(file.fileno(), [buffer], offset)):
                    raise self.damaged()
                offset, buffer = offset + count, buffer[count:]

    def chunks(self) -> Iterator[memoryview]:
        """All of its bytes. Each chunk is valid until the next is asked for."""
        self.verify()
        return self._chunks()

    def map(self, *, private: bool = False) -> mmap.mmap:
        """Processes that map it share its memory. A `private` map copies the pages it changes."""
        self.verify()
        access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
        with self._reporting():
            return mmap.mmap(self.hold().fileno(), self.size, access=access)

    def damaged(self) -> StorageError:
        return StorageError(f"{self.location} is damaged: its checksum does not match.")

    def _chunks(self) -> Iterator[memoryview]:
        buffer = memoryview(bytearray(min(CHUNK_BYTES, self.size)))
        for offset in range(0, self.size, CHUNK_BYTES):
            self.peek(offset, chunk := buffer[: self.size - offset])
            yield chunk

    def _opened(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """One that has a path is not kept open, since a state may have thousands."""
        if self._held or self._opener:
            return contextlib.nullcontext(self.hold())
        return self._open_path()

    def _open_path(self) -> BinaryIO:
        assert self.path
        return open(self.path, "rb", buffering=0)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Could not read {self.location}: {error.strerror}.") from error


def write_at(descriptor: int, data: memoryview, offset: int) -> int:
    """Return the offset after `data`. The file's position isn't used, since a fork shares it."""
    while len(data):
        count = os.pwrite(descriptor, data, offset)
        offset, data = offset + count, data[count:]
    return offset
