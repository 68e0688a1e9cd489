"""What a rank leaves on its executor's disk for the next round, which another process may run.

All of it can be had again from Spark or the driver, so anybody may remove it at any time.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sparktrain._util.logging import swallowed
from sparktrain.runtime.outbox import scratch_space

logger = logging.getLogger(__name__)

_PREFIX = "sparktrain-kept-"
_DRAFT = "draft-"
_STALE_SECONDS = 3600.0  # after which the folder of a fit whose tasks were killed is removed


@dataclass(frozen=True)
class KeptFolder:
    """One fit's folder, which the ranks on an executor share.

    Attributes:
        root: The driver's scratch folder, if all ranks see that. By default, the executor's.
    """

    token: str
    root: str | None = None

    @property
    def path(self) -> Path:
        root = self.root or scratch_space(0, 0).directory or tempfile.gettempdir()
        return Path(root, _PREFIX + self.token)

    @property
    def identity(self) -> str:
        """It is the same for the ranks that share the folder."""
        return f"{socket.gethostname()}:{self.path}"

    def open(self, name: str) -> BinaryIO | None:
        with contextlib.suppress(FileNotFoundError):
            return open(self.path / name, "rb")
        return None

    def ranks_with(self, name_of: Callable[[int], str], workers: int) -> list[int]:
        """The ranks whose file is here."""
        present = self._names()
        return [rank for rank in range(workers) if name_of(rank) in present]

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """The file gets its name once it is whole, and stays open."""
        draft = self.path / f"{_DRAFT}{uuid.uuid4().hex}"
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(self._open_new(draft))
            undo.callback(draft.unlink, missing_ok=True)
            yield file
            file.flush()
            with contextlib.suppress(FileNotFoundError):  # another rank has ended the fit
                draft.rename(self.path / name)
            undo.pop_all()

    def discard(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def keep_only(self, names: Collection[str]) -> None:
        """No rank that shares the folder may be writing to it."""
        for name in self._names().difference(names):
            self.discard(name)
        with swallowed(logger, "removing what other fits have left", OSError):
            for other in self.path.parent.glob(f"{_PREFIX}*"):
                if other != self.path and time.time() - other.stat().st_mtime > _STALE_SECONDS:
                    shutil.rmtree(other)
            os.utime(self.path)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _open_new(self, path: Path) -> BinaryIO:
        """A rank that has ended sooner may remove the folder between any two of these calls."""
        while True:
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(0o700)
            try:
                return open(path, "w+b")
            except FileNotFoundError:
                if self.path.is_symlink():  # to nowhere
                    raise

    def _names(self) -> set[str]:
        with contextlib.suppress(FileNotFoundError):
            return set(os.listdir(self.path))
        return set()
