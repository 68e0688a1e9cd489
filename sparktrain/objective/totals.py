"""The totals of the losses and the metrics of some rows, which add up over batches and workers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array, shared_ones
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.metrics.metric import ClassMetric, Metric
from sparktrain.metrics.summaries import Moments, ScoreCounts, Summary
from sparktrain.metrics.unknown_labels import UnknownIsMiss
from sparktrain.objective.outputs import as_logits, class_axis, no_row_axis

MetricTotals: TypeAlias = Array | Summary

_KINDS: list[Any] = [np.ndarray, ScoreCounts, Moments]  # checkpoints hold their places
_MARK = -math.inf  # begins an array of totals, and tells it from those of older checkpoints
_FLOAT64 = np.dtype(np.float64)


class Totals:
    """The totals of some rows. With no arguments, they are those of no rows.

    Attributes:
        losses: The numbers that `Objective` lays out for its terms.
        metrics: Each metric's own, or nothing if no rows were measured.
    """

    __slots__ = ("losses", "metrics")

    def __init__(self, losses: Array | None = None, metrics: Sequence[MetricTotals] = ()) -> None:
        self.losses, self.metrics = np.zeros(0) if losses is None else losses, metrics

    def __add__(self, other: Totals) -> Totals:
        if not (len(self.losses) and len(other.losses)):
            return self if len(self.losses) else other
        metrics: Any = self.metrics or other.metrics
        if self.metrics and other.metrics:
            pairs: Any = zip(self.metrics, other.metrics, strict=True)
            metrics = [one + another for one, another in pairs]
        return Totals(self.losses + other.losses, metrics)

    def __reduce__(self) -> tuple[Any, ...]:
        return Totals.from_array, (self.to_array(),)

    def item(self, at: int) -> float:
        """Return one of the losses' numbers."""
        return float(self.losses[at]) if len(self.losses) else 0.0

    def to_array(self) -> Array:
        """Pack them for a snapshot or a message. Each part follows its kind and its length."""
        pieces: list[Any] = [[_MARK]]
        for part in (self.losses, *self.metrics):
            numbers = part.to_array() if isinstance(part, Summary) else part
            pieces += [_KINDS.index(type(part)), len(numbers)], numbers
        return np.concatenate(pieces, dtype=np.float64)

    @staticmethod
    def from_array(array: Array) -> Totals:
        parts, at = [], 1
        while at < len(array):
            kind, length = _KINDS[int(array[at])], int(array[at + 1])
            numbers = array[at + 2 : at + 2 + length]
            parts.append(numbers if kind is np.ndarray else kind.from_array(numbers))
            at += 2 + length
        return Totals(parts[0], parts[1:])


@dataclass(frozen=True)
class MetricGroup:
    """The metrics of one output. Those of classes get logits, and each token as a row."""

    metrics: Sequence[Metric]
    ignored_label: int
    usual_class_axis: int

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        for metric in self.metrics:
            if not _takes_classes(metric, labels, output_shape):
                metric.check(labels, output_shape)
            elif (axis := self._class_axis(labels, output_shape)) is None:
                metric.check(np.where(labels == self.ignored_label, 0, labels), output_shape)
            else:
                classes = output_shape[0 if axis == 1 else -1]
                metric.check(labels[labels != self.ignored_label], (classes,))

    def totals(
        self, outputs: Array, labels: Array, weights: Array | None, squashed_by: str | None
    ) -> list[MetricTotals]:
        if weights is None:
            weights = shared_ones(len(outputs), _FLOAT64)
        elif len(weights) != len(outputs):
            raise no_row_axis(len(outputs), len(weights))
        plain, of_classes = (outputs, labels, weights), None
        parts = []
        for metric in self.metrics:
            given = plain
            if _takes_classes(metric, labels, outputs.shape[1:]):
                given = of_classes = of_classes or self._of_classes(*plain, squashed_by)
            parts.append(metric_totals(metric.totals(*given)))
        return parts

    def _of_classes(
        self, outputs: Array, labels: Array, weights: Array, squashed_by: str | None
    ) -> tuple[Array, Array, Array]:
        if (axis := self._class_axis(labels, outputs.shape[1:])) is not None:
            outputs = np.moveaxis(outputs, axis, -1).reshape(labels.size, -1)
            weights, labels = weights.repeat(labels[0].size), labels.reshape(-1)
        may_ignore = labels.size == len(labels) and not self._ignores_unknown_ids
        if may_ignore and (ignored := labels.ravel() == self.ignored_label).any():
            weights, labels = weights * ~ignored, np.where(ignored, 0, labels.ravel())
        return as_logits(outputs, squashed_by), labels, weights

    @property
    def _ignores_unknown_ids(self) -> bool:
        """A loss may leave their rows out, but metrics without those misses would be too good."""
        is_unknown = self.ignored_label == UNKNOWN
        return is_unknown and any(isinstance(one, UnknownIsMiss) for one in self.metrics)

    def _class_axis(self, labels: Array, output_shape: tuple[int, ...]) -> int | None:
        """Find the axis of the classes. It is None unless each token of a row has a label."""
        tokens = labels.shape[1:]
        fits = tokens and tokens in (output_shape[1:], output_shape[:-1])
        if not fits or output_shape in ((), (1,)):
            return None
        return class_axis(output_shape, tokens) or self.usual_class_axis


def _takes_classes(metric: Metric, labels: Array, output_shape: tuple[int, ...]) -> bool:
    """A ranking may have a relevance for each output in place of a class."""
    size = math.prod(labels.shape[1:])
    is_tokens = output_shape == (*labels.shape[1:], 1)
    return isinstance(metric, ClassMetric) and (
        size == 1 or size != math.prod(output_shape) or is_tokens
    )


def metric_totals(returned: Any) -> MetricTotals:
    """Convert what a metric's `totals` returned to something that adds up."""
    return returned if isinstance(returned, Summary) else np.array(returned, np.float64).ravel()
