"""The state that no optimizer updates: buffers, frozen parameters and layers' attributes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from sparktrain.collective import Group
from sparktrain.fit.spec import TrainingSpec
from sparktrain.state.training import Fill, Section, StateSlice, copy_to, fill_anywhere, slices_of
from sparktrain.worker.buffers import Buffers
from sparktrain.worker.edits import ParameterEdits
from sparktrain.worker.groups import FlatParameters, ReplicatedGroup


class StepAttributes(Protocol):
    """State that layers keep outside their parameters and buffers. Its arrays vary in size."""

    def slices(self) -> Iterator[StateSlice]: ...

    def stored_slices(self, fill: Fill, section: Section) -> Iterator[StateSlice]:
        """Copies of what a stored state has in this section."""

    def load(self, fill: Fill) -> None: ...

    def unchanged(self) -> AbstractContextManager[None]:
        """What is done to the state meanwhile is undone."""

    def commit(self, rows: Sequence[int], step: int) -> None:
        """Combine the state of all ranks' replicas. This rank's had these `rows`."""


class Untrained(ReplicatedGroup):
    """The group of what only forward passes and the user's own code change.

    A frozen parameter is among its weights once a step has changed it.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        parameters: FlatParameters,
        ranks: Group,
        buffers: Buffers,
        edits: ParameterEdits,
        attributes: StepAttributes | None = None,
    ) -> None:
        super().__init__(ranks)
        self.buffers, self.edits, self.attributes = buffers, edits, attributes
        self._frozen = {x: parameters.views[x] for x in spec.untrained if x in parameters.views}

    def weights(self) -> list[StateSlice]:
        return [*self._arrays(), *(self.attributes.slices() if self.attributes else ())]

    def load_frozen(self, fill: Fill) -> None:
        """Load the frozen weights. They never travel with the rest, so once is enough."""
        if self._frozen:
            fill_anywhere(fill, slices_of(Section.FROZEN, self._frozen))

    def load(self, fill: Fill) -> None:
        if arrays := self._arrays():
            fill_anywhere(fill, arrays)

    def finish_loading(self, fill: Fill) -> None:
        """Call this once all groups have loaded, since the user's code may have run in that."""
        self.buffers.publish()
        if self.attributes:
            self.attributes.load(fill)

    def load_best(self, fill: Fill) -> list[StateSlice]:
        best = copy_to(Section.BEST, self._arrays())
        # A frozen parameter that has changed only since is not among them.
        edited = [one for one in best if one.key.name in self.edits.lasting]
        fill([one._replace(key=one.key._replace(section=Section.FROZEN)) for one in edited])
        fill(best)
        if self.attributes:
            best += self.attributes.stored_slices(fill, Section.BEST)
        return best

    def _arrays(self) -> list[StateSlice]:
        edited = {name: self._frozen[name] for name in sorted(self.edits.lasting)}
        return slices_of(Section.WEIGHTS, self.buffers.views[0] | edited)
