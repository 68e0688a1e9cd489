"""Areas under curves, from the rows of each class at each score."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import whole
from sparktrain.metrics.metric import ClassMetric
from sparktrain.metrics.summaries import ScoreCounts
from sparktrain.nn.losses import class_numbers


class _Curve(ClassMetric):
    """Only the order of the scores matters. More classes are one against the rest, averaged."""

    def __init__(self, *, bins: int = 4096) -> None:
        self.bins = whole("bins", bins, 2)

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ScoreCounts:
        odds = _log_odds(outputs.reshape(len(outputs), -1).astype(np.float64)).T
        classes = np.arange(len(odds))[:, None] if len(odds) > 1 else np.ones((1, 1))
        positive = weights * (class_numbers(labels) == classes)
        return ScoreCounts.of(self.bins, odds, weights - positive, positive)

    def result(self, totals: Any) -> float:
        counts: ScoreCounts = np.ravel(totals)[0]
        areas = [
            math.nan if np.isnan(scores).any() else self._area(negative, positive)
            for scores, negative, positive in counts.curves()
            if negative.any() and positive.any()
        ]
        return float(np.mean(areas)) if areas else math.nan

    def _area(self, negative: Array, positive: Array) -> float:
        raise NotImplementedError


class ROCAUC(_Curve):
    """The area under the ROC curve."""

    name = "roc_auc"

    def _area(self, negative: Array, positive: Array) -> float:
        above = np.cumsum(positive) - positive / 2
        return float(negative @ above / (negative.sum() * positive.sum()))


class PRAUC(_Curve):
    """The area under the precision-recall curve, as average precision."""

    name = "pr_auc"

    def _area(self, negative: Array, positive: Array) -> float:
        found = np.cumsum(positive)
        taken = np.cumsum(positive + negative)
        steps = positive > 0
        return float(positive[steps] @ (found[steps] / taken[steps]) / positive.sum())


def _log_odds(logits: Array) -> Array:
    if logits.shape[1] <= 2:
        return logits if logits.shape[1] == 1 else np.diff(logits)
    rows, best = np.arange(len(logits)), logits.argmax(axis=1)
    shifted = logits - logits[rows, best, None]
    others = shifted.copy()
    others[rows, best] = -np.inf
    shares = np.exp(others)
    odds = shifted - np.log1p(shares.sum(axis=1, keepdims=True) - shares)
    # Measured from the best class, all others could vanish. So its own odds start from the second.
    second = np.maximum(others.max(axis=1), np.finfo(np.float64).min)
    with np.errstate(divide="ignore"):
        odds[rows, best] = -second - np.log(np.exp(others - second[:, None]).sum(axis=1))
    return np.asarray(odds)
