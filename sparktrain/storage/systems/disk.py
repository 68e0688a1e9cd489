"""This machine's disk, and the volumes that are mounted on it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from typing import BinaryIO

from sparktrain.storage.systems.base import Chunk, FileSystem
from sparktrain.storage.systems.modes import Modes


class Disk(FileSystem):
    def __init__(self, modes: Modes | None = None) -> None:
        self.modes = modes or Modes()

    def names(self, path: str) -> list[str]:
        return [os.path.basename(path)] if os.path.isfile(path) else os.listdir(path)

    def size(self, path: str) -> int:
        return os.path.getsize(path)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def write(self, path: str, chunks: Iterable[Chunk]) -> None:
        self.modes.make_folder(os.path.dirname(path))
        with self.modes.create(path) as file:
            for chunk in chunks:
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())

    def remove(self, path: str) -> None:
        is_tree = os.path.isdir(path) and not os.path.islink(path)
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if is_tree else os.remove)(path)
