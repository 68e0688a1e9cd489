"""What a `Folder` needs of a file system."""

from __future__ import annotations

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

from sparktrain.storage.systems import packed
from sparktrain.storage.systems.chunks import Chunk


class FileSystem(ABC):
    """Paths are never patterns. Reading what is absent raises `FileNotFoundError`.

    Attributes:
        has_modes: Whether it can say who may read a file.
        uses_jobs: Whether reading and writing are Spark jobs, which need a task slot.
        writes_whole: Whether readers find the old file or the new while `write` runs.
    """

    has_modes = False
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

    def add_lines(self, folder: str, lines: Sequence[str]) -> None:
        """Add a plain file for each line, under a new name that begins with `part-`."""
        for line in lines:
            self.write(f"{folder}/part-{uuid.uuid4().hex}.txt", [line.encode()])

    def parts(self, path: str) -> list[str]:
        """List the paths of a packed file's parts. As for Spark, a writer's marks don't count."""
        folder = packed.packed_path(path)
        if not (names := [x for x in self.names(folder) if not x.startswith((".", "_"))]):
            raise FileNotFoundError(path)
        return [f"{folder}/{name}" for name in names]

    def open_packed(self, path: str) -> BinaryIO:
        def parts() -> Iterator[BinaryIO]:
            for part in self.parts(path):
                with self.open(part) as file:
                    yield file

        return packed.assemble(packed.fragments_in(parts()))

    def packed_size(self, path: str) -> int:
        with self.open_packed(path) as file:
            return file.seek(0, os.SEEK_END)

    def like(self, path: str) -> FileSystem:
        """The same system, whose new files get the mode of this one if it is there."""
        return self

    def adopt_modes(self, folder: str, paths: Sequence[str]) -> None:
        """From now on, use the modes of `folder` and of the most private file among `paths`."""
        raise NotImplementedError
