"""The three parts of a `Cache`, which a back end builds, and the records that pass between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.data.columns import Batch, Labels
from sparktrain.errors import DivergenceError
from sparktrain.fit.spec import Rates
from sparktrain.objective.objective import OutputSignature
from sparktrain.objective.totals import Totals
from sparktrain.state.training import Fill, Section, StateSlice
from sparktrain.worker.feeder import StepBatches

Gradients: TypeAlias = Mapping[str, Array | SparseRows]  # the mean, of the parameters in use
# It is told an offset in the flat gradient, from which on backward will change nothing more.
OnFinal: TypeAlias = Callable[[int], None]
# Of the validation batches, it gives those of one replica, by its number and the number of all.
BatchesOf: TypeAlias = Callable[[int, int], Iterable[Batch]]


class StepOptions(NamedTuple):
    """How one worker computes the gradient of one step."""

    step: int  # the steps before this one
    rank: int  # in the fit, which for DistBelief is not that in the group
    scale: float  # the gradient's sum is multiplied by this, to stay near the size of one term
    patience: float = math.inf  # the seconds after which a replica gives up
    first_place: int = 0  # of its first row, in the step's whole batch
    batch_rows: int = 0  # of the step's whole batch
    may_overflow: bool = False  # whether a smaller `scale` is tried if the gradient is not finite


class ReplicaResult(NamedTuple):
    """What a replica got done. Its gradient covers exactly these rows."""

    rows: int
    totals: Totals
    tables: dict[str, SparseRows]  # the gradients of the sparse parameters
    unused: frozenset[str]  # the dense parameters that took no part
    seconds: float
    late: bool


class LocalGradient(NamedTuple):
    """What all replicas of one worker got done. The dense gradient is in the flat buffer."""

    options: StepOptions
    replicas: list[ReplicaResult]

    @property
    def rows(self) -> int:
        return sum(one.rows for one in self.replicas)

    @property
    def late_replicas(self) -> int:
        return sum(one.late for one in self.replicas)

    @property
    def unused(self) -> frozenset[str]:
        return frozenset.intersection(*(one.unused for one in self.replicas))


class StepSums(NamedTuple):
    """A step's numbers, summed over all ranks. Every rank decides from these alone."""

    step: int
    scale: float
    loss: float
    weight: float
    rows: int
    squared_norm: float  # of the scaled gradient
    tables: Mapping[str, SparseRows]
    unused: frozenset[str]
    late_replicas: int = 0
    extras: Sequence[float] = ()  # the sums of the numbers that the caller sent along
    first_rank: int = 0  # the one that had the batch's first row
    edited: bool = False  # whether a forward pass may have changed a parameter

    @property
    def overflowed(self) -> bool:
        """Whether only the gradient is not finite."""
        return math.isfinite(self.loss) and not math.isfinite(self.squared_norm)

    def check_finite(self, *, gradient: bool = True) -> None:
        if not math.isfinite(self.loss):
            raise DivergenceError.at("loss", self.step + 1)
        if gradient and not math.isfinite(self.squared_norm):
            raise DivergenceError.at("gradient", self.step + 1)


class Replicas(Protocol):
    """A worker's copies of the network, which give the loss and the gradient of a batch."""

    def __len__(self) -> int: ...

    @property
    def signature(self) -> OutputSignature | None:
        """Alike on all ranks, from the first `compute` on."""

    def adopt(self, signature: OutputSignature) -> None:
        """Take the signature that another worker has found."""

    def compute(
        self, batches: StepBatches, options: StepOptions, on_final: OnFinal | None
    ) -> list[ReplicaResult]:
        """Leave the sum of all replicas' dense gradients in the flat buffer. All ranks call it."""

    def check_labels(self, labels: Iterable[Labels]) -> None:
        """Check all that there are, so that no batch's need be."""

    def validate(self, batches: BatchesOf, on_progress: Callable[[], None]) -> Totals:
        """The totals of the validation rows."""

    def close(self) -> None: ...


class Reducer(Protocol):
    """The collective operations of a step. All ranks make the same calls in the same order."""

    def overlap(self) -> OnFinal | None:
        """What starts `reduce_scatter` during backward, if that is worth doing."""

    def reduce_scatter(self, replicas: Sequence[ReplicaResult]) -> dict[str, SparseRows]:
        """Sum the dense gradient into this rank's slices, and return the sparse ones' sums."""

    def sum(self, numbers: Sequence[float]) -> list[float]:
        """Over all ranks. Afterward no peer is reading this rank's buffers."""

    def all_gather(self, *, finite: bool = True) -> bool:
        """Give every rank all slices of the weights. True if all ranks' were `finite`."""

    def close(self) -> None: ...


class StepBuffers(Protocol):
    """The network's buffers. Each replica works on a copy of its own."""

    views: list[dict[str, Array]]

    def slices(self) -> Iterator[StateSlice]: ...

    def publish(self) -> None:
        """Pass on to all replicas what has been written into `slices`."""

    def commit(self, rows: Sequence[int], all_rows: int, first_rank: int = 0) -> None:
        """Combine the copies of all ranks' replicas, which had these `rows`."""

    def roll_back(self) -> None: ...

    def committed(self) -> list[Array]:
        """A copy of what `roll_back` would go back to, for `restore`."""

    def restore(self, committed: Sequence[Array]) -> None: ...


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


class StepOptimizer(Protocol):
    """Clips the summed gradient, and updates the weights that this rank owns."""

    @property
    def runs_users_code(self) -> bool:
        """Whether `step` may read and change buffers and frozen parameters too."""

    @property
    def has_gradient_hooks(self) -> bool:
        """Whether `step` may yet mend a gradient that is not finite."""

    def evaluating(self) -> AbstractContextManager[bool]:
        """Meanwhile the weights are the model's. It gives whether those differ from training's."""

    def squared_norm(self, tables: Mapping[str, SparseRows]) -> float:
        """This rank's share of the summed gradient's."""

    def step(self, sums: StepSums, rates: Rates) -> bool:
        """Update. False if that left a weight that is not finite."""

    def roll_back(self) -> None:
        """Restore the weights of before the last step. The optimizer's state is not restored."""

    def weight_slices(self, *, replicated: bool) -> Iterator[StateSlice]:
        """Views of the dense weights that this rank updates, in full precision.

        Those that all ranks update are given only with `replicated`.
        """

    def state_slices(self, *, replicated: bool) -> Iterator[StateSlice]:
        """Views of their state and, with `replicated`, of the sparse parameters' state."""

    def load(self, fill: Fill) -> None:
        """Take weights and state from `fill`, and pass the weights on to the replicas."""
