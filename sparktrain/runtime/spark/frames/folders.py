"""Replacing what Spark wrote to a folder, so that a failed write loses nothing.

Spark's own overwrite mode deletes the whole folder first, and writes afterward.
"""

from __future__ import annotations

import contextlib
import logging
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.storage.locations import escape_pattern, redact
from sparktrain.storage.spark_defaults import resolve

logger = logging.getLogger(__name__)

Write: TypeAlias = Callable[[str, str], None]  # takes a path, and a mode of Spark's writer

# Spark's readers pass over names that start with an underscore.
DRAFT, _OUTDATED = "_sparktrain-new-", "_sparktrain-old-"
_MOST_MODES = 8


class SparkFolder(Protocol):
    """A folder on the file system that Spark means by a path."""

    def names(self) -> list[str]:
        """List what it holds. It is an error if the path is a file."""

    def replace(self, outdated: Sequence[str], write: Write) -> None:
        """Put what `write` makes in the place of the `outdated` names, once it is whole."""


def open_folder(runtime: SparkRuntime, path: str) -> SparkFolder:
    """Open a folder for writing."""
    resolve(path).require_lasting()
    hadoop = runtime.jvm.hadoop_file_system(path)
    return _HadoopFolder(*hadoop, path) if hadoop else _PlainFolder(runtime, path)


class _HadoopFolder:
    """Writes a draft inside the folder, and then swaps the files by renaming them."""

    def __init__(self, system: Any, as_path: Callable[[str], Any], path: str) -> None:
        self._path = path.rstrip("/") or "/"
        self._system, self._at = system, as_path

    def names(self) -> list[str]:
        path = self._at(self._path)
        if self._system.isFile(path) and self._system.getFileStatus(path).getLen():
            raise _is_a_file(self._path)
        return self._list(self._path)

    def replace(self, outdated: Sequence[str], write: Write) -> None:
        token = uuid.uuid4().hex
        aside = f"{self._path}/{_OUTDATED}{token}"
        with self._draft(write, token, outdated) as draft, contextlib.ExitStack() as undo:
            self._system.mkdirs(self._at(aside))
            for name in outdated:
                self._move(name, self._path, aside, undo)
            for name in self._list(draft):
                self._move(name, draft, self._path, undo)
            undo.pop_all()
        for name in self._list(self._path):  # with those that a killed process left
            if name.startswith((DRAFT, _OUTDATED)):
                self._remove(name)

    def _remove(self, name: str) -> None:
        self._system.delete(self._at(f"{self._path}/{name}"), True)

    @contextlib.contextmanager
    def _draft(self, write: Write, token: str, like: Sequence[str]) -> Iterator[str]:
        """Write a folder that nobody can read who can't read all of `like`."""
        if self._system.isFile(self._at(self._path)) and not self.names():
            self._remove("")  # an empty file, as mktemp leaves
        modes = self._modes(like)
        outer = f"{self._path}/{DRAFT}{token}"
        try:
            self._system.mkdirs(self._at(outer))
            if any(not mode.toShort() & stat.S_IROTH for mode in modes):
                # Its group stays, since executors may be another user of that group.
                self._system.setPermission(self._at(outer), modes[0].valueOf("drwxrwx---"))
            write(draft := f"{outer}/files", "error")
            self._make_like([f"{draft}/{name}" for name in self._list(draft)], modes)
            yield draft
        finally:
            self._system.delete(self._at(outer), True)

    def _modes(self, names: Sequence[str]) -> list[Any]:
        """Read the modes of some of these files."""
        from py4j.protocol import Py4JJavaError

        modes = []
        for name in names[:_MOST_MODES]:
            with swallowed(logger, "reading the mode of what may have just gone", Py4JJavaError):
                found = self._system.getFileStatus(self._at(f"{self._path}/{name}"))
                modes.append(found.getPermission())
        return modes

    def _make_like(self, paths: Sequence[str], modes: list[Any]) -> None:
        """Give `paths`, which are alike, the mode that allows others least."""
        if not (paths and modes):
            return
        mode = min(modes, key=lambda x: (x.toShort() & stat.S_IRWXO, x.toShort() & stat.S_IRWXG))
        if not mode.equals(self._system.getFileStatus(self._at(paths[0])).getPermission()):
            for path in paths:
                self._system.setPermission(self._at(path), mode)

    def _list(self, folder: str) -> list[str]:
        if not self._system.isDirectory(self._at(folder)):
            return []
        return sorted(one.getPath().getName() for one in self._system.listStatus(self._at(folder)))

    def _move(self, name: str, source: str, target: str, undo: contextlib.ExitStack) -> None:
        old, new = self._at(f"{source}/{name}"), self._at(f"{target}/{name}")
        if not self._system.rename(old, new):
            raise StorageError(redact(f"Could not move {name} from {source} to {target}."))
        undo.callback(self._system.rename, new, old)


class _PlainFolder:
    """It can't rename, so a trial write shows first that the new files can be made."""

    def __init__(self, runtime: SparkRuntime, path: str) -> None:
        self._spark = runtime.spark
        self._path = path.rstrip("/") or "/"

    def names(self) -> list[str]:
        """List what Spark's readers see, with a subfolder's files in its place."""
        from pyspark.errors import AnalysisException

        reader = self._spark.read.format("binaryFile").option("recursiveFileLookup", "true")
        try:
            files = [unquote(one) for one in reader.load(escape_pattern(self._path)).inputFiles()]
        except AnalysisException as error:
            if "PATH_NOT_FOUND" not in str(error):
                raise
            return []
        own_name = "/" + self._path.rpartition("/")[2]
        if len(files) == 1 and files[0].endswith(own_name):
            raise _is_a_file(self._path)
        return sorted(one.rpartition(f"{own_name}/")[2] for one in files)

    def replace(self, outdated: Sequence[str], write: Write) -> None:
        if not outdated:
            write(self._path, "append")
            return
        if others := sorted(set(self.names()) - set(outdated)):
            raise StorageError(
                f"{redact(self._path)} also holds {others[0]}, and without Spark's JVM, as under "
                "Spark Connect, only a whole folder can be replaced. Move that away, or name "
                "another folder."
            )
        write(f"{self._path}/{DRAFT}{uuid.uuid4().hex}", "error")
        write(self._path, "overwrite")


def _is_a_file(path: str) -> StorageError:
    return StorageError(f"{redact(path)} is a file, but Spark writes a folder. Name another path.")
