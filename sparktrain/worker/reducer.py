"""Summing the flat gradient, and a step's numbers, over the ranks."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.collective import AllReduceCrossTowerOps, AllReduceOptions, Group
from sparktrain.collective.cross_tower.ops import check_packer
from sparktrain.collective.cross_tower.packers import Packer
from sparktrain.collective.engine import Operation
from sparktrain.fit.spec import TrainingSpec
from sparktrain.nn.module import reports_layers
from sparktrain.worker.step import OnFinal, SumOverRanks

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


def bind_sum(group: Group) -> SumOverRanks:
    """A function that sums numbers over the ranks. After it, no peer is reading our buffers."""
    engine = group.engine
    prepared: dict[int, tuple[Array, Operation]] = {}

    def sum_over_ranks(numbers: Sequence[float]) -> list[float]:
        if len(numbers) not in prepared:
            array = np.empty(len(numbers))
            prepared[len(numbers)] = array, engine.prepare("all_reduce", array, engine.config())
        array, all_reduce = prepared[len(numbers)]
        array[:] = numbers
        all_reduce()
        sums: list[float] = array.tolist()
        return sums

    return sum_over_ranks


class Reducer:
    """Sums the flat gradient over the ranks. This base class is for a rank that has no peers."""

    def overlap(self) -> OnFinal | None:
        """What starts `reduce` during backward, if that is worth doing."""
        return None

    def reduce(self) -> None:
        """Return once this rank has the sums that it updates with."""

    def close(self) -> None:
        """Release what it holds outside the group."""


class RingReducer(Reducer):
    """Leaves each rank the sums of its own slices of `gradient`, over the group's own links.

    Attributes:
        halves: The all-reduce. Its second half gives every rank all the slices of `gathered`.
    """

    def __init__(
        self, spec: TrainingSpec, comm: CommConfig, group: Group, gradient: Array, gathered: Array
    ) -> None:
        ops = AllReduceCrossTowerOps(
            group, algorithm=comm.algorithm, packer=comm.packer, compression=comm.compression
        )
        self.halves = ops.sharded_all_reduce(gradient, gathered, spec.dense_sizes)
        self._gradient = gradient
        self._overlap = False if group.size == 1 or comm.obstacle_to_overlap(spec) else comm.overlap
        self._probed_seconds: list[float] = []

    def overlap(self) -> OnFinal | None:
        """Ranks need not agree on whether to overlap, since that changes no bit."""
        return self._start_from if self._overlap else None

    def reduce(self) -> None:
        began = time.perf_counter()
        self.halves.reduce_scatter()
        if self._overlap is None:
            self._probed_seconds.append(time.perf_counter() - began)
            if len(self._probed_seconds) == _PROBING_STEPS:
                slow = self._gradient.nbytes / _SLOW_BYTES_PER_SECOND
                self._overlap = min(self._probed_seconds) > slow

    def _start_from(self, final_from: int) -> None:
        self.halves.start_from(final_from)


class WholeGradientReducer(RingReducer):
    """Leaves the whole sum of the gradient on every rank.

    Args:
        gradient: The flat one, which may lie on a GPU.
        on_host: That array itself or, for a GPU, pinned memory through which it passes.
    """

    def __init__(
        self, spec: TrainingSpec, comm: CommConfig, group: Group, gradient: Array, on_host: Array
    ) -> None:
        super().__init__(spec, comm, group, on_host, on_host)
        self._source = gradient
        self._copied_from = len(gradient)  # the host has the gradient from this element on

    def reduce(self) -> None:
        self._copy_to_host(0)
        self._copied_from = len(self._source)
        super().reduce()
        # A slice comes back only once it is summed, when no peer is reading our part of it.
        self.halves.all_gather()
        if self._source is not self._gradient:
            self._source[:] = self._gradient

    def _start_from(self, final_from: int) -> None:
        self._copy_to_host(final_from)
        super()._start_from(final_from)

    def _copy_to_host(self, start: int) -> None:
        if self._source is not self._gradient:
            span = slice(start, self._copied_from)
            np.copyto(self._gradient[span], self._source[span])
            self._copied_from = start
