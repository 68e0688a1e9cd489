"""Packers decide which arrays travel together.

Arrays are thought of as laid end to end. A *pack* is one span of that line, reduced by one
operation. Where the arrays really lie end to end in one buffer, a pack is a view of it.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain._util.arrays import Array, even_bounds
from sparktrain._util.checks import whole
from sparktrain._util.described import Described
from sparktrain.collective.algorithms import Span


class Packer(Described, ABC):
    """The base of rules that say which arrays travel together."""

    @abstractmethod
    def cut(self, sizes: Sequence[int], itemsize: int) -> list[Span]:
        """The packs of arrays with these sizes, in the order in which they are sent."""


@dataclass(frozen=True)
class NoPacking(Packer):
    """Each array travels by itself."""

    def cut(self, sizes: Sequence[int], itemsize: int) -> list[Span]:
        return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


@dataclass(frozen=True)
class ConcatenateAndSplit(Packer):
    """All arrays are joined, and cut into `num_packs` equal packs."""

    num_packs: int = 1

    def __post_init__(self) -> None:
        whole("num_packs", self.num_packs)

    def cut(self, sizes: Sequence[int], itemsize: int) -> list[Span]:
        return list(itertools.pairwise(even_bounds(sum(sizes), self.num_packs)))


@dataclass(frozen=True)
class AggregateSmallTensors(Packer):
    """Neighbouring arrays of at most `max_bytes` each travel together, `max_group` at most."""

    max_bytes: int = 1024 * 1024
    max_group: int = 16

    def __post_init__(self) -> None:
        whole("max_bytes", self.max_bytes)
        whole("max_group", self.max_group)

    def cut(self, sizes: Sequence[int], itemsize: int) -> list[Span]:
        packs: list[Span] = []
        room = 0
        for start, stop in NoPacking().cut(sizes, itemsize):
            small = (stop - start) * itemsize <= self.max_bytes
            if small and room:
                packs[-1], room = (packs[-1][0], stop), room - 1
            else:
                packs.append((start, stop))
                room = self.max_group - 1 if small else 0
        return packs


@dataclass(frozen=True)
class BucketByBytes(Packer):
    """Buckets of up to `max_bytes`, last array first: the order in which backward fills them.

    An array is never split, so one that is larger makes a bucket with its small neighbours.
    """

    max_bytes: int = 4 * 1024 * 1024

    def __post_init__(self) -> None:
        whole("max_bytes", self.max_bytes)

    def cut(self, sizes: Sequence[int], itemsize: int) -> list[Span]:
        packs: list[Span] = []
        for start, stop in reversed(NoPacking().cut(sizes, itemsize)):
            end = packs[-1][1] if packs else stop
            # A bias is not worth an operation of its own.
            negligible = (end - stop) * itemsize * 16 < self.max_bytes
            if packs and (negligible or (end - start) * itemsize <= self.max_bytes):
                packs[-1] = start, end
            else:
                packs.append((start, stop))
        return packs


def concatenate(arrays: Sequence[Array], *, borrow: bool) -> Array:
    """The arrays end to end. With `borrow`, a view of their own memory if they lie that way."""
    if borrow and (view := _adjacent(arrays)) is not None:
        return view
    return np.concatenate([array.reshape(-1) for array in arrays])


def _adjacent(arrays: Sequence[Array]) -> Array | None:
    first = arrays[0]
    address = first.__array_interface__["data"][0]
    for array in arrays:
        related = array is first or (array.base is not None and array.base is first.base)
        usable = related and array.flags.c_contiguous and array.flags.writeable
        if not usable or array.__array_interface__["data"][0] != address:
            return None
        address += array.nbytes
    length = sum(array.size for array in arrays)
    return np.lib.stride_tricks.as_strided(first.reshape(-1), (length,), (first.itemsize,))
