"""Everything that a fit needs to go on, in a form that doesn't depend on the worker count."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.state.arrays import AnyArray, Reference, files_of, load, read_into
from sparktrain.state.files import StateFile
from sparktrain.state.progress import FitProgress, Period

# A larger state is left to the ranks and to files, and a smaller one is held in memory.
LARGE_BYTES = 32 * 2**20

# An `Array`, or a `Reference` to one. A state that has been `loaded` has only the first kind.
StateArray: TypeAlias = Any
# By parameter, and then by slot.
OptimizerState: TypeAlias = dict[str, dict[str, StateArray]]


class Section(str, enum.Enum):
    """The fields of `TrainingState` that hold arrays."""

    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"
    BEST = "best"
    OUTER = "outer"
    TOTALS = "totals"
    FROZEN = "frozen"
    FOREIGN = "foreign"


class StateKey(NamedTuple):
    """The place of one array in a `TrainingState`."""

    section: Section
    name: str = ""  # of a parameter or a buffer
    slot: str = ""  # of an optimizer

    def __str__(self) -> str:
        return "/".join(filter(None, (self.section.value, self.slot, self.name)))

    @classmethod
    def from_json(cls, data: list[Any]) -> StateKey:
        section, name, slot = data
        return cls(Section(section), str(name), str(slot))


TOTALS = StateKey(Section.TOTALS)


class StateSlice(NamedTuple):
    """The elements from `start` on of the flattened array `key`, which as a whole has `shape`."""

    key: StateKey
    shape: tuple[int, ...]
    start: int
    values: Array

    @classmethod
    def whole(cls, key: StateKey, array: Array) -> StateSlice:
        return cls(key, array.shape, 0, array.reshape(-1))


# It writes into each slice what a stored state has for it, and leaves the others as they are.
Fill: TypeAlias = Callable[[Iterable[StateSlice]], None]


def slices_of(section: Section, arrays: Mapping[str, Array]) -> list[StateSlice]:
    """Views of these whole arrays, by name."""
    return [StateSlice.whole(StateKey(section, name), array) for name, array in arrays.items()]


def copy_to(section: Section, slices: Iterable[StateSlice]) -> list[StateSlice]:
    """Copy the slices to the host, under another section."""
    return [
        StateSlice(key._replace(section=section), shape, start, values.copy())
        for key, shape, start, values in on_host(slices)
    ]


def on_host(slices: Iterable[StateSlice]) -> list[StateSlice]:
    """The slices themselves, or copies of those that lie on a GPU."""
    return [one._replace(values=np.asarray(one.values)) for one in slices]


def fill_anywhere(fill: Fill, slices: Iterable[StateSlice]) -> None:
    """Call `fill` for slices that may lie on a GPU."""
    slices = list(slices)
    fill(filled := on_host(slices))
    for one, host in zip(slices, filled, strict=True):
        if host.values is not one.values:
            one.values[:] = host.values


@dataclass(frozen=True)
class TrainingState:
    """The arrays of a fit, or references to them. They are never changed, so states may share them.

    Attributes:
        weights: The trained parameters, and the buffers.
        optimizer: The optimizers' state. What is missing is at its first value.
        foreign: The state of other libraries' optimizers, under names of their own.
        best: The weights at `FitProgress.best_entry`.
        outer: The state of DistBelief's outer optimizer.
        outer_rounds: The steps that the outer optimizer has taken.
        totals: Of the training loss and metrics, since the last entry of the history.
        frozen: The parameters that aren't trained. All states of a fit share this one mapping,
            which is not among `items`, and which no worker ever sends.
    """

    weights: dict[str, StateArray]
    optimizer: OptimizerState = field(default_factory=dict)
    best: dict[str, StateArray] = field(default_factory=dict)
    outer: OptimizerState = field(default_factory=dict)
    outer_rounds: int = 0
    totals: StateArray | None = None
    frozen: dict[str, StateArray] = field(default_factory=dict)
    foreign: dict[str, StateArray] = field(default_factory=dict)

    @classmethod
    def from_items(cls, items: Iterable[tuple[StateKey, AnyArray]]) -> TrainingState:
        sections: dict[str, Any] = {"weights": {}}
        for (section, name, slot), array in items:
            if section is Section.TOTALS:
                sections[section.value] = array
            elif slot:
                sections.setdefault(section.value, {}).setdefault(name, {})[slot] = array
            else:
                sections.setdefault(section.value, {})[name] = array
        return cls(**sections)

    @classmethod
    def from_slices(cls, slices: Iterable[StateSlice]) -> TrainingState:
        """Join copies of the slices, which must cover their arrays."""
        arrays: dict[StateKey, Array] = {}
        for key, shape, start, values in slices:
            if key not in arrays:
                arrays[key] = np.empty(shape, values.dtype)
            arrays[key].reshape(-1)[start : start + len(values)] = values
        return cls.from_items(arrays.items())

    def items(self) -> Iterator[tuple[StateKey, StateArray]]:
        for section in (Section.WEIGHTS, Section.BEST, Section.FOREIGN):
            for name, array in getattr(self, section.value).items():
                yield StateKey(section, name), array
        for section, state in ((Section.OPTIMIZER, self.optimizer), (Section.OUTER, self.outer)):
            for name, slots in state.items():
                for slot, array in slots.items():
                    yield StateKey(section, name, slot), array
        if self.totals is not None:
            yield TOTALS, self.totals

    def arrays(self) -> dict[StateKey, AnyArray]:
        """Its `items`, and the frozen weights."""
        frozen = {StateKey(Section.FROZEN, name): array for name, array in self.frozen.items()}
        return dict(self.items()) | frozen

    def files(self) -> dict[str, StateFile]:
        return files_of(self.arrays().values())

    def with_arrays(self, arrays: Mapping[StateKey, AnyArray]) -> TrainingState:
        """The same state, with these in the place of some of its arrays."""
        changed = TrainingState.from_items((self.arrays() | dict(arrays)).items())
        return replace(changed, outer_rounds=self.outer_rounds)

    def split(self) -> tuple[TrainingState, TrainingState]:
        """Its references, and its arrays that are in memory."""
        items = self.arrays().items()
        references = TrainingState.from_items(x for x in items if isinstance(x[1], Reference))
        return references, TrainingState.from_items(
            x for x in items if not isinstance(x[1], Reference)
        )

    def loaded(self) -> TrainingState:
        return self.with_arrays({key: load(array) for key, array in self.arrays().items()})

    def find(self, key: StateKey) -> StateArray | None:
        found = getattr(self, key.section.value)
        if key.section is not Section.TOTALS:
            found = found.get(key.name)
        return found.get(key.slot) if key.slot and found is not None else found

    def fill(self, slices: Iterable[StateSlice]) -> None:
        """Write into each slice what the state has for it."""
        for key, _, start, values in slices:
            if (stored := self.find(key)) is not None:
                read_into(stored, start, values)


@dataclass(frozen=True)
class Snapshot:
    """A fit between two steps. Of a large state, the driver has only references."""

    progress: FitProgress
    state: TrainingState

    @property
    def final_weights(self) -> dict[str, StateArray]:
        """The weights of the model, if the fit ends here."""
        state = self.state
        return state.frozen | (state.weights if self.progress.best_entry is None else state.best)

    def at_epoch_start(self) -> Snapshot:
        """What has been learned, about to start the current epoch's rows again."""
        progress = replace(self.progress.copy(), epoch_step=0, period=Period(self.progress.seconds))
        return Snapshot(progress, replace(self.state, totals=None))
