"""Keeping a second writer out of a folder, on storage that has no locks of its own.

A holder writes a file with a name of its own, and rewrites it every few seconds. A file that
changes belongs to a process that is running. One that doesn't was left by a process that died.

Where a write is a Spark job, it could wait for a slot as long as a fit's ring runs. Removing is no
job. So there a lock is a folder of *tokens*, of which its holder removes one at each beat, and gets
more when Spark has a slot. One that is down to its last token shows nothing, and so it holds.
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
from sparktrain.storage.folder import Folder
from sparktrain.storage.plain_folder import EARLIER_OWN, OWN

logger = logging.getLogger(__name__)

_BEAT_SECONDS = 5.0
_STALE_BEATS = 3
_TURN_SECONDS = 3600.0  # how long a save waits for others
_TOKENS = 16
_BEATS_A_TOKEN = 3
_HAS_TOKENS = "_tokens"  # ends the name of such a lock
_OWNER = r"-(?P<host>\w+)-(?P<pid>\d+)-\w+"

_held_here: set[str] = set()  # the locks of this process


class InUseError(StorageError):
    """Another process, or another thread, holds the lock."""


class FolderLock:
    """A context manager. Entering it raises if another holds a lock on the same `subject`."""

    def __init__(self, folder: Folder, notify: Callable[[str], None], subject: str = "") -> None:
        self._folder, self._notify = folder, notify
        prefix, earlier = f"{OWN}lock", ".lock"
        if subject:
            prefix, earlier = f"{prefix}-{subject}", f"{EARLIER_OWN}lock-{subject}"
        self._names = re.compile(f"(?:{re.escape(prefix)}|{re.escape(earlier)}){_OWNER}")
        self._name = f"{prefix}-{_this_host()}-{os.getpid()}-{uuid.uuid4().hex}"
        self._name += _HAS_TOKENS if folder.uses_jobs else ""
        self._refill = threading.Thread()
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
        if self._released.is_set():  # a write has outlived its fit, which was interrupted twice
            raise StorageError(f"The lock on {self._folder.location} has been given back.")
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
        seconds, start = _STALE_BEATS * max(map(_beat_seconds, locks), default=0), time.monotonic()
        if doubtful:
            self._notify(
                f"Waiting up to {seconds:g} s to see whether another process still writes to "
                f"{self._folder.location}."
            )
        # Only two reads that agree, and lie far enough apart, show that a holder is dead.
        first_reads: dict[str, tuple[bytes | list[str], float]] = {}
        while doubtful:
            for name in sorted(doubtful):
                now = time.monotonic()
                try:
                    content = self._look_at(name)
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
                    if isinstance(content, list) and len(content) == 1:
                        raise self._in_doubt(name)
                    doubtful.remove(name)
            if doubtful:
                _pause(start)
        for name in locks and set(locks) & set(self._locks()):
            logger.info("Removing the stale lock %s/%s.", self._folder.location, name)
            self._folder.child(name).remove()

    def _look_at(self, lock: str) -> bytes | list[str]:
        return self._tokens(lock) if lock.endswith(_HAS_TOKENS) else self._folder.get(lock)

    def _beat(self) -> None:
        while not self._released.wait(_beat_seconds(self._name)):
            with swallowed(logger, "renewing a folder's lock", StorageError):
                if self._folder.uses_jobs:
                    self._spend_token()
                else:
                    self.check()
                    self._write()

    def _spend_token(self) -> None:
        tokens = self._tokens(self._name)  # none, if the lock was taken for stale
        if len(tokens) > 1:
            self._folder.child(self._name).remove_file(tokens[0])
        if 0 < len(tokens) <= _TOKENS * 3 // 4 and not self._refill.is_alive():
            self._refill = threading.Thread(target=self._get_tokens, name=self._heart.name)
            self._refill.daemon = True
            self._refill.start()

    def _get_tokens(self) -> None:
        """Nothing waits for it, so it may end after the lock was given back."""
        with swallowed(logger, "getting more tokens for a folder's lock", StorageError):
            self._write()
        if self._released.is_set():
            self._remove()

    def _tokens(self, lock: str) -> list[str]:
        return [name for name in self._folder.child(lock).names() if name.startswith("part-")]

    def _write(self) -> None:
        holder = f"{socket.gethostname()} {time.time()}"
        if self._folder.uses_jobs:
            self._folder.child(self._name).add_lines([holder] * _TOKENS)
        else:
            self._folder.put(self._name, holder.encode())

    def _give_back(self) -> None:
        if self._name in _held_here:
            self._remove()
            _held_here.discard(self._name)

    def _remove(self) -> None:
        with swallowed(logger, "removing a lock, which will go stale", StorageError):
            self._folder.child(self._name).remove()

    def _locks(self) -> list[str]:
        return [name for name in self._folder.names() if self._names.fullmatch(name)]

    def _in_use(self) -> InUseError:
        return InUseError(
            f"Another fit is writing checkpoints to {self._folder.location}. Give each fit a "
            "folder of its own, or wait for that one to end."
        )

    def _in_doubt(self, lock: str) -> StorageError:
        return StorageError(
            f"Another process has locked {self._folder.location}, and had no task slot of late to "
            f"show whether it still runs. If it has ended, remove {self._folder.location}/{lock}."
        )


@contextlib.contextmanager
def in_turn(folder: Folder, name: str) -> Iterator[None]:
    """Around writing the file or manifest `name`, which waits until nobody else does."""
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(FolderLock(folder, logger.info, name))
                break
            except InUseError:
                if time.monotonic() - start > _TURN_SECONDS:
                    raise StorageError(
                        f"Others have been saving to {folder.location} for {_TURN_SECONDS:g} s. "
                        "Stop them, or name another path."
                    ) from None
            _pause(start)
        yield


def _beat_seconds(lock: str) -> float:
    return _BEAT_SECONDS * (_BEATS_A_TOKEN if lock.endswith(_HAS_TOKENS) else 1)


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
