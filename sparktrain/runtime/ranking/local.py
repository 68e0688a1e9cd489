"""`top_k` for pandas frames and Arrow tables."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import Array
from sparktrain.data.keys import as_text
from sparktrain.runtime.ranking import search
from sparktrain.runtime.ranking.request import RANK, SCORE, Request, Side
from sparktrain.runtime.ranking.search import CandidateBlock, Pairs

_QUERY_ROWS = 10_000  # at a time, since queries that share a key each get a copy of its exclusions


def top_k_locally(request: Request, queries: Any, candidates: Any) -> Any:
    """A table of the kind of `queries`, in the order of its rows and then of the ranks."""
    best = _best_pairs(request)
    names = [*request.queries.names, *request.candidates.names, RANK, SCORE]
    ranks = best.ranks().astype(np.int32)
    if _is_arrow(queries):
        candidates = candidates if _is_arrow(candidates) else request.candidates.frame.data
        columns = [*queries.take(best.queries).columns, *candidates.take(best.candidates).columns]
        return type(queries).from_arrays(
            [*(_like(queries, x) for x in columns), pa.array(ranks), pa.array(best.scores)], names
        )
    import pandas as pd

    if _is_arrow(candidates):
        candidates = candidates.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    parts = queries.iloc[best.queries], candidates.iloc[best.candidates]
    added = pd.DataFrame({RANK: ranks, SCORE: best.scores})
    joined = pd.concat([*(part.reset_index(drop=True) for part in parts), added], axis=1)
    return joined.set_axis(names, axis=1)


def _best_pairs(request: Request) -> Pairs:
    if not (request.queries.frame.count() and request.candidates.frame.count()):
        return Pairs.joined([])
    queries, candidates = (
        side.with_vectors().columns[-1] for side in (request.queries, request.candidates)
    )
    order, exclusions = _tie_order(request.candidates), _Exclusions(request)
    spans = [slice(at, at + _QUERY_ROWS) for at in range(0, len(queries), _QUERY_ROWS)]
    best = [Pairs.joined([]) for _ in spans]
    for first in range(0, len(order), search.BLOCK_ROWS):
        rows = order[first : first + search.BLOCK_ROWS]
        block = CandidateBlock(candidates.take(rows).combine_chunks(), exclusions.keys_of(rows))
        for at, span in enumerate(spans):
            parts = block.search(queries[span].combine_chunks(), exclusions.of(span), request.k)
            rows_in_span, rows_in_block, scores = Pairs.joined(list(parts))
            found = Pairs(rows_in_span + span.start, rows_in_block + first, scores)
            best[at] = Pairs.joined([best[at], found]).best(request.k) if first else found
    pairs = Pairs.joined(best)
    return pairs._replace(candidates=order[pairs.candidates])


def _tie_order(side: Side) -> Array:
    """As Spark sorts the rows by their columns of single values: with nulls first."""
    columns = [side.frame.data.column(at) for at in side.sortable]
    if not columns:
        return np.arange(side.frame.count())
    keys = [key for column in columns for key in (column.is_valid(), column)]
    table = pa.table(keys, [str(at) for at in range(len(keys))])
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    return np.asarray(order.to_numpy(), np.int64)


class _Exclusions:
    """For each key of a query, the keys of the candidates that it must not get."""

    def __init__(self, request: Request) -> None:
        self._lists: pa.Array | None = None
        if request.exclude is None or not request.exclude.count():
            return
        self._queries, of_queries = _numbered_keys(request.queries, request.exclude.data)
        self._candidates, of_candidates = _numbered_keys(request.candidates, request.exclude.data)
        queries, candidates = len(self._queries), len(self._candidates)
        is_known = (of_queries >= 0) & (of_candidates >= 0)
        pairs = np.unique((of_queries * candidates + of_candidates)[is_known])
        offsets = np.searchsorted(pairs // candidates, np.arange(queries + 1))
        self._lists = pa.LargeListArray.from_arrays(offsets, pairs % candidates)

    def keys_of(self, candidates: Array) -> pa.Array | None:
        return None if self._lists is None else _with_nulls(self._candidates[candidates])

    def of(self, queries: slice) -> pa.Array | None:
        if self._lists is None:
            return None
        return self._lists.take(_with_nulls(self._queries[queries]))


def _numbered_keys(side: Side, exclude: pa.Table) -> tuple[Array, Array]:
    """For its rows and those of `exclude`: the first of its rows that has their key, or -1."""
    own = _joined_text([side.frame.data.column(key.place) for key in side.keys])
    theirs = _joined_text([exclude[key.excluded] for key in side.keys])
    own, theirs = (pc.index_in(x, own, skip_nulls=True).fill_null(-1) for x in (own, theirs))
    return own.to_numpy().astype(np.int64), theirs.to_numpy().astype(np.int64)


def _joined_text(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    """Bytes that are the same only for the same values, and a null if any of them is one."""

    def as_bytes(column: pa.Array) -> pa.Array:
        is_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
        return (column if is_bytes else as_text(column)).cast(pa.large_binary())

    def join(first: pa.Array, second: pa.Array) -> pa.Array:
        length = as_bytes(pc.binary_length(first))
        return pc.binary_join_element_wise(length, first, second, pa.scalar(b":", first.type))

    return functools.reduce(join, (as_bytes(column.combine_chunks()) for column in columns))


def _with_nulls(numbers: Array) -> pa.Array:
    return pa.array(numbers, mask=numbers < 0)


def _is_arrow(table: Any) -> bool:
    return isinstance(table, pa.Table | pa.RecordBatch)


def _like(table: Any, column: Any) -> Any:
    """A record batch can't hold a column in chunks."""
    is_chunked = isinstance(table, pa.RecordBatch) and isinstance(column, pa.ChunkedArray)
    return column.combine_chunks() if is_chunked else column
