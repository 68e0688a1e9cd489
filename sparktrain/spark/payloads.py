"""A Python worker's memory of the last job that it ran, so that the next task of it starts warm."""

from __future__ import annotations

import gc
import pickle
from typing import Any

_last: dict[str, Any] = {}


def unpack(token: str, payload: Any) -> Any:
    """Load a job's function: bytes, or a broadcast of them, that came through Spark itself."""
    if token in _last:
        return _last[token]
    work = pickle.loads(payload if isinstance(payload, bytes) else payload.value)
    _last.clear()
    if getattr(work, "stays_loaded", False):
        _last[token] = work
    if not gc.get_freeze_count():
        # PySpark collects garbage after each task, which takes 50 ms over all imported modules.
        gc.collect()
        gc.freeze()
    return work


def forget() -> None:
    _last.clear()
