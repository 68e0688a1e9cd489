"""Tables whose rows are dealt out among the ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.collective import Group
from sparktrain.data.columns import Batch
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.embedding import RowGradient, RowSource
from sparktrain.state.arrays import StoredArray, files_of
from sparktrain.state.training import Fill, Section, StateArray, TrainingState
from sparktrain.worker.changes import TableShare
from sparktrain.worker.groups import ParameterGroup, Update
from sparktrain.worker.reducer import bind_sum
from sparktrain.worker.step import ReplicaResult
from sparktrain.worker.tables.dealing import DealtArray, deal
from sparktrain.worker.tables.lookup import BatchIds, Loan, Lookup
from sparktrain.worker.tables.optimizer import RowOptimizer
from sparktrain.worker.tables.stack import Stack, make_stacks


class BorrowedRows(RowSource):
    """What a sharded table's layers compute on: the rows that the current batch has borrowed."""

    loan: Loan

    def __init__(self, name: str, stack: Stack) -> None:
        self._name, self.stack, self.dtype = name, stack, stack.rows.dtype

    def find(self, ids: Array) -> tuple[Array, Array]:
        return self.loan.rows, self.loan.places_of(self._name, ids)

    def gradient(self) -> RowGradient:
        return self.loan.gradient


class ShardedTables(ParameterGroup):
    """A rank holds only its hand of each table, with that hand's state, and updates only that.

    A snapshot has these tables only as `TableShare`s, so their state always lies in files.

    Args:
        start: The references of the state that `load` will be given.
        tick: Shows that the rank is alive.

    Attributes:
        sources: What the layers get in the place of each table.
    """

    fetches = True

    def __init__(
        self,
        spec: TrainingSpec,
        names: Sequence[str],
        ranks: Group,
        start: TrainingState,
        tick: Callable[[], None],
    ) -> None:
        self._engine, self._start, self._tick = ranks.engine, start, tick
        self._sum_over_ranks = bind_sum(ranks)
        self._routes = {name: spec.routes[name] for name in names}
        self._stacks = make_stacks(spec, names, ranks.rank, ranks.size)
        self._trained: list[tuple[Stack, RowOptimizer]]
        self._trained = [(stack, stack.optimizer) for stack in self._stacks if stack.optimizer]
        self.sources = {x: BorrowedRows(x, stack) for stack in self._stacks for x in stack.hands}
        # Through shared memory, a row's travel is a copy, which takes the same core at any time.
        self.looks_ahead = len(ranks.engine.mesh.topology.hosts) > 1
        self._await_next: Callable[[], Lookup] | None = None
        self._gradients: list[SparseRows] = []  # of each trained stack
        self._shares: dict[str, TableShare] = {}

    def track_tables(self, tables: Mapping[str, bool]) -> list[TableShare]:
        for stack, _ in self._trained:
            for name, hand in stack.hands.items():
                arrays, rows = stack.arrays(name), range(hand.length)
                share = self._shares[name] = TableShare(
                    name, arrays, rows, is_steady=True, hand=hand
                )
                share.changed = stack.changed[stack.span(name)]
        return list(self._shares.values())

    def load(self, fill: Fill) -> None:
        """A rank reads its own hand if as many ranks wrote the table. If not, it is dealt anew."""
        undealt = []
        for array in self._arrays():
            stored = self._start.find(array.key)
            if isinstance(stored, StoredArray) and stored.hands == array.hand.size:
                own = stored.hand(array.hand.rank)
                for file in own.files():
                    file.verify(self._tick)
                own.read_into(0, array.own.reshape(-1), self._tick)
            elif stored is not None or array.key.section is not Section.OPTIMIZER:
                undealt.append(array)
        self._verify_together(self._start.find(array.key) for array in undealt)
        deal(self._engine, undealt, fill)

    def fetch(self, batches: Sequence[Batch], following: Sequence[Batch] | None) -> None:
        await_next, self._await_next = self._await_next, None
        self._lookup = await_next() if await_next else self._look_up(batches)
        self._borrow(self._lookup)
        if following is not None:
            work = functools.partial(self._look_up, following, self._lookup)
            self._await_next = self._engine.in_background(work).result

    def fetching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Ranks have different numbers of batches, and each lends until all have run out."""
        for batch in batches:
            self._borrow(self._look_up([batch]))
            yield batch
        while not (lookup := self._look_up(None)).is_idle:
            lookup.finish()
            self._tick()

    def reduce(self, replicas: Sequence[ReplicaResult]) -> None:
        for _, optimizer in self._trained:
            optimizer.begin_step()
        self._gradients = self._lookup.sum_gradients()

    def squared_norm(self) -> float:
        return sum([float(np.vdot(x.rows, x.rows)) for x in self._gradients])

    def scale_gradient(self, factor: float) -> float:
        """Returns its new squared norm over all ranks, each of which calls this."""
        for gradient in self._gradients:
            gradient.rows *= factor
        return self._sum_over_ranks([self.squared_norm()])[0]

    def clip(self, limit: float) -> None:
        for gradient in self._gradients:
            np.clip(gradient.rows, -limit, limit, out=gradient.rows)

    def update(self, update: Update) -> bool:
        finite = True
        for (stack, optimizer), gradient in zip(self._trained, self._gradients, strict=True):
            stack.changed[gradient.indices] = True
            if any(share.is_pinned for share in self._shares.values()):
                for name, numbers in stack.by_table(gradient.indices).items():
                    self._shares[name].note_change(numbers)
            finite &= optimizer.update(gradient, update)
        return finite

    def share(self, finite: bool) -> bool:
        """No weight travels now, but only its owner knows of one that is not finite."""
        return not self._sum_over_ranks([not finite])[0]

    def roll_back(self) -> None:
        for _, optimizer in self._trained:
            optimizer.roll_back()

    def _arrays(self) -> Iterator[DealtArray]:
        for stack in self._stacks:
            for name, hand in stack.hands.items():
                yield from (DealtArray(key, hand, own) for key, own in stack.arrays(name).items())

    def _verify_together(self, arrays: Iterable[StateArray]) -> None:
        """Each rank is going to read a little of every file, but checks only its share of them."""
        files = [file for _, file in sorted(files_of(arrays).items())]
        for file in files[self._engine.rank :: self._engine.size]:
            file.verify(self._tick)
        self._engine.barrier(self._engine.config())
        for file in files:
            file.is_verified = True

    def _look_up(self, batches: Sequence[Batch] | None, after: Lookup | None = None) -> Lookup:
        with np.errstate(invalid="ignore"):  # the layer refuses a NaN, once its batch has its turn
            ids = None if batches is None else self._ids(batches)
        return Lookup(self._engine, self._stacks, ids, after)

    def _ids(self, batches: Sequence[Batch]) -> BatchIds:
        return [
            (name, route.ids(batch.inputs))
            for name, routes in self._routes.items()
            for route in routes
            for batch in batches
        ]

    def _borrow(self, lookup: Lookup) -> None:
        lookup.finish()
        for loan in lookup.loans:
            for name in loan.stack.hands:
                self.sources[name].loan = loan
