"""A child process has only the thread that forked, and every lock that the others held."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Protocol

_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.001


class _Inherited(Protocol):
    """An object that another thread may be using at the time of a fork."""

    def after_fork(self) -> None: ...


_inherited: weakref.WeakSet[_Inherited] = weakref.WeakSet()
_busy_threads: set[int] = set()
_forking_threads: set[int] = set()


def renew_in_children(value: _Inherited) -> None:
    _inherited.add(value)


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Around calls that take locks which we can't renew, as BLAS and `cached_property` do."""
    thread = threading.get_ident()
    if thread in _busy_threads:
        yield
        return
    try:
        _busy_threads.add(thread)
        while _forking_threads:
            _busy_threads.discard(thread)
            time.sleep(_POLL_SECONDS)
            _busy_threads.add(thread)
        yield
    finally:
        _busy_threads.discard(thread)


def _before_fork() -> None:
    """With a deadline, since the busy thread may itself be waiting for this child."""
    _forking_threads.add(threading.get_ident())
    deadline = time.monotonic() + _WAIT_SECONDS
    while _busy_threads - _forking_threads and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _in_parent() -> None:
    _forking_threads.discard(threading.get_ident())


def _in_child() -> None:
    _forking_threads.clear()
    _busy_threads.intersection_update([threading.get_ident()])
    for value in _inherited:
        value.after_fork()


if hasattr(os, "register_at_fork"):  # Windows can't fork
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
