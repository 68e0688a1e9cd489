"""What the fit loop asks of a strategy, and the worker count of a fit that was given none."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from sparktrain._util.described import Described
from sparktrain.data.collate import Collator
from sparktrain.data.shards.plan import BatchPlan
from sparktrain.fit.schedule import FitSchedule
from sparktrain.fit.spec import TrainingSpec
from sparktrain.runtime.base import Platform, Runtime
from sparktrain.runtime.staging.store import ShardedRows
from sparktrain.state.training import Snapshot
from sparktrain.storage.state_store import StateStore
from sparktrain.worker.timing import TimedSnapshot


class ProgressUpdate(NamedTuple):
    """Progress between snapshots. `entries` continue the history from index `first_entry`."""

    step: int
    loss: float
    first_entry: int
    entries: list[dict[str, float]]
    warnings: Sequence[str] = ()
    devices: str | None = None


class Event(NamedTuple):
    """Something for the history's events."""

    kind: str
    message: str


class Staffing(NamedTuple):
    """The workers of an attempt, and how many the fit would like to have."""

    workers: int
    target: int


Update: TypeAlias = TimedSnapshot | ProgressUpdate | Event
OnUpdate: TypeAlias = Callable[[Update], None]


@dataclass(frozen=True)
class FitContext:
    """One fit, as a strategy sees it."""

    runtime: Runtime
    spec: TrainingSpec
    schedule: FitSchedule
    scores: frozenset[str]  # the keys of the history that are a loss or a metric
    store: StateStore


class StrategyDriver(Protocol):
    """A strategy's side on the driver, for the length of one fit."""

    def most_workers(self) -> int:
        """The workers asked for, or else the slots. Raises if the fit can't run here."""

    def prepare(self, snapshot: Snapshot) -> Snapshot:
        """Put a snapshot's arrays where this strategy wants them: in memory, or in files."""

    def next_workers(self, plan: BatchPlan) -> Staffing:
        """For the next call of `train`. It may wait for them."""

    def train(
        self, data: ShardedRows, collator: Collator, start: Snapshot, on_update: OnUpdate
    ) -> None:
        """Run rounds from `start`, until the fit is finished or its workers are to change."""

    def close(self) -> None:
        """Free what the workers hold from one call of `train` to the next."""


class Strategy(Described, ABC):
    """How workers combine what they learn. It holds options only, so it can be used again."""

    workers: int | None

    @property
    def name(self) -> str:
        return type(self).__name__

    def fallback(self) -> Strategy | None:
        """What a fit goes on by if its workers can't reach each other, or the driver."""
        return None

    @abstractmethod
    def driver(self, context: FitContext) -> StrategyDriver: ...


def default_workers(
    platform: Platform,
    slots: int,
    batch_size: int,
    rows: int | None = None,
    *,
    batch_rows_per_worker: int = 1,
) -> int:
    """Choose a worker for each slot, as far as the batch and the data give each enough rows."""
    most = min(slots, batch_size // batch_rows_per_worker)
    if rows is not None:
        most = min(most, rows // platform.least_rows_per_worker)
    return max(1, most)


def workers_for(platform: Platform, plan: BatchPlan, slots: int) -> int:
    """Choose `default_workers` for a fit that has read its rows."""
    return default_workers(platform, plan.busy_workers(slots), plan.batch_size, plan.rows)
