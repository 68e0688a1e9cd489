"""Where a fit's large state lies, from the first snapshot to the model.

Ranks write their slices into the store's folder. That is the checkpoints' own folder of slices if
it is on a disk, so that a checkpoint is only a manifest, and otherwise the driver's scratch space.
A rank that doesn't see the folder sends its files over its link, and the driver passes them on to
the disk. A rank that has no link either *emits* them as rows, which Spark writes.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sparktrain._util.background import Background
from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.state.arrays import AnyArray, files_of
from sparktrain.state.files import StateFile, write_at
from sparktrain.state.training import Section, StateKey, TrainingState
from sparktrain.storage.array_files import SUFFIX, file_in, write_arrays
from sparktrain.storage.checkpoints import CheckpointStore
from sparktrain.storage.folder import Folder
from sparktrain.storage.systems.failures import retry

logger = logging.getLogger(__name__)

# The fit's token, the round, the number of the capture within it, the rank and what it holds.
_NAME = re.compile(rf"([0-9a-f]{{32}})-(\d+)-(\d+)-\d+-[a-z-]+{re.escape(SUFFIX)}")


class StoreAddress(NamedTuple):
    """Where one round's files go. The round may write only while its `marker` is there."""

    folder: str
    prefix: str

    @property
    def marker(self) -> str:
        return os.path.join(self.folder, f"{self.prefix}.open")

    def name(self, serial: int, rank: int, kind: str) -> str:
        return f"{self.prefix}-{serial}-{rank}-{kind}{SUFFIX}"

    def create(self, name: str) -> int:
        """Open a file for writing, as private as the marker, and return its descriptor."""
        like = os.stat(self.marker)
        descriptor = os.open(os.path.join(self.folder, name), os.O_WRONLY | os.O_CREAT, 0o600)
        with swallowed(logger, "setting a mode on a mount that may have none", OSError):
            if os.fstat(descriptor).st_gid != like.st_gid:
                os.fchown(descriptor, -1, like.st_gid)
            os.fchmod(descriptor, like.st_mode & 0o777)
        return descriptor


class StateStore:
    """The driver's side. It makes no folder until one is needed, so a small fit has none.

    Args:
        open_scratch: Makes a folder on the driver's disk.
        open_warehouse: Gives a new folder of some name, which Spark's tasks can write.
    """

    def __init__(
        self,
        open_scratch: Callable[[], contextlib.AbstractContextManager[Path]],
        open_warehouse: Callable[[str], Folder],
        checkpoints: CheckpointStore | None = None,
    ) -> None:
        self.token = checkpoints.slices.token if checkpoints else uuid.uuid4().hex
        self._open_scratch, self._open_warehouse = open_scratch, open_warehouse
        self._checkpoints = checkpoints
        self._resources = contextlib.ExitStack()
        self._folders: dict[str, Folder] = {}  # those in use, by location
        self._background = Background("sparktrain-storage")
        self._round = 0
        self._address: StoreAddress | None = None
        self._receiving: dict[str, int] = {}  # the descriptor of each file that a link brings
        self._receiving_lock = threading.Lock()

    @functools.cached_property
    def scratch(self) -> Path:
        return self._resources.enter_context(self._open_scratch())

    @functools.cached_property
    def emitted(self) -> Folder:
        """Where Spark writes what ranks emit."""
        if self._slices and self._slices.uses_jobs:
            return self._use(self._slices)
        folder = self._open_warehouse(f"sparktrain-{self.token}")
        self._resources.callback(folder.remove)
        return self._use(folder)

    def spill(self, state: TrainingState, keys: Iterable[StateKey]) -> TrainingState:
        """Move some of a state's arrays to a file."""
        arrays = state.arrays()
        by_kind: dict[str, dict[StateKey, AnyArray]] = {}
        for key in keys:  # the frozen weights outlast the others
            kind = "frozen" if key.section is Section.FROZEN else "first"
            by_kind.setdefault(kind, {})[key] = arrays[key]
        for kind, some in by_kind.items():
            self._round += 1
            name = self._address_in(self._scratch_folder).name(0, 0, kind)
            stored = write_arrays(self._scratch_folder, name, some)
            for file in files_of(stored.values()).values():
                file.is_verified = True
            state = state.with_arrays(stored)
        return state

    @contextlib.contextmanager
    def open_round(self, start: TrainingState) -> Iterator[StoreAddress]:
        """Go around a round. What earlier ones have left is removed, and they may write no more."""
        self._round += 1
        self._address = address = self._address_in(self._folder)
        self._folder.put(marker := os.path.basename(address.marker), b"")
        self._sweep_later(set(start.files()), (self._round, 0))
        try:
            yield address
        finally:
            self._folder.discard(marker)
            for name in list(self._receiving):
                self._stop_receiving(name)

    def receive(self, name: str, offset: int, data: memoryview) -> None:
        """Write some of a file that a rank sends. It may send the same part again."""
        self._require_ours(name)
        try:
            retry(lambda: write_at(self._descriptor(name), data, offset), "write a slice")
        except OSError as error:
            raise unwritable(self._folder.location, error) from None

    def discard(self, name: str) -> None:
        """Remove a file that a rank has sent, and that no snapshot came to need."""
        self._require_ours(name)
        self._stop_receiving(name)
        self._folder.discard(name)

    def find(self, name: str, size: int, sha256: str) -> StateFile:
        """A file that a rank of the latest round says it has written."""
        self._require_ours(name)
        self._stop_receiving(name)
        if (file := file_in(self._folder, name, size, sha256)).path:
            return file
        return file_in(self.emitted, name, size, sha256)

    def require_emitted(self, files: Iterable[StateFile]) -> None:
        names = {x.name for x in files if x.location == f"{self.emitted.location}/{x.name}"}
        if missing := sorted(names - set(self.emitted.names())):
            raise StorageError(
                f"The workers wrote {missing[0]} to {self.emitted.location}, but it is not there. "
                "That folder must be on storage that all of Spark's machines share. Set "
                "spark.sql.warehouse.dir to such a place or, under Spark Connect, give checkpoint= "
                "one."
            )

    def later(self, work: Callable[[], object]) -> None:
        """Do this after all earlier work, and beside training unless it needs a task slot."""
        folders = [*self._folders.values(), *filter(None, [self._slices])]
        if any(folder.uses_jobs for folder in folders):
            self._background.wait()
            work()
        else:
            self._background.submit(work)

    def check(self) -> None:
        """Raise the error of any work that has failed."""
        self._background.check()

    def wait(self) -> None:
        self._background.wait()

    def sweep(self, newest: TrainingState) -> None:
        """Remove the files that only earlier snapshots needed, unless a checkpoint has them."""
        needed = set(newest.files())
        if moments := list(filter(None, map(self._moment, needed))):
            self._sweep_later(needed, max(moments))

    def hold(self, arrays: Iterable[AnyArray]) -> None:
        """Open these arrays' files, so that they stay readable once the store has closed."""
        for file in files_of(arrays).values():
            if not file.reader:
                file.hold()

    def close(self, kept: Iterable[AnyArray]) -> None:
        """Remove all that no checkpoint has. It raises nothing that would hide an earlier error."""
        try:
            with swallowed(logger, "keeping the model's files after an error", StorageError):
                self.hold(kept)
            with swallowed(logger, "finishing a checkpoint after an error", Exception):
                self._background.wait()
            # Not after a second Ctrl-C, while a checkpoint is still being committed.
            if self._slices and self._slices.location in self._folders:
                self._sweep([self._slices], set(), (self._round + 1, 0))
        finally:
            with swallowed(logger, "removing the state's scratch space", Exception):
                self._resources.close()

    @property
    def _slices(self) -> Folder | None:
        return self._checkpoints.slices.folder if self._checkpoints else None

    @functools.cached_property
    def _scratch_folder(self) -> Folder:
        return self._use(Folder(f"file://{self.scratch}"))

    @functools.cached_property
    def _folder(self) -> Folder:
        is_on_disk = self._slices and self._slices.local_path
        return self._use(self._slices) if self._slices and is_on_disk else self._scratch_folder

    def _use(self, folder: Folder) -> Folder:
        return self._folders.setdefault(folder.location, folder)

    def _address_in(self, folder: Folder) -> StoreAddress:
        assert folder.local_path
        return StoreAddress(folder.local_path, f"{self.token}-{self._round}")

    def _moment(self, name: str) -> tuple[int, int] | None:
        """The round and the capture in which a file of this fit was written."""
        found = _NAME.fullmatch(name)
        return (int(found[2]), int(found[3])) if found and found[1] == self.token else None

    def _require_ours(self, name: str) -> None:
        if (moment := self._moment(name)) is None or moment[0] != self._round:
            raise ValueError(f"{name!r} is no file of this round")

    def _descriptor(self, name: str) -> int:
        assert self._address
        with self._receiving_lock:
            if name not in self._receiving:
                self._receiving[name] = self._address.create(name)
            return self._receiving[name]

    def _stop_receiving(self, name: str) -> None:
        if (descriptor := self._receiving.pop(name, None)) is not None:
            os.close(descriptor)

    def _sweep_later(self, needed: set[str], latest: tuple[int, int]) -> None:
        self.later(functools.partial(self._sweep, list(self._folders.values()), needed, latest))

    def _sweep(self, folders: Iterable[Folder], needed: set[str], latest: tuple[int, int]) -> None:
        """Files from after the moment `latest` are those of snapshots that are yet to come."""
        for folder in folders:
            with swallowed(logger, "removing slices, which the next sweep does too", StorageError):
                for name in set(folder.names()) - needed:
                    moment = self._moment(name)
                    if moment and moment <= latest and not self._is_in_checkpoint(folder, name):
                        folder.remove_file(name)

    def _is_in_checkpoint(self, folder: Folder, name: str) -> bool:
        return folder is self._slices and bool(self._checkpoints and self._checkpoints.keeps(name))


def unwritable(location: str, error: OSError) -> StorageError:
    return StorageError(
        f"Could not write the fit's state to {location}: {error.strerror}. A large state needs "
        "room there for about three times its size. It lies in the checkpoints' folder if that is "
        "on a disk, and otherwise under the driver's spark.local.dir (without a JVM, TMPDIR)."
    )
