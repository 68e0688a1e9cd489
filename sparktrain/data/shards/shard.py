"""A worker's rows as numbered blocks, in memory or on disk."""

from __future__ import annotations

import array
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from sparktrain.data.shards.row_format import RowFormat
from sparktrain.data.shards.rows import RowBuffer, Rows
from sparktrain.data.shards.spill import Space, SpillFile
from sparktrain.errors import ClusterError


class RowsChangedError(ClusterError):
    """A shard that Spark computed again is not the one that was counted."""

    def __init__(
        self, message: str = "The DataFrame gave other rows when Spark computed a lost part again."
    ) -> None:
        super().__init__(message)


class Shard(ABC):
    """Blocks of rows. A block that was given no rows is empty.

    Attributes:
        block_rows: The length of each block.
    """

    def __init__(self, row_format: RowFormat) -> None:
        self.format = row_format
        self.block_rows: Counter[int] = Counter()

    def __iter__(self) -> Iterator[Rows]:
        """The blocks that have rows, in order."""
        return (self.rows([block]) for block in sorted(self.block_rows))

    def add(self, block: int, rows: Rows) -> None:
        """Put `rows` at the end of a block."""
        if len(rows):
            self._store(block, rows)
            self.block_rows[block] += len(rows)

    @abstractmethod
    def rows(self, blocks: Sequence[int]) -> Rows:
        """The rows of these blocks, end to end."""

    @abstractmethod
    def _store(self, block: int, rows: Rows) -> None: ...


class MemoryShard(Shard):
    """Keeps what it is given, without a copy."""

    def __init__(self, row_format: RowFormat) -> None:
        super().__init__(row_format)
        self._parts: dict[int, list[Rows]] = defaultdict(list)

    def rows(self, blocks: Sequence[int]) -> Rows:
        return Rows.joined(self.format, [part for block in blocks for part in self._parts[block]])

    def _store(self, block: int, rows: Rows) -> None:
        self._parts[block].append(rows)


class SpilledShard(Shard):
    """Keeps in memory only where each part of a block lies in its file."""

    def __init__(self, row_format: RowFormat, space: Space) -> None:
        super().__init__(row_format)
        self._file = SpillFile(space)
        self._extents: dict[int, array.array[int]] = defaultdict(lambda: array.array("q"))

    def rows(self, blocks: Sequence[int]) -> Rows:
        buffer = RowBuffer(self.format, sum(self.block_rows[block] for block in blocks))
        for block in blocks:
            extents = self._extents[block]
            for start, length in zip(extents[::2], extents[1::2], strict=True):
                buffer.add(Rows.from_bytes(self.format, self._file.read(start, length)))
        return buffer.drain()

    def _store(self, block: int, rows: Rows) -> None:
        self._extents[block].extend(self._file.append(rows.to_bytes()))
