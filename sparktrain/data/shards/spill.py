"""Bytes that wait on a worker's disk."""

from __future__ import annotations

import contextlib
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from sparktrain.data.shards.encrypted_file import EncryptedFile
from sparktrain.errors import StorageError


@dataclass(frozen=True)
class Space:
    """Where a worker keeps rows: `budget` bytes of its own memory, and files in `directory`."""

    budget: int
    directory: str | None = None
    is_encrypted: bool = False  # the files are

    def holds(self, nbytes: int) -> bool:
        """The validation rows and the sorting need room too."""
        return 3 * nbytes <= self.budget


class SpillFile:
    """A file that has no name, so that nothing is left however we exit.

    It is read and written, never mapped: mapped pages would count as the worker's memory.
    """

    def __init__(self, space: Space, *, in_memory_bytes: int = 1) -> None:
        self.size = 0
        self._directory = space.directory
        self._file: IO[bytes]
        self._file = tempfile.SpooledTemporaryFile(in_memory_bytes, dir=space.directory)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._encrypted = EncryptedFile(self._file) if space.is_encrypted else None

    @classmethod
    def reading(cls, file: IO[bytes]) -> SpillFile:
        """One that reads a file which was written earlier, and closes it in the end."""
        spill = cls(Space(0))
        spill._file = file
        weakref.finalize(spill, _discard, file)
        return spill

    def append(self, parts: Iterable[memoryview]) -> tuple[int, int]:
        """Returns where the parts begin, and their length."""
        start = self.size
        with explained_spill(self._directory):
            if self._encrypted:
                self.size += sum(self._encrypted.append(part.tobytes()) for part in parts)
            else:
                self._file.seek(start)
                self.size += sum(map(self._file.write, parts))
            self._file.flush()
        return start, self.size - start

    def read(self, start: int, length: int) -> bytes:
        with explained_spill(self._directory):
            if self._encrypted:
                return self._encrypted.read(start, length)
            self._file.seek(start)
            return self._file.read(length)


@contextlib.contextmanager
def explained_spill(directory: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not spill rows to {directory or tempfile.gettempdir()}: {error.strerror}. Give "
            "spark.local.dir (without Spark, TMPDIR) more room, or use more executors."
        ) from None


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # a full disk refuses the buffer's rest, which nobody needs
        file.close()
