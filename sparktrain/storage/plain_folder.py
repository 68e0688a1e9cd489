"""A folder of files on any file system. A failure that may pass is tried again."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypeVar

from sparktrain._util.logging import swallowed
from sparktrain.errors import SparkTrainError, StorageError
from sparktrain.storage.holds import MissingError, OpenHold, RemoteHold, rescue_holds
from sparktrain.storage.locations import Location, normalize, redact, without_secrets_of
from sparktrain.storage.spark_defaults import Resolved, resolve, resolve_on
from sparktrain.storage.systems import packed
from sparktrain.storage.systems.base import FileSystem
from sparktrain.storage.systems.choice import choose_system, system_of
from sparktrain.storage.systems.chunks import Chunk
from sparktrain.storage.systems.disk import Disk
from sparktrain.storage.systems.failures import AccessError, retry

logger = logging.getLogger(__name__)

T = TypeVar("T")
AnyFolder = TypeVar("AnyFolder", bound="PlainFolder")
# It begins the names of the files that are there only while we write. Spark's readers must see
# them, and so it has no dot in front, as it had in earlier releases.
OWN, EARLIER_OWN = "sparktrain-temp-", ".sparktrain-"
# It is called again for each try. A chunk's buffer may be reused once the next is asked for.
Chunks: TypeAlias = Callable[[], Iterable[Chunk]]


class Written(NamedTuple):
    size: int
    sha256: str


class PlainFolder:
    """A folder that need not exist yet. Every failure is a `StorageError` that names it.

    A packed file counts as a plain one. No path is taken for a pattern.

    Args:
        options: For fsspec, which they choose even if they are empty.
        may_pack: False if another program must read the files that it writes.

    Attributes:
        location: For messages. It shows no password.
        spark_path: For Spark's readers and writers.
    """

    def __init__(
        self, location: Location, options: Mapping[str, Any] | None = None, *, may_pack: bool = True
    ) -> None:
        place, advice = resolve(location), ""
        if place.location != normalize(location):
            advice = (
                "\nA path with no scheme is on Spark's default file system. For this machine's "
                f"disk, write file://{os.path.abspath(location)}."
            )
        self._attach(
            place, lambda: choose_system(place.location, options, may_pack=may_pack), advice
        )

    @classmethod
    def on_spark(cls: type[AnyFolder], session: Any, location: str) -> AnyFolder:
        """Reached through that session's own file systems, even for a `file:` location."""
        folder, (spark, place) = cls.__new__(cls), resolve_on(session, location)
        folder._attach(place, lambda: (system_of(spark, place.location), place.location))
        return folder

    @property
    def local_path(self) -> str | None:
        """Its path on this machine's disk, if that is how it is reached."""
        return self._path if isinstance(self._system, Disk) else None

    @property
    def uses_jobs(self) -> bool:
        """Whether reading and writing are Spark jobs, which need a task slot."""
        return self._system.uses_jobs

    def child(self: AnyFolder, name: str) -> AnyFolder:
        child = copy.copy(self)
        child.location, child._path = f"{self.location}/{name}", self._at(name)
        child.spark_path = f"{self.spark_path.removesuffix('/')}/{name}"
        return child

    def names(self) -> list[str]:
        # Not by asking whether it exists, which takes any failure for a no.
        with contextlib.suppress(MissingError):
            names = self._try("list", lambda: self._system.names(self._path))
            return sorted({name.removeprefix(packed.PACKED) for name in names})
        return []

    def size(self, name: str) -> int:
        return self._read(name, self._system.size, self._system.packed_size)

    def get(self, name: str) -> bytes:
        def read_packed(path: str) -> bytes:
            with self._system.open_packed(path) as file:
                return file.read()

        return self._read(name, self._system.read, read_packed)

    def hold(self, name: str) -> Callable[[], BinaryIO]:
        """Promise a file's present content. The call gives it, once, as a file on this machine.

        A local file is opened at once. Any other is downloaded by the call, or before this process
        removes it.
        """
        if not self.local_path:
            return RemoteHold(f"{self.location}/{name}", lambda: self._fetch(name))

        def join(parts: Sequence[BinaryIO]) -> BinaryIO:
            return self._try("read", lambda: packed.assemble(packed.fragments_in(parts)))

        return self._read(
            name,
            lambda path: OpenHold([self._system.open(path)], lambda files: files[0]),
            lambda path: OpenHold(list(map(self._system.open, self._system.parts(path))), join),
        )

    def put(self, name: str, data: bytes | Chunks) -> Written:
        """Write a file. An error of the chunks' own is raised as it is, and leaves no part."""
        self._place.require_lasting()
        rescue_holds(f"{self.location}/{name}")
        source = _Source(data)
        try:
            self._try("write to", lambda: self._system.write(self._at(name), source.chunks()))
        except BaseException:
            # Bytes are left alone, since they may be a lock's beat, and the lock must stay.
            if callable(data) and not self._system.writes_whole:
                self.discard(name)
            if source.error is None:
                raise
        if source.error is not None:
            raise source.error
        return source.written

    def add_lines(self, lines: Sequence[str]) -> None:
        """Add a plain file for each line, under a new name that begins with `part-`."""
        self._place.require_lasting()
        self._try("write to", lambda: self._system.add_lines(self._path, lines))

    def keep_modes(self) -> None:
        """Make what is written from now on, also in parents and children, as private as this."""
        if self._system.has_modes:
            paths = [self._at(name) for name in self.names() if not is_own(name)]
            self._try("list", lambda: self._system.adopt_modes(self._path, paths))

    def remove(self) -> None:
        """Remove this folder with all that it holds, or the file that has its name."""
        self._remove(self._system.remove, "remove")

    def remove_file(self, name: str) -> None:
        self.child(name)._remove(self._system.remove_file, "remove the file")

    def discard(self, name: str) -> None:
        """Remove a file that does no harm if it stays."""
        with swallowed(logger, f"removing {self.location}/{name}", StorageError):
            self.remove_file(name)

    def _attach(
        self, place: Resolved, choose: Callable[[], tuple[FileSystem, str]], advice: str = ""
    ) -> None:
        self._place, self._advice = place, advice
        self.location = redact(place.location).rstrip("/") or "/"
        self._system, self._path = self._try("open", choose)
        self.spark_path = f"file://{self._path}" if self.local_path else place.location

    def _like(self: AnyFolder, name: str) -> AnyFolder:
        """The same folder, whose new files get the mode of this one if it is there."""
        other = copy.copy(self)
        other._system = self._try("list", lambda: self._system.like(self._at(name)))
        return other

    def _read(self, name: str, plain: Callable[[str], T], if_packed: Callable[[str], T]) -> T:
        def read() -> T:
            for way in (plain, if_packed):
                with contextlib.suppress(FileNotFoundError):
                    return way(self._at(name))
            raise FileNotFoundError(f"it has no {name}")

        return self._try("read", read)

    def _fetch(self, name: str) -> BinaryIO:
        with contextlib.suppress(MissingError):
            return self._read(name, self._system.open, self._system.open_packed)
        raise MissingError(
            f"{self.location}/{name} is gone: it was overwritten or removed before it was read. "
            "Load the model again."
        )

    def _remove(self, remove: Callable[[str], None], verb: str) -> None:
        rescue_holds(self.location)
        self._try(verb, lambda: self._system.remove(packed.packed_path(self._path)))
        self._try(verb, lambda: remove(self._path))

    def _at(self, name: str) -> str:
        return f"{self._path.removesuffix('/')}/{name}"

    def _try(self, verb: str, call: Callable[[], T]) -> T:
        try:
            return retry(call, f"{verb} {self.location}")
        except SparkTrainError:
            raise
        except Exception as error:  # each file system has its own
            said = f"{type(error).__name__}: {error}"
            shown = without_secrets_of(self._place.location, said)
            kind = MissingError if isinstance(error, FileNotFoundError) else StorageError
            message = f"Could not {verb} {self.location}: {shown}{self._advise(error)}"
            raise kind(message) from (error if shown == said else None)

    def _advise(self, error: Exception) -> str:
        if isinstance(error, AccessError):
            return (
                "\nThis went through Spark, with its credentials. For Python's, pass "
                f"storage_options={{}}.{self._advice}"
            )
        return self._advice


def is_own(name: str) -> bool:
    return name.startswith((OWN, EARLIER_OWN))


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
