"""Scoring with tables that are too large to map: their rows are read as batches need them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.fit.routes import table_routes
from sparktrain.kernels.rows import distinct_ids
from sparktrain.nn import Module, ties
from sparktrain.nn.embedding import RowSource
from sparktrain.runtime.memory import own_limits
from sparktrain.state.arrays import AnyArray, StoredArray, load
from sparktrain.state.training import LARGE_BYTES
from sparktrain.state.weights import read_only, references

# Of the least limit on a worker's memory. A limit on addresses counts all of a map, and YARN
# counts its touched pages once for each worker in the container.
_MOST_MAPPED_SHARE = 1 / 8


class StoredRows(RowSource):
    """A table that lies in one piece in a file. It takes no memory beyond the system's cache."""

    def __init__(self, table: StoredArray) -> None:
        ((self._file, self._offset, *_),) = table.extents
        self._width, self.dtype = table.shape[1], table.dtype
        self._file.verify()

    def find(self, ids: Array) -> tuple[Array, Array]:
        distinct, places = distinct_ids(ids)
        nbytes, descriptor = self._width * self.dtype.itemsize, self._file.hold().fileno()
        offsets = (self._offset + distinct * nbytes).tolist()
        data = b"".join(map(os.pread, *map(itertools.repeat, (descriptor, nbytes)), offsets))
        if len(data) != len(distinct) * nbytes:
            raise self._file.damaged()
        return np.frombuffer(data, self.dtype).reshape(-1, self._width), places

    def copy(self) -> StoredRows:
        """Nothing can write to it."""
        return self


def within_memory(network: Module, weights: Mapping[str, Array]) -> Mapping[str, Any]:
    """The weights to bind. They are `weights`, unless mapping those would pass a limit."""
    arrays = references(weights)
    nbytes = sum(array.nbytes for array in arrays.values())
    if nbytes <= LARGE_BYTES or os.name != "posix":
        return weights
    tables = {x: y for x in table_routes(network) if (y := _in_one_piece(arrays[x]))}
    if not tables:
        return weights
    most = _MOST_MAPPED_SHARE * min(limit.nbytes for limit in own_limits())
    # A file is mapped whole or not at all, so the other arrays are then this process's own copies.
    others = set(ties.owners(network).values()) - tables.keys()
    if nbytes <= most or sum(arrays[name].nbytes for name in others) > min(most, nbytes / 2):
        return weights
    rows = {name: StoredRows(table) for name, table in tables.items()}
    return {name: read_only(load(arrays[name])) for name in others} | rows


def _in_one_piece(array: AnyArray) -> StoredArray | None:
    if not isinstance(array, StoredArray) or len(array.extents) > 1 or array.patches:
        return None
    return None if array.extents[0].file.reader else array
