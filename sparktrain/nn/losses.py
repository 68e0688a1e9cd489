"""Losses. Each gives a value a row; the trainer weighs the rows and takes the global mean."""

from __future__ import annotations

import numpy as np

from sparktrain._arrays import Array
from sparktrain._described import Described
from sparktrain.errors import DataError
from sparktrain.nn.labels import check_classes, check_targets, class_numbers, targets

# Probabilities below about 1e-19 would make denormal gradients, which are slow.
_LEAST_LOG_PROBABILITY = {4: -44.0, 8: -350.0}


class Loss(Described):
    """The base of losses. A subclass defines `__call__`."""

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        """Each row's loss, and its gradient with respect to that row's outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(outputs, labels).")

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        """Raise `st.DataError` if labels don't suit outputs with this shape a row."""

    def _row_weights(self, labels: Array) -> Array | None:
        """What each row adds to the mean's denominator, if not 1."""
        return None


class CrossEntropyLoss(Loss):
    """`-log softmax(outputs)[label]`, for logits and class numbers from 0."""

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        chosen = np.arange(len(outputs)), class_numbers(labels)
        if outputs.shape[1] < len(outputs):  # numpy is slow along a short innermost axis
            outputs = np.asfortranarray(outputs)
        shifted = outputs - outputs.max(axis=1, keepdims=True)
        gradient = np.exp(np.maximum(shifted, _LEAST_LOG_PROBABILITY[outputs.itemsize]))
        total = gradient.sum(axis=1, keepdims=True)
        gradient /= total
        gradient[chosen] -= 1
        return np.log(total[:, 0]) - shifted[chosen], gradient

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        if len(output_shape) != 1 or output_shape[0] < 2:
            raise DataError(
                "CrossEntropyLoss needs an output for each of two or more classes, but a row's "
                f"outputs have shape {output_shape}. Resize the last layer."
            )
        check_classes(labels, output_shape[0], "CrossEntropyLoss")


class MSELoss(Loss):
    """The mean over a row's outputs of `(output - label) ** 2`."""

    def __call__(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        error = outputs - targets(labels, outputs)
        return np.square(error).reshape(len(error), -1).mean(axis=1), error * (2 / error[0].size)

    def check(self, labels: Array, output_shape: tuple[int, ...]) -> None:
        check_targets(labels, output_shape, "MSELoss")
