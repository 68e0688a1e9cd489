"""The loss of a two-tower model, whose negatives are the other rows of its batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain._util.checks import number, one_of
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.nn.losses import Loss

_BLOCK_SCORES = 2**18  # so many stay in the cache, and no batch is too large


class InBatchSoftmaxLoss(Loss):
    """Each row's query must pick its own candidate among those of the whole global batch.

    The network gives two vectors per row, the query's and then the candidate's, as from
    `Branches(..., join=None)`. A pair's logit is their dot product over `temperature`.

    Args:
        correct_popularity: A popular candidate is often a negative, which holds its score down.
            With this, the label is how often the row's candidate occurs in the data, and its
            logarithm is taken off that candidate's logits (Yi et al. 2019).
        remove_accidental_hits: Another row's candidate may match this row's query too. With this,
            the label is the candidate's id as an integer, or an array that begins with it and goes
            on with other matches of the query. None of those is a negative for the row.

    With both, the labels are a mapping with the names "popularity" and "matches". With neither,
    the loss takes no label.
    """

    remove_accidental_hits = False  # for one that an earlier release pickled

    def __init__(
        self,
        temperature: float = 1.0,
        *,
        correct_popularity: bool = False,
        remove_accidental_hits: bool = False,
    ) -> None:
        self.temperature = number("temperature", temperature)
        self.correct_popularity = one_of("correct_popularity", correct_popularity, (True, False))
        if one_of("remove_accidental_hits", remove_accidental_hits, (True, False)):
            self.remove_accidental_hits = True
        if not self.temperature:
            raise ConfigurationError("temperature must be above 0.")

    @property
    def label_names(self) -> list[str]:
        """The labels that it reads. Only if there are two must they have these names."""
        return ["popularity"] * self.correct_popularity + ["matches"] * self.remove_accidental_hits

    def __call__(self, outputs: Any, labels: Any, weights: Array | None = None) -> Any:
        """Each row's loss, and the gradient of their weighted sum."""
        queries, candidates = self._towers(outputs)
        queries = queries / queries.dtype.type(self.temperature)
        names = self.label_names
        named = labels if len(names) > 1 else dict.fromkeys(names, labels)
        offsets = self._log_frequencies(named.get("popularity"), len(queries)).astype(queries.dtype)
        hits = _Hits(self._matches(named["matches"])) if self.remove_accidental_hits else None
        weights = np.ones(len(queries)) if weights is None else weights
        losses = np.empty(len(queries), queries.dtype)
        of_queries, of_candidates = np.empty_like(queries), np.zeros_like(candidates)
        block = max(_BLOCK_SCORES // len(queries), 16)
        for start in range(0, len(queries), block):
            rows = slice(start, start + block)
            logits = queries[rows] @ candidates.T
            logits -= offsets
            if hits:
                logits.reshape(-1)[hits.of(rows)] = -np.inf
            losses[rows] = _cross_entropy(logits, start, weights[rows])
            of_queries[rows] = logits @ candidates
            of_candidates += logits.T @ queries[rows]
        of_queries /= self.temperature
        return losses, trees.with_leaves(outputs, [of_queries, of_candidates])

    def _towers(self, outputs: Any) -> list[Array]:
        towers = trees.leaves(outputs)
        shapes = [one.shape[1:] for one in towers]
        if len(shapes) != 2 or len(shapes[0]) != 1 or shapes[0] != shapes[1]:
            raise DataError(
                f"{self!r} takes two vectors of one length per row, but a row's outputs have the "
                f"shapes {shapes}. End the network with nn.Branches(towers, join=None)."
            )
        return towers

    def _log_frequencies(self, labels: Any, rows: int) -> Array:
        if not self.correct_popularity:
            return np.zeros(rows)
        if np.size(labels) != rows or np.min(labels) <= 0:
            raise DataError(
                f"{self!r} takes one label per row, above 0: how often its candidate occurs. But "
                f"the labels have shape {np.shape(labels)}, and the least is {np.min(labels):g}."
            )
        return np.log(np.ravel(labels), dtype=np.float64)

    def _matches(self, labels: Array) -> Array:
        if labels.dtype.kind not in "iu" or labels.ndim > 2 or not labels.size:
            raise DataError(
                f"{self!r} takes an integer or an array of integers as a row's matches, but got "
                f"{labels.dtype} of shape {labels.shape[1:]}. Cast the ids to long, or use F.hash."
            )
        return labels.reshape(len(labels), -1)


class _Hits:
    """Finds the candidates of a batch that match other rows' queries than their own."""

    def __init__(self, matches: Array) -> None:
        self._matches = matches
        self._ids, self._places = np.unique(matches[:, 0], return_inverse=True)

    def of(self, rows: slice) -> Array:
        """Their places in the flattened logits of these rows."""
        matches = self._matches[rows]
        places = np.searchsorted(self._ids[:-1], matches)
        places[self._ids[places] != matches] = len(self._ids)  # a spare column, for absent ones
        is_match = np.zeros((len(matches), len(self._ids) + 1), bool)
        np.put_along_axis(is_match, places, True, axis=1)
        is_hit = is_match.take(self._places, axis=1)
        np.fill_diagonal(is_hit[:, rows], False)
        return np.flatnonzero(is_hit)


def _cross_entropy(logits: Array, first_class: int, weights: Array) -> Array:
    """For classes that count up from `first_class`. It overwrites `logits` with their gradient."""
    own = np.arange(len(logits)), first_class + np.arange(len(logits))
    logits -= logits.max(axis=1, keepdims=True)
    losses = -logits[own]
    sums = np.exp(logits, out=logits).sum(axis=1)
    logits *= (weights / sums).astype(logits.dtype)[:, None]
    logits[own] -= weights
    return losses + np.log(sums)
