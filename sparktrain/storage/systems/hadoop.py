"""Hadoop's file systems in the JVM of a classic session, with that session's credentials.

Bytes go by a temporary file, since py4j would send them as text.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Concatenate, ParamSpec, TypeVar

from sparktrain.storage.systems.base import FileSystem
from sparktrain.storage.systems.chunks import Chunk
from sparktrain.storage.systems.failures import RefusedError, from_java
from sparktrain.storage.systems.modes import openness
from sparktrain.storage.systems.sessions import RunningSpark, on_new_thread

P = ParamSpec("P")
T = TypeVar("T")
_OBJECT_STORES = ("gs", "s3", "s3a", "s3n")
_MOST_CAUSES = 5
_MOST_MODES = 8


def _in_jvm(method: Callable[Concatenate[Hadoop, P], T]) -> Callable[Concatenate[Hadoop, P], T]:
    """Run a method on a connection of its own, and raise Python's errors for Java's."""

    @functools.wraps(method)
    def call(self: Hadoop, /, *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            py4j = sys.modules["py4j.protocol"]
            try:
                return method(self, *args, **kwargs)
            except py4j.Py4JJavaError as error:
                failure = from_java("\n".join(_causes(error.java_exception)))
            except (py4j.Py4JError, ConnectionError) as error:
                failure = RefusedError(f"Spark's JVM has died, or refuses the call: {error}")
            except sys.modules["pyspark.errors"].PySparkException as error:  # PySpark wraps a few
                failure = from_java(f"{type(error).__name__}: {error}")
            raise failure

        return on_new_thread(run)

    return call


class Hadoop(FileSystem):
    """The file system of one URI. Its paths are URIs too."""

    def __init__(self, spark: RunningSpark, location: str) -> None:
        self._spark = spark
        self.writes_whole = location.partition(":")[0] in _OBJECT_STORES
        self.has_modes = not self.writes_whole  # an object store only makes them up
        self._file_mode: int | None = None
        self._folder_mode: int | None = None
        self._connect(location)

    @_in_jvm
    def _connect(self, location: str) -> None:
        self._at = self._spark.classes.hadoop.fs.Path
        self._system = self._at(location).getFileSystem(self._spark.hadoop)

    @_in_jvm
    def names(self, path: str) -> list[str]:
        return [one.getPath().getName() for one in self._system.listStatus(self._at(path))]

    @_in_jvm
    def size(self, path: str) -> int:
        return int(self._system.getFileStatus(self._at(path)).getLen())

    def open(self, path: str) -> BinaryIO:
        with _temporary_path() as local:
            self._download(path, local)
            return open(local, "rb")

    def write(self, path: str, chunks: Iterable[Chunk]) -> None:
        with _temporary_path() as local:
            with open(local, "wb") as file:
                file.writelines(chunks)
            self._upload(local, path)

    @_in_jvm
    def remove(self, path: str) -> None:
        place = self._at(path)
        if not self._system.delete(place, True) and self._system.exists(place):
            raise PermissionError(f"Hadoop did not delete {path}")

    def like(self, path: str) -> Hadoop:
        other = copy.copy(self)
        other._file_mode = next(iter(self._modes([path], of_folders=False)), self._file_mode)
        return other

    def adopt_modes(self, folder: str, paths: Sequence[str]) -> None:
        files = self._modes(paths[:_MOST_MODES], of_folders=False)
        self._file_mode = min(files, key=openness, default=self._file_mode)
        self._folder_mode = next(iter(self._modes([folder], of_folders=True)), self._folder_mode)

    def _modes(self, paths: Sequence[str], *, of_folders: bool) -> list[int]:
        modes = []
        for path in paths if self.has_modes else ():
            with contextlib.suppress(FileNotFoundError):
                mode, is_folder = self._mode(path)
                modes += [mode] if is_folder == of_folders else []
        return modes

    @_in_jvm
    def _mode(self, path: str) -> tuple[int, bool]:
        found = self._system.getFileStatus(self._at(path))
        return found.getPermission().toShort(), found.isDirectory()

    @_in_jvm
    def _download(self, path: str, local: str) -> None:
        self._system.copyToLocalFile(False, self._at(path), self._at(f"file://{local}"), True)

    @_in_jvm
    def _upload(self, local: str, path: str) -> None:
        source, target = self._at(f"file://{local}"), self._at(path)
        if self._folder_mode is not None and not self._system.exists(folder := target.getParent()):
            self._system.mkdirs(folder)
            self._set_mode(folder, self._folder_mode | stat.S_IRWXU)
        if self._file_mode is None:
            self._system.copyFromLocalFile(False, True, source, target)
            return
        # It has its mode before it has any content, and its owner can write it again.
        with (
            contextlib.closing(source.getFileSystem(self._spark.hadoop).open(source)) as reader,
            contextlib.closing(self._system.create(target, True)) as writer,
        ):
            self._set_mode(target, self._file_mode | stat.S_IWUSR)
            self._spark.classes.hadoop.io.IOUtils.copyBytes(reader, writer, 2**20, False)

    def _set_mode(self, place: Any, mode: int) -> None:
        """A store that has no modes is asked nothing."""
        if self._system.getFileStatus(place).getPermission().toShort() != mode:
            permission = self._spark.classes.hadoop.fs.permission.FsPermission(f"{mode:03o}")
            self._system.setPermission(place, permission)


@contextlib.contextmanager
def _temporary_path() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="sparktrain-") as folder:
        yield os.path.join(folder, "copy")


def _causes(error: Any) -> Iterator[str]:
    for _ in range(_MOST_CAUSES):
        yield error.toString()
        if (error := error.getCause()) is None:
            return
