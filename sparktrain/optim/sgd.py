"""Stochastic gradient descent."""

from __future__ import annotations

from sparktrain._util.arrays import Array
from sparktrain._util.blas import scaled_sum
from sparktrain._util.checks import number
from sparktrain.errors import ConfigurationError
from sparktrain.optim.optimizer import Optimizer, Schedule, Slots, Step, add_scaled


class SGD(Optimizer):
    """Gradient descent, with optional momentum (Sutskever et al. 2013).

    ::

        g += weight_decay * w
        b = momentum * b + (1 - dampening) * g       (b = g at the first step)
        w -= lr * (g + momentum * b if nesterov else b)
    """

    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, schedule)
        self.momentum = number("momentum", momentum, below=1)
        self.dampening = number("dampening", dampening, most=1)
        self.weight_decay = number("weight_decay", weight_decay)
        self.nesterov = nesterov
        if nesterov and (not momentum or dampening):
            raise ConfigurationError(
                f"nesterov needs a momentum and no dampening, but momentum is {momentum} and "
                f"dampening is {dampening}. Try momentum=0.9."
            )

    def slots(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if self.momentum else {}

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        scratch = step.scratch
        add_scaled(grad, weights, self.weight_decay, scratch)
        direction = grad
        if self.momentum:
            velocity = state["momentum_buffer"]
            share = 1 - self.dampening if step.number > 1 else 1
            scaled_sum(velocity, self.momentum, grad, share, scratch)
            if self.nesterov:
                add_scaled(grad, velocity, self.momentum, scratch)
            else:
                direction = velocity
        add_scaled(weights, direction, -step.lr, scratch)
