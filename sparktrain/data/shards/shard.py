"""A worker's rows as numbered blocks, in memory or on disk, and reading a step's rows."""

from __future__ import annotations

import array
import json
import os
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from sparktrain.data.shards.plan import EpochOrder, Share
from sparktrain.data.shards.rows import RowBuffer, RowFormat, Rows
from sparktrain.data.shards.spill import Space, SpillFile
from sparktrain.errors import ClusterError

_PLACE = struct.Struct("<q")


class RowsChangedError(ClusterError):
    """A shard that Spark computed again is not the one that was counted."""

    def __init__(
        self, message: str = "The DataFrame gave other rows when Spark computed a lost part again."
    ) -> None:
        super().__init__(message)


class Shard:
    """Blocks of rows. A block that was given no rows is empty.

    Args:
        spill_to: Where to keep the rows on disk. By default they stay in memory, with no copy.

    Attributes:
        block_rows: The length of each block.
    """

    def __init__(self, row_format: RowFormat, spill_to: Space | None = None) -> None:
        self.format, self.file = row_format, spill_to and SpillFile(spill_to)
        self.block_rows: Counter[int] = Counter()
        self._parts: dict[int, list[Rows]] = defaultdict(list)
        # For a file: the start and the length of each part of a block.
        self._extents: dict[int, array.array[int]] = defaultdict(lambda: array.array("q"))

    def __iter__(self) -> Iterator[Rows]:
        """The blocks that have rows, in order."""
        return (self.rows([block]) for block in sorted(self.block_rows))

    def add(self, block: int, rows: Rows) -> None:
        """Put `rows` at the end of a block."""
        if not len(rows):
            return
        if self.file:
            self._extents[block].extend(self.file.append(rows.to_bytes()))
        else:
            self._parts[block].append(rows)
        self.block_rows[block] += len(rows)

    def save(self, file: IO[bytes]) -> dict[str, Any]:
        """Append the blocks to a file, and return what `restore` needs."""
        blocks = []
        for block, count in self.block_rows.items():
            start = file.tell()
            blocks.append(
                (block, count, start, sum(map(file.write, self.rows([block]).to_bytes())))
            )
        return {"is_on_disk": bool(self.file), "blocks": blocks}

    @classmethod
    def restore(
        cls,
        row_format: RowFormat,
        file: SpillFile,
        index: Mapping[str, Any],
        on_progress: Callable[[], None],
    ) -> Shard:
        shard = cls(row_format)
        for block, count, start, length in index["blocks"]:
            if index["is_on_disk"]:
                shard.file, shard.block_rows[block] = file, count
                shard._extents[block].extend((start, length))
            else:
                shard.add(block, Rows.from_bytes(row_format, file.read(start, length)))
                on_progress()
        return shard

    def rows(self, blocks: Sequence[int]) -> Rows:
        """The rows of these blocks, end to end."""
        if not self.file:
            return Rows.joined(self.format, [part for at in blocks for part in self._parts[at]])
        buffer = RowBuffer(self.format, sum(self.block_rows[block] for block in blocks))
        for extents in map(self._extents.__getitem__, blocks):
            for start, length in zip(extents[::2], extents[1::2], strict=True):
                buffer.add(Rows.from_bytes(self.format, self.file.read(start, length)))
        return buffer.drain()


def save_shards(shards: Sequence[Shard], file: IO[bytes]) -> None:
    """Write the blocks, then an index of them, and then where that begins."""
    index = [shard.save(file) for shard in shards]
    start = file.tell()
    file.write(json.dumps(index).encode() + _PLACE.pack(start))


def restore_shards(
    formats: Sequence[RowFormat], file: IO[bytes], on_progress: Callable[[], None]
) -> list[Shard]:
    """Shards that were on disk go on reading `file`."""
    end = file.seek(-_PLACE.size, os.SEEK_END)
    (start,) = _PLACE.unpack(file.read())
    saved = SpillFile.reading(file)
    pairs = zip(formats, json.loads(saved.read(start, end - start)), strict=True)
    return [Shard.restore(row_format, saved, index, on_progress) for row_format, index in pairs]


class BatchReader:
    """Gives one share's rows of any step. It holds the window of the latest."""

    def __init__(self, share: Share, shard: Shard) -> None:
        self.share, self._shard = share, shard
        self._order = EpochOrder(share.plan, 0)
        self._window: int | None = None
        self._rows = Rows.empty(shard.format)
        self._positions = np.empty((0, 0), np.intp)
        first = share.held.start
        self._own = slice(share.strata.start - first, None)
        self._own_last = share.plan.long_strata[share.last.start : share.last.stop] - first

    def rows(self, epoch: int, step: int) -> Rows:
        if self._order.epoch != epoch:
            self._order = EpochOrder(self.share.plan, epoch)
            self._window = None
        if (window := self._order.window_of(step)) != self._window:
            self._open(window)
        positions = self._positions[step - self._order.first_step(window)]
        is_full = step < self.share.plan.full_steps
        return self._rows.take(positions[self._own if is_full else self._own_last])

    def _open(self, window: int) -> None:
        self._rows = Rows.empty(self._shard.format)  # so that two windows are never in memory
        self._rows = self._shard.rows(self._order.blocks(window))
        self._positions = self._order.positions(window, self.share)
        self._window = window
