"""A network's buffers on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.collective import Group
from sparktrain.fit.spec import TrainingSpec
from sparktrain.state.training import Section, StateKey, StateSlice
from sparktrain.worker.buffers import Buffers


class DeviceBuffers:
    """`StepBuffers` that visit the host only to be combined with those of other replicas.

    Args:
        upload: Copies an array to the GPU.
    """

    def __init__(
        self, spec: TrainingSpec, group: Group, replicas: int, upload: Callable[[Array], Array]
    ) -> None:
        self._host = Buffers(spec, group, replicas)
        self._is_alone = group.size == replicas == 1
        self._flat = [[upload(copy) for copy in copies] for copies in self._host.flat]
        self._committed = [copies[0].copy() for copies in self._flat]
        self.views = self._host.views_of(self._flat)

    def slices(self) -> Iterator[StateSlice]:
        for name, view in self.views[0].items():
            yield StateSlice.whole(StateKey(Section.WEIGHTS, name), view)

    def publish(self) -> None:
        if self._is_alone:
            self.commit([1], 1)
        else:
            self._through_host(self._host.publish)

    def commit(self, rows: Sequence[int], all_rows: int, first_rank: int = 0) -> None:
        if not self._is_alone:
            self._through_host(lambda: self._host.commit(rows, all_rows, first_rank))
        elif all_rows:
            for committed, (copy,) in zip(self._committed, self._flat, strict=True):
                committed[:] = copy
        else:
            self.roll_back()

    def roll_back(self) -> None:
        for committed, copies in zip(self._committed, self._flat, strict=True):
            for copy in copies:
                copy[:] = committed

    def committed(self) -> list[Array]:
        return [one.copy() for one in self._committed]

    def restore(self, committed: Sequence[Array]) -> None:
        for copies, value in zip(self._flat, committed, strict=True):
            copies[0][:] = value
        self.publish()

    def _through_host(self, combine: Callable[[], None]) -> None:
        for on_host, copies in zip(self._host.flat, self._flat, strict=True):
            for target, copy in zip(on_host, copies, strict=True):
                np.copyto(target, copy)
        combine()
        for committed, on_host in zip(self._committed, self._host.flat, strict=True):
            committed[:] = on_host[0]
        self.roll_back()
