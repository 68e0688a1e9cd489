"""Adam and its relatives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import number
from sparktrain.errors import ConfigurationError
from sparktrain.optim.optimizer import Optimizer, Schedule, Slots, Step, add_scaled, blend


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015).

    ::

        g += weight_decay * w
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        w -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)

    On a sparse parameter it is lazy, like torch's `SparseAdam`: only touched rows change.
    """

    def __init__(
        self,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, schedule)
        if np.shape(betas) != (2,):
            raise ConfigurationError(f"betas must be a pair, such as (0.9, 0.999), not {betas!r}.")
        self.betas = tuple(number("Each of betas", beta, below=1) for beta in betas)
        self.eps = number("eps", eps)
        self.weight_decay = number("weight_decay", weight_decay)

    def slots(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        self._decay(weights, grad, step)
        correction = self._quotient(grad, state, step)
        add_scaled(weights, grad, -step.lr * correction, grad)

    def _decay(self, weights: Array, grad: Array, step: Step) -> None:
        add_scaled(grad, weights, self.weight_decay, step.scratch)

    def _quotient(self, grad: Array, state: Slots, step: Step) -> float:
        """Advance the moments. Adam's direction is then `grad` times the number returned."""
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        beta1, beta2 = self.betas
        blend(mean, grad, beta1, step.scratch)
        blend(square, np.square(grad, out=grad), beta2, grad)
        root = math.sqrt(1 - beta2**step.number)
        np.sqrt(square, out=grad)
        grad += self.eps if step.row_wise else self.eps * root
        np.divide(mean, grad, out=grad)
        return root / (1 - beta1**step.number)


class AdamW(Adam):
    """Adam with decoupled decay, `w *= 1 - lr * weight_decay` (Loshchilov and Hutter 2019)."""

    def __init__(
        self,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, schedule=schedule)

    def _decay(self, weights: Array, grad: Array, step: Step) -> None:
        if self.weight_decay:
            weights *= 1 - step.lr * self.weight_decay


class Adamax(Adam):
    """Adam on the infinity norm: `u = max(b2 * u, abs(g) + eps)` takes the place of `sqrt(v)`."""

    def __init__(
        self,
        lr: float = 2e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, schedule=schedule)

    def slots(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_inf": 0.0}

    def _quotient(self, grad: Array, state: Slots, step: Step) -> float:
        mean, largest = state["exp_avg"], state["exp_inf"]
        beta1, beta2 = self.betas
        blend(mean, grad, beta1, step.scratch)
        largest *= beta2
        np.maximum(largest, np.add(np.abs(grad, out=grad), self.eps, out=grad), out=largest)
        np.divide(mean, largest, out=grad)
        return 1 / (1 - beta1**step.number)


def cannot_overflow(optimizer: Optimizer, lr: float, factor: float, squared_norm: float) -> bool:
    """Whether a step on `factor` times a gradient is sure to leave finite weights finite.

    Adam moves a weight by at most `lr / eps` times the largest gradient. Within these limits that
    is far from float32's end, and a step can save the passes that check and undo it.
    """
    if type(optimizer) is not Adam and type(optimizer) is not AdamW:
        return False  # a subclass may do anything
    decay = optimizer.weight_decay
    only_shrinks = decay == 0 or (type(optimizer) is AdamW and lr * decay < 1)
    is_moderate = factor < 1e9 and factor * math.sqrt(squared_norm) < 1e9
    return only_shrinks and is_moderate and optimizer.eps >= 1e-10 and 0 <= lr <= 100
