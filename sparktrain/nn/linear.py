"""The fully connected layer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sparktrain._arrays import Array
from sparktrain._checks import whole
from sparktrain.errors import DataError
from sparktrain.nn.module import Module, Parameter


@dataclass(frozen=True)
class FanInUniform:
    """PyTorch's default first weights: uniform within 1 / sqrt(fan_in) of zero."""

    fan_in: int

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        bound = 1 / math.sqrt(self.fan_in)
        return rng.uniform(-bound, bound, shape)


class Linear(Module):
    """`y = x @ weight.T + bias`, over the last axis of `x`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = whole("in_features", in_features)
        self.out_features = whole("out_features", out_features)
        self.weight = Parameter((out_features, in_features), FanInUniform(in_features))
        self.bias = Parameter(out_features, FanInUniform(in_features)) if bias else None

    def forward(self, x: Array) -> Array:
        if isinstance(x, dict) or len(x.shape) < 2 or x.shape[-1] != self.in_features:
            got = (
                f"inputs named {list(x)}" if isinstance(x, dict) else f"rows of shape {x.shape[1:]}"
            )
            raise DataError(
                f"{self!r} takes rows of {self.in_features} values, but got {got}. Change the "
                "layer's in_features, or what feeds it."
            )
        self._x = x.reshape(-1, self.in_features).astype(self._context.dtype, copy=False)
        y: Array = self._x @ self.weight.value.T
        if self.bias:
            y += self.bias.value
        return y.reshape(*x.shape[:-1], self.out_features)

    def backward(self, grad: Array) -> Array | None:
        rows = grad.reshape(-1, self.out_features)
        if self.weight.trainable:
            np.matmul(rows.T, self._x, out=self.weight.grad)
        if self.bias:
            np.matmul(np.ones(len(rows), rows.dtype), rows, out=self.bias.grad)  # beats sum()
        if not self.needs_input_gradient:
            return None
        below: Array = rows @ self.weight.value
        return below.reshape(*grad.shape[:-1], self.in_features)
