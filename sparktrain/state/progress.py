"""How far a fit has come: its counters and its history."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from sparktrain._util.position import TrainingPosition
from sparktrain.objective.objective import OutputSignature

# In place of `best_entry`: a checkpoint of format 1 has best weights, but doesn't say of when.
UNRECORDED = -1


class Work(NamedTuple):
    """What one step of the ring, or one round of DistBelief, got done on all workers."""

    steps: int
    rows: int
    loss: float  # the weighted sum
    weight: float
    ended_at: float  # in seconds of training
    dropped_rows: int | None = None  # None in a fit that drops no stragglers
    staleness: int | None = None  # None in a fit whose rounds don't overlap


@dataclass
class Period:
    """Totals since the last entry of the history."""

    began: float = 0.0
    loss: float = 0.0
    weight: float = 0.0
    rows: int = 0
    extras: dict[str, float] = field(default_factory=dict)

    @property
    def mean_loss(self) -> float:
        return self.loss / self.weight if self.weight else math.nan

    def add(self, work: Work) -> None:
        self.loss += work.loss
        self.weight += work.weight
        self.rows += work.rows
        if work.dropped_rows is not None:
            self.extras["dropped_rows"] = self.extras.get("dropped_rows", 0) + work.dropped_rows
        if work.staleness is not None:
            self.extras["staleness"] = max(self.extras.get("staleness", 0), work.staleness)


@dataclass
class DeadlineState:
    """What is known of the replicas' speed, for dropping stragglers. It outlasts a round."""

    seconds: float = math.inf
    times: list[float] = field(default_factory=list)  # of all replicas, since `seconds` was set
    observations: int = 0


@dataclass
class FitProgress:
    """The part of a snapshot that is not arrays. The history only ever grows."""

    step: int = 0
    previous_step: int = 0  # where the fit was when triggers were last asked
    epoch: int = 0  # epochs finished
    epoch_step: int = 0  # steps taken in the current epoch
    seconds: float = 0.0  # spent training, by rank 0's clock
    period: Period = field(default_factory=Period)
    history: list[dict[str, float]] = field(default_factory=list)
    best_entry: int | None = None  # the entry whose weights the state keeps as the best
    judged_from: int = 0  # the first entry that early stopping looks at
    deadline: DeadlineState = field(default_factory=DeadlineState)
    signature: OutputSignature | None = None  # known from the first step on
    total_steps: int | None = None  # at most. Each round works it out anew
    loss_scale: float | None = None  # under float16, once it has left its first value
    devices: str | None = None  # what the workers compute on, in words, if they use torch

    @property
    def position(self) -> TrainingPosition:
        return TrainingPosition(
            self.step,
            self.epoch,
            self.history,
            self.epoch_step,
            self.previous_step,
            self.seconds,
            self.judged_from,
            self.total_steps,
        )

    @property
    def loss(self) -> float:
        """The mean since the last entry of the history or, just after one, that entry's."""
        if self.period.weight or not self.history:
            return self.period.mean_loss
        return self.history[-1]["loss"]

    def count(self, work: Work, steps_per_epoch: int) -> None:
        self.previous_step = self.step
        self.step += work.steps
        self.epoch_step += work.steps
        if self.epoch_step >= steps_per_epoch:
            self.epoch += 1
            self.epoch_step = 0
        self.seconds = work.ended_at
        self.period.add(work)

    def copy(self) -> FitProgress:
        return replace(
            self,
            period=copy.deepcopy(self.period),
            history=list(self.history),
            deadline=copy.deepcopy(self.deadline),
        )

    def to_json(self, known_entries: int) -> dict[str, Any]:
        """Leave out the first entries of the history, which the reader has already."""
        plain = {name: value for name, value in vars(self).items() if name != "signature"}
        return plain | {
            "period": asdict(self.period),
            "deadline": asdict(self.deadline),
            "traits": self.signature and asdict(self.signature),
            "history": self.history[known_entries:],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], known: Sequence[dict[str, float]]) -> FitProgress:
        nested: dict[str, Any] = {
            "period": Period(**data["period"]),
            "deadline": DeadlineState(**data.get("deadline", {})),
            "signature": OutputSignature(**data["traits"]) if data.get("traits") else None,
            "history": [*known, *data["history"]],
        }
        return cls(**{key: value for key, value in data.items() if key != "traits"} | nested)
