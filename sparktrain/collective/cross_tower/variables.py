"""`MirroredVariable`: state that every device holds, and how its updates are combined."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array, Choice, VariableAggregation
from sparktrain._util.checks import whole
from sparktrain.collective.cross_tower.ops import AllReduceCrossTowerOps, CrossTowerOps
from sparktrain.collective.cross_tower.values import PerDevice
from sparktrain.collective.group import Group, alone
from sparktrain.collective.options import Reduction, check_reducible
from sparktrain.errors import ConfigurationError


class VariableSynchronization(Choice):
    """When the copies of a variable are brought together."""

    ON_WRITE = 2
    ON_READ = 3


class MirroredVariable:
    """An array with a copy on every device.

    An update is a `PerDevice`, with each replica's argument, or a plain value, which is already
    the same everywhere and needs no traffic.

    `ON_WRITE`: a `PerDevice` argument is aggregated over all devices, then applied to every copy.
    All ranks must make the update; reading is local.

    `ON_READ`: each replica's argument goes to its own copy. All ranks must call `read`, which
    aggregates the copies.

    Args:
        value: The first value, the same on all ranks.
        group: The ranks that hold it. By default, this process alone.
        replicas: The replicas of each rank.
    """

    def __init__(
        self,
        value: ArrayLike,
        *,
        aggregation: VariableAggregation | int | str = VariableAggregation.NONE,
        synchronization: VariableSynchronization | str = VariableSynchronization.ON_WRITE,
        group: Group | None = None,
        replicas: int = 1,
    ) -> None:
        self.aggregation = VariableAggregation(aggregation)  # type: ignore[arg-type]
        self.synchronization = VariableSynchronization(synchronization)  # type: ignore[arg-type]
        self._ops: CrossTowerOps = AllReduceCrossTowerOps(group or alone())
        self._replicas = whole("replicas", replicas)
        self._on_read = self.synchronization is VariableSynchronization.ON_READ
        self._copies = [np.array(value) for _ in range(replicas if self._on_read else 1)]
        if self.aggregation.name in Reduction.__members__:
            check_reducible(self._copies[0].dtype, Reduction[self.aggregation.name])
        self.assign(value)

    def read(self) -> Array:
        """A copy of the value."""
        return self._aggregate(PerDevice(self._copies)) if self._on_read else self._copies[0].copy()

    def assign(self, value: ArrayLike | PerDevice) -> None:
        for copy, argument in zip(self._copies, self._arguments(value), strict=True):
            np.copyto(copy, argument)

    def assign_add(self, value: ArrayLike | PerDevice) -> None:
        for copy, argument in zip(self._copies, self._arguments(value), strict=True):
            copy += argument

    def assign_sub(self, value: ArrayLike | PerDevice) -> None:
        for copy, argument in zip(self._copies, self._arguments(value), strict=True):
            copy -= argument

    def __repr__(self) -> str:
        return (
            f"MirroredVariable({self._copies[0]!r}, aggregation={self.aggregation.name}, "
            f"synchronization={self.synchronization.name})"
        )

    def _arguments(self, value: ArrayLike | PerDevice) -> list[Array]:
        """What to apply to each of this rank's copies."""
        if isinstance(value, PerDevice):
            if len(value.values) != self._replicas:
                raise ConfigurationError(
                    f"This variable has {self._replicas} replicas a rank, but the update has "
                    f"{len(value.values)}. Pass replicas= when you create it."
                )
            return (
                list(map(np.asarray, value.values)) if self._on_read else [self._aggregate(value)]
            )
        arguments = [np.asarray(value)] * len(self._copies)
        if self._on_read and self.aggregation is VariableAggregation.SUM:
            # The copies will be added up, so only one of them may take it.
            taken = int(self._ops.group.rank == 0)
            arguments[taken:] = [np.zeros_like(arguments[0])] * (len(arguments) - taken)
        return arguments

    def _aggregate(self, value: PerDevice) -> Array:
        if self.aggregation is VariableAggregation.NONE:
            if (devices := self._ops.group.size * self._replicas) > 1:
                raise ConfigurationError(
                    f"{devices} replicas updated a variable whose aggregation is NONE. Choose SUM, "
                    "MEAN or ONLY_FIRST_REPLICA."
                )
            return np.array(value.values[0])
        if self.aggregation is VariableAggregation.ONLY_FIRST_REPLICA:
            return np.asarray(self._ops.broadcast(value).value)
        return np.asarray(self._ops.reduce(Reduction[self.aggregation.name], value).value)
