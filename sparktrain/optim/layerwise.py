"""Optimizers for large batches, which scale each parameter's step by its norm."""

from __future__ import annotations

from collections.abc import Sequence

from sparktrain._arrays import Array
from sparktrain._blas import scaled_sum
from sparktrain._checks import number
from sparktrain.optim.adam import Adam
from sparktrain.optim.optimizer import Optimizer, Schedule, Update, add_scaled


class LARS(Optimizer):
    """LARS (You, Gitman and Ginsburg 2017). Where either norm is zero, `trust` is 1.

    ::

        trust = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w))
        b = momentum * b + lr * trust * (g + weight_decay * w)
        w -= b
    """

    _needs_norms = True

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

    def _slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def _direct(
        self, weights: Array, grad: Array, state: Sequence[Array], scratch: Array, update: Update
    ) -> None:
        pass

    def _apply(
        self,
        weights: Array,
        direction: Array,
        state: Sequence[Array],
        scratch: Array,
        update: Update,
        norms: tuple[float, float],
    ) -> None:
        size, slope = norms
        trust = (
            self.trust_coefficient * size / (slope + self.weight_decay * size) if all(norms) else 1
        )
        add_scaled(direction, weights, self.weight_decay, scratch)
        scaled_sum(state[0], self.momentum, direction, update.lr * trust, scratch)
        weights -= state[0]


class LAMB(Adam):
    """LAMB (You et al. 2020). Where either norm is zero, their ratio is 1.

    ::

        d = Adam's direction + weight_decay * w
        w -= lr * norm(w) / norm(d) * d
    """

    _needs_norms = True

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

    def _direct(
        self, weights: Array, grad: Array, state: Sequence[Array], scratch: Array, update: Update
    ) -> None:
        grad *= self._quotient(grad, state, scratch, update)
        add_scaled(grad, weights, self.weight_decay, scratch)

    def _apply(
        self,
        weights: Array,
        direction: Array,
        state: Sequence[Array],
        scratch: Array,
        update: Update,
        norms: tuple[float, float],
    ) -> None:
        trust = norms[0] / norms[1] if all(norms) else 1
        add_scaled(weights, direction, -update.lr * trust, direction)
