"""Layer and batch normalization: standardizing a matrix's rows, or its columns."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.kernels.calls import kernel

_MATRIX, _ROW = "real[rows, width]", "real[width]"
_FORWARD = {
    "x": _MATRIX,
    "weight": f"{_ROW} or None",
    "bias": f"{_ROW} or None",
    "eps": "float",
    "y": f"out {_MATRIX}",
    "standard": f"out {_MATRIX}",
}
_BACKWARD = {"grad": f"out {_MATRIX}", "standard": _MATRIX, "weight": f"{_ROW} or None"}


@kernel(**_FORWARD, inverse="out real[rows]")
def layer_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    y: Array,
    standard: Array,
    inverse: Array,
) -> None:
    """Backward needs the `standard` values, and the `inverse` of each row's deviation."""
    np.subtract(x, x.mean(axis=1, keepdims=True), out=standard)
    inverse[:] = 1 / np.sqrt(np.square(standard).mean(axis=1) + eps)
    standard *= inverse[:, None]
    scale_and_shift(standard, weight, bias, y)


@kernel(
    **_BACKWARD,
    inverse="real[rows]",
    weight_grad=f"out {_ROW} or None",
    bias_grad=f"out {_ROW} or None",
)
def layer_norm_gradient(
    grad: Array,
    standard: Array,
    inverse: Array,
    weight: Array | None,
    weight_grad: Array | None,
    bias_grad: Array | None,
) -> None:
    """`grad` becomes the gradient of the input."""
    affine_gradients(grad, standard, weight_grad, bias_grad)
    if weight is not None:
        grad *= weight
    along = (grad * standard).mean(axis=1, keepdims=True)
    grad -= grad.mean(axis=1, keepdims=True)
    grad -= standard * along
    grad *= inverse[:, None]


@kernel(**_FORWARD, inverse=f"out {_ROW}", mean=f"out {_ROW}", variance=f"out {_ROW}")
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    y: Array,
    standard: Array,
    inverse: Array,
    mean: Array,
    variance: Array,
) -> None:
    mean[:] = x.sum(axis=0) / len(x)
    np.subtract(x, mean, out=standard)
    variance[:] = np.square(standard).sum(axis=0) / len(x)
    inverse[:] = 1 / np.sqrt(variance + eps)
    standard *= inverse
    scale_and_shift(standard, weight, bias, y)


@kernel(**_BACKWARD, inverse=_ROW, weight_grad=f"out {_ROW}", bias_grad=f"out {_ROW}")
def batch_norm_gradient(
    grad: Array,
    standard: Array,
    inverse: Array,
    weight: Array | None,
    weight_grad: Array,
    bias_grad: Array,
) -> None:
    """The input's gradient is made of the other two, so they are needed even with no weight."""
    affine_gradients(grad, standard, weight_grad, bias_grad)
    grad -= (bias_grad + standard * weight_grad) / len(grad)
    grad *= inverse if weight is None else inverse * weight


def scale_and_shift(standard: Array, weight: Array | None, bias: Array | None, y: Array) -> None:
    np.multiply(standard, 1 if weight is None else weight, out=y)
    if bias is not None:
        y += bias


def affine_gradients(
    grad: Array, standard: Array, weight_grad: Array | None, bias_grad: Array | None
) -> None:
    if weight_grad is not None:
        weight_grad[:] = np.einsum("ij,ij->j", grad, standard)
    if bias_grad is not None:
        bias_grad[:] = grad.sum(axis=0)
