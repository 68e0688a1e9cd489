"""Dropout."""

from __future__ import annotations

import numpy as np

from sparktrain._arrays import Array
from sparktrain._checks import number
from sparktrain.nn.module import Module


class Dropout(Module):
    """In training, zeroes each value with probability `p` and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = number("Dropout's p", p, most=1)

    def forward(self, x: Array) -> Array:
        self._mask: Array | None = None
        if self.training and self.p:
            self._mask = (self.rng.random(x.shape, np.float32) >= self.p).astype(
                self._context.dtype
            )
            self._mask *= 1 / (1 - self.p) if self.p < 1 else 0
        return self.backward(x)

    def backward(self, grad: Array) -> Array:
        return grad if self._mask is None else grad * self._mask
