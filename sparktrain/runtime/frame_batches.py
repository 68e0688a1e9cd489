"""The rows of a frame as a task gets them: Arrow columns, a few megabytes at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from sparktrain._util.arrays import even_bounds
from sparktrain.data.columns import Table

BATCH_BYTES = 8 * 2**20

# It gets a partition's rows, as columns by name and never empty, and a function to call whenever
# it has advanced. Its result is plain JSON.
Work: TypeAlias = Callable[[Iterator[Table], Callable[[], None]], Any]


def slices(rows: Any, most_bytes: int) -> Iterator[Any]:
    """Cut a batch or an array into even parts, for work that needs several times its room."""
    edges = even_bounds(len(rows), min(rows.nbytes // most_bytes + 1, max(len(rows), 1)))
    return (rows[start:stop] for start, stop in itertools.pairwise(edges) if start < stop)
