"""A rank's part of each snapshot. It sends a small state to the driver, and writes a large one."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from sparktrain.pytorch.module import names_in_torch
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.snapshots import snapshot_message
from sparktrain.runtime.task import Task
from sparktrain.state.arrays import files_of
from sparktrain.state.index import to_index
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Section, StateSlice, TrainingState, copy_to
from sparktrain.strategies.base import ProgressUpdate
from sparktrain.strategies.ring.files import RankFiles
from sparktrain.worker.cache import Cache
from sparktrain.worker.timing import PhaseTimes, Stopwatch
from sparktrain.worker.writer import Arrays, SliceWriter

SNAPSHOT_SHARE = 0.04  # of the fit's time, at most
_PROGRESS_SECONDS = 0.2


class DriverLink:
    """A rank reaches the driver over its task's link, or by the job's broadcast and result.

    Args:
        references: The part of the round's first snapshot that the rank reads or draws itself.
        rest: With no link for the state, a broadcast of the part that is in the driver's memory.
        entries: The length of that snapshot's history.
    """

    def __init__(self, task: Task, references: TrainingState, rest: Any, entries: int) -> None:
        self.tick = task.tick
        self._task, self._references, self._rest = task, references, rest
        self._link, self._state_link = task.link, task.state_link
        self._entries_shown = entries
        self._entries_delivered = entries
        self._shown_at = 0.0

    def fill(self, slices: Iterable[StateSlice]) -> None:
        """Write the round's first snapshot into `slices`."""
        rest = []
        for one in slices:
            if (reference := self._references.find(one.key)) is None:
                rest.append(one)
            else:
                reference.read_into(one.start, one.values, self.tick)
        if self._state_link:
            self._state_link.fetch(rest, self.tick)
        else:
            self._rest.value.fill(rest)

    def is_recalled(self) -> bool:
        """Whether the driver wants the round to end, so that the workers can change."""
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

    def deliver(
        self,
        progress: FitProgress,
        slices: list[StateSlice],
        times: PhaseTimes,
        index: dict[str, Any] | None = None,
    ) -> None:
        """Hand over this rank's part of a snapshot. `index` says what it has written."""
        leads, warned = self._task.index == 0, self._task.take_warnings()
        message = snapshot_message(
            progress if leads else None, self._entries_delivered, times, warned, index
        )
        if self._state_link:
            self._state_link.deliver(message, slices, self.tick)
            self._entries_delivered = len(progress.history)
        else:
            self._task.result = b"".join(messages.encode(message, slices))


class SentSnapshots:
    """For a small state: the slices go to the driver at once, and the best weights with them.

    All ranks make the same calls.
    """

    def __init__(self, cache: Cache, driver: DriverLink, stopwatch: Stopwatch) -> None:
        self._cache, self._driver, self._stopwatch = cache, driver, stopwatch
        self._best: list[StateSlice] = []

    def begin(self, progress: FitProgress) -> None:
        """Call this once the `Cache` has been loaded."""
        if progress.best_entry is not None:
            self._best = self._cache.load_best(self._driver.fill)

    def keep_best(self) -> None:
        self._best = copy_to(Section.BEST, self._cache.weight_slices())

    def take(self, progress: FitProgress, totals: list[StateSlice], *, resumable: bool) -> None:
        """Take a snapshot. One that is not `resumable` may leave out the optimizer's state."""
        slices = [*self._cache.slices(), *self._best, *totals]
        self._driver.deliver(progress, slices, self._stopwatch.take())

    def has_rested(self, now: float) -> bool:
        """Whether work in the background leaves time for a snapshot that nothing calls for."""
        return True

    def after_step(self) -> None:
        """Call this after each step that the round goes on from, and after any `take`."""

    def finish(self) -> None:
        """Wait until the driver has all that was taken."""


class _Taken(NamedTuple):
    """A snapshot whose files are still being written."""

    progress: FitProgress
    totals: list[StateSlice]
    arrays: Arrays


class WrittenSnapshots(SentSnapshots):
    """For a large state: the driver hears of a snapshot once this rank's files are whole.

    The best weights are those of an earlier capture, so they take no memory. Until this round has
    better ones, the driver keeps those that it had.
    """

    def __init__(
        self,
        cache: Cache,
        driver: DriverLink,
        stopwatch: Stopwatch,
        files: RankFiles,
        start: TrainingState,
        spare_bytes: int,
    ) -> None:
        super().__init__(cache, driver, stopwatch)
        self._files, self._start, self._spare_bytes = files, start, spare_bytes
        self._best_arrays: Arrays = {}
        self._is_best = False  # the weights are, and no capture has them yet
        self._is_writing = False
        self._taken: _Taken | None = None

    def begin(self, progress: FitProgress) -> None:
        cache, tick = self._cache, self._driver.tick
        tables = cache.track_tables(names_in_torch(cache.spec.root))
        self._writer = SliceWriter(cache, tables, self._files, self._start, self._spare_bytes, tick)

    def keep_best(self) -> None:
        self._is_best = True  # a snapshot often follows, and then one capture serves both

    def take(self, progress: FitProgress, totals: list[StateSlice], *, resumable: bool) -> None:
        self.finish()
        self._cache.group.barrier()  # the driver puts one snapshot together at a time
        arrays = self._capture(with_optimizer=resumable)
        self._taken = _Taken(progress.copy(), totals, arrays | self._best_arrays)

    def has_rested(self, now: float) -> bool:
        writer = self._writer
        return not writer.is_busy and now - writer.ended_at >= writer.seconds / SNAPSHOT_SHARE

    def after_step(self) -> None:
        if self._is_best:
            self.finish()
            self._capture(with_optimizer=False)
            self._stopwatch.interlude("snapshots")
        elif self._is_writing and not self._writer.is_busy:
            self.finish()

    def finish(self) -> None:
        if not self._is_writing:
            return
        taken, self._taken, self._is_writing = self._taken, None, False
        self._writer.wait()
        needed = set(files_of((taken.arrays if taken else self._best_arrays).values()))
        self._files.keep_only(needed | (set() if taken else self._writer.base_files()))
        self._stopwatch.interlude("snapshots")
        if taken:
            self._files.note_delivered(needed)
            index = to_index(taken.arrays)
            self._driver.deliver(taken.progress, taken.totals, self._stopwatch.take(), index)

    def _capture(self, *, with_optimizer: bool) -> Arrays:
        arrays = self._writer.capture(with_optimizer=with_optimizer)
        self._is_writing = True
        if self._is_best:
            weights = (one for one in arrays.items() if one[0].section is Section.WEIGHTS)
            self._best_arrays = {key._replace(section=Section.BEST): x for key, x in weights}
            self._is_best = False
        return arrays
