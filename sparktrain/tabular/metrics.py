"""Scores of a model of a raw table, beside those of always giving the same answer."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array
from sparktrain.metrics.metric import Metric


class CommonestClassAccuracy(Metric):
    """The accuracy of always predicting the commonest class: the baseline to beat."""

    name = "baseline_accuracy"

    def __init__(self, commonest: int) -> None:
        self.commonest = commonest

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ (labels == self.commonest), weights.sum()


class LabelUnitsRMSE(Metric):
    """For labels that were divided by `scale`. The `baseline` always predicts their mean."""

    def __init__(self, scale: float, *, baseline: bool = False) -> None:
        self.scale, self.baseline = scale, baseline

    @cached_property
    def name(self) -> str:
        return "baseline_rmse" if self.baseline else "rmse"

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ np.square(labels - (0 if self.baseline else outputs[:, 0])), weights.sum()

    def result(self, totals: Array) -> float:
        return self.scale * math.sqrt(totals[0] / totals[1])


class LabelUnitsMAE(LabelUnitsRMSE):
    """The mean absolute error, in the same way."""

    @cached_property
    def name(self) -> str:
        return "baseline_mae" if self.baseline else "mae"

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        return weights @ np.abs(labels - (0 if self.baseline else outputs[:, 0])), weights.sum()

    def result(self, totals: Array) -> float:
        return self.scale * float(totals[0] / totals[1])
