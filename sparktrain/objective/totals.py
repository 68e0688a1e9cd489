"""The totals of the losses and the metrics of some rows, which add up over batches and workers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.metrics.summaries import Moments, ScoreCounts, Summary

MetricTotals: TypeAlias = Array | Summary

_KINDS: list[Any] = [np.ndarray, ScoreCounts, Moments]  # checkpoints hold their places
_MARK = -math.inf  # begins an array that describes its own parts, as no total in training is


class Totals:
    """With no arguments, those of no rows.

    Attributes:
        losses: The numbers that `Objective` lays out for its terms.
        metrics: Each metric's own, or nothing if no rows were measured.
    """

    __slots__ = ("losses", "metrics")

    def __init__(self, losses: Array | None = None, metrics: Sequence[MetricTotals] = ()) -> None:
        self.losses, self.metrics = np.zeros(0) if losses is None else losses, metrics

    def __add__(self, other: Totals) -> Totals:
        if len(self.losses) != len(other.losses):
            shorter, longer = sorted((self, other), key=lambda one: len(one.losses))
            return longer._cut_like(shorter) + shorter if shorter.metrics else longer._with(shorter)
        metrics: Any = self.metrics or other.metrics
        if self.metrics and other.metrics:
            pairs: Any = zip(self.metrics, other.metrics, strict=True)
            metrics = [one + another for one, another in pairs]
        return Totals(self.losses + other.losses, metrics)

    def __reduce__(self) -> tuple[Any, ...]:
        return Totals.from_array, (self.to_array(),)

    def item(self, at: int) -> float:
        """One of the losses' numbers."""
        return float(self.losses[at]) if len(self.losses) else 0.0

    def to_array(self) -> Array:
        """For a snapshot or a message: each part, after its kind and its length."""
        pieces: list[Any] = [[_MARK]]
        for part in (self.losses, *self.metrics):
            numbers = part.to_array() if isinstance(part, Summary) else part
            pieces += [_KINDS.index(type(part)), len(numbers)], numbers
        return np.concatenate(pieces, dtype=np.float64)

    @staticmethod
    def from_array(array: Array) -> Totals:
        """Checkpoints of formats 1 and 2 have only the numbers. Those wait in `losses`, uncut."""
        if array[0] != _MARK:
            return Totals(array)
        parts, at = [], 1
        while at < len(array):
            kind, length = _KINDS[int(array[at])], int(array[at + 1])
            numbers = array[at + 2 : at + 2 + length]
            parts.append(numbers if kind is np.ndarray else kind.from_array(numbers))
            at += 2 + length
        return Totals(parts[0], parts[1:])

    def _with(self, shorter: Totals) -> Totals:
        room = len(self.losses) - len(shorter.losses)
        return Totals(self.losses + np.pad(shorter.losses, (0, room)), self.metrics)

    def _cut_like(self, model: Totals) -> Totals:
        """Uncut numbers, as the parts that new totals show them to have."""
        losses, rest = np.split(self.losses, [len(model.losses)])
        metrics: list[MetricTotals] = []
        for part in model.metrics:
            numbers, rest = np.split(
                rest, [part.sums_size if isinstance(part, Summary) else len(part)]
            )
            metrics.append(part.from_sums(numbers) if isinstance(part, Summary) else numbers)
        return Totals(losses, metrics)


def metric_totals(returned: Any) -> MetricTotals:
    """Of what a metric's `totals` returned."""
    return returned if isinstance(returned, Summary) else np.array(returned, np.float64).ravel()
