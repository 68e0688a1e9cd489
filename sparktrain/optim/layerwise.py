"""Optimizers for large batches, which scale each parameter's step by its norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.blas import scaled_sum
from sparktrain._util.checks import number
from sparktrain.optim.adam import Adam
from sparktrain.optim.optimizer import Optimizer, Schedule, Slots, Step, add_scaled


class Norms(NamedTuple):
    """Of one whole parameter, over all ranks."""

    weights: float
    direction: float


class LayerwiseOptimizer(Optimizer):
    """An optimizer that works in two passes, so that ranks can sum the norms between them."""

    def find_direction(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        """Leave the direction in `grad`. By default it is the gradient."""

    def apply_direction(
        self, weights: Array, direction: Array, state: Slots, step: Step, norms: Norms
    ) -> None:
        raise NotImplementedError

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        """Both passes, for all of one parameter."""
        self.find_direction(weights, grad, state, step)
        norms = Norms(float(np.linalg.norm(weights)), float(np.linalg.norm(grad)))
        self.apply_direction(weights, grad, state, step, norms)


class LARS(LayerwiseOptimizer):
    """LARS (You, Gitman and Ginsburg 2017). Where either norm is zero, `trust` is 1.

    ::

        trust = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w))
        b = momentum * b + lr * trust * (g + weight_decay * w)
        w -= b
    """

    def __init__(
        self,
        lr: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust_coefficient: float = 1e-3,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, schedule)
        self.momentum = number("momentum", momentum, below=1)
        self.weight_decay = number("weight_decay", weight_decay)
        self.trust_coefficient = number("trust_coefficient", trust_coefficient)

    def slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def apply_direction(
        self, weights: Array, direction: Array, state: Slots, step: Step, norms: Norms
    ) -> None:
        size, slope = norms
        trust = (
            self.trust_coefficient * size / (slope + self.weight_decay * size) if all(norms) else 1
        )
        add_scaled(direction, weights, self.weight_decay, step.scratch)
        velocity = state["momentum_buffer"]
        scaled_sum(velocity, self.momentum, direction, step.lr * trust, step.scratch)
        weights -= velocity


class LAMB(LayerwiseOptimizer, Adam):
    """LAMB (You et al. 2020). Where either norm is zero, their ratio is 1.

    ::

        d = Adam's direction + weight_decay * w
        w -= lr * norm(w) / norm(d) * d
    """

    def __init__(
        self,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, schedule=schedule)

    def find_direction(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        grad *= self._quotient(grad, state, step)
        add_scaled(grad, weights, self.weight_decay, step.scratch)

    def apply_direction(
        self, weights: Array, direction: Array, state: Slots, step: Step, norms: Norms
    ) -> None:
        trust = norms.weights / norms.direction if all(norms) else 1
        add_scaled(weights, direction, -step.lr * trust, direction)
