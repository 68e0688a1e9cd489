"""How a rank comes by the files of a large state, and where it puts its own."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import BinaryIO, TypeAlias

import numpy as np
import pyarrow as pa

from sparktrain.collective import Group
from sparktrain.errors import StorageError
from sparktrain.runtime.link.driver_client import DriverClient
from sparktrain.runtime.spark.shared_files import find_shared
from sparktrain.runtime.task import Task
from sparktrain.state.arrays import spans
from sparktrain.state.files import CHUNK_BYTES, StateFile, write_at
from sparktrain.storage.state_store import StoreAddress, unwritable
from sparktrain.storage.systems.failures import retry
from sparktrain.storage.systems.packed import FRAGMENT_BYTES
from sparktrain.strategies.ring.kept import KeptFolder

Chunks: TypeAlias = Callable[[], Iterable[memoryview]]

EMITTED = pa.schema({"file": pa.string(), "offset": pa.int64(), "data": pa.binary()})


def locate(file: StateFile, task: Task, kept: KeptFolder | None) -> bool:
    """Make a file of the round's first snapshot readable. Return False if it is out of reach."""
    if task.in_driver or file.is_at(file.path):
        return True
    if file.is_at(path := find_shared(file.name)):
        file.path = path
    elif kept and (opened := kept.open(file.name)):
        file.adopt(opened)
    elif isinstance(task.state_link, DriverClient):
        file.reader = functools.partial(task.state_link.read, on_progress=task.tick)
        file.is_verified = True  # the driver sees to that
    else:
        return False
    return True


def pass_on(
    file: StateFile, group: Group, holder: int, kept: KeptFolder | None, tick: Callable[[], None]
) -> None:
    """Broadcast a file that `holder` has. All ranks call it, and those that lack it give `kept`."""
    buffer = np.empty(min(file.size, CHUNK_BYTES), np.uint8)
    with _explained(kept), kept.create(file.name) if kept else contextlib.nullcontext() as copy:
        for start, stop in spans(0, file.size, 1):
            chunk = buffer[: stop - start]
            if group.rank == holder:
                file.read_into(start, chunk.data)
            group.broadcast(chunk, holder)
            if copy:
                copy.write(chunk.data)
            tick()
    if copy:
        file.adopt(copy)


def can_write(address: StoreAddress, task: Task) -> bool:
    """Whether this rank sees the store's folder, and the driver could read what it writes there."""
    with contextlib.suppress(OSError):
        return task.in_driver or os.stat(address.marker).st_uid == os.geteuid()
    return False


class RankFiles:
    """A `FileSink`. It takes the first way that is open: the store's folder, the link, or rows."""

    def __init__(self, address: StoreAddress, task: Task, kept: KeptFolder | None) -> None:
        self._address, self._rank, self._kept = address, task.index, kept
        self._is_direct = can_write(address, task)
        self._link = task.state_link if isinstance(task.state_link, DriverClient) else None
        self._to_emit: dict[str, BinaryIO] = {}
        self._undelivered: set[str] = set()

    def name(self, serial: int, kind: str) -> str:
        return self._address.name(serial, self._rank, kind)

    def await_room(self, on_wait: Callable[[], None]) -> None:
        if self._link:
            self._link.await_room(on_wait)

    def write(self, name: str, chunks: Chunks) -> str:
        self._undelivered.add(name)
        if self._is_direct:
            try:
                return retry(lambda: self._write_directly(name, chunks), "write a slice")
            except OSError as error:
                raise unwritable(self._address.folder, error) from None
        if self._link:
            return _pour(chunks(), functools.partial(self._link.put, name))
        assert self._kept
        with _explained(self._kept), self._kept.create(name) as file:
            self._to_emit[name] = file
            return _pour(chunks(), functools.partial(write_at, file.fileno()))

    def keep_only(self, names: Collection[str]) -> None:
        """Remove the others, of those that the driver has never heard of."""
        for name in self._undelivered.difference(names):
            self._undelivered.remove(name)
            if self._is_direct:
                self._remove_directly(name)
            elif self._link:
                self._link.ask("discard", name=name)
            elif self._kept:
                self._to_emit.pop(name).close()
                self._kept.discard(name)

    def note_delivered(self, names: Collection[str]) -> None:
        self._undelivered.difference_update(names)

    def rows(self) -> Iterator[pa.RecordBatch]:
        """The files that Spark is to write, in fragments."""
        for name, file in self._to_emit.items():
            with file:
                for start, stop in spans(0, os.fstat(file.fileno()).st_size, 1):
                    data = os.pread(file.fileno(), stop - start, start)
                    offsets = range(0, len(data), FRAGMENT_BYTES)
                    fragments = [data[at : at + FRAGMENT_BYTES] for at in offsets]
                    columns = [name] * len(offsets), [start + at for at in offsets], fragments
                    yield pa.record_batch(list(columns), schema=EMITTED)

    def _write_directly(self, name: str, chunks: Chunks) -> str:
        def write(data: memoryview, offset: int) -> None:
            os.stat(self._address.marker)  # a rank may outlive its round, but must leave nothing
            write_at(descriptor, data, offset)

        with contextlib.ExitStack() as undo:
            undo.callback(self._remove_directly, name)
            descriptor = self._address.create(name)
            try:
                checksum = _pour(chunks(), write)
            finally:
                os.close(descriptor)
            undo.pop_all()
        return checksum

    def _remove_directly(self, name: str) -> None:
        with contextlib.suppress(OSError):  # the driver's sweep comes too
            os.remove(os.path.join(self._address.folder, name))


def _pour(chunks: Iterable[memoryview], write: Callable[[memoryview, int], object]) -> str:
    """Write each chunk at its offset, and return the checksum of all."""
    checksum, offset = hashlib.sha256(), 0
    for chunk in chunks:
        checksum.update(chunk)
        write(chunk, offset)
        offset += len(chunk)
    return checksum.hexdigest()


@contextlib.contextmanager
def _explained(kept: KeptFolder | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not keep the fit's state in {kept and kept.path}: {error.strerror}. Give the "
            "executors' spark.local.dir room for twice its size."
        ) from None
