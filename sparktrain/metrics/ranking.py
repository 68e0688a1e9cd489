"""Metrics of a row's outputs as scores for candidates. Tied candidates share their places."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array
from sparktrain._util.checks import whole
from sparktrain.errors import DataError
from sparktrain.metrics.metric import ClassMetric
from sparktrain.nn.losses import check_classes, check_targets, class_numbers


class _Ranking(ClassMetric):
    """A label is the number of the one relevant candidate, or a relevance for each.

    A negative relevance marks padding, which takes no place. A row of padding alone doesn't count.
    """

    _prefix: str

    def __init__(self, k: int = 10) -> None:
        self.k = whole("k", k)

    @cached_property
    def name(self) -> str:
        return f"{self._prefix}_at_{self.k}"

    def totals(self, outputs: Array, labels: Array, weights: Array) -> ArrayLike:
        scores = outputs.reshape(len(outputs), -1)
        if labels.size == len(labels):
            relevance = np.zeros(scores.shape)
            relevance[np.arange(len(scores)), class_numbers(labels)] = 1
        else:
            relevance = labels.reshape(scores.shape).astype(np.float64)
        is_real = relevance >= 0
        weights = weights * is_real.any(axis=1)
        has_no_order = (np.isnan(scores) & is_real).any(axis=1) & (weights > 0)
        # NaN is neither ahead of a score nor tied with it.
        each = self._each(np.where(is_real, scores, np.nan), relevance * is_real)
        return weights @ np.where(has_no_order, np.nan, each), weights.sum()

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        if (candidates := int(np.prod(output_shape))) < 2:
            raise DataError(f"{self!r} ranks a row's outputs, so it needs two or more of them.")
        if labels.size == len(labels):
            check_classes(labels, candidates, type(self).__name__)
        else:
            check_targets(labels, output_shape, type(self).__name__)

    def _each(self, scores: Array, relevance: Array) -> Array:
        raise NotImplementedError


def _places(scores: Array, own: Array) -> tuple[Array, Array]:
    """How many of a row's scores are ahead of its `own`, and how many are tied with it."""
    return (scores > own[:, None]).sum(axis=1), np.maximum((scores == own[:, None]).sum(axis=1), 1)


class HitRatio(_Ranking):
    """The share of rows that have a relevant candidate among their `k` highest outputs."""

    _prefix = "hit_ratio"

    def _each(self, scores: Array, relevance: Array) -> Array:
        best = np.where(relevance > 0, scores, -np.inf).max(axis=1)
        ahead, tied = _places(scores, best)
        relevant = ((scores == best[:, None]) & (relevance > 0)).sum(axis=1)
        # The chance that each of the places that are left goes to a tied one that is irrelevant.
        missed = np.ones(len(scores))
        for place in range(int(np.minimum(self.k - ahead, tied).max())):
            irrelevant = np.maximum(tied - relevant - place, 0) / np.maximum(tied - place, 1)
            missed *= np.where(place < np.minimum(self.k - ahead, tied), irrelevant, 1)
        return 1 - missed


class TopKAccuracy(HitRatio):
    """The share of rows whose label is among their `k` highest outputs."""

    def __init__(self, k: int = 5) -> None:
        super().__init__(k)

    @cached_property
    def name(self) -> str:
        return f"top_{self.k}_accuracy"


class NDCG(_Ranking):
    """Normalized discounted cumulative gain at `k`, with relevance as the gain."""

    _prefix = "ndcg"

    def _each(self, scores: Array, relevance: Array) -> Array:
        return ndcg(scores, relevance, self.k)


def ndcg(scores: Array, gains: Array, k: int) -> Array:
    """Each row's NDCG at `k`, or 0 if it has no gain. A score that is NaN takes no place."""
    order = np.argsort(-scores, axis=1)  # which puts NaN last
    ranked = np.take_along_axis(scores, order, axis=1)
    begins_a_tie = np.ones(ranked.shape, bool)
    begins_a_tie[:, 1:] = ranked[:, 1:] != ranked[:, :-1]
    ties = np.cumsum(begins_a_tie).reshape(ranked.shape) - 1
    sums = np.bincount(ties.ravel(), np.take_along_axis(gains, order, axis=1).ravel())
    # Tied candidates come in any order, so each of their places has their mean gain.
    expected = (sums / np.bincount(ties.ravel()))[ties[:, :k]]
    discounts = 1 / np.log2(np.arange(expected.shape[1]) + 2)
    ideal = -np.sort(-gains, axis=1)[:, :k] @ discounts
    return np.asarray(expected @ discounts / np.where(ideal, ideal, 1))
