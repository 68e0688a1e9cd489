"""A snapshot on its way to the driver.

Each rank sends its slices, or an index of those that it has written. Rank 0 adds the progress.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.runtime.link import messages
from sparktrain.runtime.link.messages import Message
from sparktrain.state.arrays import StoredArray, join_arrays
from sparktrain.state.files import StateFile
from sparktrain.state.index import from_index
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Snapshot, StateKey, StateSlice, TrainingState
from sparktrain.storage.state_store import StateStore
from sparktrain.worker.timing import PhaseTimes, TimedSnapshot


def snapshot_message(
    progress: FitProgress | None,
    known_entries: int,
    times: PhaseTimes,
    warnings: Sequence[str] = (),
    index: dict[str, Any] | None = None,
) -> Message:
    """`known_entries` is the length of the history in the snapshot before."""
    described = None if progress is None else progress.to_json(known_entries)
    content = {"progress": described, "times": vars(times), "warnings": warnings, "index": index}
    return {"kind": "snapshot", **content}


class SnapshotAssembler:
    """Puts the snapshots of one round together. Ranks deliver in step, so one is open at most.

    Attributes:
        start: The snapshot that the round began from.
        start_files: Its files, by name.
    """

    def __init__(self, start: Snapshot, workers: int, most_bytes: int, store: StateStore) -> None:
        self.start, self.start_files, self.store = start, start.state.files(), store
        self._files = dict(self.start_files)  # those that the ranks may go on referring to
        self._written: list[dict[StateKey, StoredArray]] = []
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
        if message["index"]:
            self._written.append(from_index(message["index"], self._find_file))
        if message["progress"]:
            self._progress = FitProgress.from_json(message["progress"], self._progress.history)
        self._times.append(PhaseTimes(**message["times"]))
        self._warnings += map(str, message["warnings"])
        if len(self._times) < self._workers:
            return None
        whole = TimedSnapshot(Snapshot(self._progress, self._state()), self._times, self._warnings)
        self._files = whole.snapshot.state.files()
        self._arrays, self._written, self._times, self._warnings = {}, [], [], []
        return whole

    def add(self, encoded: bytes) -> TimedSnapshot | None:
        """Do `reserve` and `complete`, for a message that did not come over a socket."""
        read_into = io.BytesIO(encoded).readinto
        message = messages.read_message(read_into)
        for place in self.reserve(message):
            read_into(place)
        return self.complete(message)

    def _state(self) -> TrainingState:
        written, start = join_arrays(self._written), self.start.state
        for key in (key for key, array in written.items() if not array.is_whole):
            raise messages.BadMessageError(f"the ranks' slices don't make up {key}")
        state = TrainingState.from_items([*self._arrays.items(), *written.items()])
        # Ranks that write their state have the best weights only once the round has found better.
        best = state.best or (start.best if self._written else {})
        return replace(state, frozen=start.frozen, best=best)

    def _find_file(self, name: str, size: int, sha256: str) -> StateFile:
        if name not in self._files:
            self._files[name] = self.store.find(name, size, sha256)
        return self._files[name]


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
