"""The fully connected layer, and the cross network that is made of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sparktrain._util.arrays import Array, SparseBatch, SparseRows, sum_runs
from sparktrain._util.checks import whole
from sparktrain._util.described import Described
from sparktrain.errors import DataError
from sparktrain.kernels import products
from sparktrain.kernels.activations import Activation
from sparktrain.kernels.rows import merge_rows
from sparktrain.nn.activations import TakesActivation, record_activation
from sparktrain.nn.containers import Container
from sparktrain.nn.module import Parameter, describe_input
from sparktrain.nn.recorder import Backward, Recorder, as_matrix


@dataclass(frozen=True)
class FanInUniform(Described):
    """PyTorch's default first weights: uniform within 1 / sqrt(fan_in) of zero."""

    fan_in: int

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.draw_block(rng, shape, range(math.prod(shape))).reshape(shape)

    def draw_block(self, rng: np.random.Generator, shape: tuple[int, ...], block: range) -> Array:
        """Draw these elements of the flattened array."""
        bound = 1 / math.sqrt(self.fan_in)
        return rng.uniform(-bound, bound, len(block))


class Linear(TakesActivation):
    """`y = x @ weight.T + bias`, over the last axis of `x`. A wide Vector stays sparse."""

    _wanted: Callable[[], slice] | None = None

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = whole("in_features", in_features)
        self.out_features = whole("out_features", out_features)
        self.weight = Parameter((out_features, in_features), FanInUniform(in_features))
        self.bias = Parameter(out_features, FanInUniform(in_features)) if bias else None

    def record_passes(
        self, recorder: Recorder, x: Array | SparseBatch, kind: Activation = Activation.IDENTITY
    ) -> tuple[Array, Backward]:
        if isinstance(x, dict) or len(x.shape) < 2 or x.shape[-1] != self.in_features:
            raise DataError(
                f"{self!r} takes rows of {self.in_features} values, but got {describe_input(x)}. "
                "Change the layer's in_features, or what feeds it."
            )
        if isinstance(x, SparseBatch) and len(x.values) * self.out_features > math.prod(x.shape):
            x = x.to_dense()  # which is then the smaller of the two
        dtype, leading, weight = self.replica_context.dtype, x.shape[:-1], self.weight.value
        if isinstance(x, SparseBatch):
            y = recorder.array((len(x), self.out_features), dtype)
            recorder.call(self._sparse_product, x, y)
        else:
            x = as_matrix(recorder.packed(x, dtype))
            y = recorder.array((len(x), self.out_features), dtype)
            recorder.multiply(products.linear_outputs, weight, x, weight, y)
        through_activation = record_activation(recorder, kind, y, self.bias, y)

        def backward(grad: Array) -> Array | None:
            rows = through_activation(recorder.packed(grad, dtype).reshape(y.shape))
            if self.weight.trainable and isinstance(x, SparseBatch):
                self._sparse_gradient(x, rows)
            elif self.weight.trainable and isinstance(x, np.ndarray):
                recorder.multiply(
                    products.linear_weight_gradient, weight, rows, x, self.weight.grad
                )
            if not self.needs_input_gradient:
                return None
            if self._wanted is None:
                below = recorder.array(x.shape, dtype)
                recorder.multiply(products.linear_input_gradient, weight, rows, weight, below)
            else:
                below = np.zeros(x.shape, dtype)
                recorder.call(self._wanted_gradient, self._wanted, rows, below)
            return below.reshape(*leading, self.in_features)

        return y.reshape(*leading, self.out_features), backward

    def _wanted_gradient(self, wanted: Callable[[], slice], rows: Array, below: Array) -> None:
        columns = wanted()
        np.matmul(rows, self.weight.value[:, columns], out=below[:, columns])

    def _sparse_gradient(self, x: SparseBatch, rows: Array) -> None:
        terms = rows.repeat(x.counts, axis=0) * x.values[:, None]
        touched = merge_rows([SparseRows(x.columns, terms)])
        self.weight.grad.fill(0)
        self.weight.grad.T[touched.indices] = touched.rows

    def _sparse_product(self, x: SparseBatch, y: Array) -> None:
        y.fill(0)
        some = x.counts > 0
        terms = self.weight.value.T[x.columns] * x.values[:, None]
        y[some] = sum_runs(terms, (np.cumsum(x.counts) - x.counts)[some])

    def spare_gradient(self, wanted: Callable[[], slice]) -> None:
        self._wanted = wanted

    def takes_sparse(self, name: str | None) -> bool:
        return True


class CrossNetwork(Container):
    """The cross network of DCN-V2 (Wang et al. 2021), over the last axis of its input.

    Each layer computes `x = x0 * (x @ weight.T + bias) + x`, where `x0` is the network's input. So
    n layers hold the products of up to n + 1 features. They are named "0", "1" and so on.
    """

    def __init__(self, width: int, layers: int = 3) -> None:
        self.width = whole("width", width)
        numbers = range(whole("layers", layers))
        super().__init__({str(at): Linear(self.width, self.width) for at in numbers})

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        if getattr(x, "shape", ())[1:][-1:] != (self.width,):
            raise DataError(
                f"{self!r} takes rows of {self.width} values, but got {describe_input(x)}. "
                "Change the layer's width, or what feeds it."
            )
        dtype = self.replica_context.dtype
        x0 = x = recorder.packed(x, dtype)
        recorded = []
        for layer in self.named_layers.values():
            factor, through = recorder.layer(layer, x)
            crossed = recorder.combined(np.multiply, [x0, factor])
            recorder.call(np.add, crossed, x, crossed)
            recorded.append((factor, through))
            x = crossed

        def backward(grad: Array) -> Array | None:
            grad = recorder.overwritable(grad, dtype)
            product, of_x0 = (recorder.array(x0.shape, dtype) for _ in range(2))
            if self.needs_input_gradient:
                recorder.call(of_x0.fill, 0)
            for factor, through in reversed(recorded):
                if self.needs_input_gradient:
                    recorder.call(np.multiply, grad, factor, product)
                    recorder.call(np.add, of_x0, product, of_x0)
                recorder.call(np.multiply, grad, x0, product)
                if (below := through(product)) is None:
                    return None
                recorder.call(np.add, grad, below, grad)
            recorder.call(np.add, grad, of_x0, grad)
            return grad

        return x, backward

    def mark_as_first(self) -> None:
        super().mark_as_first()
        self.named_layers["0"].mark_as_first()
