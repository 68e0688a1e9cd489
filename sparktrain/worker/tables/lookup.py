"""Getting a batch the rows that it needs from their owners, and their gradients back to those.

Every rank has two roles. It *borrows* the distinct rows of its own batch, and *lends* those of its
hands that any rank asks for. Each stage is one all-to-all, which serves all tables.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.collective.engine import Engine
from sparktrain.kernels.rows import add_rows, as_bytes, distinct_ids, gather_rows, scatter_rows
from sparktrain.worker.tables.stack import Stack

# Each table's name with the flat ids of one pass through one of its layers.
BatchIds: TypeAlias = Sequence[tuple[str, Array]]


class _ByRank(NamedTuple):
    """An array with a part for each rank, between these edges."""

    array: Array
    edges: Sequence[int]

    @classmethod
    def empty(cls, edges: Sequence[int], like: Array) -> _ByRank:
        return cls(np.empty((edges[-1], *like.shape[1:]), like.dtype), edges)


class Loan:
    """What one rank borrows and lends of one stack, for one batch.

    Attributes:
        rows: A small table of the borrowed rows.
        places: By a table's name and the bytes of some ids, where their rows are in `rows`.
        lent: The places in the stack of the rows that any rank borrows, in rising order.
    """

    def __init__(self, stack: Stack, ids: BatchIds, size: int) -> None:
        self.stack = stack
        ids = [(name, some) for name, some in ids if name in stack.hands]
        keys, places = distinct_ids(stack.keys(ids))
        self.keys = _ByRank(keys, keys.searchsorted(np.arange(size + 1) * len(stack)).tolist())
        self.rows = np.empty((len(keys), stack.rows.shape[1]), stack.rows.dtype)
        spans = itertools.pairwise(itertools.accumulate((len(x) for _, x in ids), initial=0))
        self.places = {
            (name, some.tobytes()): places[start:stop]
            for (name, some), (start, stop) in zip(ids, spans, strict=True)
        }

    def expect_requests(self, counts: Array) -> None:
        self.requests = _ByRank.empty([0, *np.cumsum(counts).tolist()], self.keys.array)

    def note_requests(self, rank: int, changing: Array | None) -> None:
        """The rows at the places `changing` are lent late. With None, all are."""
        requests, edges = self.requests
        requests -= rank * len(self.stack)
        self.lent, self._among_lent = distinct_ids(requests)
        is_late = np.ones(len(self.lent), bool)
        if changing is not None:
            is_late = _is_among(self.lent, changing)
        self.is_lent_late = _ByRank(is_late[self._among_lent], edges)
        self.is_borrowed_late = _ByRank(np.ones(len(self.rows), bool), self.keys.edges)

    def rows_to_lend(self, *, late: bool) -> _ByRank:
        chosen, edges = _select(self.is_lent_late, late)
        rows = _ByRank.empty(edges, self.rows)
        gather_rows(as_bytes(self.stack.rows), self.requests.array[chosen], as_bytes(rows.array))
        return rows

    def own_gradient(self, parts: Iterable[SparseRows]) -> list[_ByRank]:
        """The gradient of each borrowed row, and whether it has one at all."""
        total, is_used = np.zeros_like(self.rows), np.zeros(len(self.rows), bool)
        for part in parts:
            add_rows(total, part.indices, part.rows)
            is_used[part.indices] = True
        return [_ByRank(total, self.keys.edges), _ByRank(is_used, self.keys.edges)]

    def summed_gradient(self, terms: Array, is_used: Array) -> SparseRows:
        """Sum what the ranks have sent, in their order. A row that none used gets no update."""
        total = np.zeros((len(self.lent), terms.shape[1]), terms.dtype)
        add_rows(total, self._among_lent, terms)
        if is_used.all():
            return SparseRows(self.lent, total)
        has_gradient = np.zeros(len(self.lent), bool)
        has_gradient[self._among_lent[is_used]] = True
        return SparseRows(self.lent[has_gradient], total[has_gradient])


class Lookup:
    """One batch's loans. All ranks make it, and call its methods, together.

    Args:
        ids: None for a rank that has run out of batches, and only lends.
        after: The lookup of the step that is under way. Rows that this step can't change travel at
            once. The others, or without it all, wait for `finish`, so none is stale or sent twice.

    Attributes:
        is_idle: Whether all ranks have run out of batches.
    """

    def __init__(
        self,
        engine: Engine,
        stacks: Sequence[Stack],
        ids: BatchIds | None,
        after: Lookup | None = None,
    ) -> None:
        self._engine = engine
        self.loans = [Loan(stack, ids or (), engine.size) for stack in stacks]
        self.is_idle = not self._swap_requests(has_batch=ids is not None)
        for at, loan in enumerate(self.loans):
            loan.note_requests(engine.rank, after.changing(at) if after else None)
        if after:
            lent = [loan.is_lent_late for loan in self.loans]
            self._exchange(lent, [loan.is_borrowed_late for loan in self.loans])
            self._swap_rows(late=False)

    def changing(self, at: int) -> Array:
        """The places in a stack that this batch's step may update."""
        loan = self.loans[at]
        return loan.lent if loan.stack.optimizer else loan.lent[:0]

    def finish(self) -> None:
        self._swap_rows(late=True)

    def sum_gradients(self, parts: Sequence[Mapping[str, SparseRows]]) -> list[SparseRows]:
        """Give the owners the borrowed rows' gradients. Returns the sums, by trained stack."""
        trained = [loan for loan in self.loans if loan.stack.optimizer]
        outgoing, incoming = [], []
        for loan in trained:
            own = loan.own_gradient(one[name] for one in parts for name in loan.stack.hands)
            outgoing += own
            incoming += [_ByRank.empty(loan.requests.edges, one.array) for one in own]
        self._exchange(outgoing, incoming)
        arrived = (one.array for one in incoming)
        return [loan.summed_gradient(next(arrived), next(arrived)) for loan in trained]

    def _swap_requests(self, *, has_batch: bool) -> bool:
        """Return whether any rank has a batch."""
        size = self._engine.size
        counts = [*(np.diff(loan.keys.edges) for loan in self.loans), np.full(size, has_batch)]
        own = _ByRank(np.stack(counts, axis=1), range(size + 1))
        self._exchange([own], [theirs := _ByRank.empty(own.edges, own.array)])
        for at, loan in enumerate(self.loans):
            loan.expect_requests(theirs.array[:, at])
        self._exchange([x.keys for x in self.loans], [x.requests for x in self.loans])
        return bool(theirs.array[:, -1].any())

    def _swap_rows(self, *, late: bool) -> None:
        due = [_select(loan.is_borrowed_late, late) for loan in self.loans]
        incoming = [_ByRank.empty(x.edges, y.rows) for x, y in zip(due, self.loans, strict=True)]
        self._exchange([loan.rows_to_lend(late=late) for loan in self.loans], incoming)
        for loan, places, arrived in zip(self.loans, due, incoming, strict=True):
            scatter_rows(as_bytes(loan.rows), places.array, as_bytes(arrived.array))

    def _exchange(self, outgoing: Sequence[_ByRank], incoming: Sequence[_ByRank]) -> None:
        def parts(arrays: Sequence[_ByRank]) -> list[list[Array]]:
            ranks = range(self._engine.size)
            return [[x[edges[rank] : edges[rank + 1]] for x, edges in arrays] for rank in ranks]

        self._engine.all_to_all(parts(outgoing), parts(incoming), self._engine.config())


def _select(flags: _ByRank, value: bool) -> _ByRank:
    """The positions that have this value."""
    positions = np.flatnonzero(flags.array if value else ~flags.array)
    return _ByRank(positions, positions.searchsorted(flags.edges).tolist())


def _is_among(values: Array, rising: Array) -> Array:
    if not len(rising):
        return np.zeros(len(values), bool)
    found: Array = rising.take(rising.searchsorted(values), mode="clip") == values
    return found
