"""Promises of a file's present content, by which a model is read only when it is needed."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import BinaryIO

from sparktrain.errors import StorageError

_unfetched: weakref.WeakSet[RemoteHold] = weakref.WeakSet()
_registry_lock = threading.Lock()


class MissingError(StorageError):
    """A file or a folder is not there."""


class OpenHold:
    """Files on this machine's disk, which outlast their removal while they are open.

    Args:
        join: Makes one file of them.
    """

    def __init__(
        self, files: Sequence[BinaryIO], join: Callable[[Sequence[BinaryIO]], BinaryIO]
    ) -> None:
        self._files, self._join = list(files), join
        weakref.finalize(self, _close, self._files)

    def __call__(self) -> BinaryIO:
        file = self._join(self._files)
        _close([one for one in self._files if one is not file])
        self._files.clear()
        return file


class RemoteHold:
    """A file on other storage, which `fetch` downloads when it is asked for or about to go."""

    def __init__(self, location: str, fetch: Callable[[], BinaryIO]) -> None:
        self.key, self._fetch = _key(location), fetch
        self._fetched: list[BinaryIO] = []
        self._locks: dict[int, threading.Lock] = {}
        weakref.finalize(self, _close, self._fetched)
        with _registry_lock:
            _unfetched.add(self)

    def __call__(self) -> BinaryIO:
        with self._lock():
            if not self._fetched:
                self._download()
            return self._fetched.pop()

    def rescue(self) -> None:
        with self._lock(), contextlib.suppress(MissingError):
            if self in _unfetched:
                self._download()

    def _download(self) -> None:
        self._fetched.append(self._fetch())
        with _registry_lock:
            _unfetched.discard(self)

    def _lock(self) -> threading.Lock:
        """One for each process, since a fork may copy a lock that another thread holds."""
        return self._locks.setdefault(os.getpid(), threading.Lock())


def rescue_holds(location: str) -> None:
    """Download what this process holds at or under a location that it is about to change."""
    with _registry_lock:
        holds = [hold for hold in _unfetched if hold.key.startswith(_key(location))]
    for hold in holds:
        hold.rescue()


def _key(location: str) -> str:
    """It has no scheme, since s3:// and s3a:// name the same files."""
    return f"{location.partition('://')[2] or location}/"


def _close(files: Sequence[BinaryIO]) -> None:
    for file in files:
        file.close()


def _renew_lock() -> None:
    global _registry_lock
    _registry_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
