"""What the driver gives each round of a fit that has many. Ranks say so when it isn't enough."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable

from sparktrain._util.logging import swallowed
from sparktrain.errors import StorageError
from sparktrain.runtime.base import Runtime
from sparktrain.runtime.staging.store import ShardLoader
from sparktrain.runtime.task import Task, TaskRunner
from sparktrain.state.arrays import files_of
from sparktrain.state.files import StateFile
from sparktrain.state.training import TrainingState
from sparktrain.storage.state_store import StateStore
from sparktrain.strategies.ring.kept import KeptFolder
from sparktrain.strategies.ring.task import Lacking

logger = logging.getLogger(__name__)

_MOST_MISSES = 2  # on the same shards. Spark then seems to put each round on other executors.
_RELEASE_SECONDS = 5.0


class Supplies:
    """It gives as little as may do, since a round that lacks something ends at once.

    Attributes:
        emits: Whether Spark writes the ranks' files, since some rank has no other way.
        has_trained: Whether a round on the current shards has ended well.
    """

    def __init__(self, runtime: Runtime, store: StateStore) -> None:
        self._runtime, self._store = runtime, store
        self.emits = self.has_trained = False
        self._shards = ""  # their token
        self._has_just_trained = False
        self._misses = 0
        self._on_executors: KeptFolder | None = None  # while they may have anything in it
        self._may_have_moved = False  # off some executor, which the last round then can't clear
        self._shared: set[str] = set()

    @property
    def keeps_rows(self) -> bool:
        """A spill's key never leaves its process, so the next round could not read it."""
        return not self._runtime.platform.encrypts_disks

    @property
    def relies_on_kept_rows(self) -> bool:
        return self.keeps_rows and self._has_just_trained and self._misses < _MOST_MISSES

    def kept_folder(self) -> KeptFolder:
        """For a round that is about to start."""
        if self._runtime.platform.shares_disk:
            return KeptFolder(self._store.token, str(self._store.scratch))
        self._on_executors = KeptFolder(self._store.token)
        return self._on_executors

    def begin_attempt(self, load: ShardLoader) -> None:
        self._has_just_trained = False
        self._may_have_moved |= bool(self._shards)
        if load.token != self._shards:
            self._shards, self.has_trained, self._misses = load.token, False, 0

    def note_round(self, *, is_last: bool) -> None:
        self.has_trained = self._has_just_trained = True
        if is_last and not self._may_have_moved:  # its ranks have removed their folders
            self._on_executors = None

    def release(self) -> None:
        """Remove what executors have kept, as far as a brief job reaches them."""
        if not (folder := self._on_executors):
            return
        runtime, what = self._runtime, "removing what the workers have kept"
        # The session may be gone, and that error came first.
        with swallowed(logger, what, Exception):
            runner = TaskRunner(functools.partial(_remove, folder), runtime.settings.links.timeout)
            tasks = runtime.empty_partitions(runtime.offered_slots())
            with runtime.start(tasks, runner, what) as job:
                job.done(_RELEASE_SECONDS)

    def provide(self, lacking: Lacking, state: TrainingState) -> None:
        logger.info("The round starts again, since its ranks had too little: %s.", lacking)
        self.emits |= lacking.outlet
        if lacking.rows:
            self._may_have_moved = True
            # With its input a round goes where that is cached, and may find the files there too.
            self._has_just_trained = False
            self._misses += 1
            return
        for name in self._shared.intersection(lacking.files):
            raise StorageError(f"The workers can't read {name}, which Spark was to bring them.")
        self._share(map(state.files().__getitem__, lacking.files))

    def share_frozen(self, state: TrainingState) -> None:
        """Ranks would otherwise fetch them from the driver in every round."""
        if not self._runtime.platform.is_local:
            self._share(files_of(state.frozen.values()).values())

    def check_arrival(self, state: TrainingState) -> None:
        if self.emits:
            self._store.require_emitted(state.files().values())

    def _share(self, files: Iterable[StateFile]) -> None:
        for file in files:
            if file.name not in self._shared:
                file.path = self._runtime.share(file.name, file.chunks) or file.path
                self._shared.add(file.name)


def _remove(folder: KeptFolder, task: Task) -> None:
    folder.remove()
