"""What DistBelief's workers send back, and how the driver sums it."""

from __future__ import annotations

import enum
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparktrain.errors import CollectiveMismatchError, SparkTrainError
from sparktrain.objective.objective import WEIGHT, OutputSignature
from sparktrain.objective.totals import Totals
from sparktrain.runtime.failures import Failure
from sparktrain.strategies.distbelief.compression import decompress
from sparktrain.worker.timing import PhaseTimes

logger = logging.getLogger(__name__)


class Term(enum.Enum):
    """The kinds of array in an update. A worker's *share* is its part of the round's weight."""

    BUFFER = enum.auto()  # as `BufferRule.term` gives it
    EDIT = enum.auto()  # what forward changed in a parameter, as `ParameterEdits.terms` gives it

    # From a round of one step:
    GRADIENT = enum.auto()  # the flat, dense one
    USED = enum.auto()  # for each dense parameter, 1 if it took part
    TABLE = enum.auto()  # the gradient of a sparse parameter

    # From a round of local steps. A sparse parameter's have only the rows that were touched:
    WEIGHT_CHANGE = enum.auto()  # times the share
    STATE = enum.auto()  # a slot of the optimizer, times the share
    STATE_KEPT = enum.auto()  # the share of that slot's first value which `STATE` leaves out
    TOUCHED = enum.auto()  # the share, for each of those rows
    MOMENT = enum.auto()  # a torch optimizer's state that has a parameter's shape, times the share
    MOMENT_SHARE = enum.auto()  # that share, since a worker may not have the moment yet
    TORCH_STATE = enum.auto()  # any other array of its state, from the first worker alone


class TermKey(NamedTuple):
    """Names one array of an update."""

    term: Term
    name: str = ""
    slot: str = ""


@dataclass
class WorkerUpdate:
    """One worker's result of one round. Every term is scaled so that the driver just sums."""

    round: int
    rank: int
    rows: int = 0
    terms: dict[TermKey, Any] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)
    needs_whole_batches: bool = False  # so it has computed nothing
    seconds: float = 0.0  # what all of its steps took or, if it gave up, would have taken
    late: bool = False
    times: PhaseTimes | None = None
    failure: Failure | None = None
    signature: OutputSignature | None = None  # if the request had none
    warnings: list[str] = field(default_factory=list)
    devices: str | None = None  # as `FitProgress` has them


class RoundSum:
    """One round's updates, added by a `WeightAccumulator` in rank order, so the bits never vary.

    Attributes:
        seconds: `WorkerUpdate.seconds`, by the rank of each update that has arrived.
        error: The first worker's failure, or that updates don't fit together.
    """

    def __init__(self, number: int, workers: int) -> None:
        # Its base class is pyspark's, which `import sparktrain` must not need.
        from sparktrain.strategies.distbelief.accumulator import WeightAccumulator

        self.number, self.workers = number, workers
        self.rows = 0
        self.terms: dict[TermKey, Any] = {}
        self.totals = Totals()
        self.needs_whole_batches = False
        self.seconds: dict[int, float] = {}
        self.times: list[PhaseTimes] = []
        self.signature: OutputSignature | None = None
        self.devices: str | None = None
        self.warnings: list[str] = []
        self.error: SparkTrainError | None = None
        self.began, self.ended = time.monotonic(), math.inf
        self.arrivals: list[float] = []
        self._adder = WeightAccumulator()
        self._gave_up = 0
        self._waiting: dict[int, WorkerUpdate] = {}
        self._next_rank = 0

    @property
    def weight(self) -> float:
        return self.totals.item(WEIGHT)

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.workers) if rank not in self.seconds]

    @property
    def late(self) -> int:
        """The workers that gave up, or have not been heard from."""
        return self._gave_up + len(self.missing)

    def all_seconds(self) -> list[float]:
        """Each worker's time. One that is missing took as long as the round, at the least."""
        return [*self.seconds.values(), *(self.ended - self.began for _ in self.missing)]

    def take(self, update: WorkerUpdate) -> None:
        self.seconds[update.rank] = update.seconds
        self.arrivals.append(time.monotonic())
        self._gave_up += update.late
        if update.times:
            self.times.append(update.times)
        if update.failure and not self.error:
            self.error = update.failure.to_error()
        self._waiting[update.rank] = update
        while self._next_rank in self._waiting:
            self._add(self._waiting.pop(self._next_rank))
            self._next_rank += 1

    def close(self) -> None:
        """Add the updates that were waiting for a missing rank's."""
        for rank in sorted(self._waiting):
            self._add(self._waiting.pop(rank))
        self.ended = time.monotonic()

    def _add(self, update: WorkerUpdate) -> None:
        self.rows += update.rows
        self.totals += update.totals
        self.needs_whole_batches |= update.needs_whole_batches
        self.signature = self.signature or update.signature
        self.devices = self.devices or update.devices
        self.warnings += update.warnings
        terms = {key: decompress(value) for key, value in update.terms.items()}
        new = {key: term for key, term in terms.items() if key not in self.terms}
        self.terms.update(zip(new, self._adder.zero(new.values()), strict=True))
        totals = self._adder.addInPlace([self.terms[key] for key in terms], terms.values())
        try:
            self.terms.update(zip(terms, totals, strict=True))
        except CollectiveMismatchError as error:  # raised here, it would break Spark's accumulators
            mismatch = f"The update of rank {update.rank} doesn't fit the others. {error}"
            self.error = self.error or CollectiveMismatchError(mismatch, rank=update.rank)


class RoundUpdates:
    """The rounds that are open. It is the driver's value of a fit's Spark accumulator."""

    def __init__(self, on_arrival: Callable[[], None] = lambda: None) -> None:
        self._on_arrival = on_arrival
        self._open: dict[int, RoundSum] = {}
        self._opened = 0
        self._lock = threading.Lock()

    def open(self, workers: int) -> RoundSum:
        with self._lock:
            self._opened += 1
            total = self._open[self._opened] = RoundSum(self._opened, workers)
        return total

    def close(self, total: RoundSum) -> None:
        """Whatever arrives for this round from now on is ignored."""
        with self._lock:
            if self._open.pop(total.number, None):
                total.close()

    def extend(self, updates: Iterable[WorkerUpdate]) -> None:
        with self._lock:
            for update in updates:
                total = self._open.get(update.round)
                if total and update.rank not in total.seconds:
                    total.take(update)
                else:
                    logger.debug(
                        "Ignored a late or second update of rank %d in round %d.",
                        update.rank,
                        update.round,
                    )
        self._on_arrival()


class UpdateDelivery:
    """Spark's `AccumulatorParam` for `RoundUpdates`. In a task, the value is a list of updates.

    Spark adds in the order in which tasks end, and again for a task that ran twice. So this only
    hands updates over, and `RoundSum` has each added once, when its turn has come.
    """

    def zero(self, value: object) -> list[WorkerUpdate]:
        return []

    def addInPlace(self, held: Any, updates: list[WorkerUpdate]) -> Any:
        held.extend(updates)
        return held
