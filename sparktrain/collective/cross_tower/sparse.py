"""Summing sparse values over all ranks. Any number of them takes two operations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sparktrain._util.arrays import SparseRows
from sparktrain.collective.engine import Engine, OpConfig
from sparktrain.collective.options import Reduction
from sparktrain.kernels.rows import merge_rows

_ID = np.dtype(np.int64)


def sum_sparse(
    engine: Engine, values: Sequence[Sequence[SparseRows]], config: OpConfig
) -> list[SparseRows]:
    """Each value has a part for each replica. Its rows have one shape and dtype on all ranks."""
    own = [merge_rows(parts) for parts in values]
    if engine.size == 1 or not own:
        return own
    counts = np.zeros((engine.size, len(own)), np.int64)
    counts[engine.rank] = [len(one.indices) for one in own]
    engine.all_reduce(counts.ravel(), config._replace(reduction=Reduction.SUM))

    # Rank after rank, and in that value after value: the indices, and then the rows.
    row_bytes = [one.rows.itemsize * math.prod(one.rows.shape[1:]) for one in own]
    sizes = counts * (np.array(row_bytes) + _ID.itemsize)
    edges = list(itertools.accumulate(sizes.ravel().tolist(), initial=0))
    packed = np.empty(edges[-1], np.uint8)

    def part(rank: int, at: int) -> SparseRows:
        start, count, like = edges[rank * len(own) + at], counts.item(rank, at), own[at].rows
        indices = np.ndarray(count, _ID, packed, start)
        rows = np.ndarray((count, *like.shape[1:]), like.dtype, packed, start + indices.nbytes)
        return SparseRows(indices, rows)

    parts = [[part(rank, at) for rank in range(engine.size)] for at in range(len(own))]
    for by_rank, one in zip(parts, own, strict=True):
        by_rank[engine.rank].indices[:] = one.indices
        by_rank[engine.rank].rows[:] = one.rows
    engine.all_gather(packed, config, tuple(edges[:: len(own)]))
    return [merge_rows(by_rank) for by_rank in parts]
