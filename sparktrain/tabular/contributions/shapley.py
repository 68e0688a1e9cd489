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
    """The blends with one reference row come together, and are `each` in number."""

    def __init__(self, columns: int, references: int, each: int) -> None:
        self.columns, self.references, self.each = columns, references, each

    def __len__(self) -> int:
        return self.references * self.each

    @abstractmethod
    def blends(self, start: int, stop: int) -> tuple[Array, Array]:
        """For each of these blends, its reference row and which columns are the row's own."""

    @abstractmethod
    def shares(self, scores: Array) -> tuple[float, Array]:
        """The reference rows' mean score, and the shares that lead from there to the row's."""


class AllCoalitions(Plan):
    """Shapley's formula as it stands. A coalition's bits are its columns."""

    def __init__(self, columns: int, references: int) -> None:
        super().__init__(columns, references, 2**columns)
        self._has = (np.arange(self.each)[:, None] >> np.arange(columns)) % 2 == 1
        by_size = np.array([1 / (columns * math.comb(columns - 1, n)) for n in range(columns)])
        others = self._has.sum(axis=1, keepdims=True) - self._has
        self._weights = np.where(self._has, 1, -1) * by_size[others]

    def blends(self, start: int, stop: int) -> tuple[Array, Array]:
        reference, coalition = np.divmod(np.arange(start, stop), self.each)
        return reference, self._has[coalition]

    def shares(self, scores: Array) -> tuple[float, Array]:
        means = scores.reshape(self.references, self.each).mean(axis=0)
        return means[0], (means - means[0]) @ self._weights


class AntitheticOrders(Plan):
    """From each reference row, the columns become the row's in one order, and in its reverse.

    The steps of any order add up to the whole difference. An order with its reverse gives the exact
    values if no more than two columns interact at once.
    """

    def __init__(self, columns: int, references: int) -> None:
        super().__init__(columns, references, 2 * columns)
        self._places = fixed_orders(references, columns, seed=0)

    def blends(self, start: int, stop: int) -> tuple[Array, Array]:
        reference, at = np.divmod(np.arange(start, stop), self.each)
        is_reverse, taken = np.divmod(at, self.columns)
        return reference, (self._places[reference] < taken[:, None]) != is_reverse[:, None]

    def shares(self, scores: Array) -> tuple[float, Array]:
        # One walk leads from the reference to the row, and the other back, so each ends the other.
        there, back = scores.reshape(self.references, 2, self.columns).swapaxes(0, 1)
        steps = np.diff(there, append=back[:, :1]) - np.diff(back, append=there[:, :1])
        return there[:, 0].mean(), np.take_along_axis(steps, self._places, 1).mean(axis=0) / 2


def plan_for(columns: int, references: int) -> Plan:
    kind = AllCoalitions if columns <= MOST_EXACT_COLUMNS else AntitheticOrders
    return kind(columns, references)


def fixed_orders(count: int, length: int, *, seed: int) -> Array:
    """Permutations that are the same in every release of numpy, as `RandomState` promises."""
    random = np.random.RandomState(seed)
    return np.array([random.permutation(length) for _ in range(count)])
