"""A Python worker's memory of the last stage that it ran, so that its next task starts warm."""

from __future__ import annotations

import functools
import gc
import pickle
from typing import Any, NamedTuple

from sparktrain.pytorch.devices import release_memory


class _Loaded(NamedTuple):
    """A function that stays loaded, and the stage that last used it."""

    work: Any
    stage: int | None


_loaded: dict[str, _Loaded] = {}


def unpack(token: str, payload: Any) -> Any:
    """Load a job's function: bytes, or a broadcast of them, that came through Spark itself."""
    stage = _current_stage()
    if token in _loaded:
        _loaded[token] = _loaded[token]._replace(stage=stage)
        return _loaded[token].work
    # One stage may score with several models, and then needs them all.
    for other in [other for other, one in _loaded.items() if one.stage != stage]:
        del _loaded[other]
        release_memory()
    work = pickle.loads(payload if isinstance(payload, bytes) else payload.value)
    if getattr(work, "stays_loaded", False):
        _loaded[token] = _Loaded(work, stage)
    _freeze_imports()
    return work


def forget() -> None:
    _loaded.clear()
    release_memory()


@functools.cache  # once in a process; gc.get_freeze_count would walk through all that is frozen
def _freeze_imports() -> None:
    """PySpark collects garbage after each task, which takes 50 ms over all imported modules."""
    gc.collect()
    gc.freeze()


def _current_stage() -> int | None:
    from pyspark import TaskContext

    context = TaskContext.get()
    return context.stageId() if context else None
