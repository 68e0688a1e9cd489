"""This machine's disk, and the volumes that are mounted on it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from sparktrain.storage.systems.base import FileSystem
from sparktrain.storage.systems.chunks import Chunk
from sparktrain.storage.systems.modes import Modes


class Disk(FileSystem):
    has_modes = True

    def __init__(self, modes: Modes | None = None) -> None:
        self._modes = modes or Modes()

    def names(self, path: str) -> list[str]:
        return [os.path.basename(path)] if os.path.isfile(path) else os.listdir(path)

    def size(self, path: str) -> int:
        return os.path.getsize(path)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def write(self, path: str, chunks: Iterable[Chunk]) -> None:
        self._modes.make_folder(os.path.dirname(path))
        with self._modes.create(path) as file:
            for chunk in chunks:
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())

    def remove(self, path: str) -> None:
        if not os.path.lexists(path):
            return
        is_tree = os.path.isdir(path) and not os.path.islink(path)
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if is_tree else os.remove)(path)
        _remove_checksum(path)

    def rename(self, source: str, target: str) -> None:
        _remove_checksum(target)
        os.replace(source, target)

    def like(self, path: str) -> Disk:
        return Disk(self._modes.like(path))

    def adopt_modes(self, folder: str, paths: Sequence[str]) -> None:
        self._modes.adopt(folder, paths)


def _remove_checksum(path: str) -> None:
    """Hadoop keeps one beside a local file, and would hold it against the next of that name."""
    folder, name = os.path.split(path)
    if os.path.exists(checksum := os.path.join(folder, f".{name}.crc")):
        os.remove(checksum)
