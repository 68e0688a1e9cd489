"""The rows of a frame as a task gets them: Arrow columns, a few megabytes at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, even_bounds
from sparktrain.data.columns import Table
from sparktrain.runtime.task import Task

BATCH_BYTES = 8 * 2**20
FILLED_ROW = "sparktrain_row"  # the one column of a batch that has fillers

# It gets a partition's rows, as columns by name and never empty, and a function to call whenever
# it has advanced. Its result is small, and can be pickled by any version of numpy.
Work: TypeAlias = Callable[[Iterator[Table], Callable[[], None]], Any]


def on_tables(work: Work, names: Sequence[str], task: Task) -> Any:
    """The task of `Frame.map`."""
    return work(as_tables(task.batches, names, 2 * BATCH_BYTES), task.tick)


def as_tables(
    batches: Iterable[pa.RecordBatch], names: Sequence[str], most_bytes: int
) -> Iterator[Table]:
    """The batches of `Frame.partitions`, with the names of its columns."""
    for batch in real_rows(batches):
        yield from (dict(zip(names, x.columns, strict=True)) for x in slices(batch, most_bytes))


def real_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Leave out the null rows by which `in_bounded_batches` bounds them, and empty batches."""
    for batch in batches:
        if batch.schema.names == [FILLED_ROW]:
            rows = batch.column(0)
            kept = np.flatnonzero(rows.is_valid().to_numpy(zero_copy_only=False))
            batch = pa.RecordBatch.from_struct_array(_take(rows, kept))
        if len(batch):
            yield batch


def slices(rows: Any, most_bytes: int) -> Iterator[Any]:
    """Cut a batch or an array into even parts, for work that needs several times its room."""
    edges = even_bounds(len(rows), min(rows.nbytes // most_bytes + 1, max(len(rows), 1)))
    return (rows[start:stop] for start, stop in itertools.pairwise(edges) if start < stop)


def _take(column: pa.Array, kept: Array) -> pa.Array:
    """`column.take(kept)`. Fillers hold no elements, so the values of a list needn't be copied."""
    if len(kept) == len(column):
        return column
    if not (pa.types.is_struct(column.type) or pa.types.is_list(column.type)):
        return column.take(kept)
    nulls = column.is_null().take(kept)
    mask = nulls if pc.any(nulls).as_py() else None  # `true_count` can crash pyarrow 14
    if pa.types.is_struct(column.type):
        fields = list(column.type)
        parts = [_take(column.field(at), kept) for at in range(len(fields))]
        return pa.StructArray.from_arrays(parts, fields=fields, mask=mask)
    offsets = column.offsets.to_numpy()
    offsets = np.append(offsets[kept], offsets[-1])
    return pa.ListArray.from_arrays(offsets, column.values, type=column.type, mask=mask)
