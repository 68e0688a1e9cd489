"""References to arrays that are not in memory. Any part of one can be had without the rest."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.nn.binding import FirstValue
from sparktrain.state.files import CHUNK_BYTES, StateFile

K = TypeVar("K")
OnProgress: TypeAlias = Callable[[], None]

ROW_NUMBER = np.dtype(np.int64)


class Reference(ABC):
    """An array that is read or computed on demand. Places are those of its flattened elements."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_portable(self) -> bool:
        """Whether it is small when pickled, and gives any rank the same values."""
        return False

    @abstractmethod
    def chunks(self, start: int, stop: int) -> Iterator[Array]:
        """Give these elements in order. Each chunk is valid until the next is asked for."""

    def read_into(self, start: int, values: Array, on_progress: OnProgress = lambda: None) -> None:
        at = 0
        for chunk in self.chunks(start, start + len(values)):
            values[at : at + len(chunk)] = chunk
            at += len(chunk)
            on_progress()

    def files(self) -> Iterable[StateFile]:
        return ()


AnyArray: TypeAlias = Array | Reference


def chunks_of(array: AnyArray, start: int = 0, stop: int | None = None) -> Iterator[Array]:
    """The flattened elements, in contiguous chunks."""
    stop = array.size if stop is None else stop
    if isinstance(array, Reference):
        return array.chunks(start, stop)
    flat = np.asarray(array).reshape(-1)
    return (np.ascontiguousarray(flat[low:high]) for low, high in spans(start, stop, flat.itemsize))


def bytes_of(array: AnyArray) -> Iterator[memoryview]:
    return (chunk.view(np.uint8).data for chunk in chunks_of(array))


def read_into(array: AnyArray, start: int, values: Array) -> None:
    if isinstance(array, Reference):
        array.read_into(start, values)
    else:
        values[:] = array.reshape(-1)[start : start + len(values)]


def load(array: AnyArray) -> Array:
    """The array itself, or the values of a reference."""
    if not isinstance(array, Reference):
        return array
    values = np.empty(array.shape, array.dtype)
    array.read_into(0, values.reshape(-1))
    return values


def files_of(arrays: Iterable[AnyArray]) -> dict[str, StateFile]:
    references = (one for one in arrays if isinstance(one, Reference))
    return {file.name: file for one in references for file in one.files()}


def spans(start: int, stop: int, item_bytes: int) -> Iterator[tuple[int, int]]:
    """Cut a run of items into chunks."""
    length = max(CHUNK_BYTES // max(item_bytes, 1), 1)
    return ((low, min(low + length, stop)) for low in range(start, stop, length))


class Hand(NamedTuple):
    """The rows of a table that one of `size` ranks is dealt: `table[rank::size]`.

    Dealing in turn spreads the commonest ids, which a vocabulary numbers first, over all ranks.
    """

    rank: int
    size: int
    table_rows: int

    @property
    def length(self) -> int:
        return len(range(self.rank, self.table_rows, self.size))


class Extent(NamedTuple):
    """The elements from `start` up to `stop`, which lie in `file` from the byte `offset` on."""

    file: StateFile
    offset: int
    start: int
    stop: int
    hand: int = 0


class Patch(NamedTuple):
    """Rows of a table that are newer than its extents, in rising order from `first` to `last`."""

    file: StateFile
    numbers_offset: int
    values_offset: int
    rows: int
    first: int
    last: int
    hand: int = 0

    def numbers(self) -> Array:
        numbers = np.empty(self.rows, ROW_NUMBER)
        self.file.read_into(self.numbers_offset, numbers.view(np.uint8).data)
        return numbers


@dataclass(frozen=True, eq=False)
class StoredArray(Reference):
    """An array in files. No two extents overlap, and no two patches.

    Attributes:
        hands: The ranks that its rows were dealt to. An extent or a patch counts its elements and
            its rows within its own hand.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    extents: tuple[Extent, ...]
    patches: tuple[Patch, ...] = ()
    hands: int = 1

    @property
    def is_portable(self) -> bool:
        return True

    @property
    def is_whole(self) -> bool:
        """Whether its extents cover it. A rank's own part has gaps."""
        if self.hands > 1:
            return all(hand.is_whole for hand in self._hands)
        reached = 0
        for extent in sorted(self.extents, key=lambda one: (one.start, one.stop)):
            if extent.start != reached:
                return False
            reached = extent.stop
        return reached == self.size

    def files(self) -> list[StateFile]:
        return [one.file for one in self.extents] + [one.file for one in self.patches]

    def hand(self, rank: int) -> StoredArray:
        """The rows of one hand, as an array of their own."""
        return self._hands[rank] if self.hands > 1 else self

    def as_hand(self, hand: Hand) -> StoredArray:
        """The inverse of `hand`: the whole table, of which only these rows are there."""
        extents = tuple(one._replace(hand=hand.rank) for one in self.extents)
        patches = tuple(one._replace(hand=hand.rank) for one in self.patches)
        shape = hand.table_rows, *self.shape[1:]
        return StoredArray(shape, self.dtype, extents, patches, hand.size)

    def extents_within(self, start: int, stop: int) -> Iterator[Extent]:
        for file, offset, first, last, _ in self.extents:
            low, high = max(first, start), min(last, stop)
            if low < high:
                yield Extent(file, offset + (low - first) * self.dtype.itemsize, low, high)

    def chunks(self, start: int, stop: int) -> Iterator[Array]:
        buffer = np.empty(min(stop - start, CHUNK_BYTES // self.dtype.itemsize), self.dtype)
        for low, high in spans(start, stop, self.dtype.itemsize):
            self._read_chunk(low, buffer[: high - low])
            yield buffer[: high - low]

    def read_into(self, start: int, values: Array, on_progress: OnProgress = lambda: None) -> None:
        if values.dtype != self.dtype or not values.flags.c_contiguous:
            super().read_into(start, values, on_progress)
            return
        for low, high in spans(0, len(values), self.dtype.itemsize):
            self._read_chunk(start + low, values[low:high])
            on_progress()

    @cached_property
    def _hands(self) -> list[StoredArray]:
        return [
            StoredArray(
                (Hand(rank, self.hands, self.shape[0]).length, *self.shape[1:]),
                self.dtype,
                tuple(one for one in self.extents if one.hand == rank),
                tuple(one for one in self.patches if one.hand == rank),
            )
            for rank in range(self.hands)
        ]

    def _read_from_hands(self, start: int, values: Array) -> None:
        width = self.size // self.shape[0]
        numbers = range(start // width, -(-(start + len(values)) // width))
        rows = np.empty((len(numbers), width), self.dtype)
        for at, number in enumerate(numbers[: self.hands]):
            place, rank = divmod(number, self.hands)
            some = np.empty(rows[at :: self.hands].shape, self.dtype)
            self._hands[rank].read_into(place * width, some.reshape(-1))
            rows[at :: self.hands] = some
        values[:] = rows.reshape(-1)[start % width :][: len(values)]

    def _read_chunk(self, start: int, values: Array) -> None:
        if self.hands > 1:
            self._read_from_hands(start, values)
            return
        for file, offset, low, high, _ in self.extents_within(start, start + len(values)):
            file.read_into(offset, values[low - start : high - start].view(np.uint8).data)
        for patch in self.patches:
            self._apply(patch, start, values)

    def _apply(self, patch: Patch, start: int, values: Array) -> None:
        width, stop = self.size // self.shape[0], start + len(values)
        first, last = start // width, (stop - 1) // width
        if patch.last < first or patch.first > last:
            return
        numbers = patch.numbers()
        low, high = numbers.searchsorted([first, last + 1]).tolist()
        rows = np.empty((high - low, width), self.dtype)
        offset = patch.values_offset + low * width * self.dtype.itemsize
        patch.file.read_into(offset, rows.reshape(-1).view(np.uint8).data)
        if not (start % width or stop % width):
            values.reshape(-1, width)[numbers[low:high] - first] = rows
            return
        places = numbers[low:high, None] * width + np.arange(width) - start
        inside = (places >= 0) & (places < len(values))
        values[places[inside]] = rows[inside]


def join_arrays(parts: Iterable[Mapping[K, StoredArray]]) -> dict[K, StoredArray]:
    """Put together the extents and patches that the parts have of each array."""
    joined: dict[K, StoredArray] = {}
    for key, array in (item for part in parts for item in part.items()):
        if before := joined.get(key):
            extents, patches = before.extents + array.extents, before.patches + array.patches
            array = replace(before, extents=extents, patches=patches)
        joined[key] = array
    return joined


class DrawnArray(Reference):
    """A parameter's first value, of which only the blocks that are asked for are drawn."""

    def __init__(self, first: FirstValue) -> None:
        self.first, self.shape, self.dtype = first, first.shape, first.dtype

    @property
    def is_portable(self) -> bool:
        return self.first.has_blocks

    def chunks(self, start: int, stop: int) -> Iterator[Array]:
        for block in self.first.blocks(start, stop):
            yield from chunks_of(block)


class ContinuedArray(Reference):
    """An earlier model's array, in the type of `fresh`, and then the further rows of that."""

    def __init__(self, old: AnyArray, fresh: AnyArray) -> None:
        self._old, self._fresh = old, fresh
        self.shape, self.dtype = fresh.shape, fresh.dtype

    def chunks(self, start: int, stop: int) -> Iterator[Array]:
        edge = min(max(self._old.size, start), stop)
        for chunk in chunks_of(self._old, start, edge):
            yield chunk.astype(self.dtype, copy=False)
        yield from chunks_of(self._fresh, edge, stop)


class DerivedArray(Reference):
    """A function of another array, element by element."""

    def __init__(
        self, source: AnyArray, function: Callable[[Array], Array], dtype: np.dtype | None = None
    ) -> None:
        self._source, self._function = source, function
        self.shape, self.dtype = source.shape, source.dtype if dtype is None else dtype

    def chunks(self, start: int, stop: int) -> Iterator[Array]:
        for chunk in chunks_of(self._source, start, stop):
            yield np.ascontiguousarray(self._function(chunk), self.dtype)
