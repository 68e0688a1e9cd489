"""A snapshot on its way to the driver: each rank sends its slices, and rank 0 the progress."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.messages import Message
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Snapshot, StateKey, StateSlice, TrainingState
from sparktrain.worker.timing import PhaseTimes, TimedSnapshot


def snapshot_message(
    progress: FitProgress | None,
    known_entries: int,
    times: PhaseTimes,
    warnings: Sequence[str] = (),
) -> Message:
    """`known_entries` is the length of the history in the snapshot before."""
    described = None if progress is None else progress.to_json(known_entries)
    return {"kind": "snapshot", "progress": described, "times": vars(times), "warnings": warnings}


class SnapshotAssembler:
    """Puts the snapshots of one round together. Ranks deliver in step, so one is open at most.

    Attributes:
        start: The snapshot that the round began from.
    """

    def __init__(self, start: Snapshot, workers: int, most_bytes: int) -> None:
        self.start = start
        self._workers, self._most_bytes = workers, most_bytes
        self._progress = start.progress
        self._arrays: dict[StateKey, Array] = {}
        self._times: list[PhaseTimes] = []
        self._warnings: list[str] = []

    def reserve(self, message: Message) -> list[memoryview]:
        """Return where to read the bytes that follow a rank's message."""
        return messages.place_slices(message, self._arrays, self._most_bytes)

    def complete(self, message: Message) -> TimedSnapshot | None:
        """Note that those bytes are in place. Return the snapshot once all ranks' are."""
        if message["progress"]:
            self._progress = FitProgress.from_json(message["progress"], self._progress.history)
        self._times.append(PhaseTimes(**message["times"]))
        self._warnings += map(str, message["warnings"])
        if len(self._times) < self._workers:
            return None
        delivered = TrainingState.from_items(self._arrays.items())
        state = replace(delivered, frozen=self.start.state.frozen)
        whole = TimedSnapshot(Snapshot(self._progress, state), self._times, self._warnings)
        self._arrays, self._times, self._warnings = {}, [], []
        return whole

    def add(self, encoded: bytes) -> TimedSnapshot | None:
        """Do `reserve` and `complete`, for a message that did not come over a socket."""
        read_into = io.BytesIO(encoded).readinto
        message = messages.read_message(read_into)
        for place in self.reserve(message):
            read_into(place)
        return self.complete(message)


class DirectLink:
    """Takes the place of a `DriverClient` for a lone rank that runs in the driver's thread."""

    is_recalled = False

    def __init__(self, assembler: SnapshotAssembler, on_event: Callable[[Any], None]) -> None:
        self._assembler, self._on_event = assembler, on_event

    def tell(self, kind: str, **content: object) -> None:
        self._on_event(_as_received({"kind": kind, **content}))

    def fetch(self, slices: Iterable[StateSlice], on_progress: Callable[[], None]) -> None:
        self._assembler.start.state.fill(slices)

    def deliver(
        self, message: Message, slices: Sequence[StateSlice], on_progress: Callable[[], None]
    ) -> None:
        message = _as_received(message, slices)
        for place, one in zip(self._assembler.reserve(message), slices, strict=True):
            place[:] = one.values.view(np.uint8).data
        self._on_event(self._assembler.complete(message))


def _as_received(message: Message, slices: Sequence[StateSlice] = ()) -> Message:
    """Copy a message as a socket would, so that the driver shares nothing with the rank."""
    return messages.read_message(io.BytesIO(next(messages.encode(message, slices))).readinto)
