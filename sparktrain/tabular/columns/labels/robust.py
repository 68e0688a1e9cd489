"""The objectives that an outlier can't wreck: the absolute error, and Huber's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from sparktrain import metrics, nn
from sparktrain._util.arrays import Array
from sparktrain._util.checks import number
from sparktrain.errors import ConfigurationError
from sparktrain.tabular.columns.base import Json
from sparktrain.tabular.columns.labels.amounts import AmountLabel, LabelSample

_MOST_DEVIATIONS = 10  # a label that is further from the median counts as that far for the scale
_FURTHEST = 1e5  # in units of the scale, which no output reaches
_NORMAL_MAD = 0.6745  # the median absolute deviation of the standard normal distribution


@dataclass(frozen=True, kw_only=True)
class AbsoluteLabel(AmountLabel):
    """A label whose median is predicted."""

    role = "median"
    objective, default_metric, surveys_rows, needs_sample = "mae", "mae", True, False

    def loss(self, class_weight: Any = None) -> nn.Loss:
        return RobustLoss(nn.L1Loss())

    def metrics(self, most_auc_classes: int) -> list[Any]:
        return self._beside_baselines(metrics.MAE())

    def fit_to(self, sample: LabelSample) -> Any:
        """The scale follows a long tail some way, since the network must reach into it."""
        median, deviation = _median_and_deviation(sample)
        distances = np.minimum(np.abs(sample.amounts - median) / deviation, _MOST_DEVIATIONS)
        scale = deviation * math.sqrt(np.average(distances**2, weights=sample.weights))
        return replace(self, center=median, scale=scale or 1.0)


@dataclass(frozen=True, kw_only=True)
class HuberLabel(AbsoluteLabel):
    """An error is squared up to `epsilon` times `sigma`, the label's robust standard deviation."""

    role, objective = "huber", "huber"
    PARAMS: ClassVar = {"epsilon": "epsilon"}

    epsilon: float = 1.35
    sigma: float = 1.0

    def __post_init__(self) -> None:
        if not number("epsilon", self.epsilon):
            raise ConfigurationError('epsilon must be above 0. For its limit, use loss="mae".')

    def loss(self, class_weight: Any = None) -> nn.Loss:
        return RobustLoss(nn.HuberLoss(delta=self.epsilon * self.sigma / self.scale))

    def metrics(self, most_auc_classes: int) -> list[Any]:
        return self._beside_baselines(metrics.MAE(), metrics.RMSE())

    def fit_to(self, sample: LabelSample) -> Any:
        return replace(super().fit_to(sample), sigma=_median_and_deviation(sample)[1] / _NORMAL_MAD)

    def _statistics(self) -> Json:
        return super()._statistics() | {"sigma": self.sigma}


class RobustLoss(nn.Loss):
    """`loss` of the outputs plus `starts`, which make outputs of 0 a good first guess.

    A label that is far out is brought nearer. Its gradient stays the same, but its loss would drown
    all others in rounding, and early stopping would see no progress.
    """

    def __init__(self, loss: nn.Loss, starts: Sequence[float] = (0.0,)) -> None:
        self.loss, self.starts = loss, starts

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        starts = np.array(self.starts, outputs.dtype)
        return self.loss(outputs + starts, labels.clip(-_FURTHEST, _FURTHEST))

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        self.loss.check(labels, output_shape)


def weighted_quantiles(values: Array, weights: Array, levels: ArrayLike) -> Array:
    """Those of the values at which the pinball loss is least. None lies between two values."""
    order = np.lexsort((weights, values))
    through = np.cumsum(weights[order])
    places = np.searchsorted(through, np.multiply(levels, through[-1]))
    return np.asarray(values[order[np.minimum(places, len(order) - 1)]])


def _median_and_deviation(sample: LabelSample) -> tuple[float, float]:
    """The deviation is the median one of the labels that deviate, since most may be equal."""
    median = float(weighted_quantiles(sample.amounts, sample.weights, 0.5))
    distances = np.abs(sample.amounts - median)
    if not (differs := distances > 0).any():
        return median, 1.0
    return median, float(weighted_quantiles(distances[differs], sample.weights[differs], 0.5))
