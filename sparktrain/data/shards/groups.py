"""Rows that belong together, made into one row whose fields are ragged.

A group is then what the batch plan, the shards and the weights count, so none of them can split it.
The `Collator` takes it apart again for the network.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.columns import Batch, Columns, Table, by_name, from_names
from sparktrain.data.ragged import MOST_GROUP_ROWS, Groups
from sparktrain.data.schema import Field
from sparktrain.data.shards.hashing import row_keys
from sparktrain.errors import DataError


def check_group_column(field: Field) -> None:
    field.require_readable()
    if field.depth:
        raise DataError(
            f"A group is named by a single value, but column {field.name!r} is a "
            f"{field.type_name}. Join its parts into a string."
        )


def whole_groups(tables: Iterable[Table], group: str | None) -> Iterator[Table]:
    """Cut a partition of `Frame.grouped` anew, between groups. Without a `group` it stays so."""
    if group is None:
        yield from tables
        return
    last: Table = {}  # the next table may have more of its rows
    for table in tables:
        if last:
            table = {name: pa.concat_arrays([last[name], x]) for name, x in table.items()}
        cut = len(table[group]) - group_sizes(table[group], group)[-1]
        last = {name: x[cut:] for name, x in table.items()}
        if cut:
            yield {name: x[:cut] for name, x in table.items()}
    if last:
        yield last


def group_sizes(ids: pa.Array, name: str) -> Array:
    """The length of each run of equal ids."""
    if pc.any(ids.is_null(nan_is_null=True)).as_py():
        raise DataError(
            f"Every row needs a group, but column {name!r} has a missing value. Drop such rows, "
            'or in a fit set handleInvalid to "skip".'
        )
    changes = np.flatnonzero(pc.not_equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False))
    starts = np.append(0, changes + 1)
    sizes = np.diff(starts, append=len(ids))
    if sizes.max() > MOST_GROUP_ROWS:
        raise DataError(
            f"A group may have up to {MOST_GROUP_ROWS:,} rows, but {ids[starts[sizes.argmax()]]} "
            f"in column {name!r} has more. Split it, or keep a sample of its irrelevant rows."
        )
    return sizes


def as_groups(batch: Batch, table: Table, columns: Columns) -> Batch:
    """The `batch` that was read from one of `whole_groups`, with a row for each group."""
    if columns.group is None:
        return batch
    ids = table[columns.group]
    sizes = group_sizes(ids, columns.group)
    # By their values, so that nothing depends on the order in which they came.
    keys = row_keys(batch.fields().values(), len(ids), 0)
    order = np.lexsort((keys, np.repeat(np.arange(len(sizes)), sizes)))
    inputs = {name: Groups(sizes, x[order]) for name, x in by_name(batch.inputs).items()}
    weights = batch.weights
    if weights is not None:
        weights = group_weights(weights, sizes, ids, columns.weight)
    return Batch(from_names(inputs), Groups(sizes, batch.labels[order]), weights)


def group_weights(weights: Array, sizes: Array, ids: pa.Array, name: str | None) -> Array:
    """Each group's weight, which all of its rows must have."""
    own = weights[np.cumsum(sizes) - sizes]
    repeated = own.repeat(sizes)
    for at in np.flatnonzero(weights != repeated)[:1]:
        raise DataError(
            f"A weight is that of a whole group, but in the group {ids[at]} column {name!r} has "
            f"{repeated[at]:g} and {weights[at]:g}. Give its rows one weight. To weigh a single "
            "row, multiply its relevance."
        )
    return own
