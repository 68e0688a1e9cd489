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
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.logging import swallowed
from sparktrain._util.version import __version__
from sparktrain.errors import SparkTrainError, StorageError
from sparktrain.storage.locations import (
    Location,
    local_path,
    normalize,
    redact,
    without_secrets_of,
)
from sparktrain.storage.modes import Modes
from sparktrain.storage.spark_defaults import resolve

logger = logging.getLogger(__name__)

T = TypeVar("T")
OWN = ".sparktrain-"  # begins the names of the files that are there only while we write
_JOURNAL = f"{OWN}journal"
_CHUNK_BYTES = 2**19
_MOST_READS = 100
# Some file systems would cut a path at these. A query such as ?key=value is theirs to read.
_URL_MARKS = re.compile(r"#|\?(?![\w.-]+=)")
_STAND_INS = {"#": "\ue000", "?": "\ue001"}


class NewerFormatError(StorageError):
    """A folder that a later release wrote."""


class Folder:
    """A folder that need not exist yet. Every failure is a `StorageError` that names it.

    Attributes:
        location: For messages. It shows no password.
    """

    def __init__(self, location: Location, options: Mapping[str, Any] | None = None) -> None:
        self._place, self._modes = resolve(location), Modes()
        self.location = redact(self._place.location).rstrip("/") or "/"
        self._advice = ""
        if self._place.location != normalize(location):
            self._advice = (
                "\nA path with no scheme is on Spark's default file system. For this machine's "
                f"disk, write file://{os.path.abspath(location)}."
            )
        with self._reporting("open"):
            self._system, self._path = _open(self._place.location, options or {})
        self._is_local = "file" in self._system.protocol

    @classmethod
    def of_file(cls, location: Location) -> tuple[Folder, str]:
        """The folder that a file is in, and the file's name."""
        parent, slash, name = normalize(location).rpartition("/")
        return cls(parent + slash or "."), name

    def child(self, name: str) -> Folder:
        child = copy.copy(self)
        child.location, child._path = f"{self.location}/{name}", self._at(name)
        return child

    def names(self) -> list[str]:
        # Not by `exists`, which takes any failure for a no.
        with self._reporting("list"), contextlib.suppress(FileNotFoundError):
            if self._is_local and not os.path.isfile(self._path):
                return sorted(os.listdir(self._path))
            self._system.invalidate_cache()
            listed = self._system.ls(self._path, detail=False)
            return sorted(path.rstrip("/").rpartition("/")[2] for path in listed)
        return []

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
        if self._is_local:
            with self._reporting("list"):
                names = (name for name in self.names() if not name.startswith(OWN))
                self._modes.adopt(self._path, map(self._at, names))

    def write(
        self,
        kind: str,
        version: int,
        content: dict[str, Any],
        files: Mapping[str, bytes],
        outdated: Collection[str] = (),
    ) -> None:
        """Write `files`, then the manifest. What was there stays whole until that moment.

        The caller holds a lock. The `outdated` names go with the old manifest's files.
        """
        name, present = f"{kind}.json", self.names()
        self._clear_up(name, self._read_json(_JOURNAL, present))
        old = self._list_files(name)
        prefix = f"{uuid.uuid4().hex[:8]}-" if {name, _JOURNAL, *files} & {*present} else ""
        listing = {
            role: {"name": prefix + role, "sha256": hashlib.sha256(data).hexdigest()}
            for role, data in files.items()
        }
        header = {
            "format": f"sparktrain.{kind}",
            "format_version": version,
            "written_by": __version__,
        }
        manifest = without_nan(header | content | {"files": listing})
        text = json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1).encode()
        journal = {"new": [prefix + role for role in files], "old": [*old.values(), *outdated]}
        try:
            self.put(_JOURNAL, json.dumps(journal).encode())
            for role, data in files.items():
                self._like(old.get(role, name)).put(prefix + role, data)
            if not set(journal["new"]) <= set(self.names()):
                raise StorageError(
                    f"Another process cleared {self.location} while this one wrote to it, perhaps "
                    "since this one was suspended. Try again."
                )
            self.replace_file(name, text)
        finally:
            with swallowed(logger, "clearing up, which the next write does too", StorageError):
                self._clear_up(name, journal)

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
        with self._reporting("remove"), contextlib.suppress(FileNotFoundError):
            if self._is_local:
                is_tree = os.path.isdir(self._path) and not os.path.islink(self._path)
                (shutil.rmtree if is_tree else os.remove)(self._path)
                return
            # fsspec's `rm` would take the path for a pattern.
            found = self._system.find(self._path, withdirs=True, detail=True)
            for path in sorted(found, reverse=True):
                if found[path]["type"] != "directory":
                    self._system.rm_file(path)
                    continue
                with swallowed(logger, "removing a folder that went with its files", OSError):
                    self._system.rmdir(path)

    def get(self, name: str) -> bytes:
        with self._reporting("read"):
            return bytes(self._system.cat_file(self._at(name)))

    def put(self, name: str, data: bytes) -> None:
        self._place.require_lasting()
        with self._reporting("write to"):
            if not self._is_local:
                self._system.pipe_file(self._at(name), data)
                return
            self._modes.make_folder(self._path)
            with self._modes.create(self._at(name)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())

    def replace_file(self, name: str, data: bytes) -> None:
        """In one step, so that a reader finds the old file or the new. The caller holds a lock."""
        if not self._is_local:  # an object store's single write is atomic already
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
        with self._reporting("remove a file from"), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._at(name))

    def discard(self, name: str) -> None:
        """Remove a file that does no harm if it stays."""
        with swallowed(logger, f"removing {self.location}/{name}", StorageError):
            self.remove_file(name)

    def damaged(self, name: str) -> StorageError:
        return StorageError(f"{self.location}/{name} is damaged: its checksum does not match.")

    def _like(self, name: str) -> Folder:
        """The same folder, whose new files get the mode of this one if it is there."""
        other = copy.copy(self)
        other._modes = self._modes.like(self._at(name)) if self._is_local else self._modes
        return other

    def _clear_up(self, manifest: str, journal: Mapping[str, list[str]]) -> None:
        """Remove a write's old files if its manifest is in place, or else its new ones."""
        if not journal:
            return
        listed = set(self._list_files(manifest).values())
        unwanted = journal["old" if listed >= set(journal["new"]) else "new"]
        for name in set(self.names()).intersection(unwanted) - listed:
            self.child(name).remove()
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


def _open(location: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The file system, and the path on it."""
    import fsspec

    if (local := local_path(location)) is not None:
        return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(local))
    url = _URL_MARKS.sub(lambda mark: _STAND_INS[mark[0]], location)
    # An instance that threads share would give one of them a listing that another had cached.
    system, path = fsspec.url_to_fs(url, **{"skip_instance_cache": True, **options})
    for mark, stand_in in _STAND_INS.items():
        path = path.replace(stand_in, mark)
    return system, path.rstrip("/") or "/"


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
