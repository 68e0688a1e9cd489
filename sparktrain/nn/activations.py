"""Element-wise activations."""

from __future__ import annotations

import numpy as np

from sparktrain._arrays import Array
from sparktrain.nn.module import Module


class ReLU(Module):
    """`max(x, 0)`."""

    _zeros: Array = np.zeros(0)

    def forward(self, x: Array) -> Array:
        if self._zeros.size < x.size or self._zeros.dtype != x.dtype:
            self._zeros = np.zeros(x.size, x.dtype)  # numpy is three times slower with a scalar
        self._y: Array = np.maximum(x, self._zeros[: x.size].reshape(x.shape))
        return self._y

    def backward(self, grad: Array) -> Array:
        passed: Array = (self._y > 0).astype(grad.dtype)
        passed *= grad
        return passed
