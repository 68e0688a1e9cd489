"""Losses, with their gradients."""

from __future__ import annotations

import enum

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.kernels.activations import sigmoid
from sparktrain.kernels.calls import kernel

# Probabilities below about 1e-19 would make denormal gradients, which are slow.
_LEAST_LOG_PROBABILITY = {4: -44.0, 8: -350.0}
_MATRIX = "real[rows, width]"
_ELEMENT_WISE = {
    "outputs": _MATRIX,
    "labels": _MATRIX,
    "losses": f"out {_MATRIX}",
    "gradient": f"out {_MATRIX}",
}


class ErrorLoss(enum.IntEnum):
    """The numbers are those in c/losses.c."""

    SQUARED = 0
    ABSOLUTE = 1
    HUBER = 2


@kernel(
    outputs="real[rows, classes]",
    labels="int64[rows] < classes",
    weight="real[classes] or None",
    smoothing="float",
    losses="out real[rows]",
    gradient="out real[rows, classes]",
)
def cross_entropy(
    outputs: Array,
    labels: Array,
    weight: Array | None,
    smoothing: float,
    losses: Array,
    gradient: Array,
) -> None:
    chosen = np.arange(len(outputs)), labels
    if outputs.shape[1] < len(outputs):  # numpy is slow along a short innermost axis
        outputs = np.asfortranarray(outputs)
    shifted = outputs - np.maximum.reduce(outputs, 1, keepdims=True)
    shares = np.exp(np.maximum(shifted, _LEAST_LOG_PROBABILITY[outputs.itemsize]))
    total = np.add.reduce(shares, 1, keepdims=True)
    np.divide(shares, total, out=gradient)
    log_total = np.log(total)
    losses[:] = log_total[:, 0] - shifted[chosen]
    if weight is None and not smoothing:
        gradient[chosen] -= 1
        return

    if weight is None:
        weight = np.ones(outputs.shape[1], outputs.dtype)
    own, spread = (1 - smoothing) * weight[labels], smoothing / len(weight) * weight
    losses *= own
    if smoothing:
        losses += (spread * (log_total - shifted)).sum(axis=1)
    gradient *= (own + spread.sum())[:, None]
    gradient -= spread
    gradient[chosen] -= own


@kernel(**_ELEMENT_WISE, pos_weight="real[width] or None")
def binary_cross_entropy(
    outputs: Array, labels: Array, pos_weight: Array | None, losses: Array, gradient: Array
) -> None:
    positive, negative = labels if pos_weight is None else labels * pos_weight, 1 - labels
    tail = np.log1p(np.exp(-np.minimum(np.abs(outputs), 40)))
    straight = positive * np.maximum(-outputs, 0) + negative * np.maximum(outputs, 0)
    np.add(straight, (positive + negative) * tail, out=losses)
    np.subtract((positive + negative) * sigmoid(outputs), positive, out=gradient)


@kernel(**_ELEMENT_WISE, kind="int", delta="float")
def error_loss(
    kind: ErrorLoss, outputs: Array, labels: Array, delta: float, losses: Array, gradient: Array
) -> None:
    error = outputs - labels
    if kind is ErrorLoss.SQUARED:
        np.square(error, out=losses)
        np.multiply(error, 2, out=gradient)
    elif kind is ErrorLoss.ABSOLUTE:
        np.abs(error, out=losses)
        np.sign(error, out=gradient)
    else:
        np.clip(error, -delta, delta, out=gradient)
        np.multiply(gradient, error - gradient / 2, out=losses)
