"""A bias with an activation, their gradients, and dropout."""

from __future__ import annotations

import enum
import math

import numpy as np

from sparktrain._util.arrays import Array, shared_ones
from sparktrain.kernels.calls import kernel
from sparktrain.kernels.rows import GOLDEN, mix

_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


class Activation(enum.IntEnum):
    """The numbers are those in c/activations.c."""

    IDENTITY = 0
    RELU = 1
    TANH = 2
    SIGMOID = 3
    SILU = 4
    GELU = 5
    GELU_TANH = 6

    @property
    def keeps_slope(self) -> bool:
        """For the others, the value tells the slope."""
        return self >= Activation.SILU


@kernel(
    kind="int",
    x="real[rows, width]",
    bias="real[width] or None",
    y="out real[rows, width]",
    slope="out real[rows, width]",
)
def activate(kind: Activation, x: Array, bias: Array | None, y: Array, slope: Array) -> None:
    """`y` is the activation of `x + bias`. `slope` is written only by the kinds that keep one."""
    if bias is not None:
        x = np.add(x, bias, out=y)
    if kind.keeps_slope:
        gate = gate_at(kind, x)
        slope[...] = gated_slope(kind, x, gate)
        np.multiply(x, gate, out=y)
    elif (value := activated(kind, x, y)) is not y:
        y[...] = value


@kernel(
    kind="int",
    grad="out real[rows, width]",
    kept="real[rows, width]",
    bias_grad="out real[width] or None",
)
def activation_gradient(
    kind: Activation, grad: Array, kept: Array, bias_grad: Array | None
) -> None:
    """Multiply `grad` by the slope, and sum its rows. `kept` is the slope, or else the value."""
    if kind is not Activation.IDENTITY:
        grad *= kept if kind.keeps_slope else slope_at_value(kind, kept)
    if bias_grad is not None:
        np.matmul(shared_ones(len(grad), grad.dtype), grad, out=bias_grad)  # beats sum()


@kernel(x="real[count]", y="out real[count]", stream="uint64[3]", p="float")
def drop_out(x: Array, y: Array, stream: Array, p: float) -> None:
    """Zero each value with probability `p`, and scale the rest.

    `stream` has a key, the place of the first row in its batch, and the values in a row. A value's
    fate is a hash of the key, its row's place and its column, so backward needs no mask.
    """
    key, first_place, per_row = stream
    width = int(per_row) if 0 < per_row < len(x) else max(len(x), 1)
    places = np.arange(-(-len(x) // width), dtype=np.uint64) + first_place
    row_keys = mix(key + places * GOLDEN)[:, None]
    bits = np.arange(width, dtype=np.uint32) * np.uint32(0x9E3779B9) + row_keys.astype(np.uint32)
    bits ^= bits >> 16
    bits ^= (row_keys >> np.uint64(32)).astype(np.uint32)
    bits *= np.uint32(0x85EBCA6B)  # the finalizer of MurmurHash3
    bits ^= bits >> 13
    bits *= np.uint32(0xC2B2AE35)
    mask = (bits.reshape(-1)[: len(x)] > int(p * (2**32 - 1))).astype(y.dtype)
    mask *= 1 / (1 - p) if p < 1 else 0
    np.multiply(x, mask, out=y)


def activated(kind: Activation, x: Array, out: Array | None = None) -> Array:
    """For the kinds that keep no slope. The result may or may not be `out`."""
    if kind is Activation.RELU:
        # numpy is three times slower with a scalar.
        return np.asarray(np.maximum(x, np.zeros(x.shape[-1:], x.dtype), out=out))
    if kind is Activation.TANH:
        return np.asarray(np.tanh(x, out=out))
    return sigmoid(x) if kind is Activation.SIGMOID else x


def slope_at_value(kind: Activation, y: Array) -> Array:
    if kind is Activation.RELU:
        return y > 0
    return 1 - np.square(y) if kind is Activation.TANH else y * (1 - y)


def gate_at(kind: Activation, x: Array) -> Array:
    """The kinds that keep a slope are `x` times this."""
    if kind is Activation.SILU:
        return sigmoid(x)
    if kind is Activation.GELU_TANH:
        return sigmoid(_TANH_SCALE * x * (1 + _TANH_CUBIC * np.square(x)))
    return 0.5 + 0.5 * _erf(x * math.sqrt(0.5))


def gated_slope(kind: Activation, x: Array, gate: Array) -> Array:
    if kind is Activation.SILU:
        return gate + x * gate * (1 - gate)
    if kind is Activation.GELU_TANH:
        return gate + x * (gate * (1 - gate) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * np.square(x)))
    return gate + x * (_bell(x * math.sqrt(0.5)) / math.sqrt(2 * math.pi))


def sigmoid(x: Array) -> Array:
    y: Array = 1 / (1 + np.exp(-np.maximum(x, -40)))  # beyond that, gradients would turn denormal
    return y


def _bell(x: Array) -> Array:
    y: Array = np.exp(-np.minimum(np.square(x), 40))
    return y


def _erf(x: Array) -> Array:
    """numpy has none. In float32: Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    if x.itemsize == 8:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)
    t, series = 1 / (1 + 0.3275911 * np.abs(x)), np.zeros_like(x)
    for factor in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series += factor
        series *= t
    return np.asarray(np.copysign(1 - series * _bell(x), x))
