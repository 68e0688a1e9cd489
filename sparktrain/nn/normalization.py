"""Batch and layer normalization."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import number, whole
from sparktrain.errors import DataError
from sparktrain.kernels import normalization as kernels
from sparktrain.nn.module import Buffer, Parameter, describe_input
from sparktrain.nn.plans import BuiltIn
from sparktrain.nn.recorder import Backward, Recorder, as_matrix


class _Normalization(BuiltIn):
    """Standardizes a matrix along one axis, and then scales and shifts its columns."""

    weight: Parameter | None
    bias: Parameter | None

    def _values(self) -> list[Array | None]:
        return [one.value.ravel() if one else None for one in (self.weight, self.bias)]

    def _gradients(self) -> list[Array | None]:
        return [one.grad.ravel() if one else None for one in (self.weight, self.bias)]


class _BatchNorm(_Normalization):
    """Normalizes each channel by the batch's statistics, or outside training by running ones."""

    _dimensions: tuple[int, ...]

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        self.num_features = size = whole("num_features", num_features)
        self.eps = number("eps", eps)
        self.momentum = number("momentum", momentum, most=1)
        self.weight = Parameter(size, 1.0) if affine else None
        self.bias = Parameter(size, 0.0) if affine else None
        self.running_mean = Buffer(np.zeros(size), aggregation="MEAN")
        self.running_var = Buffer(np.ones(size), aggregation="MEAN")
        self.num_batches_tracked = Buffer(0, aggregation="ONLY_FIRST_REPLICA")

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        if getattr(x, "ndim", 0) not in self._dimensions or x.shape[1] != self.num_features:
            raise DataError(f"{self!r} can't normalize {describe_input(x)}. Change what feeds it.")
        dtype = self.replica_context.dtype
        moved = recorder.packed(np.moveaxis(x, 1, -1), dtype)
        flat = as_matrix(moved)
        y, standard = (recorder.array(flat.shape, dtype) for _ in range(2))
        inverse, mean, variance, *spare = recorder.array((5, self.num_features), dtype)
        weight, bias = self._values()
        from_batch = self.training and len(flat) > 1  # one value has no spread
        if from_batch:
            outputs = y, standard, inverse, mean, variance
            recorder.call(kernels.batch_norm, flat, weight, bias, self.eps, *outputs)
            recorder.call(self._track, mean, variance, len(flat))
        else:
            recorder.call(self._standardize_as_tracked, flat, standard, inverse)
            recorder.call(kernels.scale_and_shift, standard, weight, bias, y)

        def backward(grad: Array) -> Array:
            grad = recorder.overwritable(np.moveaxis(grad, 1, -1), dtype)
            rows, own = as_matrix(grad), self._gradients() if self.weight else spare
            if from_batch:
                recorder.call(kernels.batch_norm_gradient, rows, standard, inverse, weight, *own)
            else:
                recorder.call(kernels.affine_gradients, rows, standard, *own)
                recorder.call(kernels.scale_and_shift, rows, weight, None, rows)
                recorder.call(np.multiply, rows, inverse, rows)
            return np.moveaxis(grad, -1, 1)

        return np.moveaxis(y.reshape(moved.shape), -1, 1), backward

    def _track(self, mean: Array, variance: Array, count: int) -> None:
        unbiased = variance * (count / (count - 1))
        self.running_mean.value += self.momentum * (mean - self.running_mean.value)
        self.running_var.value += self.momentum * (unbiased - self.running_var.value)
        self.num_batches_tracked.value += 1

    def _standardize_as_tracked(self, x: Array, standard: Array, inverse: Array) -> None:
        inverse[:] = 1 / np.sqrt(self.running_var.value + self.eps)
        np.subtract(x, self.running_mean.value, out=standard)
        standard *= inverse


class BatchNorm1d(_BatchNorm):
    """Normalizes (rows, features) or (rows, channels, length) by each replica's own batch.

    The running statistics are the mean of the replicas'. A batch of one value uses them instead.
    """

    _dimensions = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for (rows, channels, height, width)."""

    _dimensions = (4,)


class LayerNorm(_Normalization):
    """Normalizes each row over its last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.shape = tuple(whole("normalized_shape", n) for n in np.atleast_1d(normalized_shape))
        self.eps = number("eps", eps)
        self.weight = Parameter(self.shape, 1.0) if elementwise_affine else None
        self.bias = Parameter(self.shape, 0.0) if elementwise_affine and bias else None

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        if getattr(x, "shape", ())[1:][-len(self.shape) :] != self.shape:
            raise DataError(f"{self!r} can't normalize {describe_input(x)}. Change what feeds it.")
        dtype = self.replica_context.dtype
        flat = as_matrix(recorder.packed(x, dtype), len(self.shape))
        y, standard = (recorder.array(flat.shape, dtype) for _ in range(2))
        inverse = recorder.array((len(flat),), dtype)
        weight, bias = self._values()
        recorder.call(kernels.layer_norm, flat, weight, bias, self.eps, y, standard, inverse)

        def backward(grad: Array) -> Array:
            grad = recorder.overwritable(grad, dtype)
            rows, own = grad.reshape(flat.shape), self._gradients()
            recorder.call(kernels.layer_norm_gradient, rows, standard, inverse, weight, *own)
            return grad

        return y.reshape(x.shape), backward
