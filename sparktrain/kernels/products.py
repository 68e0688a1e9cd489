"""The matrix products of a fully connected layer. Their twins are BLAS's."""

from __future__ import annotations

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.kernels import library
from sparktrain.kernels.calls import kernel

PANEL_VALUES = 64 * 1024  # of working memory, as in c/products.c
# Beyond either, BLAS gains more from packing than it costs.
_MOST_WEIGHTS, _MOST_ROWS = 2**19, 512
_LEAST_PACKED = 2**14  # a layer with fewer weights stays here, whatever its rows
_MOST_UNSHARED_TERMS = 2**24  # up to here, BLAS's threads mostly wait for each other

_SHAPES = {
    "x": "real[rows, inputs]",
    "weight": "real[outputs, inputs]",
    "grad": "real[rows, outputs]",
    "panel": f"out real[{PANEL_VALUES}]",
}


def beat_blas(weight: Array, rows: int, threads: int) -> bool:
    """Whether these kernels exist for such a layer, and are the quicker way."""
    loaded = library.active()
    has_them = loaded and loaded.instruction_set != "portable" and weight.dtype == np.float32
    suits_one_thread = threads == 1 or rows * weight.size <= _MOST_UNSHARED_TERMS
    is_small = weight.size <= _MOST_WEIGHTS and (rows <= _MOST_ROWS or weight.size < _LEAST_PACKED)
    return bool(has_them) and suits_one_thread and is_small


@kernel(**_SHAPES, y="out real[rows, outputs]")
def linear_outputs(x: Array, weight: Array, y: Array, panel: Array | None) -> None:
    np.matmul(x, weight.T, out=y)


@kernel(**_SHAPES, weight_grad="out real[outputs, inputs]")
def linear_weight_gradient(grad: Array, x: Array, weight_grad: Array, panel: Array | None) -> None:
    np.matmul(grad.T, x, out=weight_grad)


@kernel(**_SHAPES, below="out real[rows, inputs]")
def linear_input_gradient(grad: Array, weight: Array, below: Array, panel: Array | None) -> None:
    np.matmul(grad, weight, out=below)
