"""Making a new file on a disk as private as the one that it follows."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO


@dataclass
class Modes:
    """The modes of a folder's new files and subfolders. At first they are the process's own."""

    file: os.stat_result | None = None
    folder: os.stat_result | None = None
    needed: int = stat.S_IWUSR  # a lock is written again and again

    def like(self, path: str) -> Modes:
        """For the file that replaces `path`."""
        found = _status(path)
        return replace(self, file=found, needed=0) if found else replace(self)

    def adopt(self, folder: str, paths: Iterable[str]) -> None:
        """Those of `folder`, and of the file among `paths` that others may do least with."""
        files = [found for found in map(_status, paths) if found and stat.S_ISREG(found.st_mode)]
        self.file = min(files, key=lambda x: openness(x.st_mode), default=self.file)
        self.folder = _status(folder) or self.folder

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(path):
            os.makedirs(path, exist_ok=True)
            _follow(path, self.folder, stat.S_IRWXU)

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        """Open a file for writing. It has its mode before it has any content."""
        old = _status(path) or self.file
        first_mode = 0o600 if old else 0o666
        with open(path, "wb", opener=functools.partial(os.open, mode=first_mode)) as file:
            _follow(path, old, self.needed)
            yield file


def _follow(path: str, old: os.stat_result | None, needed: int) -> None:
    """`needed` is what we must still be allowed. A mount that has no modes is asked nothing."""
    if old is None:
        return
    new, mode = os.stat(path), stat.S_IMODE(old.st_mode) | needed
    if new.st_gid != old.st_gid:
        try:
            os.chown(path, -1, old.st_gid)
        except PermissionError:  # our own group then gets only what everyone has
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(new.st_mode) != mode:
        os.chmod(path, mode)


def openness(mode: int) -> tuple[int, int]:
    return mode & stat.S_IRWXO, mode & stat.S_IRWXG


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None
