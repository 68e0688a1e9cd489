"""Summing the gradients of sparse parameters, with few calls however many there are."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from sparktrain._util.arrays import SparseRows, all_below
from sparktrain.collective import Group
from sparktrain.collective.cross_tower.sparse import sum_sparse
from sparktrain.fit.spec import TrainingSpec


class TableReducer:
    """Tables whose rows have the same shape are merged and sent as if stacked into one."""

    def __init__(self, spec: TrainingSpec, group: Group) -> None:
        self._group, self._names = group, spec.tables
        by_shape: dict[tuple[int, ...], dict[str, int]] = {}
        for name in spec.tables:
            rows, *shape = spec.parameters[name].shape
            by_shape.setdefault(tuple(shape), {})[name] = rows
        self._stacks = list(map(_Stack, by_shape.values()))

    def sum(self, replicas: Sequence[Mapping[str, SparseRows]]) -> dict[str, SparseRows]:
        """Over all ranks' replicas, with each row once and in rising order."""
        stacked = [[part for own in replicas for part in x.parts(own)] for x in self._stacks]
        totals = sum_sparse(self._group.engine, stacked, self._group.op_config())
        sums: dict[str, SparseRows] = {}
        for stack, total in zip(self._stacks, totals, strict=True):
            sums |= stack.split(total)
        return {name: sums[name] for name in self._names}


class _Stack:
    """Some tables, one after another."""

    def __init__(self, rows: Mapping[str, int]) -> None:
        edges = list(itertools.accumulate(rows.values(), initial=0))
        self._spans = dict(zip(rows, itertools.pairwise(edges), strict=True))
        self._edges = np.array(edges)

    def parts(self, gradients: Mapping[str, SparseRows]) -> list[SparseRows]:
        parts = []
        for name, (start, stop) in self._spans.items():
            ids = np.ascontiguousarray(gradients[name].indices)
            # A user's layer may count from the end, and must never reach into the next table.
            ids = ids + start if all_below(ids, stop - start) else np.arange(start, stop)[ids]
            parts.append(SparseRows(ids, gradients[name].rows))
        return parts

    def split(self, total: SparseRows) -> dict[str, SparseRows]:
        found = itertools.pairwise(total.indices.searchsorted(self._edges).tolist())
        return {
            name: SparseRows(total.indices[low:high] - start, total.rows[low:high])
            for (name, (start, _)), (low, high) in zip(self._spans.items(), found, strict=True)
        }
