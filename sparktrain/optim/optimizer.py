"""What an optimizer is: a rule that updates any span of weights in place, from explicit state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, aligned_full
from sparktrain._util.blas import scaled_sum
from sparktrain._util.checks import instance, number
from sparktrain._util.described import Described
from sparktrain._util.position import TrainingPosition


class Schedule(Described):
    """The base of learning-rate schedules. A subclass defines `rate`."""

    def rate(self, base: float, position: TrainingPosition) -> float:
        """The rate of the next step, for an optimizer whose `lr` is `base`.

        It may depend only on its arguments, so that a schedule has no state to save.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rate(base, position).")

    def monitors(self) -> Sequence[str]:
        """The keys of the history that it reads. A fit that never measures one is refused."""
        return ()


class Step(NamedTuple):
    """What an optimizer is told of the step that it takes."""

    number: int  # from 1
    lr: float
    scratch: Array  # as long as the weights, for temporaries
    row_wise: bool = False  # the arrays are the touched rows of a sparse parameter


class Slots(dict[str, Array]):
    """An optimizer's state for a span of weights. Assigning to a slot writes into its array."""

    def __setitem__(self, slot: str, values: Array) -> None:
        if values is not self[slot]:
            self[slot][...] = values


class Optimizer(Described):
    """The base of optimizers. A subclass defines `update`, and `slots` if it has state.

    An optimizer holds settings only, so it can be used again.
    """

    is_foreign = False
    """True for another library's, which needs whole parameters and keeps its own state."""

    def __init__(self, lr: float, schedule: Schedule | None = None) -> None:
        self.lr = number("lr", lr)
        self.schedule = schedule and instance("schedule", schedule, Schedule, "optim.StepLR(10)")

    def slots(self) -> dict[str, float]:
        """The state that each weight has: each slot's name, and its first value."""
        return {}

    @property
    def row_slots(self) -> tuple[str, ...]:
        """The slots of which a sparse parameter has only one number for each row."""
        return ()

    def slots_for_weights(self, weights: Array) -> dict[str, Array]:
        """The slots that must start otherwise, if these first weights are to be built on."""
        return {}

    @property
    def slot_count(self) -> int:
        """The size of its state, as a multiple of that of the weights."""
        return len(self.slots())

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        """Change `weights` and `state` in place, element by element. It may overwrite `grad`.

        The arrays are flat and equally long. They are any span of the weights: a block of one
        rank's slice, or the rows of a sparse parameter that the step touched.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(weights, grad, state, step)."
        )


def scheduled_rate(optimizer: Optimizer, position: TrainingPosition) -> float:
    if optimizer.schedule is None:
        return optimizer.lr
    return float(optimizer.schedule.rate(optimizer.lr, position))


def fresh_state(optimizer: Optimizer, weights: Array) -> Slots:
    firsts = optimizer.slots().items()
    return Slots({slot: np.full_like(weights, first) for slot, first in firsts})


def fresh_table_state(optimizer: Optimizer, table: Array) -> Slots:
    def fresh(slot: str, first: float) -> Array:
        like = table.reshape(len(table), -1)[:, :1] if slot in optimizer.row_slots else table
        is_on_host = isinstance(like, np.ndarray)
        return (
            aligned_full(like.shape, first, like.dtype) if is_on_host else np.full_like(like, first)
        )

    return Slots({slot: fresh(slot, first) for slot, first in optimizer.slots().items()})


def add_scaled(target: Array, source: Array, factor: float, scratch: Array) -> None:
    """`target += factor * source`, with no temporary. `scratch` may be `source`."""
    if factor:
        scaled_sum(target, 1, source, factor, scratch)


def blend(average: Array, sample: Array, beta: float, scratch: Array) -> None:
    """`average = beta * average + (1 - beta) * sample`. `scratch` may be `sample`."""
    scaled_sum(average, beta, sample, 1 - beta, scratch)
