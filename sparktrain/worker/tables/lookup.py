"""Getting a batch the rows that it needs from their owners, and their gradients back to those.

Every rank has two roles. It *borrows* the distinct rows of its own batch, and *lends* those of its
hands that any rank asks for. Each stage is one all-to-all, which serves all tables.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array, SparseRows, aligned_empty, aligned_full
from sparktrain.collective.engine import Engine
from sparktrain.errors import ConfigurationError
from sparktrain.kernels.rows import add_rows, as_bytes, distinct_ids, gather_rows, scatter_rows
from sparktrain.nn.embedding import RowGradient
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
        lent: The places in the stack of the rows that any rank borrows, in rising order.
    """

    def __init__(self, stack: Stack, ids: BatchIds, size: int) -> None:
        self.stack = stack
        ids = [(name, some) for name, some in ids if name in stack.hands]
        keys, places = distinct_ids(stack.keys(ids))
        self.keys = _ByRank(keys, keys.searchsorted(np.arange(size + 1) * len(stack)).tolist())
        self.rows = aligned_empty((len(keys), stack.rows.shape[1]), stack.rows.dtype)
        spans = itertools.pairwise(itertools.accumulate((len(x) for _, x in ids), initial=0))
        self._places: dict[str, list[tuple[bytes, Array]]] = {name: [] for name in stack.hands}
        for (name, some), (start, stop) in zip(ids, spans, strict=True):
            self._places[name].append((some.tobytes(), places[start:stop]))

    def places_of(self, name: str, ids: Array) -> Array:
        """Where in `rows` a table's ids are. They are those of one of the batch's passes."""
        wanted = ids.tobytes()
        for known, places in self._places[name]:
            if known == wanted:
                return places
        raise ConfigurationError(
            f"The layer of {name!r} got other ids than the network's input had. No layer may "
            "change its input in place."
        )

    def expect_requests(self, counts: Array) -> None:
        self.requests = _ByRank.empty([0, *np.cumsum(counts).tolist()], self.keys.array)

    def note_requests(self, rank: int) -> None:
        requests = self.requests.array
        requests -= rank * len(self.stack)
        self.lent, self._among_lent = distinct_ids(requests)

    def divide(self, changing: Array) -> None:
        """The rows at the places `changing` are to be lent late, and the others early."""
        is_late = _is_among(self.lent, changing)[self._among_lent]
        self.is_lent_late = _ByRank(is_late, self.requests.edges)
        self.is_borrowed_late = _ByRank(np.empty(len(self.rows), bool), self.keys.edges)

    def rows_to_lend(self, chosen: _ByRank | None = None) -> _ByRank:
        """Those of all requests, or of the requests at some positions."""
        places, edges = self.requests
        if chosen:
            places, edges = places[chosen.array], chosen.edges
        rows = _ByRank.empty(edges, self.rows)
        gather_rows(as_bytes(self.stack.rows), places, as_bytes(rows.array))
        return rows

    @cached_property
    def gradient(self) -> RowGradient:
        total = aligned_full(self.rows.shape, 0, self.rows.dtype)
        return RowGradient(total, np.zeros(len(total), np.uint8))

    def take_gradient(self) -> list[_ByRank]:
        """A step that is computed again then starts from zeros."""
        taken = [_ByRank(array, self.keys.edges) for array in self.gradient]
        del self.gradient
        return taken

    def summed_gradient(self, terms: Array, is_used: Array) -> SparseRows:
        """Sum what the ranks have sent, in their order. A row that none used gets no update."""
        total = np.zeros((len(self.lent), terms.shape[1]), terms.dtype)
        add_rows(total, self._among_lent, terms)
        if is_used.all():
            return SparseRows(self.lent, total)
        has_gradient = np.zeros(len(self.lent), bool)
        has_gradient[self._among_lent[is_used != 0]] = True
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
        for loan in self.loans:
            loan.note_requests(engine.rank)
        self._is_divided = after is not None
        if after:
            for loan, earlier in zip(self.loans, after.loans, strict=True):
                loan.divide(earlier.lent if earlier.stack.optimizer else earlier.lent[:0])
            lent = [loan.is_lent_late for loan in self.loans]
            self._exchange(lent, [loan.is_borrowed_late for loan in self.loans])
            self._swap_rows(late=False)

    def finish(self) -> None:
        if self._is_divided:
            self._swap_rows(late=True)
            return
        incoming = [_ByRank(loan.rows, loan.keys.edges) for loan in self.loans]
        self._exchange([loan.rows_to_lend() for loan in self.loans], incoming)

    def sum_gradients(self) -> list[SparseRows]:
        """Give the owners the borrowed rows' gradients. Returns the sums, by trained stack."""
        trained = [loan for loan in self.loans if loan.stack.optimizer]
        outgoing, incoming = [], []
        for loan in trained:
            own = loan.take_gradient()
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
        outgoing = [x.rows_to_lend(_select(x.is_lent_late, late)) for x in self.loans]
        self._exchange(outgoing, incoming)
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
