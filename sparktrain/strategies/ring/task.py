"""The ring inside a task: load the shard, build the `Cache`, and run a round."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from sparktrain._util.blas import blas_threads
from sparktrain.data.collate import Collator
from sparktrain.data.shards.layout import TRAINING
from sparktrain.fit.spec import TrainingSpec
from sparktrain.kernels import library
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.snapshots import snapshot_message
from sparktrain.runtime.rank_task import Worker
from sparktrain.runtime.reports import heard_warnings
from sparktrain.runtime.staging.store import ShardLoader
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Section, StateSlice, TrainingState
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
    state: Any  # with no link: the first `TrainingState`, or a broadcast of it
    frozen: Any  # a broadcast of a state that has only the frozen weights, if they travel apart
    uses_kernels: bool

    def __call__(self, worker: Worker) -> None:
        library.require(self.uses_kernels)
        group, resources = worker.group, worker.resources
        stopwatch = Stopwatch(group.rank)
        shards = self.load(worker.batches, group.rank, worker.tick)
        state = getattr(self.state, "value", self.state)
        frozen = self.frozen and self.frozen.value
        replicas, labels = self.comm.replicas, self.collator.columns.label_columns
        with contextlib.ExitStack() as stack:
            heard = stack.enter_context(heard_warnings())
            driver = _SparkDriverLink(worker, state, frozen, len(self.progress.history), heard)
            stack.enter_context(blas_threads(resources.threads_per_replica(replicas)))
            row_format = shards[TRAINING].format
            feeder = Feeder(
                self.spec, self.collator, row_format, replicas=replicas, cpus=resources.cpus
            )
            stack.callback(feeder.close)
            cache = build_cache(self.spec, self.comm, group, resources, labels)
            stack.callback(cache.close)
            RingRound(
                cache, feeder, self.round_spec, self.progress, shards, driver, stopwatch
            ).run()


class _SparkDriverLink:
    """A `DriverLink`: over the worker's socket, or through the job's closure and result."""

    def __init__(
        self,
        worker: Worker,
        state: TrainingState | None,
        frozen: TrainingState | None,
        entries: int,
        take_warnings: Callable[[], list[str]],
    ) -> None:
        self._frozen, self._take_warnings = frozen, take_warnings
        self.tick = worker.tick
        self._worker, self._client, self._state = worker, worker.client, state
        self._entries_shown = entries
        self._entries_delivered = entries
        self._shown_at = 0.0

    def fill(self, slices: Iterable[StateSlice]) -> None:
        if self._frozen:
            slices = list(slices)
            self._frozen.fill(slices)
            slices = [one for one in slices if one.key.section is not Section.FROZEN]
        if self._client:
            self._client.fetch(slices, self.tick)
        elif self._state:
            self._state.fill(slices)

    def is_recalled(self) -> bool:
        return self._client is not None and self._client.is_recalled

    def show(self, progress: FitProgress) -> None:
        now = time.monotonic()
        entries = progress.history[self._entries_shown :]
        if self._client and (entries or now - self._shown_at > _PROGRESS_SECONDS):
            first, warned = self._entries_shown, self._take_warnings()
            update = ProgressUpdate(
                progress.step, progress.loss, first, entries, warned, progress.devices
            )
            self._client.tell("progress", update=update)
            self._entries_shown = len(progress.history)
            self._shown_at = now

    def deliver(self, progress: FitProgress, slices: list[StateSlice], times: PhaseTimes) -> None:
        leads = self._worker.group.rank == 0
        message = snapshot_message(
            progress if leads else None, self._entries_delivered, times, self._take_warnings()
        )
        if self._client:
            self._client.deliver(message, slices, self.tick)
            self._entries_delivered = len(progress.history)
        else:
            self._worker.result = b"".join(messages.encode(message, slices))
