"""A rank's part of a large state, written to files while training goes on.

A table's rows are written whole now and then, as its *base*. In between, a snapshot holds only the
rows that have changed since, as a *patch* over that base. All else is written anew each time.
Weights have files of their own, so that a model holds on to no optimizer's state.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.background import Background
from sparktrain.state.arrays import (
    ROW_NUMBER,
    AnyArray,
    Extent,
    Patch,
    Reference,
    StoredArray,
    join_arrays,
    load,
)
from sparktrain.state.files import StateFile
from sparktrain.state.safetensors import Layout
from sparktrain.state.training import Section, StateKey, TrainingState
from sparktrain.worker.cache import Cache
from sparktrain.worker.changes import TableShare

Arrays: TypeAlias = dict[StateKey, StoredArray]

_PATCH_ROWS = 2**16  # a reader holds the numbers of so many at once
_MOST_PATCHED_SHARE = 0.5  # of a base's bytes. With more, a new base is written.
_BYTES_PER_SECOND = 400e6  # copied, hashed and written, until a write has been timed


class FileSink(Protocol):
    """Where a rank's files go."""

    def name(self, serial: int, kind: str) -> str: ...

    def await_room(self, on_wait: Callable[[], None]) -> None:
        """Wait while the driver is behind with earlier snapshots."""

    def write(self, name: str, chunks: Callable[[], Iterable[memoryview]]) -> str:
        """Return the file's checksum."""


class SliceWriter:
    """Writes one capture at a time. All ranks capture together, so that they number theirs alike.

    Args:
        start: The state that the `cache` has just loaded. Its stored tables are the first bases.
        spare_bytes: The most that may be copied, so that training need not wait for the write.
        tick: Shows that the rank is alive, while it waits for a write that advances.

    Attributes:
        seconds: How long the latest write took, or the first may take.
        ended_at: When it ended, by `time.perf_counter`.
    """

    def __init__(
        self,
        cache: Cache,
        tables: Sequence[TableShare],
        sink: FileSink,
        start: TrainingState,
        spare_bytes: int,
        tick: Callable[[], None],
    ) -> None:
        self._cache, self._tables, self._sink = cache, tables, sink
        self._spare_bytes, self._tick = spare_bytes, tick
        self._background = Background("sparktrain-snapshot")
        self._serial = 0
        self._has_advanced = False
        self._base: Arrays = {}
        for table in tables:
            self._inherit(table, start)
        unwritten = (len(x.rows) * x.row_bytes(x.arrays.keys() - self._base.keys()) for x in tables)
        self.seconds = sum(unwritten) / _BYTES_PER_SECOND
        self.ended_at = time.perf_counter()

    @property
    def is_busy(self) -> bool:
        return self._background.is_busy

    def capture(self, *, with_optimizer: bool) -> Arrays:
        """Begin to write the state as it is now. The result holds once `wait` has returned."""
        self.wait()
        self._serial += 1
        tables = [(x, _keys(x, with_optimizer=with_optimizer)) for x in self._tables]
        tracked = {key for table in self._tables for key in table.arrays}
        changes, bases = _Drafts(self._name, "{}"), _Drafts(self._name, "base-{}")
        for one in self._cache.slices(without=tracked, with_optimizer=with_optimizer):
            changes[one.key].add_extent(one.key, one.shape, one.start, one.values)
        patches = self._patches(tables)
        for at, (table, keys) in enumerate(tables):
            table.pin(self.wait)
            if patches is None:
                _add_base(bases, table, keys)
            else:
                _add_patch(changes, table, keys, patches[at])
        drafts = [*changes.values(), *bases.values()]
        is_copied = sum(draft.unsteady_bytes for draft in drafts) <= self._spare_bytes
        for draft in drafts:
            draft.lay_out(copy=is_copied)
        if patches is None:
            self._base = bases.arrays()
        self._background.submit(lambda: self._write(drafts))
        if not is_copied:
            self.wait()
        base = {key: self._base[key] for _, keys in tables for key in keys}
        written = join_arrays([base, changes.arrays()])
        dealt = {key: written[key].as_hand(table.hand) for table, keys in tables for key in keys}
        return written | dealt

    def wait(self) -> None:
        self._background.wait(self._tick_if_advanced)
        for table in self._tables:
            table.unpin()

    def base_files(self) -> set[str]:
        return {file.name for array in self._base.values() for file in array.files()}

    def _name(self, kind: str) -> str:
        return self._sink.name(self._serial, kind)

    def _inherit(self, table: TableShare, start: TrainingState) -> None:
        rows = table.rows
        for key, array in table.arrays.items():
            stored = start.find(key)
            if not isinstance(stored, StoredArray) or stored.dtype != array.dtype:
                continue
            if stored.hands != table.hand.size:
                continue
            stored, width = stored.hand(table.hand.rank), table.widths[key]
            extents = stored.extents_within(rows.start * width, rows.stop * width)
            self._base[key] = StoredArray(stored.shape, stored.dtype, tuple(extents))
            for patch in stored.patches:
                if patch.first < rows.stop and patch.last >= rows.start:
                    table.note_change(patch.numbers())

    def _patches(self, tables: Sequence[tuple[TableShare, list[StateKey]]]) -> list[Array] | None:
        """The numbers of each table's changed rows, or None if it is time for a new base."""
        if not all(key in self._base for _, keys in tables for key in keys):
            return None
        patch_bytes = base_bytes = 0
        for table, keys in tables:
            row_bytes = table.row_bytes(keys)
            patch_bytes += int(np.count_nonzero(table.changed)) * (row_bytes + ROW_NUMBER.itemsize)
            base_bytes += len(table.rows) * row_bytes
        if patch_bytes > _MOST_PATCHED_SHARE * base_bytes:
            return None
        return [table.changed_rows() for table, _ in tables]

    def _write(self, drafts: Sequence[_Draft]) -> None:
        self._sink.await_room(self._note_advance)
        began = time.perf_counter()
        for draft in drafts:
            draft.write(self._sink, self._note_advance)
        self.ended_at = time.perf_counter()
        self.seconds = self.ended_at - began

    def _note_advance(self) -> None:
        self._has_advanced = True

    def _tick_if_advanced(self) -> None:
        """A write that hangs then looks like any other hang, and meets the same deadline."""
        if self._has_advanced:
            self._has_advanced = False
            self._tick()


def _keys(table: TableShare, *, with_optimizer: bool) -> list[StateKey]:
    return [key for key in table.arrays if with_optimizer or key.section is Section.WEIGHTS]


def _add_base(drafts: _Drafts, table: TableShare, keys: Iterable[StateKey]) -> None:
    table.changed.fill(False)
    for key in keys:
        start, rows = table.rows.start * table.widths[key], table.read(key, table.rows)
        shape = table.arrays[key].shape
        drafts[key].add_extent(key, shape, start, rows, is_steady=table.is_steady)


def _add_patch(
    drafts: _Drafts, table: TableShare, keys: Iterable[StateKey], numbers: Array
) -> None:
    for key in keys if len(numbers) else ():
        rows, shape = table.read(key, numbers), table.arrays[key].shape
        drafts[key].add_patch(key, shape, numbers, rows, is_steady=table.is_steady)


class _Draft:
    """One file that is to be written, and the parts of arrays that it will hold."""

    def __init__(self, name: str) -> None:
        self._file = StateFile(name, 0, "")
        self._tensors: dict[str, AnyArray] = {}
        self._unsteady: list[str] = []  # the tensors that the next step may change
        self._extents: list[tuple[StateKey, tuple[int, ...], int, str]] = []
        self._patches: list[tuple[StateKey, tuple[int, ...], Array, str, str]] = []
        self.arrays: Arrays = {}

    @property
    def unsteady_bytes(self) -> int:
        return sum(self._tensors[name].nbytes for name in self._unsteady)

    def add_extent(
        self,
        key: StateKey,
        shape: tuple[int, ...],
        start: int,
        values: AnyArray,
        *,
        is_steady: bool = False,
    ) -> None:
        self._add(tensor := f"{key}[{start}:]", values, is_steady=is_steady)
        self._extents.append((key, shape, start, tensor))

    def add_patch(
        self,
        key: StateKey,
        shape: tuple[int, ...],
        numbers: Array,
        rows: Reference,
        *,
        is_steady: bool,
    ) -> None:
        self._add(of_numbers := f"rows/{key.name}", numbers, is_steady=True)
        self._add(of_rows := f"{key}[rows]", rows, is_steady=is_steady)
        self._patches.append((key, shape, numbers, of_numbers, of_rows))

    def lay_out(self, *, copy: bool) -> None:
        for name in self._unsteady if copy else ():
            values = self._tensors[name]
            self._tensors[name] = load(values) if isinstance(values, Reference) else values.copy()
        self._layout = Layout(self._tensors)
        self._file.size = self._layout.size
        extents = (self._extent(*one) for one in self._extents)
        self.arrays = join_arrays([*extents, *(self._patch(*one) for one in self._patches)])

    def write(self, sink: FileSink, on_progress: Callable[[], None]) -> None:
        def chunks() -> Iterator[memoryview]:
            for chunk in self._layout.chunks():
                yield chunk
                on_progress()

        self._file.sha256 = sink.write(self._file.name, chunks)

    def _add(self, tensor: str, values: AnyArray, *, is_steady: bool) -> None:
        self._tensors[tensor] = values
        if not is_steady:
            self._unsteady.append(tensor)

    def _extent(self, key: StateKey, shape: tuple[int, ...], start: int, tensor: str) -> Arrays:
        values = self._tensors[tensor]
        extent = Extent(self._file, self._layout.offsets[tensor], start, start + values.size)
        return {key: StoredArray(shape, values.dtype, (extent,))}

    def _patch(
        self, key: StateKey, shape: tuple[int, ...], numbers: Array, of_numbers: str, of_rows: str
    ) -> Arrays:
        rows, offsets, patches = self._tensors[of_rows], self._layout.offsets, []
        for at in range(0, len(numbers), _PATCH_ROWS):
            some = numbers[at : at + _PATCH_ROWS]
            numbers_offset = offsets[of_numbers] + at * ROW_NUMBER.itemsize
            values_offset = offsets[of_rows] + at * (rows.nbytes // len(numbers))
            first, last = int(some[0]), int(some[-1])
            patches.append(Patch(self._file, numbers_offset, values_offset, len(some), first, last))
        return {key: StoredArray(shape, rows.dtype, (), tuple(patches))}


class _Drafts:
    """A file for the weights, and one for the rest. `kinds` makes their names."""

    def __init__(self, name: Callable[[str], str], kinds: str) -> None:
        self._name, self._kinds = name, kinds
        self._drafts: dict[str, _Draft] = {}

    def __getitem__(self, key: StateKey) -> _Draft:
        kind = self._kinds.format("weights" if key.section is Section.WEIGHTS else "optimizer")
        if kind not in self._drafts:
            self._drafts[kind] = _Draft(self._name(kind))
        return self._drafts[kind]

    def values(self) -> Iterable[_Draft]:
        return self._drafts.values()

    def arrays(self) -> Arrays:
        return join_arrays(draft.arrays for draft in self.values())
