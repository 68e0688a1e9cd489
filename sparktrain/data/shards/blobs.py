"""A shard's blocks as self-describing bytes, so that a task can fetch only those that it needs."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import even_bounds
from sparktrain.data.shards.layout import DataLayout
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import RowsChangedError, Shard
from sparktrain.data.shards.spill import Space

_HEADER = struct.Struct("<4q")  # a `BlockId`, and the blob's first row in that block
_BLOB_BYTES = 2**20  # a JVM holds each on its heap


class BlockId(NamedTuple):
    """Names one block of one shard."""

    part: int
    rank: int
    block: int


def encode_blocks(rank: int, shards: Sequence[Shard]) -> Iterator[tuple[BlockId, bytes]]:
    """The shard of each part, as one or more blobs for each block that has rows."""
    for part, shard in enumerate(shards):
        for block in sorted(shard.block_rows):
            name, rows = BlockId(part, rank, block), shard.rows([block]).compact()
            edges = even_bounds(len(rows), min(rows.nbytes // _BLOB_BYTES + 1, len(rows)))
            for start, stop in itertools.pairwise(edges):
                parts = rows.view(np.arange(start, stop)).to_bytes()
                yield name, b"".join([_HEADER.pack(*name, start), *parts])


def fetched_shards(
    blobs: Iterable[bytes], wanted: Sequence[BlockId], layout: DataLayout, space: Space
) -> dict[int, Shard]:
    """Decode each rank's shard, which has only the `wanted` blocks. They are all of one part."""
    if not wanted:
        return {}
    stats, shares = layout.stats[wanted[0].part], layout.shares(wanted[0].part)
    expected = {name: shares[name.rank].block_rows(name.block) for name in wanted}
    fits = space.holds(sum(expected.values()) * stats.bytes_per_record)
    ranks = sorted({name.rank for name in wanted})
    shards = {rank: Shard(stats.row_format, None if fits else space) for rank in ranks}
    for blob in blobs:
        _, rank, block, first_row = _HEADER.unpack_from(blob)
        if first_row != shards[rank].block_rows[block]:
            raise RowsChangedError
        shards[rank].add(block, Rows.from_bytes(stats.row_format, memoryview(blob)[_HEADER.size :]))
    if any(shards[name.rank].block_rows[name.block] != rows for name, rows in expected.items()):
        raise RowsChangedError
    return shards
