"""Convolution and pooling.

Arrays have PyTorch's shape, (rows, channels, height, width), but these layers lay their results
out with channels last, so that a window is a few long runs of memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparktrain._util.arrays import Array
from sparktrain._util.checks import one_of, whole
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.kernels.activations import Activation
from sparktrain.nn.activations import TakesActivation, record_activation
from sparktrain.nn.linear import FanInUniform
from sparktrain.nn.module import Module, Parameter, describe_input
from sparktrain.nn.plans import BuiltIn
from sparktrain.nn.recorder import Backward, Recorder, as_matrix, float_dtype

Size = int | Sequence[int]
Pair = tuple[int, int]
_PATCH_BYTES = 512 * 1024  # patches are made a few images at a time, and used while in the cache


class Conv2d(TakesActivation):
    """A convolution over (rows, channels, height, width). `padding` may be "same" or "valid"."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if groups != 1:
            raise ConfigurationError(f"Conv2d has no groups={groups}. Use st.TorchModule.")
        self.in_channels = whole("in_channels", in_channels)
        self.out_channels = whole("out_channels", out_channels)
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.stride = _pair("stride", stride)
        self.dilation = _pair("dilation", dilation)
        self._reach = [d * (k - 1) for k, d in zip(self.kernel_size, self.dilation, strict=True)]
        if isinstance(padding, str):
            same = one_of("padding", padding, ("same", "valid")) == "same"
            self._margins = [(n // 2, n - n // 2) if same else (0, 0) for n in self._reach]
        else:
            self._margins = [(n, n) for n in _pair("padding", padding, 0)]
        first = FanInUniform(in_channels * self.kernel_size[0] * self.kernel_size[1])
        self.weight = Parameter((out_channels, in_channels, *self.kernel_size), first)
        self.bias = Parameter(out_channels, first) if bias else None

    @property
    def margins(self) -> list[Pair]:
        """The padding before and after each axis of an image."""
        return self._margins

    def record_passes(
        self, recorder: Recorder, x: Array, kind: Activation = Activation.IDENTITY
    ) -> tuple[Array, Backward]:
        dtype = self.replica_context.dtype
        x = _channels_last(self, x, self.in_channels)
        padded = _pad(recorder, x, dtype, self._margins, 0)
        windows = _windows(self, padded, self.kernel_size, self.stride, self.dilation)
        y = _correlate(recorder, windows, self.weight.value.transpose(2, 3, 1, 0))
        matrix = as_matrix(y)
        through_activation = record_activation(recorder, kind, matrix, self.bias, matrix)

        def backward(grad: Array) -> Array | None:
            grad = recorder.packed(grad.transpose(0, 2, 3, 1), dtype)
            through_activation(as_matrix(grad))
            if self.weight.trainable:
                self._weight_gradient(recorder, windows, grad)
            if not self.needs_input_gradient:
                return None
            return self._input_gradient(recorder, grad, x.shape[1:3])

        return y.transpose(0, 3, 1, 2), backward

    def _weight_gradient(self, recorder: Recorder, windows: Array, grad: Array) -> None:
        total = recorder.array((*windows.shape[3:], self.out_channels), grad.dtype)
        matrix = as_matrix(total)
        term = recorder.array(matrix.shape, grad.dtype)
        recorder.call(total.fill, 0)
        for rows, patches in _patches(recorder, windows):
            recorder.call(np.matmul, patches.T, as_matrix(grad[rows]), term)
            recorder.call(np.add, matrix, term, matrix)
        recorder.call(np.copyto, self.weight.grad, total.transpose(3, 2, 0, 1))

    def _input_gradient(self, recorder: Recorder, grad: Array, sizes: Sequence[int]) -> Array:
        """The gradient, spread out by the stride, correlated with the kernel turned around."""
        spans = list(zip(self._margins, sizes, self._reach, strict=True))
        extents = (sum(margins) + size + n for margins, size, n in spans)
        spread = recorder.array((len(grad), *extents, self.out_channels), grad.dtype)
        places = zip(self._reach, grad.shape[1:3], self.stride, strict=True)
        spaced = spread[(slice(None), *(slice(n, n + count * by, by) for n, count, by in places))]
        recorder.call(spread.fill, 0)
        recorder.call(np.copyto, spaced, grad)
        needed = spread[(slice(None), *(slice(at, at + size + n) for (at, _), size, n in spans))]
        windows = _windows(self, needed, self.kernel_size, (1, 1), self.dilation)
        turned = self.weight.value[:, :, ::-1, ::-1].transpose(2, 3, 0, 1)
        return _correlate(recorder, windows, turned).transpose(0, 3, 1, 2)


class _Pool2d(BuiltIn):
    """A layer that reduces each window of an image to one value."""

    _fill: float

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else _pair("stride", stride)
        self.padding = _pair("padding", padding, 0)
        if any(2 * n > k for n, k in zip(self.padding, self.kernel_size, strict=True)):
            raise ConfigurationError(f"{self!r} may pad by at most half of its kernel_size.")

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        x = _channels_last(self, x)
        dtype = float_dtype(x)
        padded = _pad(recorder, x, dtype, [(n, n) for n in self.padding], self._fill)
        # What each place in the window sees, one place after another along the first axis.
        windows = _windows(self, padded, self.kernel_size, self.stride, (1, 1))
        seen = recorder.copy(windows.transpose(3, 4, 0, 1, 2, 5))
        seen = seen.reshape(math.prod(self.kernel_size), *seen.shape[2:])
        y = recorder.array(seen.shape[1:], dtype)
        recorder.call(self._reduce, seen, y)

        def backward(grad: Array) -> Array:
            grad = recorder.overwritable(grad.transpose(0, 2, 3, 1), dtype)
            below = recorder.array(padded.shape, dtype)
            recorder.call(below.fill, 0)
            (down, across), (top, left) = self.stride, self.padding
            overlapping = down < self.kernel_size[0] or across < self.kernel_size[1]
            shares = self._shares(recorder, seen, y, grad)
            for (row, column), share in zip(np.ndindex(self.kernel_size), shares, strict=True):
                target = below[:, row::down, column::across][:, : y.shape[1], : y.shape[2]]
                if overlapping:
                    recorder.call(np.add, target, share, target)
                else:
                    recorder.call(np.copyto, target, share)
            return below[:, top : top + x.shape[1], left : left + x.shape[2]].transpose(0, 3, 1, 2)

        return y.transpose(0, 3, 1, 2), backward

    def _reduce(self, seen: Array, y: Array) -> None:
        raise NotImplementedError

    def _shares(self, recorder: Recorder, seen: Array, y: Array, grad: Array) -> Iterator[Array]:
        """The gradient of each place in the window. It overwrites `grad`."""
        raise NotImplementedError


class MaxPool2d(_Pool2d):
    """The largest value of each window. Of equal ones, the first gets the gradient."""

    _fill = -np.inf

    def _reduce(self, seen: Array, y: Array) -> None:
        seen.max(axis=0, out=y)

    def _shares(self, recorder: Recorder, seen: Array, y: Array, grad: Array) -> Iterator[Array]:
        share = recorder.array(y.shape, y.dtype)
        for place in seen:
            recorder.call(np.equal, place, y, share)
            recorder.call(np.multiply, share, grad, share)
            recorder.call(np.subtract, grad, share, grad)
            yield share


class AvgPool2d(_Pool2d):
    """The mean of each window, padding included."""

    _fill = 0.0

    def _reduce(self, seen: Array, y: Array) -> None:
        seen.mean(axis=0, out=y)

    def _shares(self, recorder: Recorder, seen: Array, y: Array, grad: Array) -> Iterator[Array]:
        recorder.call(np.divide, grad, len(seen), grad)
        return itertools.repeat(grad, len(seen))


def _pair(name: str, value: Size, least: int = 1) -> Pair:
    both = list(value) if isinstance(value, list | tuple) else [value] * 2
    if len(both) != 2:
        raise ConfigurationError(f"{name} must be a number or a pair, not {value!r}.")
    return whole(name, both[0], least), whole(name, both[1], least)


def _channels_last(layer: Module, x: Array, channels: int | None = None) -> Array:
    if not isinstance(x, np.ndarray) or x.ndim != 4 or channels not in (None, x.shape[1]):
        raise DataError(
            f"{layer!r} takes rows of shape ({channels or 'channels'}, height, width), but got "
            f"{describe_input(x)}. nn.Unflatten makes images of flat rows."
        )
    return x.transpose(0, 2, 3, 1)


def _pad(
    recorder: Recorder, x: Array, dtype: np.dtype, margins: Sequence[Pair], fill: float
) -> Array:
    (top, bottom), (left, right) = margins
    if not top + bottom + left + right:
        return x if x.dtype == dtype else recorder.copy(x, dtype)
    rows, height, width, channels = x.shape
    padded = recorder.array((rows, top + height + bottom, left + width + right, channels), dtype)
    recorder.call(padded.fill, fill)
    recorder.call(np.copyto, padded[:, top : top + height, left : left + width], x)
    return padded


def _windows(layer: Module, x: Array, kernel: Pair, stride: Pair, dilation: Pair) -> Array:
    """A view of shape (rows, height, width, the kernel's height, its width, channels)."""
    extent = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    if x.shape[1] < extent[0] or x.shape[2] < extent[1]:
        raise DataError(f"{layer!r} is larger than its images of {x.shape[1:3]}. Pad them.")
    view = sliding_window_view(x, extent, axis=(1, 2))
    view = view[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    return np.asarray(view.transpose(0, 1, 2, 4, 5, 3))


def _patches(recorder: Recorder, windows: Array) -> Iterator[tuple[slice, Array]]:
    """Some of the images, and a matrix with a row for each of their windows, until the next."""
    images = max(1, _PATCH_BYTES // windows[0].nbytes)
    room = recorder.array((windows[:images].size,), windows.dtype)
    along_lines = windows.shape[-1] == 1  # that is then where the long runs lie
    for start in range(0, len(windows), images):
        part = windows[rows := slice(start, start + images)]
        part = part.transpose(3, 4, 5, 0, 1, 2) if along_lines else part
        copy = room[: part.size].reshape(part.shape)
        recorder.call(np.copyto, copy, part)
        yield rows, as_matrix(copy, 3).T if along_lines else as_matrix(copy, 3)


def _correlate(recorder: Recorder, windows: Array, kernel: Array) -> Array:
    matrix = as_matrix(recorder.packed(kernel))
    y = recorder.array((*windows.shape[:3], matrix.shape[1]), matrix.dtype)
    for rows, patches in _patches(recorder, windows):
        recorder.call(np.matmul, patches, matrix, as_matrix(y[rows]))
    return y
