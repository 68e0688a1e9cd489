"""Metrics of one output. Those of classes get logits, and each token that counts as a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparktrain._util.arrays import Array, shared_ones
from sparktrain.metrics.metric import Metric
from sparktrain.objective.outputs import as_logits, class_axis
from sparktrain.objective.terms import no_row_axis
from sparktrain.objective.totals import MetricTotals, metric_totals

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class MetricGroup:
    """The metrics of one output and its label."""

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
        if labels.size == len(labels) and (ignored := labels.ravel() == self.ignored_label).any():
            weights, labels = weights * ~ignored, np.where(ignored, 0, labels.ravel())
        return as_logits(outputs, squashed_by), labels, weights

    def _class_axis(self, labels: Array, output_shape: tuple[int, ...]) -> int | None:
        """None unless a row has a label for each of its tokens."""
        tokens = labels.shape[1:]
        if (
            output_shape in ((), (1,))
            or not tokens
            or tokens not in (output_shape[1:], output_shape[:-1])
        ):
            return None
        return class_axis(output_shape, tokens) or self.usual_class_axis


def _takes_classes(metric: Metric, labels: Array, output_shape: tuple[int, ...]) -> bool:
    """A ranking may have a relevance for each output in place of a class."""
    size = math.prod(labels.shape[1:])
    is_tokens = output_shape == (*labels.shape[1:], 1)
    return metric._of_classes and (size == 1 or size != math.prod(output_shape) or is_tokens)
