"""Where a worker keeps its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.module import Parameter
from sparktrain.state.training import Section, StateKey, StateSlice


class FlatParameters:
    """The dense, trained parameters end to end in one buffer, and their gradients in another.

    Args:
        allocate: Makes the flat buffers. The other parameters lie on the same device.

    Attributes:
        tables: The sparse parameters, which every rank holds whole, as it does the frozen ones.
        views: Every parameter by name, for layers to compute on.
    """

    def __init__(
        self, spec: TrainingSpec, allocate: Callable[[int, np.dtype], Array] = np.zeros
    ) -> None:
        self.weights = allocate(sum(spec.dense_sizes), spec.dtype)
        self.gradient = allocate(sum(spec.dense_sizes), spec.dtype)
        self.tables = self._zeros(spec, spec.tables)
        self._frozen = self._zeros(spec, spec.untrained)
        self.views = spec.views(self.weights) | self.tables | self._frozen

    def table_slices(self) -> Iterator[StateSlice]:
        for name, array in self.tables.items():
            yield StateSlice.whole(StateKey(Section.WEIGHTS, name), array)

    def frozen_slices(self) -> Iterator[StateSlice]:
        for name, array in self._frozen.items():
            yield StateSlice.whole(StateKey(Section.FROZEN, name), array)

    def _zeros(self, spec: TrainingSpec, names: list[str]) -> dict[str, Array]:
        return {name: self._zeros_for(spec.parameters[name], spec.dtype) for name in names}

    def _zeros_for(self, parameter: Parameter, dtype: np.dtype) -> Array:
        own = dtype if parameter.dtype is None else parameter.dtype
        return np.zeros(parameter.shape, own, like=self.weights)
