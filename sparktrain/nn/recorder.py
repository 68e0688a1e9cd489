"""What a built-in layer describes its forward and backward passes to.

A layer asks its recorder for arrays, and tells it which calls fill them. One recorder makes each
call at once. Another binds them into a plan, which later steps repeat on the same arrays. So a
layer may take views of arrays freely, but must leave all reading and writing to calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.kernels.calls import Kernel
from sparktrain.nn.module import Module

# Given the gradient of a layer's outputs, it records backward, and returns the input's or None.
Backward: TypeAlias = Callable[[Any], Any]


class Recorder:
    """Makes each call at once, in numpy."""

    plans = False

    def array(self, shape: Sequence[int], dtype: np.dtype) -> Array:
        """Packed, with any values in it."""
        return np.empty(shape, dtype)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        (function.twin if isinstance(function, Kernel) else function)(*arguments)

    def multiply(self, product: Kernel, weight: Array, *arrays: Array) -> None:
        """One of `kernels.products`, for a layer that has this weight."""
        self.call(product.twin, *arrays, None)

    def layer(self, module: Module, x: Any) -> tuple[Any, Backward]:
        return module.forward(x), module.backward

    def between_layers(self, network: Module, finished: Module | None = None) -> None:
        """`finished` is the layer that has just gone backward."""
        if tell := network.replica_context.between_layers:
            tell(finished.named_parameters().values() if finished else ())

    def overwritable(self, grad: Array, dtype: np.dtype) -> Array:
        """A gradient that is packed, and that the layer may change."""
        return self.copy(grad, dtype)

    def lent(self, grad: Array) -> Array:
        """A gradient to hand to one layer, which another will need afterward."""
        return grad

    def copy(self, x: Array, dtype: np.dtype | None = None) -> Array:
        copy = self.array(x.shape, dtype or x.dtype)
        self.call(np.copyto, copy, x, "unsafe")
        return copy

    def packed(self, x: Array, dtype: np.dtype | None = None) -> Array:
        """Only such an array is sure to be reshaped without a copy that no call renews."""
        is_right = x.flags.c_contiguous and (dtype is None or x.dtype == dtype)
        return x if is_right else self.copy(x, dtype)

    def combined(self, operation: np.ufunc, arrays: Sequence[Array]) -> Array:
        """Of one or more arrays of the same shape. It is laid out as the first is."""
        first, *others = arrays
        if not others:
            return first
        axes = memory_order(first)
        result = self.array(first.transpose(axes).shape, np.result_type(*arrays))
        result = result.transpose(np.argsort(axes))
        for at, other in enumerate(others):
            self.call(operation, result if at else first, other, result)
        return result


AT_ONCE = Recorder()


def memory_order(x: Array) -> list[int]:
    """The axes from the outermost in memory to the innermost, as for images with channels last."""
    axes = list(range(x.ndim))
    return axes if x.flags.c_contiguous else sorted(axes, key=lambda axis: -x.strides[axis])


def float_dtype(x: Array) -> np.dtype:
    """For a layer without parameters, which may be used outside any network."""
    return x.dtype if x.dtype.kind == "f" else np.result_type(x.dtype, np.float32)


def as_matrix(packed: Array, axes: int = 1) -> Array:
    """A view whose rows are the last `axes` axes."""
    split = packed.ndim - axes
    return packed.reshape(math.prod(packed.shape[:split]), math.prod(packed.shape[split:]))


def unchanged(grad: Array) -> Array:
    return grad
