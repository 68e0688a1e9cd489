"""Adagrad, and the optimizers that grew from it."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.blas import scaled_sum
from sparktrain._util.checks import number, one_of
from sparktrain.optim.optimizer import Optimizer, Schedule, Slots, Step, add_scaled, blend

_LEAST_BETA = 1e-12  # or a weight that never had a gradient would be 0 / 0


class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer 2011).

    ::

        g += weight_decay * w
        s += g**2
        w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Args:
        rowwise: Whether each row of a sparse table has one `s`, which gains the mean of its `g**2`,
            as in FBGEMM. A table then takes about half the memory. Dense weights keep their own.
    """

    rowwise = False

    def __init__(
        self,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        rowwise: bool = False,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, schedule)
        self.lr_decay = number("lr_decay", lr_decay)
        self.weight_decay = number("weight_decay", weight_decay)
        self.initial_accumulator_value = number(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.eps = number("eps", eps)
        self.rowwise = one_of("rowwise", rowwise, (True, False))

    @property
    def row_slots(self) -> tuple[str, ...]:
        return ("sum",) if self.rowwise else ()

    def slots(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        scratch = step.scratch
        total = state["sum"]
        add_scaled(grad, weights, self.weight_decay, scratch)
        if len(total) < len(weights):  # it has one number for each row
            rows = grad.reshape(len(total), -1)
            total += np.square(rows).sum(axis=1) / rows.shape[1]
            rows /= (np.sqrt(total) + self.eps)[:, None]
        else:
            total += np.square(grad, out=scratch)
            np.sqrt(total, out=scratch)
            scratch += self.eps
            grad /= scratch
        add_scaled(weights, grad, -step.lr / (1 + (step.number - 1) * self.lr_decay), grad)


class RMSprop(Optimizer):
    """RMSprop (Hinton 2012; centered, Graves 2013).

    ::

        g += weight_decay * w
        v = alpha * v + (1 - alpha) * g**2        (centered: less the square of g's running mean)
        b = momentum * b + g / (sqrt(v) + eps)
        w -= lr * b
    """

    def __init__(
        self,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, schedule)
        self.alpha = number("alpha", alpha, below=1)
        self.eps = number("eps", eps)
        self.weight_decay = number("weight_decay", weight_decay)
        self.momentum = number("momentum", momentum, below=1)
        self.centered = bool(centered)

    def slots(self) -> dict[str, float]:
        slots = {"square_avg": 0.0}
        if self.centered:
            slots["grad_avg"] = 0.0
        if self.momentum:
            slots["momentum_buffer"] = 0.0
        return slots

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        scratch = step.scratch
        add_scaled(grad, weights, self.weight_decay, scratch)
        variance = state["square_avg"]
        blend(variance, np.square(grad, out=scratch), self.alpha, scratch)
        if self.centered:
            blend(state["grad_avg"], grad, self.alpha, scratch)
            variance = np.subtract(variance, np.square(state["grad_avg"], out=scratch), out=scratch)
            np.maximum(variance, 0, out=variance)
        np.sqrt(variance, out=scratch)
        scratch += self.eps
        grad /= scratch
        direction = grad
        if self.momentum:
            direction = state["momentum_buffer"]
            scaled_sum(direction, self.momentum, grad, 1, scratch)
        add_scaled(weights, direction, -step.lr, scratch)


class Adadelta(Optimizer):
    """Adadelta (Zeiler 2012).

    ::

        g += weight_decay * w
        v = rho * v + (1 - rho) * g**2
        d = g * sqrt((u + eps) / (v + eps))
        u = rho * u + (1 - rho) * d**2
        w -= lr * d
    """

    def __init__(
        self,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, schedule)
        self.rho = number("rho", rho, most=1)
        self.eps = number("eps", eps)
        self.weight_decay = number("weight_decay", weight_decay)

    def slots(self) -> dict[str, float]:
        return {"square_avg": 0.0, "acc_delta": 0.0}

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        scratch = step.scratch
        square, moved = state["square_avg"], state["acc_delta"]
        add_scaled(grad, weights, self.weight_decay, scratch)
        blend(square, np.square(grad, out=scratch), self.rho, scratch)
        grad *= np.sqrt(np.add(moved, self.eps, out=scratch), out=scratch)
        grad /= np.sqrt(np.add(square, self.eps, out=scratch), out=scratch)
        blend(moved, np.square(grad, out=scratch), self.rho, scratch)
        add_scaled(weights, grad, -step.lr, grad)


class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al. 2013, algorithm 1), whose `l1` makes weights exactly zero.

    ::

        z += g - (sqrt(n + g**2) - sqrt(n)) / lr * w
        n += g**2
        w = -sign(z) * max(abs(z) - l1, 0) / ((beta + sqrt(n)) / lr + l2)

    Weights that are given, by `initial=` or by a torch module, start with the `z` that yields them.
    Those that a layer draws at random start with a `z` of zero as in the paper, so they can vanish.
    """

    def __init__(
        self,
        lr: float = 0.1,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, schedule)
        self.beta = number("beta", beta)
        self.l1 = number("l1", l1)
        self.l2 = number("l2", l2)

    def slots(self) -> dict[str, float]:
        return {"z": 0.0, "n": 0.0}

    def slots_for_weights(self, weights: Array) -> dict[str, Array]:
        return {"z": self._z_of(weights, 0, self.lr or 1)}

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        if not step.lr:
            return
        z, n = state["z"], state["n"]
        old_root = np.sqrt(n, out=step.scratch)
        # The weights decide: the rate may have changed, or DistBelief may have averaged them.
        implied = self._z_of(weights, old_root, step.lr) * (z != 0)
        z[...] = implied + np.clip(z, -self.l1, self.l1) * (weights == 0)
        z += grad
        n += np.square(grad, out=grad)
        root = np.sqrt(n, out=grad)
        old_root -= root
        old_root *= weights
        add_scaled(z, old_root, 1 / step.lr, old_root)
        np.clip(z, -self.l1, self.l1, out=weights)
        weights -= z
        weights /= self._curvature(root, step.lr)

    def _z_of(self, weights: Array, root: Array | float, lr: float) -> Array:
        z: Array = -(weights * self._curvature(root, lr) + np.sign(weights) * self.l1)
        return z

    def _curvature(self, root: Array | float, lr: float) -> Array | float:
        return (root + max(self.beta, _LEAST_BETA)) / lr + self.l2
