"""Metrics of predicted classes."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array
from sparktrain._util.checks import one_of
from sparktrain.errors import DataError
from sparktrain.metrics.metric import ClassMetric
from sparktrain.nn.losses import class_numbers


class Accuracy(ClassMetric):
    """The share of rows whose largest output is the label. A single output is a binary logit."""

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ (predicted_classes(outputs) == class_numbers(labels)), weights.sum()


class _Counted(ClassMetric):
    """A ratio of each class's right, predicted and actual rows. An undefined one counts as 0."""

    def __init__(self, *, average: str | None = None) -> None:
        self.average = one_of("average", average, (None, "binary", "macro", "micro", "weighted"))

    @cached_property
    def name(self) -> str:
        return super().name + (f"_{self.average}" if self.average else "")

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        predicted, actual = predicted_classes(outputs).astype(np.intp), class_numbers(labels)
        counted = (actual, weights * (predicted == actual)), (predicted, weights), (actual, weights)
        return [np.bincount(one, by, max(outputs[0].size, 2)) for one, by in counted]

    def result(self, totals: Array) -> float:
        counts = totals.reshape(3, -1)
        average = self.average or ("binary" if counts.shape[1] == 2 else "macro")
        if average in ("binary", "micro"):
            counts = counts[:, 1:] if average == "binary" else counts.sum(axis=1, keepdims=True)
        right, predicted, actual = counts
        out_of = self._out_of(predicted, actual)
        shares = actual if average == "weighted" else predicted + actual > 0
        return float(shares @ (right / np.where(out_of, out_of, 1)) / (shares.sum() or 1))

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        if self.average == "binary" and (classes := max((*output_shape, 2))) > 2:
            raise DataError(f"there are {classes} classes, so {self!r} needs another average=.")
        super().check(labels, output_shape)

    def _out_of(self, predicted: Array, actual: Array) -> Array:
        raise NotImplementedError


class Precision(_Counted):
    """The share of predicted rows that are right: of class 1 of two, or else a macro average."""

    def _out_of(self, predicted: Array, actual: Array) -> Array:
        return predicted


class Recall(_Counted):
    """The share of a class's rows that are found. It averages like `Precision`."""

    def _out_of(self, predicted: Array, actual: Array) -> Array:
        return actual


class F1(_Counted):
    """The harmonic mean of precision and recall. It averages like `Precision`."""

    def _out_of(self, predicted: Array, actual: Array) -> Array:
        return np.asarray((predicted + actual) / 2)


def predicted_classes(outputs: Array) -> Array:
    classes: Array = outputs.reshape(-1) > 0 if outputs[0].size == 1 else outputs.argmax(axis=1)
    return classes
