"""Losses. Each gives a value a row; the trainer weighs the rows and takes the global mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array
from sparktrain._util.checks import number, one_of
from sparktrain._util.described import Described
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.kernels.losses import ErrorLoss, binary_cross_entropy, cross_entropy, error_loss

_MOST_EXPONENT = 30.0  # its power is 1e13, whose square a float32 still holds


class Loss(Described):
    """The base of losses. A subclass defines `__call__`."""

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        """Each row's loss, and its gradient with respect to that row's outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(outputs, labels).")

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        """Raise `st.DataError` if labels don't suit outputs with this shape a row."""

    def denominator_weights(self, labels: Array) -> Array | None:
        """What each row adds to the mean's denominator, if not 1."""
        return None


class CrossEntropyLoss(Loss):
    """`-log softmax(outputs)[label]`, for logits and class numbers from 0.

    Args:
        weight: One for each class. As in PyTorch, the mean is over the labels' weights.
    """

    def __init__(self, weight: ArrayLike | None = None, *, label_smoothing: float = 0.0) -> None:
        self.weight = _weights("weight", weight)
        self.label_smoothing = number("label_smoothing", label_smoothing, most=1)

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        outputs = _packed_floats(outputs)
        labels = np.ascontiguousarray(class_numbers(labels))
        weight = None if self.weight is None else self.weight.astype(outputs.dtype)
        losses, gradient = np.empty(len(outputs), outputs.dtype), np.empty_like(outputs)
        cross_entropy(outputs, labels, weight, self.label_smoothing, losses, gradient)
        return losses, gradient

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        if len(output_shape) != 1 or output_shape[0] < 2:
            raise DataError(
                "CrossEntropyLoss needs an output for each of two or more classes, but a row's "
                f"outputs have shape {output_shape}. Resize the last layer."
            )
        if self.weight is not None and self.weight.shape != output_shape:
            raise DataError(f"there are {output_shape[0]} classes, but {self.weight.size} weights.")
        check_classes(labels, output_shape[0], "CrossEntropyLoss")

    def denominator_weights(self, labels: Array) -> Array | None:
        return None if self.weight is None else self.weight[class_numbers(labels)]


class _ElementWise(Loss):
    """The mean over a row's outputs of a loss for each."""

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        outputs = _packed_floats(outputs)
        wanted = np.ascontiguousarray(targets(labels, outputs))
        losses, gradient = self._each(outputs, wanted)
        if losses.shape[1] == 1:
            return losses[:, 0], gradient.reshape(outputs.shape)
        gradient /= losses.shape[1]
        return losses.mean(axis=1), gradient.reshape(outputs.shape)

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        check_targets(labels, output_shape, type(self).__name__)

    def _each(self, outputs: Array, wanted: Array) -> tuple[Array, Array]:
        """The losses and their gradients, each as a new matrix with the same rows."""
        raise NotImplementedError


class BCEWithLogitsLoss(_ElementWise):
    """Binary cross-entropy from logits: one output and label a row, or several for multi-label.

    Args:
        weight: A factor for each output.
        pos_weight: A factor for each output's positive labels.
    """

    def __init__(self, weight: ArrayLike | None = None, *, pos_weight: ArrayLike | None = None):
        self.weight, self.pos_weight = (
            _weights("weight", weight),
            _weights("pos_weight", pos_weight),
        )

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        super().check(labels, output_shape)
        if (wrong := labels[(labels < 0) | (labels > 1)]).size:
            raise DataError(f"the label {wrong[0]:g} is out of range: {self!r} needs 0 to 1.")

    def _each(self, outputs: Array, wanted: Array) -> tuple[Array, Array]:
        def for_each_output(factors: Array) -> Array:
            return np.broadcast_to(factors, outputs.shape[1:] or 1).astype(outputs.dtype).ravel()

        pos_weight = None if self.pos_weight is None else for_each_output(self.pos_weight)
        given, labels, losses, gradient = _matrices(outputs, wanted)
        binary_cross_entropy(given, labels, pos_weight, losses, gradient)
        if self.weight is not None:
            weight = for_each_output(self.weight)
            losses *= weight
            gradient *= weight
        return losses, gradient


class _OfError(_ElementWise):
    """A function of `output - label`."""

    _kind: ErrorLoss

    def _each(self, outputs: Array, wanted: Array) -> tuple[Array, Array]:
        given, labels, losses, gradient = _matrices(outputs, wanted)
        error_loss(self._kind, given, labels, getattr(self, "delta", 0.0), losses, gradient)
        return losses, gradient


class MSELoss(_OfError):
    """The mean over a row's outputs of `(output - label) ** 2`."""

    _kind = ErrorLoss.SQUARED


class L1Loss(_OfError):
    """The mean over a row's outputs of `abs(output - label)`."""

    _kind = ErrorLoss.ABSOLUTE


class HuberLoss(_OfError):
    """Half the squared error up to `delta`, and linear beyond."""

    _kind = ErrorLoss.HUBER

    def __init__(self, *, delta: float = 1.0) -> None:
        self.delta = number("delta", delta)


class PinballLoss(Loss):
    """The loss whose least is at a quantile: one label a row, and an output for each quantile.

    It is the mean over the outputs of `max(q * error, (q - 1) * error)`, where `error` is
    `label - output`.
    """

    def __init__(self, quantiles: float | Sequence[float] = 0.5) -> None:
        self.quantiles = checked_quantiles(quantiles)

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        given = _packed_floats(outputs).reshape(len(outputs), -1)
        excess = given - labels.reshape(-1, 1).astype(given.dtype, copy=False)
        gradient = ((excess > 0) - np.array(self.quantiles, given.dtype)) / len(self.quantiles)
        return np.einsum("ij,ij->i", excess, gradient), gradient.reshape(outputs.shape)

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        if (labels[0].size, math.prod(output_shape)) != (1, len(self.quantiles)):
            raise DataError(
                f"the quantiles {self.quantiles} need one label a row and an output each, but a "
                f"row has {labels[0].size} labels and {math.prod(output_shape)} outputs. Resize "
                "the last layer."
            )


class PoissonNLLLoss(_ElementWise):
    """`exp(output) - label * output`, for counts. Beyond 30, `exp` goes on along its tangent.

    Args:
        log_input: If false, the outputs are the means themselves, and the loss is
            `output - label * log(output + eps)`.
        full: Whether to add Stirling's approximation of `log(label!)`.
    """

    def __init__(self, log_input: bool = True, full: bool = False, *, eps: float = 1e-8) -> None:
        self.log_input = one_of("log_input", log_input, (True, False))
        self.full, self.eps = one_of("full", full, (True, False)), number("eps", eps)

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        super().check(labels, output_shape)
        check_tweedie_labels(labels, 1, self)

    def _each(self, outputs: Array, wanted: Array) -> tuple[Array, Array]:
        given, labels = outputs.reshape(len(outputs), -1), wanted.reshape(len(outputs), -1)
        if self.log_input:
            means, slopes = _tamed_exp(given, _MOST_EXPONENT)
            losses, gradient = means - labels * given, slopes - labels
        else:
            losses = given - labels * np.log(given + self.eps)
            gradient = 1 - labels / (given + self.eps)
        if self.full:
            large = np.maximum(labels, 1)
            losses += (labels > 1) * (large * np.log(large) - large + np.log(2 * np.pi * large) / 2)
        return losses, gradient


class TweedieLoss(_ElementWise):
    """The Tweedie deviance, for outputs that are the logarithms of the means.

    Beyond an exponent of 30, `exp` goes on along its tangent, so that nothing overflows.

    Args:
        power: The variance grows with this power of the mean. 1 is Poisson's distribution and 2
            the gamma distribution. Those in between have many zeros, and a long tail.
    """

    def __init__(self, power: float = 1.5) -> None:
        self.power = number("power", power, 1, most=2)

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        super().check(labels, output_shape)
        check_tweedie_labels(labels, self.power, self)

    def _each(self, outputs: Array, wanted: Array) -> tuple[Array, Array]:
        losses, gradient = tweedie_deviance(outputs, wanted, self.power, _MOST_EXPONENT)
        return losses, gradient.astype(outputs.dtype)


def tweedie_deviance(
    log_means: Array, labels: Array, power: float, most_exponent: float
) -> tuple[Array, Array]:
    """Each deviance and its gradient, as matrices of float64, since their terms nearly cancel."""
    z, y = (one.reshape(len(one), -1).astype(np.float64) for one in (log_means, labels))
    if power == 1:
        means, slopes = _tamed_exp(z, most_exponent)
        return 2 * (y * (np.log(y + (y == 0)) - z - 1) + means), 2 * (slopes - y)
    falling, falling_slopes = _tamed_exp((1 - power) * z, most_exponent)
    if power == 2:
        return 2 * (z - np.log(y) + y * falling - 1), 2 * (1 - y * falling_slopes)
    rising, rising_slopes = _tamed_exp((2 - power) * z, most_exponent)
    least = y ** (2 - power) / ((power - 1) * (2 - power))
    halves = y * falling / (power - 1) + rising / (2 - power) - least
    return 2 * halves, 2 * (rising_slopes - y * falling_slopes)


def _tamed_exp(x: Array, most: float) -> tuple[Array, Array]:
    """`exp`, which follows its tangent beyond `most`, and its derivative."""
    slopes = np.exp(np.minimum(x, most))
    return slopes * (1 + np.maximum(x - most, 0)), slopes


def check_tweedie_labels(labels: Array, power: float, user: object) -> None:
    if (wrong := labels[labels <= 0 if power == 2 else labels < 0]).size:
        needed = "labels above 0" if power == 2 else "labels from 0 up"
        raise DataError(f"the label {wrong[0]:g} is out of range: {user!r} needs {needed}.")


def checked_quantiles(quantiles: Any) -> list[float]:
    levels = [number("Each of quantiles", x, below=1) for x in np.ravel(quantiles).tolist()]
    if not levels or 0 in levels or levels != sorted(set(levels)):
        raise ConfigurationError(
            f"quantiles must rise, between 0 and 1, as [0.1, 0.5, 0.9] do, not {quantiles!r}."
        )
    return levels


def class_numbers(labels: Array) -> Array:
    return labels.reshape(-1).astype(np.intp, copy=False)


def check_classes(labels: Array, classes: int, user: str) -> None:
    if labels.size != len(labels):
        raise DataError(f"{user} needs one class number a row, not {labels[0].size} values.")
    wrong = labels[(labels < 0) | (labels >= classes) | (labels != np.floor(labels))]
    if wrong.size:
        raise DataError(
            f"the label {wrong[0]:g} is out of range: with this network's outputs, {user} needs "
            f"whole numbers from 0 to {classes - 1}. Renumber the labels, or resize the last layer."
        )


def targets(labels: Array, outputs: Array) -> Array:
    """`labels` in the shape and dtype of `outputs`, so that nothing is broadcast by mistake."""
    return labels.reshape(outputs.shape).astype(outputs.dtype, copy=False)


def check_targets(labels: Array, output_shape: tuple[int, ...], user: str) -> None:
    if labels[0].size != math.prod(output_shape):
        raise DataError(
            f"{user} needs a label for each output, but a row has {labels[0].size} labels and "
            f"{math.prod(output_shape)} outputs. Resize the last layer."
        )


def _packed_floats(outputs: Array) -> Array:
    return np.ascontiguousarray(outputs, None if outputs.dtype.kind == "f" else np.float64)


def _matrices(outputs: Array, wanted: Array) -> tuple[Array, Array, Array, Array]:
    """Those two with a flat row for each row, and room for the losses and their gradients."""
    given = outputs.reshape(len(outputs), -1)
    return given, wanted.reshape(given.shape), np.empty_like(given), np.empty_like(given)


def _weights(name: str, given: ArrayLike | None) -> Array | None:
    if given is None:
        return None
    return np.array([number(f"Each {name}", x) for x in np.asarray(given).reshape(-1).tolist()])
