"""Where a worker keeps its parameters and their gradients."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.fit.spec import TrainingSpec


class FlatParameters:
    """The dense, trained parameters end to end in one buffer, and their gradients in another.

    Args:
        allocate: Makes the flat buffers. The other parameters lie on the same device.

    Attributes:
        views: Every parameter by name, for layers to compute on.
        row_gradients: The summed gradient of each sparse parameter, in the open step.
    """

    def __init__(
        self, spec: TrainingSpec, allocate: Callable[[int, np.dtype], Array] = np.zeros
    ) -> None:
        self.weights = allocate(sum(spec.dense_sizes), spec.dtype)
        self.gradient = allocate(sum(spec.dense_sizes), spec.dtype)
        self.row_gradients: dict[str, SparseRows] = {}
        self.views = spec.views(self.weights)
        for name in [*spec.tables, *spec.untrained]:
            parameter = spec.parameters[name]
            dtype = spec.dtype if parameter.dtype is None else parameter.dtype
            self.views[name] = np.zeros(parameter.shape, dtype, like=self.weights)
