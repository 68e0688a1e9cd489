"""Element-wise activations."""

from __future__ import annotations

import numpy as np

from sparktrain._arrays import Array
from sparktrain.nn.module import Module


class ReLU(Module):
    """`max(x, 0)`."""

    def forward(self, x: Array) -> Array:
        self._y: Array = np.maximum(x, 0)
        return self._y

    def backward(self, grad: Array) -> Array:
        passed: Array = (self._y > 0).astype(grad.dtype)
        passed *= grad
        return passed
