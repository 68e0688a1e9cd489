"""Where one worker's time goes: totals by phase, and spans for a timeline."""

from __future__ import annotations

import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sparktrain.state.training import Snapshot

PHASES = (
    "loading",
    "collate",
    "compute",
    "communication",
    "waiting",
    "optimizer",
    "validation",
    "snapshots",
)
DRIVER = -1  # in place of a rank

_DETAILED_STEPS = 32

Interval = tuple[str, float, float]  # a name, and its start and end in seconds since 1970


@dataclass
class PhaseTimes:
    """A stretch of one worker's time. `rows` were trained on in it, in `steps`."""

    rank: int
    host: str
    rows: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    spans: list[Interval] = field(default_factory=list)
    steps: int = 0

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def fill_round(self, began: float, seconds: float, slowest: float) -> None:
        """Account for the rest of a Spark job: waiting for its slowest task, and Spark's share."""
        waiting = slowest - self.total
        rest = max(seconds - slowest, 0)
        self.seconds["waiting"] += waiting
        self.seconds["communication"] += rest
        start, end = self.spans[0][1], self.spans[-1][2]
        self.spans = [
            ("communication", min(began, start), start),
            *self.spans,
            ("waiting", end, end + waiting),
            ("communication", end + waiting, max(end + waiting, began + seconds)),
        ]


class TimedSnapshot(NamedTuple):
    """A snapshot, and where the workers' time went since the one before."""

    snapshot: Snapshot
    times: list[PhaseTimes]
    warnings: Sequence[str] = ()  # that workers have given since


class Stopwatch:
    """Each lap is the time since the one before, so the phases add up to the whole.

    Every step counts in the totals. Only a burst of steps from each power of two gets spans of its
    own, the same ones on all ranks, and the steps between them share one.
    """

    def __init__(self, rank: int) -> None:
        self._times = PhaseTimes(rank, socket.gethostname())
        self._last = time.perf_counter()
        self._offset = time.time() - self._last
        self._step, self._detailed = 0, True
        self._merged: tuple[int, float] | None = None  # the first step, and when it began

    def begin_step(self, step: int) -> float:
        """Returns the time at which the step began, by `time.perf_counter`."""
        self._detailed = step < _DETAILED_STEPS + (1 << step.bit_length() >> 1)
        if self._detailed:
            self._close_merged()
        elif self._merged is None:
            self._merged = step, self._last
        self._step = step
        return self._last

    def lap(self, phase: str, waited: float = 0.0) -> None:
        """End a phase, of which up to `waited` seconds at the start were spent waiting."""
        began, now = self._last, time.perf_counter()
        if waited > 0:
            began = self._count("waiting", began, min(began + waited, now))
        self._last = self._count(phase, began, now)

    def end_step(self, rows: int) -> None:
        self._times.rows += rows
        self._times.steps += 1

    def interlude(self, phase: str) -> None:
        """End a phase that is no part of a step, which always gets a span."""
        self._close_merged()
        self._detailed = True
        self.lap(phase)

    def take(self) -> PhaseTimes:
        """What has been timed since the last call."""
        self._close_merged()
        times = self._times
        self._times = PhaseTimes(self._times.rank, self._times.host)
        return times

    def _count(self, phase: str, began: float, ended: float) -> float:
        self._times.seconds[phase] += ended - began
        if self._detailed:
            self._times.spans.append((phase, began + self._offset, ended + self._offset))
        return ended

    def _close_merged(self) -> None:
        if self._merged:
            (first, began), self._merged = self._merged, None
            name = f"steps {first + 1} to {self._step + 1}"
            self._times.spans.append((name, began + self._offset, self._last + self._offset))
