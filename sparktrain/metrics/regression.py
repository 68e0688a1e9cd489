"""Metrics of predicted numbers. Over several outputs, each is the mean of the outputs' own."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array
from sparktrain.metrics.metric import Metric
from sparktrain.metrics.summaries import Moments
from sparktrain.nn.losses import check_targets


class _Regression(Metric):
    """A metric of outputs that each have a label."""

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        check_targets(labels, output_shape, type(self).__name__)


class MAE(_Regression):
    """The mean absolute error."""

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return np.append(weights.sum(), weights @ np.abs(_errors(outputs, labels)))

    def result(self, totals: Array) -> float:
        return float(np.mean(totals[1:] / totals[0]))


class RMSE(_Regression):
    """The root of the mean squared error."""

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return np.append(weights.sum(), weights @ np.square(_errors(outputs, labels)))

    def result(self, totals: Array) -> float:
        return float(np.mean(np.sqrt(totals[1:] / totals[0])))


class R2(_Regression):
    """One minus the mean squared error over the labels' variance."""

    def totals(self, outputs: Array, labels: Array, weights: Array) -> Moments:
        return Moments.of(_errors(outputs, labels), _by_row(labels), weights)

    def result(self, totals: Any) -> float:
        moments: Moments = np.ravel(totals)[0]
        errors, spread = moments.squared_errors, moments.squared_deviations
        each = np.where(spread > 0, 1 - errors / np.where(spread > 0, spread, 1), errors == 0)
        return float(each.mean() if moments.weight else np.nan)


def _errors(outputs: Array, labels: Array) -> Array:
    return _by_row(outputs) - _by_row(labels)


def _by_row(values: Array) -> Array:
    return values.reshape(len(values), -1).astype(np.float64)
