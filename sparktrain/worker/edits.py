"""Changes that a forward pass makes to parameters, as `Embedding(max_norm=)` does.

They are part of a step's transaction. Each rank changes only its own copy, so the copies are
merged before the optimizer's update: an element gets the mean, by rows, of the values of the
ranks that changed it.
"""

from __future__ import annotations

import threading
from collections.abc import Container, Mapping

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.kernels.rows import merge_rows


class ParameterEdits:
    """`Edits` of the arrays in `values`, which all replicas of a worker share.

    Attributes:
        names: The parameters that the open step may have changed.
        lasting: The frozen parameters that a step has changed. From then on they count as weights.
    """

    def __init__(self, values: Mapping[str, Array]) -> None:
        self._values = values
        self._names_by_id = {id(value): name for name, value in values.items()}
        self._before: dict[str, Array] = {}
        self._lock = threading.Lock()
        self._ever: set[str] = set()
        self.names: set[str] = set()
        self.lasting: set[str] = set()

    def keep(self, value: Array) -> None:
        with self._lock:
            if (name := self._names_by_id[id(value)]) not in self._before:
                self._before[name] = value.copy()

    def note(self, value: Array) -> None:
        self.names.add(name := self._names_by_id[id(value)])
        self._ever.add(name)

    def has_changed(self, value: Array) -> bool:
        name = self._names_by_id[id(value)]
        return name in self._ever or name in self.lasting

    def terms(self, share: float) -> dict[str, SparseRows]:
        """For each changed element, its new value times `share`, and `share`. They add up."""
        found = {}
        for name in sorted(self.names):
            after = self._values[name].reshape(-1)
            if name in self._before:
                changed = np.flatnonzero(after != self._before[name].reshape(-1))
            else:
                changed = np.arange(after.size)
            if len(changed):
                found[name] = edit_term(changed, np.asarray(after[changed]), share)
        return found

    def roll_back(self) -> None:
        for name in self.names & self._before.keys():
            self._values[name][...] = self._before[name]
        self.accept()

    def accept(self, *, trained: Container[str] | None = None) -> None:
        """Keep the changes. With `trained`, those to all other parameters are lasting."""
        if trained is not None:
            self.lasting.update(name for name in self.names if name not in trained)
        self._before.clear()
        self.names.clear()


def edit_term(places: Array, values: Array, share: float) -> SparseRows:
    weighted = values.astype(np.float64) * share
    return SparseRows(places, np.stack([weighted, np.full(len(places), float(share))], axis=1))


def sum_edits(group: Group, terms: Mapping[str, SparseRows]) -> dict[str, SparseRows]:
    by_name: dict[str, list[SparseRows]] = {}
    for own in all_gather_trees(group, {name: (x.indices, x.rows) for name, x in terms.items()}):
        for name, term in own.items():
            by_name.setdefault(name, []).append(SparseRows(*term))
    return {name: merge_rows(parts) for name, parts in by_name.items()}


def write_edits(total: SparseRows, values: Array, start: int = 0) -> None:
    """Write the means into `values`, the elements of a flattened parameter from `start` on."""
    inside = (total.indices >= start) & (total.indices < start + len(values))
    weighted, shares = total.rows[inside].T
    means = weighted / shares
    values[total.indices[inside] - start] = means if values.dtype.kind == "f" else np.rint(means)
