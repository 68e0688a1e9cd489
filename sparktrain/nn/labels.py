"""Reading labels as classes or as targets, for losses and metrics alike."""

from __future__ import annotations

import math

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.errors import DataError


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
