"""Which file system serves a location."""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
from collections.abc import Mapping
from typing import Any

from sparktrain.storage.locations import local_path
from sparktrain.storage.systems.base import FileSystem
from sparktrain.storage.systems.disk import Disk
from sparktrain.storage.systems.failures import NoFileSystemError, RefusedError
from sparktrain.storage.systems.frames import Frames
from sparktrain.storage.systems.hadoop import Hadoop
from sparktrain.storage.systems.python import Fsspec
from sparktrain.storage.systems.sessions import (
    ANSWER_SECONDS,
    RunningSpark,
    current_session,
    find_spark,
    on_new_thread,
)


def choose_system(
    location: str, options: Mapping[str, Any] | None, *, may_pack: bool
) -> tuple[FileSystem, str]:
    """The disk for a local path, fsspec for `options`, and else Spark's if it has one.

    Returns:
        The file system, and the path on it.
    """
    if (local := local_path(location)) is not None:
        return Disk(), os.path.abspath(os.path.expanduser(local))
    find = functools.partial(find_spark, current_session())
    if options is None and (spark := on_new_thread(find, ANSWER_SECONDS)):
        with contextlib.suppress(NoFileSystemError):
            system = system_of(spark, location)
            if not isinstance(system, Frames):
                return system, location
            if _serves(system, location):
                return (system, location) if may_pack else _instead_of_frames(location)
    return Fsspec.at(location, options or {})


def system_of(spark: RunningSpark, location: str) -> FileSystem:
    return Frames(spark.session) if spark.classes is None else Hadoop(spark, location)


def _serves(system: Frames, location: str) -> bool:
    """Only a look at a path tells whether a server has its file system."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        system.names(f"{location.rstrip('/')}/{uuid.uuid4().hex}")
    return system.can_remove


def _instead_of_frames(location: str) -> tuple[FileSystem, str]:
    try:
        return Fsspec.at(location, {})
    except (ImportError, OSError, ValueError) as error:
        raise RefusedError(
            f"DataFrames can't write a plain file, and fsspec can't reach this folder ({error}). "
            "Write to this machine's disk, with file://, and copy the file from there."
        ) from None
