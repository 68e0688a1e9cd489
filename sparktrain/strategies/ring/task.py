"""The task of one rank in one round: it gets its rows and the state's files, and takes steps."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from sparktrain._util.blas import blas_threads
from sparktrain._util.logging import swallowed
from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.data.collate import Collator
from sparktrain.data.shards.layout import TRAINING
from sparktrain.data.shards.shard import Shard, save_shards
from sparktrain.fit.copies import own_copy
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels import library
from sparktrain.runtime.memory import Demand, check_ranks
from sparktrain.runtime.staging.store import ShardLoader
from sparktrain.runtime.task import Task
from sparktrain.state.arrays import StoredArray, files_of
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import TrainingState
from sparktrain.storage.state_store import StoreAddress
from sparktrain.strategies.build import build_cache
from sparktrain.strategies.ring.files import RankFiles, can_write, locate, pass_on
from sparktrain.strategies.ring.kept import KeptFolder
from sparktrain.strategies.ring.round import RingRound, RingRoundSpec
from sparktrain.strategies.ring.snapshots import DriverLink, SentSnapshots, WrittenSnapshots
from sparktrain.worker.cache import Cache
from sparktrain.worker.feeder import Feeder
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.tables.sharded import ShardedTables
from sparktrain.worker.timing import Stopwatch

logger = logging.getLogger(__name__)


class Lacking(NamedTuple):
    """Why a round took no step. The driver then starts it again, with what was missing."""

    rows: bool  # a rank got no input, and its executor has not kept its shard
    files: Sequence[str]  # that no rank can read
    outlet: bool  # a rank has no way to get its files to the store


class _Holdings(NamedTuple):
    """What a rank tells the others as a short round begins."""

    folder: str
    has_rows: bool
    missing: Sequence[str]
    has_outlet: bool


@dataclass(frozen=True, kw_only=True)
class RingTask:
    """The work of a round's `RankJob`.

    Attributes:
        sharded: The tables whose rows are dealt out among the ranks.
        references: The part of the first snapshot that ranks read or draw by themselves.
        rest: With no link for the state, a broadcast of the other part.
        store: Where ranks write a large state.
        emits: Whether Spark writes the rows that ranks leave as their output.
        kept: Where ranks keep things for the next round, if the fit has several.
        has_input: Whether ranks are given their rows. If not, they are to have kept them.
        demand: The memory that a rank needs, if that is worth checking.
    """

    spec: TrainingSpec
    comm: CommConfig
    sharded: Sequence[str]
    collator: Collator
    round_spec: RingRoundSpec
    load: ShardLoader
    progress: FitProgress
    references: TrainingState
    rest: Any
    store: StoreAddress | None
    emits: bool
    kept: KeptFolder | None
    keeps_rows: bool
    has_input: bool
    demand: Demand | None
    uses_kernels: bool

    def __call__(self, task: Task, group: Group) -> Any:
        """Run the round. With no link for it, return this rank's part of the last snapshot."""
        library.require(self.uses_kernels)
        stopwatch = Stopwatch(group.rank)
        if self.demand:
            check_ranks(self.demand, group)
        with contextlib.ExitStack() as ending:
            ending.callback(self.kept.remove if self.kept else lambda: None)
            rows = self.kept.open(self.load.file_name(group.rank)) if self.kept else None
            if lacking := self._gather(task, group, has_rows=self.has_input or bool(rows)):
                ending.pop_all()
                return lacking
            shards = self._shards(task, rows)
            if not self._train(task, group, shards, stopwatch):
                ending.pop_all()
                if self.kept and self.keeps_rows and not rows:
                    _keep(self.kept, self.load.file_name(group.rank), shards)
        return task.result

    def ranks_kept_here(self) -> list[int]:
        assert self.kept
        return self.kept.ranks_with(self.load.file_name, self.load.layout.workers)

    def _gather(self, task: Task, group: Group, *, has_rows: bool) -> Lacking | None:
        """Bring the first snapshot's files within every rank's reach, if the round can run."""
        files, kept = self.references.files(), self.kept
        missing = [name for name, file in files.items() if not locate(file, task, kept)]
        if kept is None:  # then the ranks have input and a link, and so lack nothing
            return None
        can_send = self.emits or task.state_link is not None
        has_outlet = not self.store or can_send or can_write(self.store, task)
        own = _Holdings(kept.identity, has_rows, missing, has_outlet)
        ranks = [_Holdings(*one) for one in all_gather_trees(group, own)]
        holders = {x: [at for at, one in enumerate(ranks) if x not in one.missing] for x in files}
        lacking = Lacking(
            rows=not all(one.has_rows for one in ranks),
            files=[name for name in files if not holders[name]],
            outlet=not all(one.has_outlet for one in ranks),
        )
        if any(lacking):
            return lacking
        neighbours = [at for at, one in enumerate(ranks) if one.folder == own.folder]
        kept.keep_only([*files, *map(self.load.file_name, neighbours)])
        group.barrier()
        wanted = [self._files_read_by(x, group.size) & set(y.missing) for x, y in enumerate(ranks)]
        for name in sorted(set().union(*wanted)):
            into = kept if name in wanted[group.rank] else None
            pass_on(files[name], group, holders[name][0], into, task.tick)
        return None

    def _files_read_by(self, rank: int, size: int) -> set[str]:
        """Of a table that as many ranks have written, each needs only its own hand."""
        arrays = self.references.arrays()
        for key, array in arrays.items():
            if key.name in self.sharded and isinstance(array, StoredArray) and array.hands == size:
                arrays[key] = array.hand(rank)
        return set(files_of(arrays.values()))

    def _shards(self, task: Task, kept_rows: BinaryIO | None) -> list[Shard]:
        if kept_rows is None:
            return self.load(task.batches, task.index, task.tick)
        for _ in task.batches:  # Spark would stop sending a task its input only by ending it
            pass
        return self.load.restore(kept_rows, task.tick)

    def _train(self, task: Task, group: Group, shards: list[Shard], stopwatch: Stopwatch) -> bool:
        """Return whether the fit is finished."""
        parts = self.spec, self.collator, self.round_spec, self.progress
        spec, collator, round_spec, progress = own_copy(parts) if task.in_driver else parts
        resources, replicas = task.resources, self.comm.replicas
        driver = DriverLink(task, self.references, self.rest, len(progress.history))
        with contextlib.ExitStack() as stack:
            stack.enter_context(blas_threads(resources.threads_per_replica(replicas)))
            row_format = shards[TRAINING].format
            # A spare core would make the feeder fork, and a breakpoint can't stop in a fork.
            cpus = 1 if task.in_driver else resources.cpus
            feeder = Feeder(spec, collator, row_format, replicas=replicas, cpus=cpus)
            stack.callback(feeder.close)
            labels, tables = collator.columns.label_columns, None
            if self.sharded:
                tables = ShardedTables(spec, self.sharded, group, self.references, task.tick)
            cache = build_cache(spec, self.comm, group, resources, labels, sharded=tables)
            stack.callback(cache.close)
            snapshots = self._snapshots(task, cache, driver, stopwatch)
            RingRound(
                cache, feeder, round_spec, progress, shards, driver, snapshots, stopwatch
            ).run()
        return round_spec.schedule.finished(progress)

    def _snapshots(
        self, task: Task, cache: Cache, driver: DriverLink, stopwatch: Stopwatch
    ) -> SentSnapshots:
        if self.store is None:
            return SentSnapshots(cache, driver, stopwatch)
        files = RankFiles(self.store, task, self.kept)
        task.output = files.rows()
        # First weights are no base: their files may hold what a checkpoint must not.
        start = self.references if self.progress.step else TrainingState({})
        return WrittenSnapshots(cache, driver, stopwatch, files, start, self.load.memory)


def _keep(folder: KeptFolder, name: str, shards: Sequence[Shard]) -> None:
    with swallowed(logger, "keeping a shard, which the next round then loads again", OSError):
        with folder.create(name) as file:
            save_shards(shards, file)
        file.close()
