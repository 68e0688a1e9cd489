"""A ranker's label, its listwise loss and its metric.

Those two get a row for each group: its rows' scores, and their relevances padded with -1. A group
with no relevant row has no better or worse order, and counts in neither.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from sparktrain import metrics, nn
from sparktrain._util.arrays import Array
from sparktrain.metrics.ranking import ndcg
from sparktrain.tabular.columns.base import Json
from sparktrain.tabular.columns.labels.amounts import AmountLabel, LabelSample

_PULL = 1e-3  # of a group's mean score toward 0


@dataclass(frozen=True, kw_only=True)
class RelevanceLabel(AmountLabel):
    """What a row gains by coming first in its group. The network's output is the row's score."""

    role, default_metric, surveys_rows, needs_sample = "relevance", "ndcg", True, False
    METRICS: ClassVar = ("loss", "ndcg")

    k: int = 10

    @property
    def params(self) -> Json:
        return {}

    @property
    def range_rule(self) -> str:
        return "A relevance is finite and from 0 up. Give irrelevant rows a 0."

    def out_of_range(self, amounts: Array) -> Array:
        return super().out_of_range(amounts) | (amounts < 0)

    def loss(self, class_weight: Any = None) -> nn.Loss:
        return ListwiseSoftmaxLoss()

    def metrics(self, most_auc_classes: int) -> list[Any]:
        return [GroupNDCG(self.k), GroupNDCG(self.k, baseline=True)]

    def fit_to(self, sample: LabelSample) -> AmountLabel:
        return self


class ListwiseSoftmaxLoss(nn.Loss):
    """The KL divergence of the softmax of a group's scores from its rows' shares of its relevance.

    Its gradient is that of the softmax cross-entropy of Bruch et al. (2019), and its cost is linear
    in the rows. With one relevant row in each group, it is the conditional logit model.

    A softmax ignores the level of the scores. The gradient of the last bias would be nothing but
    rounding, which Adam scales up to whole steps, so the scores would wander with the number of
    workers. `_PULL * mean(scores) ** 2` holds them.
    """

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        is_real, gains = labels >= 0, np.maximum(labels, 0, dtype=np.float64)
        sizes, totals = is_real.sum(axis=1, keepdims=True), gains.sum(axis=1, keepdims=True)
        shares = gains / np.where(totals, totals, 1)
        scores = outputs.astype(np.float64)
        means = scores.sum(axis=1, where=is_real, keepdims=True) / sizes

        logits = np.where(is_real, scores, -np.inf)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        ratios = np.log(np.where(shares, shares, 1)) - np.where(shares, logits, 0)
        losses = (shares * ratios).sum(axis=1) + _PULL * means[:, 0] ** 2
        gradient = np.exp(logits) - shares + is_real * (2 * _PULL * means / sizes)
        counts = totals > 0
        return losses * counts[:, 0], (gradient * counts).astype(outputs.dtype)

    def denominator_weights(self, labels: Array) -> Array:
        return _has_relevant_row(labels)


class GroupNDCG(metrics.Metric):
    """The groups' mean NDCG at `k`. The `baseline` is its mean over all orders of their rows."""

    def __init__(self, k: int, *, baseline: bool = False) -> None:
        self.k, self.baseline = k, baseline

    @cached_property
    def name(self) -> str:
        return "baseline_" * self.baseline + "ndcg"

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        is_real = labels >= 0
        scores = np.where(is_real, 0 if self.baseline else outputs, np.nan)
        each = ndcg(scores, np.maximum(labels, 0, dtype=np.float64), self.k)
        has_no_order = (np.isnan(scores) & is_real).any(axis=1)
        weights = weights * _has_relevant_row(labels)
        return weights @ np.where(has_no_order, np.nan, each), weights.sum()


def _has_relevant_row(labels: Array) -> Array:
    return np.asarray((labels > 0).any(axis=1), np.float64)
