"""A folder of files with a manifest, on any file system that fsspec knows.

The manifest is written last, and holds each file's checksum. So a folder is whole or it is
nothing, even on storage that can't rename. A journal is written first, by which the next write
clears up after one that was killed. Nothing here is pickled, and no path is taken for a pattern.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import json
import logging
import math
import os
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypeVar

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.logging import swallowed
from sparktrain._util.version import __version__
from sparktrain.errors import SparkTrainError, StorageError
from sparktrain.storage.holds import GoneError, OpenHold, RemoteHold, rescue_holds
from sparktrain.storage.locations import (
    Location,
    local_path,
    normalize,
    redact,
    without_secrets_of,
)
from sparktrain.storage.spark_defaults import Resolved, resolve
from sparktrain.storage.systems import packed
from sparktrain.storage.systems.base import Chunk, FileSystem
from sparktrain.storage.systems.disk import Disk
from sparktrain.storage.systems.hadoop import Hadoop
from sparktrain.storage.systems.python import Fsspec

logger = logging.getLogger(__name__)

T = TypeVar("T")
OWN = ".sparktrain-"  # begins the names of the files that are there only while we write
_JOURNAL = f"{OWN}journal"
_CHUNK_BYTES = 2**19
_MOST_READS = 100
LARGE_BYTES = 2**25  # another process may not have fetched such a file of a model that it loaded

# It is called again for each try. A chunk's buffer may be reused once the next is asked for.
Chunks: TypeAlias = Callable[[], Iterable[Chunk]]


class Written(NamedTuple):
    size: int
    sha256: str


class NewerFormatError(StorageError):
    """A folder that a later release wrote."""


class Folder:
    """A folder that need not exist yet. Every failure is a `StorageError` that names it.

    Attributes:
        location: For messages. It shows no password.
    """

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self._place = resolve(location)
        self.location = redact(self._place.location).rstrip("/") or "/"
        self._advice = ""
        if self._place.location != normalize(location):
            self._advice = (
                "\nA path with no scheme is on Spark's default file system. For this machine's "
                f"disk, write file://{os.path.abspath(location)}."
            )
        with self._reporting("open"):
            self._system, self._path = _open(self._place.location, options or {})
        self.spark_path = f"file://{self._path}" if self.local_path else self._place.location

    @classmethod
    def on_spark(cls, spark: Any, location: str) -> Folder:
        """Reached through that session's own file systems, even for a `file:` location."""
        folder = cls.__new__(cls)
        folder._place, folder._advice = Resolved(normalize(location)), ""
        folder._path = folder.spark_path = folder._place.location.rstrip("/")
        folder.location = redact(folder._path)
        with folder._reporting("open"):
            folder._system = Hadoop(spark, folder._path)
        return folder

    @classmethod
    def of_file(cls, location: Location) -> tuple[Folder, str]:
        """The folder that a file is in, and the file's name."""
        parent, slash, name = normalize(location).rpartition("/")
        return cls(parent + slash or "."), name

    @property
    def local_path(self) -> str | None:
        """Its path on this machine's disk, if that is where it is."""
        return self._path if isinstance(self._system, Disk) else None

    @property
    def uses_jobs(self) -> bool:
        """Whether each operation is a Spark job, which needs a task slot."""
        return self._system.uses_jobs

    def child(self, name: str) -> Folder:
        child = copy.copy(self)
        child.location, child._path = f"{self.location}/{name}", self._at(name)
        child.spark_path = f"{self.spark_path.rstrip('/')}/{name}"
        return child

    def names(self) -> list[str]:
        with self._reporting("list"):
            return sorted({name.removeprefix(packed.PACKED) for name in self._list(self._path)})

    def is_free(self) -> bool:
        """Whether it holds nothing but what a write that was killed has left."""
        names = self.names()
        left = self._read_json(_JOURNAL, names).get("new", ())
        return all(name.startswith(OWN) or name in left for name in names)

    def check_writable(self) -> None:
        self.put(probe := f"{OWN}probe-{uuid.uuid4().hex}", b"")
        self.remove_file(probe)

    def keep_modes(self) -> None:
        """Make what is written from now on, also in parents and children, as private as this."""
        if isinstance(self._system, Disk):
            with self._reporting("list"):
                names = (name for name in self.names() if not name.startswith(OWN))
                self._system.modes.adopt(self._path, map(self._at, names))

    def write(
        self,
        kind: str,
        version: int,
        content: dict[str, Any],
        files: Mapping[str, bytes | Chunks],
        outdated: Collection[str] = (),
    ) -> None:
        """Write `files`, then the manifest. What was there stays whole until that moment.

        The caller holds a lock. The `outdated` names go with the old manifest's files.
        """
        name, present = f"{kind}.json", self.names()
        self._clear_up(name, self._read_json(_JOURNAL, present))
        old = self._list_files(name)
        prefix = f"{uuid.uuid4().hex[:8]}-" if {name, _JOURNAL, *files} & {*present} else ""
        header = {
            "format": f"sparktrain.{kind}",
            "format_version": version,
            "written_by": __version__,
        }
        journal = {"new": [prefix + role for role in files], "old": [*old.values(), *outdated]}
        try:
            self.put(_JOURNAL, json.dumps(journal).encode())
            listing = {
                role: {"name": prefix + role}
                | self._like(old.get(role, name)).put(prefix + role, data)._asdict()
                for role, data in files.items()
            }
            manifest = without_nan(header | content | {"files": listing})
            text = json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1).encode()
            if not set(journal["new"]) <= set(self.names()):
                raise StorageError(
                    f"Another process cleared {self.location} while this one wrote to it, perhaps "
                    "since this one was suspended. Try again."
                )
            self.replace_file(name, text)
        finally:
            with swallowed(logger, "clearing up, which the next write does too", StorageError):
                self._clear_up(name, journal, spare=() if self.local_path else old.values())

    def read_consistently(self, read: Callable[[], T]) -> T:
        """Call `read`, and again if it failed while the folder was being replaced."""
        for _ in range(_MOST_READS):
            before = self.names()
            try:
                return read()
            except StorageError:
                if self.names() == before:
                    raise
        return read()

    def manifest(self, kind: str, newest_version: int) -> dict[str, Any]:
        if f"{kind}.json" not in self.names():
            raise StorageError(f"{self.location} holds no {kind}: it has no {kind}.json.")
        with self._reporting("read"):
            manifest: dict[str, Any] = json.loads(self.get(f"{kind}.json"))
            if manifest["format_version"] > newest_version:
                raise NewerFormatError(
                    f"{self.location} has format version {manifest['format_version']}, from "
                    f"sparktrain {manifest['written_by']}; this is {__version__}. Upgrade it."
                )
            if manifest.pop("sha256") != _digest(manifest):
                raise self.damaged(f"{kind}.json")
        return manifest

    def read(self, manifest: dict[str, Any], role: str) -> bytes:
        entry = manifest["files"][role]
        data = self.get(entry["name"].rpartition("/")[2])
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise self.damaged(entry["name"])
        return data

    def remove(self) -> None:
        rescue_holds(self.location)
        with self._reporting("remove"):
            self._system.remove(self._path)

    def size(self, name: str) -> int:
        with self._reporting("read"):
            with contextlib.suppress(FileNotFoundError):
                return self._system.size(self._at(name))
            with self._open(name) as file:
                return file.seek(0, os.SEEK_END)

    def get(self, name: str) -> bytes:
        with self._reporting("read"):
            with contextlib.suppress(FileNotFoundError):
                return self._system.read(self._at(name))
            with self._open(name) as file:
                return file.read()

    def hold(self, name: str) -> Callable[[], BinaryIO]:
        """Promise a file's present content. The call gives it, once, as a file on this machine.

        A local file is opened at once. Any other is downloaded by the call, or before this process
        removes it.
        """
        if not self.local_path:
            return RemoteHold(f"{self.location}/{name}", lambda: self._fetch(name))

        def join(parts: Sequence[BinaryIO]) -> BinaryIO:
            with self._reporting("read"):
                return packed.assemble(packed.fragments_in(parts))

        with self._reporting("read"):
            with contextlib.suppress(FileNotFoundError):
                return OpenHold([self._system.open(self._at(name))], lambda files: files[0])
            return OpenHold([self._system.open(part) for part in self._parts(name)], join)

    def put(self, name: str, data: bytes | Chunks) -> Written:
        self._place.require_lasting()
        rescue_holds(f"{self.location}/{name}")
        source = _Source(data)
        try:
            with self._reporting("write to"):
                self._system.write(self._at(name), source.chunks())
        except BaseException:
            if callable(data) and not self._system.writes_whole:
                self.discard(name)
            if source.error is None:
                raise
        if source.error is not None:
            raise source.error
        return source.written

    def replace_file(self, name: str, data: bytes) -> None:
        """In one step, so that a reader finds the old file or the new. The caller holds a lock."""
        if not self.local_path:  # an object store's single write is atomic already
            self.put(name, data)
            return
        self.remove_file(draft := f"{OWN}draft-{name}")  # of a process that was killed
        try:
            self._like(name).put(draft, data)
            with self._reporting("write to"):
                os.replace(self._at(draft), self._at(name))
        except BaseException:
            self.discard(draft)
            raise

    def remove_file(self, name: str) -> None:
        rescue_holds(f"{self.location}/{name}")
        with self._reporting("remove a file from"):
            self._system.remove_file(self._at(name))
            self._system.remove(packed.packed_path(self._at(name)))

    def discard(self, name: str) -> None:
        """Remove a file that does no harm if it stays."""
        with swallowed(logger, f"removing {self.location}/{name}", StorageError):
            self.remove_file(name)

    def damaged(self, name: str) -> StorageError:
        return StorageError(f"{self.location}/{name} is damaged: its checksum does not match.")

    def _like(self, name: str) -> Folder:
        """The same folder, whose new files get the mode of this one if it is there."""
        other = copy.copy(self)
        if isinstance(self._system, Disk):
            other._system = Disk(self._system.modes.like(self._at(name)))
        return other

    def _list(self, path: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):  # `exists` takes any failure for a no
            return self._system.names(path)
        return []

    def _parts(self, name: str) -> list[str]:
        folder = packed.packed_path(self._at(name))
        if not (parts := packed.parts_among(self._list(folder))):
            raise FileNotFoundError(f"it has no {name}")
        return [f"{folder}/{part}" for part in parts]

    def _open(self, name: str) -> BinaryIO:
        def parts() -> Iterator[BinaryIO]:
            for path in self._parts(name):
                with self._system.open(path) as part:
                    yield part

        with contextlib.suppress(FileNotFoundError):
            return self._system.open(self._at(name))
        return packed.assemble(packed.fragments_in(parts()))

    def _fetch(self, name: str) -> BinaryIO:
        with self._reporting("read"), contextlib.suppress(FileNotFoundError):
            return self._open(name)
        raise GoneError(
            f"{self.location}/{name} is gone: it was overwritten or removed before it was read. "
            "Load the model again."
        )

    def _clear_up(
        self, manifest: str, journal: Mapping[str, list[str]], spare: Collection[str] = ()
    ) -> None:
        """Remove a write's old files if its manifest is in place, or else its new ones.

        The large ones of `spare` stay, and the journal with them, for the next write to remove.
        """
        if not journal:
            return
        listed = set(self._list_files(manifest).values())
        unwanted = journal["old" if listed >= set(journal["new"]) else "new"]
        names = set(self.names()).intersection(unwanted) - listed
        spared = {name for name in names if name in spare and self.size(name) > LARGE_BYTES}
        for name in names - spared:
            self.child(name).remove()
            self.child(packed.PACKED + name).remove()
        if not spared:
            self.remove_file(_JOURNAL)

    def _list_files(self, manifest: str) -> dict[str, str]:
        """The name of each file of a manifest, of whichever version."""
        files = self._read_json(manifest, self.names()).get("files", {})
        with swallowed(logger, "reading another's manifest", AttributeError, KeyError, TypeError):
            return {role: entry["name"] for role, entry in files.items()}
        return {}

    def _read_json(self, name: str, present: Collection[str]) -> dict[str, Any]:
        """Empty for a file that is absent or cut off. One that can't be read is an error."""
        if name in present:
            with swallowed(logger, f"parsing {self.location}/{name}", ValueError, TypeError):
                return dict(json.loads(self.get(name)))
        return {}

    def _at(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}"

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except SparkTrainError:
            raise
        except Exception as error:  # each file system has its own
            said = f"{type(error).__name__}: {error}"
            shown = without_secrets_of(self._place.location, said)
            raise StorageError(f"Could not {verb} {self.location}: {shown}{self._advice}") from (
                error if shown == said else None
            )


class _Source:
    """What is to be written. It sums up the bytes, and tells its own errors from the storage's."""

    def __init__(self, data: bytes | Chunks) -> None:
        self._chunks: Chunks = data if callable(data) else lambda: [data]
        self.written = Written(0, "")
        self.error: Exception | None = None

    def chunks(self) -> Iterator[Chunk]:
        size, checksum = 0, hashlib.sha256()
        try:
            for chunk in self._chunks():
                if (view := memoryview(chunk)).nbytes:
                    checksum.update(view := view.cast("B"))
                    size += len(view)
                    yield view
        except Exception as error:
            self.error = error
            raise SparkTrainError("The bytes to write could not be made.") from error
        self.written = Written(size, checksum.hexdigest())


def _open(location: str, options: Mapping[str, Any]) -> tuple[FileSystem, str]:
    """The file system, and the path on it."""
    if (local := local_path(location)) is not None:
        return Disk(), os.path.abspath(os.path.expanduser(local))
    return Fsspec.at(location, options)


def pack_folder(folder: Path) -> list[tuple[str, int, bytes]]:
    """Return the files as rows of name, offset and bytes, which Spark can write anywhere."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return [
        (name, at, data[at : at + _CHUNK_BYTES])
        for name, data in files.items()
        for at in range(0, len(data), _CHUNK_BYTES)
    ]


@contextlib.contextmanager
def unpack_folder(rows: Iterable[tuple[Any, ...]]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, _, data in sorted(rows):
            with open(Path(folder, Path(name).name), "ab") as file:
                file.write(data)
        yield Path(folder)


def pack_arrays(arrays: Mapping[str, Array]) -> bytes:
    import safetensors.numpy

    return bytes(
        safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in arrays.items()})
    )


def unpack_arrays(data: bytes) -> dict[str, Array]:
    import safetensors.numpy

    return dict(safetensors.numpy.load(data))


def with_nan(entries: list[dict[str, Any]]) -> list[dict[str, float]]:
    """A history as it was before JSON, which has no NaN, made those into null."""
    return [{key: math.nan if x is None else x for key, x in entry.items()} for entry in entries]


def without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
