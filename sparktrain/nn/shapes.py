"""Layers that only change a batch's shape."""

from __future__ import annotations

from collections.abc import Sequence

from sparktrain._util.arrays import Array
from sparktrain._util.checks import instance, whole
from sparktrain.errors import DataError
from sparktrain.nn.plans import BuiltIn
from sparktrain.nn.recorder import Backward, Recorder


class _Reshaping(BuiltIn):
    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        shape = x.shape
        return self._reshape(recorder.packed(x)), lambda grad: recorder.packed(grad).reshape(shape)

    def _reshape(self, x: Array) -> Array:
        raise NotImplementedError


class Flatten(_Reshaping):
    """Joins the axes from `start_dim` to `end_dim`. Axis 0 is the rows'."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = whole("start_dim", start_dim)
        self.end_dim = end_dim

    def _reshape(self, x: Array) -> Array:
        return x.reshape(*x.shape[: self.start_dim], -1, *x.shape[self.end_dim % x.ndim + 1 :])


class Unflatten(_Reshaping):
    """Splits axis `dim` into several: `Unflatten(1, (1, 28, 28))` makes images of flat rows."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = dim
        self.sizes = instance("unflattened_size", unflattened_size, (list, tuple), "(1, 28, 28)")

    def _reshape(self, x: Array) -> Array:
        at = self.dim % x.ndim
        try:
            return x.reshape(*x.shape[:at], *self.sizes, *x.shape[at + 1 :])
        except ValueError:
            raise DataError(f"{self!r} can't split rows of shape {x.shape[1:]}.") from None
