"""Element-wise activations."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import one_of
from sparktrain.kernels.activations import Activation, activate, activation_gradient
from sparktrain.nn.module import Parameter
from sparktrain.nn.plans import BuiltIn
from sparktrain.nn.recorder import Backward, Recorder, float_dtype, memory_order, unchanged


class Identity(BuiltIn):
    """`x` itself, such as for a branch that needs no layer."""

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        return x, unchanged


class ActivationLayer(BuiltIn):
    """The base of activations."""

    @property
    def activation_kind(self) -> Activation:
        raise NotImplementedError

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        dtype = x.dtype if self.activation_kind is Activation.RELU else float_dtype(x)
        axes = memory_order(x)
        x, back = recorder.packed(x.transpose(axes), dtype), np.argsort(axes)
        y = recorder.array(x.shape, dtype)
        through = record_activation(
            recorder, self.activation_kind, x.reshape(1, -1), None, y.reshape(1, -1)
        )

        def backward(grad: Array) -> Array:
            grad = recorder.overwritable(grad.transpose(axes), float_dtype(grad))
            through(grad.reshape(1, -1))
            return grad.transpose(back)

        return y.transpose(back), backward


class TakesActivation(BuiltIn):
    """A layer that ends by adding a bias, and can apply an activation in the same pass."""

    def record_passes(
        self, recorder: Recorder, x: Array, kind: Activation = Activation.IDENTITY
    ) -> tuple[Array, Backward]:
        raise NotImplementedError


class ReLU(ActivationLayer):
    """`max(x, 0)`. `inplace` is accepted, and has no effect."""

    activation_kind = Activation.RELU

    def __init__(self, inplace: bool = False) -> None:
        pass


class Tanh(ActivationLayer):
    """`tanh(x)`."""

    activation_kind = Activation.TANH


class Sigmoid(ActivationLayer):
    """`1 / (1 + exp(-x))`."""

    activation_kind = Activation.SIGMOID


class SiLU(ActivationLayer):
    """`x * sigmoid(x)`."""

    activation_kind = Activation.SILU


class GELU(ActivationLayer):
    """`x` times the normal distribution's CDF at `x`, or its "tanh" approximation."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = one_of("approximate", approximate, ("none", "tanh"))

    @property
    def activation_kind(self) -> Activation:
        return Activation.GELU_TANH if self.approximate == "tanh" else Activation.GELU


def record_activation(
    recorder: Recorder, kind: Activation, x: Array, bias: Parameter | None, y: Array
) -> Backward:
    """On packed matrices. But for the identity, backward overwrites the gradient."""
    is_idle = kind is Activation.IDENTITY and not bias
    kept = recorder.array(y.shape, y.dtype) if kind.keeps_slope else y
    if not is_idle:
        recorder.call(activate, kind, x, bias and bias.value, y, kept)

    def backward(grad: Array) -> Array:
        if not is_idle:
            recorder.call(activation_gradient, kind, grad, kept, bias and bias.grad)
        return grad

    return backward
