"""The collective operations of a training step, on a `Group`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.collective import (
    AllReduceCrossTowerOps,
    AllReduceOptions,
    Group,
)
from sparktrain.collective.cross_tower.ops import check_packer
from sparktrain.collective.cross_tower.packers import Packer
from sparktrain.collective.engine import Operation
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.module import reports_layers
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.step import OnFinal, ReplicaResult
from sparktrain.worker.tables import TableReducer

# Overlap pays when a link is slower than this; on faster ones the thread costs more than it hides.
_SLOW_BYTES_PER_SECOND = 400e6
_PROBING_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class CommConfig:
    """How a worker computes and communicates. `RingAllReduce` describes the fields."""

    replicas: int = 1
    algorithm: str = "auto"
    packer: Packer | None = None
    compression: str | None = None
    options: AllReduceOptions = field(default_factory=AllReduceOptions)
    overlap: bool | None = None

    def obstacle_to_overlap(self, spec: TrainingSpec) -> str | None:
        """Why nothing can be sent during backward, if that is so."""
        if spec.micro_batch_size:
            return "with micro_batch_size, no gradient is final before the last micro-batch"
        if self.replicas > 1:
            return "with several replicas, no gradient is final before all have finished"
        if not reports_layers(spec.network):
            return "only nn.Sequential and torch modules tell when a layer's gradient is final"
        if len(check_packer(self.packer).cut(spec.dense_sizes, spec.dtype.itemsize)) < 2:
            return "the whole gradient is one pack, which a packer with smaller packs would change"
        return None


class BaseReducer:
    """The part of a `Reducer` that sums numbers and sparse gradients. A lone rank needs no more."""

    def __init__(self, spec: TrainingSpec, comm: CommConfig, group: Group) -> None:
        self._group = group
        self._ops = AllReduceCrossTowerOps(
            group, algorithm=comm.algorithm, packer=comm.packer, compression=comm.compression
        )
        self._tables = TableReducer(spec, group) if spec.tables else None
        self._summers: dict[int, tuple[Array, Operation]] = {}

    def overlap(self) -> OnFinal | None:
        return None

    def reduce_scatter(self, replicas: Sequence[ReplicaResult]) -> dict[str, SparseRows]:
        self._reduce_dense()
        return self._tables.sum([one.tables for one in replicas]) if self._tables else {}

    def sum(self, numbers: Sequence[float]) -> list[float]:
        if len(numbers) not in self._summers:
            array = np.empty(len(numbers))
            all_reduce = self._group.engine.all_reducer(array, self._group.op_config())
            self._summers[len(numbers)] = array, all_reduce
        array, all_reduce = self._summers[len(numbers)]
        array[:] = numbers
        all_reduce()
        sums: list[float] = array.tolist()
        return sums

    def all_gather(self, *, finite: bool = True) -> bool:
        """For ranks that each update all weights, and need only agree on the outcome."""
        return not self.sum([not finite])[0]

    def close(self) -> None:
        pass

    def _reduce_dense(self) -> None:
        pass


class _RingReducer(BaseReducer):
    """Reduce-scatters `gradient` over the group's own links, and can all-gather `gathered`."""

    def __init__(
        self, spec: TrainingSpec, comm: CommConfig, group: Group, gradient: Array, gathered: Array
    ) -> None:
        super().__init__(spec, comm, group)
        self._gradient, self._gathered = gradient, gathered
        self._dense = self._ops.sharded_all_reduce(gradient, gathered, spec.dense_sizes)
        self._overlap = comm.overlap
        if group.size == 1 or comm.obstacle_to_overlap(spec):
            self._overlap = False
        self._probed_seconds: list[float] = []

    def overlap(self) -> OnFinal | None:
        """Ranks need not agree on this, and it changes no bit."""
        return self._start_from if self._overlap else None

    def _start_from(self, final_from: int) -> None:
        self._dense.start_from(final_from)

    def _reduce_dense(self) -> None:
        began = time.perf_counter()
        self._dense.reduce_scatter()
        if self._overlap is None:
            self._probe(time.perf_counter() - began)

    def _probe(self, seconds: float) -> None:
        self._probed_seconds.append(seconds)
        if len(self._probed_seconds) == _PROBING_STEPS:
            slow = self._gradient.nbytes / _SLOW_BYTES_PER_SECOND
            self._overlap = min(self._probed_seconds) > slow


class GroupReducer(_RingReducer):
    """A `Reducer` that splits `AllReduceCrossTowerOps`' all-reduce around the optimizer.

    Attributes:
        owned: This rank's spans of the flat buffers.
        compressed: Whether the gathered weights are rounded.
    """

    def __init__(
        self, spec: TrainingSpec, comm: CommConfig, group: Group, parameters: FlatParameters
    ) -> None:
        super().__init__(spec, comm, group, parameters.gradient, parameters.weights)
        self.owned = self._dense.owned
        self.compressed = self._dense.compressed
        firsts = (self._first_elements(rank)[:1] for rank in range(group.size))
        self._first_of_each_rank = np.array([at for first in firsts for at in first], np.intp)

    def all_gather(self, *, finite: bool = True) -> bool:
        # The bad news travels as a NaN at a known place, which saves every step a collective.
        weights = self._gathered
        if not finite:
            weights[self._first_elements(self._group.rank)] = np.nan
        self._dense.all_gather()
        firsts = weights.take(self._first_of_each_rank).tolist()
        return finite and not any(map(math.isnan, firsts))

    def _first_elements(self, rank: int) -> list[int]:
        return [start for start, stop in self._dense.owned_by(rank) if start < stop]


class WholeGradientReducer(_RingReducer):
    """A `Reducer` that leaves the whole sum of the gradient on every rank.

    Args:
        gradient: The flat one. If it lies on a GPU, it passes through the host's memory.
        allocate: Makes an array in the host's memory, which for a GPU should be pinned.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        comm: CommConfig,
        group: Group,
        gradient: Array,
        allocate: Callable[[int, np.dtype], Array],
    ) -> None:
        size = len(gradient)
        on_host = gradient if isinstance(gradient, np.ndarray) else allocate(size, spec.dtype)
        super().__init__(spec, comm, group, on_host, allocate(size, spec.dtype))
        self._source = gradient
        self._copied_from = size  # the host has the gradient from this element on

    def _start_from(self, final_from: int) -> None:
        self._copy_to_host(final_from)
        super()._start_from(final_from)

    def _reduce_dense(self) -> None:
        self._copy_to_host(0)
        self._copied_from = len(self._source)
        super()._reduce_dense()
        for start, stop in self._dense.owned:
            self._gathered[start:stop] = self._gradient[start:stop]
        self._dense.all_gather()
        self._source[:] = self._gathered

    def _copy_to_host(self, start: int) -> None:
        if self._source is not self._gradient:
            span = slice(start, self._copied_from)
            np.copyto(self._gradient[span], self._source[span])
            self._copied_from = start
