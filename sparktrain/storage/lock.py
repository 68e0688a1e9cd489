"""Keeping a second writer out of a folder, on storage that has no locks of its own.

A holder writes a file with a name of its own, and rewrites it every few seconds. A file that
changes belongs to a process that is running. One that doesn't was left by a process that died.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.storage.folder import OWN, Folder

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 5.0
_STALE_BEATS = 3
_TURN_SECONDS = 3600.0  # how long a save waits for others
_OWNER = r"-(?P<host>\w+)-(?P<pid>\d+)-\w+"

_held_here: set[str] = set()  # the locks of this process


class InUseError(StorageError):
    """Another process, or another thread, holds the lock."""


class FolderLock:
    """A context manager. Entering it raises if another holds a lock with this `prefix`."""

    def __init__(
        self, folder: Folder, notify: Callable[[str], None], prefix: str = ".lock"
    ) -> None:
        self._folder, self._notify = folder, notify
        self._names = re.compile(re.escape(prefix) + _OWNER)
        self._name = f"{prefix}-{_this_host()}-{os.getpid()}-{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="sparktrain-lock", daemon=True)

    def __enter__(self) -> FolderLock:
        start = time.monotonic()
        try:
            while not self._try_to_take():
                _pause(start)
        except BaseException:
            self._give_back()
            raise
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        self._give_back()

    def check(self) -> None:
        """Raise if another fit has taken the folder, as it may while this driver is suspended."""
        locks = self._locks()
        if locks and self._name not in locks:
            raise self._in_use()

    def _try_to_take(self) -> bool:
        self._outwait(self._locks())
        _held_here.add(self._name)
        self._write()
        if self._locks() == [self._name]:
            return True
        self._give_back()  # another fit came at the same moment, and may do the same
        return False

    def _outwait(self, locks: list[str]) -> None:
        """Remove the locks of processes that have died, or raise if one is alive."""
        if _held_here.intersection(locks):
            raise self._in_use()
        doubtful = {name for name in locks if not _has_died_here(name)}
        seconds, start = _STALE_BEATS * _BEAT_SECONDS, time.monotonic()
        if doubtful:
            self._notify(
                f"Waiting up to {seconds:g} s to see whether another process still writes to "
                f"{self._folder.location}."
            )
        # Only two reads that agree, and lie far enough apart, show that a holder is dead.
        first_reads: dict[str, tuple[bytes, float]] = {}
        while doubtful:
            for name in sorted(doubtful):
                now = time.monotonic()
                try:
                    content = self._folder.get(name)
                except StorageError:
                    if name not in self._locks():
                        doubtful.remove(name)
                    elif now - start > 2 * seconds:
                        raise
                    continue
                before, since = first_reads.setdefault(name, (content, time.monotonic()))
                if content != before:
                    raise self._in_use()
                if now - since >= seconds:
                    doubtful.remove(name)
            if doubtful:
                _pause(start)
        for name in locks and set(locks) & set(self._locks()):
            logger.info("Removing the stale lock %s/%s.", self._folder.location, name)
            self._folder.remove_file(name)

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with swallowed(logger, "renewing a folder's lock", StorageError):
                self.check()
                self._write()

    def _write(self) -> None:
        self._folder.put(self._name, f"{socket.gethostname()} {time.time()}".encode())

    def _give_back(self) -> None:
        if self._name in _held_here:
            self._folder.discard(self._name)
            _held_here.discard(self._name)

    def _locks(self) -> list[str]:
        return [name for name in self._folder.names() if self._names.fullmatch(name)]

    def _in_use(self) -> InUseError:
        return InUseError(
            f"Another fit is writing checkpoints to {self._folder.location}. Give each fit a "
            "folder of its own, or wait for that one to end."
        )


@contextlib.contextmanager
def in_turn(folder: Folder, name: str) -> Iterator[None]:
    """Around writing the file or manifest `name`, which waits until nobody else does."""
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(FolderLock(folder, logger.info, f"{OWN}lock-{name}"))
                break
            except InUseError:
                if time.monotonic() - start > _TURN_SECONDS:
                    raise StorageError(
                        f"Others have been saving to {folder.location} for {_TURN_SECONDS:g} s. "
                        "Stop them, or name another path."
                    ) from None
            _pause(start)
        yield


def _pause(start: float) -> None:
    """Briefly at first, since most saves are. At random, so that two who collided part."""
    waited = time.monotonic() - start
    time.sleep(random.SystemRandom().uniform(0, min(0.02 + waited / 2, _BEAT_SECONDS / 5)))


def _this_host() -> str:
    """Containers may share a host's name, and yet not see each other's processes."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition(":")[2]
    return hashlib.sha256(f"{socket.gethostname()}{namespace}".encode()).hexdigest()[:12]


def _has_died_here(lock: str) -> bool:
    """Whether its process ran on this host and is gone, which saves the wait."""
    found = re.search(f"{_OWNER}$", lock)
    if not found or found["host"] != _this_host() or os.name != "posix":
        return False
    try:
        os.kill(int(found["pid"]), 0)  # signal 0 only asks
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
