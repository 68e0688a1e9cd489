"""What Spark has given the task that this Python worker is running."""

from __future__ import annotations

from typing import Any

from sparktrain.worker.resources import Resources

_is_local = False


def note_mode(*, is_local: bool) -> None:
    """A task can't tell by itself, so each job's function says it."""
    global _is_local
    _is_local = is_local


def resources_of(context: Any) -> Resources:
    gpus = context.resources().get("gpu")
    local_task = context.partitionId() if _is_local else None
    return Resources(context.cpus(), tuple(gpus.addresses) if gpus else (), local_task)
