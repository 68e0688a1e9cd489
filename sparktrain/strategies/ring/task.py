"""The ring inside a task: load the shard, build the `Cache`, and run a round."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sparktrain._util.blas import blas_threads
from sparktrain.collective import Group
from sparktrain.data.collate import Collator
from sparktrain.data.shards.layout import TRAINING
from sparktrain.fit.copies import own_copy
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels import library
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.snapshots import snapshot_message
from sparktrain.runtime.staging.store import ShardLoader
from sparktrain.runtime.task import Task
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Section, StateSlice
from sparktrain.strategies.base import ProgressUpdate
from sparktrain.strategies.build import build_cache
from sparktrain.strategies.ring.round import RingRound, RingRoundSpec
from sparktrain.worker.feeder import Feeder
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.timing import PhaseTimes, Stopwatch

_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class RingTask:
    """The work of a round's `RankJob`."""

    spec: TrainingSpec
    comm: CommConfig
    collator: Collator
    round_spec: RingRoundSpec
    load: ShardLoader
    progress: FitProgress
    state: Any  # with no link: a broadcast of the first `TrainingState`
    frozen: Any  # a broadcast of a state that has only the frozen weights, if they travel apart
    uses_kernels: bool

    def __call__(self, task: Task, group: Group) -> Any:
        """With no link, the result is this rank's part of the last snapshot."""
        library.require(self.uses_kernels)
        resources, stopwatch = task.resources, Stopwatch(group.rank)
        shards = self.load(task.batches, group.rank, task.tick)
        parts = self.spec, self.collator, self.round_spec, self.progress
        spec, collator, round_spec, progress = own_copy(parts) if task.in_driver else parts
        replicas, labels = self.comm.replicas, collator.columns.label_columns
        driver = _TaskLink(task, self.state, self.frozen, len(progress.history))
        with contextlib.ExitStack() as stack:
            stack.enter_context(blas_threads(resources.threads_per_replica(replicas)))
            row_format = shards[TRAINING].format
            # A spare core would make the feeder fork, and a breakpoint can't stop in a fork.
            cpus = 1 if task.in_driver else resources.cpus
            feeder = Feeder(spec, collator, row_format, replicas=replicas, cpus=cpus)
            stack.callback(feeder.close)
            cache = build_cache(spec, self.comm, group, resources, labels)
            stack.callback(cache.close)
            RingRound(cache, feeder, round_spec, progress, shards, driver, stopwatch).run()
        return task.result


class _TaskLink:
    """A `DriverLink`: over the task's link, or through the job's broadcasts and result."""

    def __init__(self, task: Task, state: Any, frozen: Any, entries: int) -> None:
        self.tick = task.tick
        self._task, self._link, self._state, self._frozen = task, task.link, state, frozen
        self._entries_shown = entries
        self._entries_delivered = entries
        self._shown_at = 0.0

    def fill(self, slices: Iterable[StateSlice]) -> None:
        if self._frozen:
            slices = list(slices)
            self._frozen.value.fill(slices)
            slices = [one for one in slices if one.key.section is not Section.FROZEN]
        if self._link:
            self._link.fetch(slices, self.tick)
        else:
            self._state.value.fill(slices)

    def is_recalled(self) -> bool:
        return self._link is not None and self._link.is_recalled

    def show(self, progress: FitProgress) -> None:
        now = time.monotonic()
        entries = progress.history[self._entries_shown :]
        if self._link and (entries or now - self._shown_at > _PROGRESS_SECONDS):
            first, warned = self._entries_shown, self._task.take_warnings()
            update = ProgressUpdate(
                progress.step, progress.loss, first, entries, warned, progress.devices
            )
            self._link.tell("progress", update=update)
            self._entries_shown = len(progress.history)
            self._shown_at = now

    def deliver(self, progress: FitProgress, slices: list[StateSlice], times: PhaseTimes) -> None:
        leads = self._task.index == 0
        message = snapshot_message(
            progress if leads else None, self._entries_delivered, times, self._task.take_warnings()
        )
        if self._link:
            self._link.deliver(message, slices, self.tick)
            self._entries_delivered = len(progress.history)
        else:
            self._task.result = b"".join(messages.encode(message, slices))
