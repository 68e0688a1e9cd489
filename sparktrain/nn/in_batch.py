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
            logarithm is taken off that candidate's logits (Yi et al. 2019). Without it, the loss
            takes no label.
    """

    def __init__(self, temperature: float = 1.0, *, correct_popularity: bool = False) -> None:
        self.temperature = number("temperature", temperature)
        self.correct_popularity = one_of("correct_popularity", correct_popularity, (True, False))
        if not self.temperature:
            raise ConfigurationError("temperature must be above 0.")

    def __call__(self, outputs: Any, labels: Any, weights: Array | None = None) -> Any:
        """Each row's loss, and the gradient of their weighted sum."""
        queries, candidates = self._towers(outputs)
        queries = queries / queries.dtype.type(self.temperature)
        offsets = self._log_frequencies(labels, len(queries)).astype(queries.dtype)
        weights = np.ones(len(queries)) if weights is None else weights
        losses = np.empty(len(queries), queries.dtype)
        of_queries, of_candidates = np.empty_like(queries), np.zeros_like(candidates)
        block = max(_BLOCK_SCORES // len(queries), 16)
        for start in range(0, len(queries), block):
            rows = slice(start, start + block)
            logits = queries[rows] @ candidates.T
            logits -= offsets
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


def _cross_entropy(logits: Array, first_class: int, weights: Array) -> Array:
    """For classes that count up from `first_class`. It overwrites `logits` with their gradient."""
    own = np.arange(len(logits)), first_class + np.arange(len(logits))
    logits -= logits.max(axis=1, keepdims=True)
    losses = -logits[own]
    sums = np.exp(logits, out=logits).sum(axis=1)
    logits *= (weights / sums).astype(logits.dtype)[:, None]
    logits[own] -= weights
    return losses + np.log(sums)
