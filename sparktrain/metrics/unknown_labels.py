"""Metrics of a label that is an id, which its vocabulary may not know."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.data.vocabulary import UNKNOWN
from sparktrain.metrics.metric import ClassMetric, Metric
from sparktrain.metrics.ranking import NDCG, HitRatio
from sparktrain.nn.losses import class_numbers


class UnknownIsMiss(ClassMetric):
    """`metric`, for which a row with an unknown label counts, and is never right.

    All such labels have one number, so a network that predicts that number has named no id.
    """

    def __init__(self, metric: Metric) -> None:
        self.metric = metric

    def __repr__(self) -> str:
        return repr(self.metric)

    @cached_property
    def name(self) -> str:
        return self.metric.name

    def totals(self, outputs: Array, labels: Array, weights: Array) -> Any:
        numbers = class_numbers(labels)
        if not (is_unknown := numbers == UNKNOWN).any():
            return self.metric.totals(outputs, labels, weights)
        if isinstance(self.metric, HitRatio | NDCG):  # even the last place may be among the first k
            relevance = np.zeros(outputs.shape, np.int8)
            relevance[np.arange(len(numbers)), numbers] = ~is_unknown
            return self.metric.totals(outputs, relevance, weights)
        outputs = outputs.copy()
        outputs[is_unknown, UNKNOWN] = -np.inf
        return self.metric.totals(outputs, labels, weights)

    def result(self, totals: Any) -> float:
        return self.metric.result(totals)

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        self.metric.check(labels, output_shape)
