"""Losses. Each gives a value a row; the trainer weighs the rows and takes the global mean."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array
from sparktrain._util.checks import number
from sparktrain._util.described import Described
from sparktrain.errors import DataError
from sparktrain.kernels.losses import ErrorLoss, binary_cross_entropy, cross_entropy, error_loss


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
