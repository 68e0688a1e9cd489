"""Shapley values of a row's columns against some reference rows, from forward passes alone.

A *blend* takes a coalition of columns from the row, and the others from one reference row. A plan
lists the blends to score, and turns their scores into a base value and a share for each column.
It depends only on the numbers of columns and of reference rows, so all rows get the same one.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np

from sparktrain._util.arrays import Array

MOST_EXACT_COLUMNS = 6


class Plan(ABC):
    """Each reference row has `each` blends in a run, of which the first is the row itself."""

    def __init__(self, columns: int, references: int, each: int) -> None:
        self.columns, self.references, self.each = columns, references, each

    @abstractmethod
    def blends(self, numbers: Array) -> tuple[Array, Array]:
        """For each of these blends, its reference row and which columns are the row's own."""

    def stand_ins(self, differs: Array) -> Array:
        """For each blend, the number of the first in its run that has the same values.

        `differs` tells, for each reference row and column, whether the row's value is another.
        """
        starts = self.each * np.arange(self.references)
        return np.ravel(starts[:, None] + self._stand_ins(differs))

    @abstractmethod
    def _stand_ins(self, differs: Array) -> Array:
        """A row for each run, with places within it."""

    @abstractmethod
    def shares(self, scores: Array) -> tuple[float, Array]:
        """The reference rows' mean score, and the shares that lead from there to the row's."""


class AllCoalitions(Plan):
    """Shapley's formula as it stands. A coalition's bits are the columns that it lacks."""

    def __init__(self, columns: int, references: int) -> None:
        super().__init__(columns, references, 2**columns)
        self._has = (np.arange(self.each)[:, None] >> np.arange(columns)) % 2 == 0
        by_size = np.array([1 / (columns * math.comb(columns - 1, n)) for n in range(columns)])
        others = self._has.sum(axis=1, keepdims=True) - self._has
        self._weights = np.where(self._has, 1, -1) * by_size[others]

    def blends(self, numbers: Array) -> tuple[Array, Array]:
        reference, coalition = np.divmod(numbers, self.each)
        return reference, self._has[coalition]

    def _stand_ins(self, differs: Array) -> Array:
        return np.asarray(np.arange(self.each) & (differs @ 2 ** np.arange(self.columns))[:, None])

    def shares(self, scores: Array) -> tuple[float, Array]:
        means = scores.reshape(self.references, self.each).mean(axis=0)
        return means[-1], (means - means[-1]) @ self._weights


class AntitheticOrders(Plan):
    """From each reference row, the columns become the row's in one order, and in its reverse.

    The steps of any order add up to the whole difference. An order with its reverse gives the exact
    values if no more than two columns interact at once.
    """

    def __init__(self, columns: int, references: int) -> None:
        super().__init__(columns, references, 2 * columns)
        self._places = fixed_orders(references, columns, seed=0)

    def blends(self, numbers: Array) -> tuple[Array, Array]:
        reference, at = np.divmod(numbers, self.each)
        is_to_row, taken = np.divmod(at, self.columns)
        return reference, (self._places[reference] < taken[:, None]) == is_to_row[:, None]

    def _stand_ins(self, differs: Array) -> Array:
        """A step changes nothing if its column is the same in both rows."""
        in_order = np.take_along_axis(differs, self._places.argsort(axis=1), 1)
        is_new = np.roll(np.tile(in_order, 2), 1, axis=1)
        return np.maximum.accumulate(is_new * np.arange(self.each), axis=1)

    def shares(self, scores: Array) -> tuple[float, Array]:
        # One walk leads from the row to the reference, and the other back, so each ends the other.
        away, back = scores.reshape(self.references, 2, self.columns).swapaxes(0, 1)
        steps = np.diff(back, append=away[:, :1]) - np.diff(away, append=back[:, :1])
        return back[:, 0].mean(), np.take_along_axis(steps, self._places, 1).mean(axis=0) / 2


def plan_for(columns: int, references: int) -> Plan:
    kind = AllCoalitions if columns <= MOST_EXACT_COLUMNS else AntitheticOrders
    return kind(columns, references)


def fixed_orders(count: int, length: int, *, seed: int) -> Array:
    """Permutations that are the same in every release of numpy, as `RandomState` promises."""
    random = np.random.RandomState(seed)
    return np.array([random.permutation(length) for _ in range(count)])
