"""An optimizer that averages its own path, and so needs no decaying rate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import number, whole
from sparktrain.optim.adam import Adam
from sparktrain.optim.optimizer import Schedule, Slots, Step, add_scaled, blend


class Coefficients(NamedTuple):
    """The numbers of one step."""

    lr: float  # after the warm-up
    root: float  # of the correction of the squares' bias
    kept: float  # the old average's share of the new one


class AdamWScheduleFree(Adam):
    """Schedule-free AdamW (Defazio et al. 2024), for a fit whose length isn't known beforehand.

    ::

        g += l2 * w
        v = b2 * v + (1 - b2) * g**2
        z -= lr * (g / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * w)
        x += 2 / (t + 1) * (z - x)
        w = b1 * x + (1 - b1) * z

    `x` is the mean of all `z`, each weighted by its step `t`. The paper scores with `x`. Here the
    model is `w`, which lies close to it, so nothing changes between training and validation.
    The rate rises from zero over `warmup_steps`. `l2` adds a penalty to the loss, which unlike
    `weight_decay` weighs on a parameter the more, the less the rows say about it.

    A row of a sparse parameter gets few steps, so it isn't averaged: there, `w = z`.
    """

    l2 = 0.0  # for one that was pickled without it

    def __init__(
        self,
        lr: float = 2.5e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        *,
        l2: float = 0.0,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, schedule=schedule)
        self.warmup_steps = whole("warmup_steps", warmup_steps, 0)
        self.l2 = number("l2", l2)

    def slots(self) -> dict[str, float]:
        """The lead is `z - w`. Unlike `z`, it starts at zero."""
        return {"lead": 0.0, "exp_avg_sq": 0.0}

    def update(self, weights: Array, grad: Array, state: Slots, step: Step) -> None:
        lead, square, scratch = state["lead"], state["exp_avg_sq"], step.scratch
        lr, root, kept = coefficients(self, step)
        if self.l2:
            add_scaled(grad, weights, self.l2, scratch)
        blend(square, np.square(grad, out=scratch), self.betas[1], scratch)
        np.sqrt(square, out=scratch)
        scratch += self.eps * root
        grad /= scratch
        grad *= lr * root
        add_scaled(grad, weights, lr * self.weight_decay, scratch)
        # `grad` is now what z falls by. The weights go to the new z, less the new lead.
        weights += np.subtract(lead, grad, out=scratch)
        add_scaled(lead, grad, -self.betas[0], grad)
        lead *= kept
        weights -= lead


def coefficients(optimizer: AdamWScheduleFree, step: Step) -> Coefficients:
    return Coefficients(
        lr=step.lr * min(step.number / max(optimizer.warmup_steps, 1), 1),
        root=math.sqrt(1 - optimizer.betas[1] ** step.number),
        kept=0 if step.row_wise else 1 - 2 / (step.number + 1),
    )
