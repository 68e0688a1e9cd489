"""Totals that are no plain sums, since those would depend on the scale or the offset of the values.

They still add up with `+`, and their size is bounded.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array

_FEWEST_BINS = 256  # of each curve, where many classes share the bins
_MOST_PIECES = 256


class Summary(ABC):
    """What `Metric.totals` may return in place of numbers."""

    @abstractmethod
    def __add__(self, other: Any) -> Summary: ...

    def __radd__(self, zero: int) -> Summary:
        """Let `sum` start from 0."""
        return self

    @abstractmethod
    def to_array(self) -> Array:
        """Pack it into the array that the class's `from_array` reads."""


@dataclass(frozen=True, eq=False)
class Moments(Summary):
    """For each output: the labels' mean and spread, and the squared error (Chan et al. 1979).

    The mean is `origin`, which is one of the labels, plus `offset`. So no digits cancel.
    """

    weight: float
    origin: Array
    offset: Array
    squared_deviations: Array
    squared_errors: Array

    @classmethod
    def of(cls, errors: Array, labels: Array, weights: Array) -> Moments:
        origin, weight = labels[weights.argmax()], float(weights.sum())
        shifted = labels - origin
        offset = weights @ shifted / (weight or 1)
        return cls(weight, origin, offset, weights @ (shifted - offset) ** 2, weights @ errors**2)

    def __add__(self, other: Moments) -> Moments:
        if not (self.weight and other.weight):
            return self if self.weight else other
        weight = self.weight + other.weight
        gap = (other.origin - self.origin) + (other.offset - self.offset)
        between = gap**2 * (self.weight * other.weight / weight)
        return Moments(
            weight,
            self.origin,
            self.offset + gap * (other.weight / weight),
            self.squared_deviations + other.squared_deviations + between,
            self.squared_errors + other.squared_errors,
        )

    def to_array(self) -> Array:
        rows = self.origin, self.offset, self.squared_deviations, self.squared_errors
        return np.concatenate([[self.weight], *rows])

    @classmethod
    def from_array(cls, array: Array) -> Moments:
        return cls(float(array[0]), *array[1:].reshape(4, -1))


@dataclass(frozen=True, eq=False)
class ScoreCounts(Summary):
    """For each curve, the weight of the negative and of the positive rows that have each score.

    It is exact for up to `4 * bins` distinct scores. Beyond that, neighbours are merged by their
    ranks in each class, as in a t-digest (Dunning 2019), so only the order of scores ever matters.

    Attributes:
        pieces: Arrays of shape (3, curves, entries): scores, negative and positive weights.
    """

    bins: int
    pieces: tuple[Array, ...]
    entries: int

    @classmethod
    def of(cls, bins: int, scores: Array, negative: Array, positive: Array) -> ScoreCounts:
        return cls(bins, (np.array([scores, negative, positive]),), scores.shape[1])

    def __add__(self, other: ScoreCounts) -> ScoreCounts:
        both = ScoreCounts(self.bins, self.pieces + other.pieces, self.entries + other.entries)
        # Sorting is put off, so that it costs a step little.
        if both.entries <= 8 * self._bins_of_a_curve and len(both.pieces) <= _MOST_PIECES:
            return both
        return ScoreCounts.of(self.bins, *both.compact())

    def curves(self) -> Iterator[Array]:
        """Yield each curve's distinct scores from the highest down, and their two weights."""
        for entries in np.concatenate(self.pieces, axis=2).swapaxes(0, 1):
            entries = entries[:, entries[1] + entries[2] > 0]
            scores, places = np.unique(-entries[0], return_inverse=True)
            yield np.array([-scores, *(np.bincount(places, x, len(scores)) for x in entries[1:])])

    def to_array(self) -> Array:
        compact = self.compact()
        return np.concatenate([[self.bins, compact.shape[1]], compact.ravel()])

    @classmethod
    def from_array(cls, array: Array) -> ScoreCounts:
        bins, curves = int(array[0]), int(array[1])
        return cls.of(bins, *array[2:].reshape(3, curves, len(array[2:]) // (3 * curves)))

    @property
    def _bins_of_a_curve(self) -> int:
        return max(self.bins // int(self.pieces[0].shape[1]), min(self.bins, _FEWEST_BINS))

    def compact(self) -> Array:
        bins = self._bins_of_a_curve
        curves = [x if x.shape[1] <= 4 * bins else _merge_bins(x, bins) for x in self.curves()]
        piece = np.zeros((3, len(curves), max(curve.shape[1] for curve in curves)))
        for at, curve in enumerate(curves):
            piece[:, at, : curve.shape[1]] = curve
        return piece


def _merge_bins(curve: Array, bins: int) -> Array:
    """About `2 * bins` entries at most, each with the middle one of the scores that it stands for.

    Bins are even in the root of each class's share above them, and so finest at the top, where
    precision changes fastest. An entry that crosses an edge stays alone, which keeps ties exact.
    """
    scores, weights = curve[0], curve[1:]
    through = np.cumsum(weights, axis=1)
    shares = through / np.where(through[:, -1:], through[:, -1:], 1)
    last_bin = np.floor(np.sqrt(shares) * (bins // 2)).sum(axis=0)
    crosses = np.diff(last_bin, prepend=-1) > 0
    crosses |= np.isnan(scores)  # which must reach the result
    starts = np.flatnonzero(crosses | np.roll(crosses, 1))
    summed, rank = np.add.reduceat(weights, starts, axis=1), through.sum(axis=0)
    ends = np.append(starts[1:], len(scores)) - 1
    middles = np.searchsorted(rank, rank[ends] - summed.sum(axis=0) / 2).clip(starts, ends)
    return np.array([scores[middles], *summed])
