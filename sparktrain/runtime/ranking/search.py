"""The exact search of one block of candidates, in bounded memory.

A matrix product rounds a pair's score differently in different places of a matrix. So it only makes
a shortlist, with a margin for that rounding. The pairs on it are scored again one by one, in
float64, which gives equal vectors equal scores however the rows were cut into blocks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, ragged_positions
from sparktrain.data.ragged import lengths
from sparktrain.errors import DataError

BLOCK_ROWS = 2**18  # the most candidates that a block should have
_TILE_SCORES = 2**23  # of one matrix product
_RESCORED_VALUES = 2**18
_GROUPS_PER_RANK, _LEAST_GROUPS = 4, 256


class Pairs(NamedTuple):
    """Queries and candidates by their places, with the score of each pair."""

    queries: Array
    candidates: Array
    scores: Array

    @classmethod
    def joined(cls, parts: Sequence[Pairs]) -> Pairs:
        none = cls(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))

    def best(self, k: int) -> Pairs:
        """Each query's best k, in order. Of equal scores, the earlier candidate's comes first."""
        ordered = self.take(np.lexsort((self.candidates, -self.scores, self.queries)))
        return ordered.take(ordered.ranks() <= k)

    def ranks(self) -> Array:
        """From 1 for each query, for pairs that are in order."""
        return np.arange(1, len(self.queries) + 1) - np.searchsorted(self.queries, self.queries)

    def take(self, places: Array | slice) -> Pairs:
        return Pairs(*(array[places] for array in self))


class CandidateBlock:
    """Some candidates, in the order that breaks their ties.

    Args:
        vectors: One list of numbers for each.
        keys: What exclusions know each by. Several may share a key, and a null is never excluded.
    """

    def __init__(self, vectors: pa.Array, keys: pa.Array | None) -> None:
        self._vectors = _as_matrix(vectors, "candidate")
        self._longest = _norms(self._vectors).max()
        if keys is not None:
            encoded = keys.dictionary_encode()
            codes = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
            self._keys, self._by_key = encoded.dictionary, np.argsort(codes)
            self._key_counts = np.bincount(codes)
            self._key_starts = np.cumsum(self._key_counts) - self._key_counts

    def search(self, vectors: pa.Array, excluded: pa.Array | None, k: int) -> Iterator[Pairs]:
        """Each query's best k in order, for some of the queries at a time.

        Args:
            excluded: For each query, a list of distinct keys that it must not get, or a null.
        """
        queries = _as_matrix(vectors, "query")
        if queries.shape[1] != self._vectors.shape[1]:
            raise DataError(
                f"The towers must give vectors of one length, but a query's has {queries.shape[1]} "
                f"values and a candidate's {self._vectors.shape[1]}. Name the right two in towers=."
            )
        rows, codes = self._codes_of(excluded)
        step = min(max(_TILE_SCORES // len(self._vectors), 1), len(queries))
        tile = np.empty((step, len(self._vectors)), queries.dtype)
        for start in range(0, len(queries), step):
            some = queries[start : start + step]
            scores = np.matmul(some, self._vectors.T, out=tile[: len(some)])
            own = slice(*np.searchsorted(rows, [start, start + step]))
            if own.stop > own.start:
                self._exclude(scores, rows[own] - start, codes[own])
            best = self._rescore(some, *self._shortlist(some, scores, k)).best(k)
            yield best._replace(queries=best.queries + start)

    def _codes_of(self, excluded: pa.Array | None) -> tuple[Array, Array]:
        """The query and the key's number of each exclusion that concerns this block."""
        if excluded is None:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        rows = np.repeat(np.arange(len(excluded)), lengths(excluded))
        codes = pc.index_in(excluded.flatten(), self._keys).fill_null(-1).to_numpy()
        return rows[codes >= 0], codes[codes >= 0]

    def _exclude(self, scores: Array, rows: Array, codes: Array) -> None:
        counts = self._key_counts[codes]
        columns = self._by_key[ragged_positions(self._key_starts[codes], counts)]
        scores[rows.repeat(counts), columns] = -np.inf

    def _shortlist(self, queries: Array, scores: Array, k: int) -> tuple[Array, Array]:
        """The rows and the columns of all pairs that may be among the best k."""
        limits = np.finfo(scores.dtype)
        error = (queries.shape[1] + 2) * float(limits.eps) * _norms(queries) * self._longest
        floors = np.maximum(_kth_lower_bound(scores, k) - 2 * error, limits.min)
        places = np.flatnonzero(scores >= floors.astype(scores.dtype)[:, None])
        return places // scores.shape[1], places % scores.shape[1]

    def _rescore(self, queries: Array, rows: Array, columns: Array) -> Pairs:
        scores, step = np.empty(len(rows)), max(_RESCORED_VALUES // queries.shape[1], 1)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            products = queries[rows[part]].astype(np.float64) * self._vectors[columns[part]]
            scores[part] = products.sum(axis=1)
        return Pairs(rows, columns, scores)


def _kth_lower_bound(scores: Array, k: int) -> Array:
    """The k-th largest of the maxima of groups of columns, which takes one pass and no sort."""
    rows, columns = scores.shape
    if columns < k:
        return np.full(rows, -np.inf)
    groups = min(max(_GROUPS_PER_RANK * k, _LEAST_GROUPS), columns)
    maxima = scores[:, : columns - columns % groups].reshape(rows, -1, groups).max(axis=1)
    return np.partition(maxima, groups - k, axis=1)[:, groups - k]


def _norms(matrix: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", matrix, matrix)), np.float64)


def _as_matrix(vectors: pa.Array, role: str) -> Array:
    """With finite squared norms, no dot product overflows."""
    if len(found := np.unique(lengths(vectors))) > 1:
        raise DataError(
            f"A tower must give vectors of one length, but the {role}'s gave {found[0]} and "
            f"{found[-1]} values. Pool its outputs, as nn.EmbeddingBag does."
        )
    matrix: Array = vectors.flatten().to_numpy(zero_copy_only=False).reshape(len(vectors), -1)
    if not np.isfinite(_norms(matrix)).all():
        raise DataError(
            f"Only finite scores can be ranked, but a {role}'s vector holds NaN or overflows. "
            "Find its row with transform(method=...), and leave it out."
        )
    return matrix
