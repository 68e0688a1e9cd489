"""What a `Folder` needs of a file system."""

from __future__ import annotations

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import BinaryIO, TypeAlias, cast

Chunk: TypeAlias = bytes | memoryview
CHUNK_BYTES = 2**22


class FileSystem(ABC):
    """Paths are never patterns. Reading what is absent raises `FileNotFoundError`.

    Attributes:
        uses_jobs: Whether an operation is a Spark job, which needs a task slot.
        writes_whole: Whether readers find the old file or the new while `write` runs.
    """

    uses_jobs = False
    writes_whole = False

    @abstractmethod
    def names(self, path: str) -> list[str]:
        """List a folder's files and subfolders. For a file, give its own name."""

    @abstractmethod
    def size(self, path: str) -> int:
        """Count a file's bytes."""

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """Give a file's content in a file on this machine's disk, which the caller closes."""

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()

    @abstractmethod
    def write(self, path: str, chunks: Iterable[Chunk]) -> None:
        """Make a file and its folders. A chunk is valid only until the next is asked for."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all that it holds. It need not exist."""

    def remove_file(self, path: str) -> None:
        """The same for what is known to be a file, which some systems do faster."""
        self.remove(path)


@contextlib.contextmanager
def new_temporary_file() -> Iterator[BinaryIO]:
    """A file with no name, to be filled. If that succeeds, it stays open and is rewound."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(prefix="sparktrain-"))
        yield cast(BinaryIO, file)
        file.flush()
        file.seek(0)
        stack.pop_all()


def chunks_of(file: BinaryIO, size: int = CHUNK_BYTES) -> Iterator[bytes]:
    while chunk := file.read(size):
        yield chunk
