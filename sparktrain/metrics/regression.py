"""Metrics of predicted numbers. Over several outputs, each is the mean of the outputs' own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array
from sparktrain._util.checks import number, one_of
from sparktrain.errors import DataError
from sparktrain.metrics.metric import Metric
from sparktrain.metrics.summaries import Moments
from sparktrain.nn.losses import PinballLoss, check_targets, check_tweedie_labels, tweedie_deviance

_MOST_EXPONENT = 600.0  # so that a sum of its powers is still finite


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


class TweedieDeviance(_Regression):
    """The mean deviance of a Tweedie distribution with this `power`, from 1 to 2.

    Args:
        log_input: Whether the outputs are the logarithms of the means, as the losses take them.
    """

    def __init__(self, power: float = 1.5, *, log_input: bool = True) -> None:
        self.power = number("power", power, 1, most=2)
        self.log_input = one_of("log_input", log_input, (True, False))

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        if not self.log_input:
            outputs = np.log(np.maximum(_by_row(outputs), np.finfo(np.float64).tiny))
        each, _ = tweedie_deviance(outputs, labels, self.power, _MOST_EXPONENT)
        return (weights @ each).mean(), weights.sum()

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        super().check(labels, output_shape)
        check_tweedie_labels(labels, self.power, self)


class PoissonDeviance(TweedieDeviance):
    """The mean Poisson deviance, which is that of a Tweedie distribution with the power 1."""

    def __init__(self, *, log_input: bool = True) -> None:
        super().__init__(1, log_input=log_input)


class Pinball(Metric):
    """The mean pinball loss, of one label a row and an output for each of the `quantiles`."""

    def __init__(self, quantiles: float | Sequence[float] = 0.5) -> None:
        self._loss = PinballLoss(quantiles)

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ self._loss(_by_row(outputs), labels)[0], weights.sum()

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        self._loss.check(labels, output_shape)


class Coverage(Metric):
    """The share of the labels that lie from their row's least output to its greatest."""

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        errors = _errors(outputs, labels)
        return weights @ ((errors.min(axis=1) <= 0) & (errors.max(axis=1) >= 0)), weights.sum()

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        if labels[0].size != 1 or np.prod(output_shape) < 2:
            raise DataError(
                "Coverage needs one label a row and two or more outputs, but a row has "
                f"{labels[0].size} labels and outputs of shape {output_shape}. Predict several "
                "quantiles."
            )


def _errors(outputs: Array, labels: Array) -> Array:
    return _by_row(outputs) - _by_row(labels)


def _by_row(values: Array) -> Array:
    return values.reshape(len(values), -1).astype(np.float64)
