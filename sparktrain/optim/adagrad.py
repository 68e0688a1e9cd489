"""Adagrad."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparktrain._arrays import Array
from sparktrain._checks import number
from sparktrain.optim.optimizer import Optimizer, Schedule, Update, add_scaled


class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer 2011).

    ::

        g += weight_decay * w
        s += g**2
        w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
    """

    def __init__(
        self,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, schedule)
        self.lr_decay = number("lr_decay", lr_decay)
        self.weight_decay = number("weight_decay", weight_decay)
        self.initial_accumulator_value = number(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.eps = number("eps", eps)

    def _slots(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def _update(
        self, weights: Array, grad: Array, state: Sequence[Array], scratch: Array, update: Update
    ) -> None:
        (total,) = state
        add_scaled(grad, weights, self.weight_decay, scratch)
        total += np.square(grad, out=scratch)
        np.sqrt(total, out=scratch)
        scratch += self.eps
        grad /= scratch
        add_scaled(weights, grad, -update.lr / (1 + (update.step - 1) * self.lr_decay), grad)
