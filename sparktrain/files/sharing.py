"""Whether executors see this machine's files, which Spark takes for granted."""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from sparktrain.errors import StorageError
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.runtime.task import Task

_MOST_FILES, _MOST_TASKS = 100, 64


def runs_here(runtime: SparkRuntime) -> bool:
    return runtime.platform.is_local and not runtime.is_connect


def host_without(runtime: SparkRuntime, files: Sequence[Path]) -> str:
    """Name an executor's host that lacks these files, if one does. Copies of them will do."""
    if runs_here(runtime):
        return ""
    sizes = {str(file.absolute()): file.stat().st_size for file in files[:_MOST_FILES]}
    tasks = runtime.empty_partitions(min(runtime.slots() or 2, _MOST_TASKS))
    return max(runtime.map(tasks, partial(_name_host_without, sizes), "looking for the files"))


def host_apart_from(runtime: SparkRuntime, folder: Path) -> str:
    """Name an executor's host whose writes to this folder would not arrive here, if one has."""
    if runs_here(runtime):
        return ""
    nearest = next(x for x in (folder.absolute(), *folder.absolute().parents) if x.is_dir())
    try:
        marker = tempfile.NamedTemporaryFile(prefix=".sparktrain-", dir=nearest)  # noqa: SIM115
    except OSError as error:
        raise StorageError(f"Could not write to {nearest}: {error.strerror}.") from None
    with marker:
        return host_without(runtime, [Path(marker.name)])


def _name_host_without(sizes: Mapping[str, int], task: Task) -> str:
    has_all = all(os.path.isfile(x) and os.path.getsize(x) == size for x, size in sizes.items())
    return "" if has_all else socket.gethostname()
