"""Metrics of predicted classes."""

from __future__ import annotations

from numpy.typing import ArrayLike

from sparktrain._arrays import Array
from sparktrain.metrics.metric import Metric
from sparktrain.nn.labels import check_classes, class_numbers


class Accuracy(Metric):
    """The share of rows whose largest output is the label. A single output is a binary logit."""

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ (predicted_classes(outputs) == class_numbers(labels)), weights.sum()

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        check_classes(labels, max((*output_shape, 2)), "Accuracy")


def predicted_classes(outputs: Array) -> Array:
    classes: Array = outputs.reshape(-1) > 0 if outputs[0].size == 1 else outputs.argmax(axis=1)
    return classes
