"""What is trained, and how its parameters are laid out."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain._util.checks import instance
from sparktrain._util.position import TrainingPosition
from sparktrain.errors import ConfigurationError
from sparktrain.fit.names import listed, match_names, optimizer_keys
from sparktrain.fit.routes import Route, table_routes
from sparktrain.nn import ties
from sparktrain.nn.binding import FirstValue
from sparktrain.nn.module import Buffer, Module, Parameter
from sparktrain.objective.objective import Losses, Metrics, Objective
from sparktrain.optim.checking import check_optimizer
from sparktrain.optim.layerwise import LayerwiseOptimizer
from sparktrain.optim.optimizer import Optimizer, Schedule, scheduled_rate
from sparktrain.state.arrays import AnyArray, DerivedArray, DrawnArray, Reference
from sparktrain.state.progress import FitProgress
from sparktrain.state.training import Snapshot, TrainingState

_DRAWN_AT_ONCE_BYTES = 2**20


class Rates(NamedTuple):
    """What the schedules say of one step."""

    by_optimizer: tuple[float, ...]  # the learning rate of each of `distinct_optimizers`
    total_steps: int | None  # for an optimizer that has a schedule of its own


class StateSize(NamedTuple):
    """The bytes of a fit's arrays."""

    weights: int  # the trained parameters, and the buffers
    frozen: int
    dense: int  # the trained parameters that are not sparse
    optimizer: int
    dense_optimizer: int


@dataclass(frozen=True, kw_only=True)
class TrainingSpec:
    """The arguments of a `Trainer` that decide what a step computes.

    A parameter or buffer that is tied is known here by one name, its owner in `nn.ties`.
    """

    network: Module
    loss: Losses
    optimizer: Optimizer | Mapping[str, Optimizer]
    metrics: Metrics = ()
    loss_weights: Mapping[str, float] | None = None
    dtype: np.dtype = np.dtype(np.float32)  # noqa: RUF009
    seed: int = 0
    frozen: tuple[str, ...] = ()
    clip_value: float | None = None
    clip_norm: float | None = None
    micro_batch_size: int | None = None

    @functools.cached_property
    def objective(self) -> Objective:
        return Objective(self.loss, self.metrics, self.loss_weights)

    @functools.cached_property
    def root(self) -> Module:
        """The module that holds the network, and any loss with parameters of its own."""
        return self.objective.attach_to(self.network)

    @functools.cached_property
    def owners(self) -> dict[str, str]:
        return ties.owners(self.root)

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        named = self.root.named_parameters().items()
        return {name: one for name, one in named if self.owners[name] == name}

    @functools.cached_property
    def buffers(self) -> dict[str, Buffer]:
        named = self.root.named_buffers().items()
        return {name: one for name, one in named if self.owners[name] == name}

    @functools.cached_property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizer of each parameter that is trained."""
        frozen = {self.owners[self._other_names.get(x, x)] for x in self._named_as_frozen}
        trained = [name for name, one in self.parameters.items() if one.trainable]
        trained = [name for name in trained if name not in frozen]
        if not trained:
            raise ConfigurationError("The network has no parameter to train. Add or unfreeze one.")
        chosen = {self.owners[name]: one for name, one in self._optimizers_by_name.items()}
        trained = [name for name in trained if name in chosen or name not in self._loss_names]
        if missing := [name for name in trained if name not in chosen]:
            raise ConfigurationError(
                f"No optimizer covers {listed(missing)}. Add to the mapping, or to frozen=."
            )
        return {name: chosen[name] for name in trained}

    @functools.cached_property
    def untrained(self) -> list[str]:
        """The parameters that are frozen, by the trainer or by the network."""
        return [name for name in self.parameters if name not in self.optimizers]

    @functools.cached_property
    def distinct_optimizers(self) -> list[Optimizer]:
        return list({id(one): one for one in self.optimizers.values()}.values())

    @functools.cached_property
    def has_torch_optimizer(self) -> bool:
        return any(one.is_foreign for one in self.distinct_optimizers)

    @functools.cached_property
    def scales_loss(self) -> bool:
        """Whether some of it computes in float16, where small gradients would be lost."""
        return any(module.computes_in_float16() for _, module in self.root.named_modules())

    @functools.cached_property
    def tables(self) -> list[str]:
        """The sparse, trained parameters."""
        sparse = ties.sparse_parameters(self.root)
        return [name for name in self.optimizers if name in sparse]

    @functools.cached_property
    def routes(self) -> dict[str, list[Route]]:
        """Of the tables whose ids are known before the forward pass."""
        return table_routes(self.root)

    @functools.cached_property
    def spans(self) -> dict[str, tuple[int, int]]:
        """Where each dense, trained parameter lies in the flat buffers."""
        dense = [name for name in self.optimizers if name not in self.tables]
        edges = itertools.accumulate((self.parameters[name].size for name in dense), initial=0)
        return dict(zip(dense, itertools.pairwise(edges), strict=True))

    @property
    def dense_sizes(self) -> list[int]:
        return [stop - start for start, stop in self.spans.values()]

    def rates(self, position: TrainingPosition) -> Rates:
        """Ask the schedules for the rates of the next step."""
        rates = tuple(scheduled_rate(one, position) for one in self.distinct_optimizers)
        return Rates(rates, position.total_steps)

    def monitors(self) -> list[tuple[Schedule, str]]:
        """Each key of the history that a learning-rate schedule reads, with that schedule."""
        schedules = [one.schedule for one in self.distinct_optimizers if one.schedule]
        return [(schedule, key) for schedule in schedules for key in schedule.monitors()]

    def state_size(self, without: Collection[str] = ()) -> StateSize:
        """Of all its arrays, but for these tables."""
        sizes = {
            name: one.size * np.dtype(self.dtype if one.dtype is None else one.dtype).itemsize
            for name, one in self.parameters.items()
        } | dict.fromkeys(without, 0)
        buffers = sum(one.first_value(self.dtype).nbytes for one in self.buffers.values())
        slots = {name: sizes[name] * one.slot_count for name, one in self.optimizers.items()}
        for name in self.tables:
            narrow, shape = len(self.optimizers[name].row_slots), self.parameters[name].shape
            slots[name] -= narrow * (sizes[name] - sizes[name] // math.prod(shape[1:]))
        return StateSize(
            weights=sum(sizes[name] for name in self.optimizers) + buffers,
            frozen=sum(sizes[name] for name in self.untrained),
            dense=sum(sizes[name] for name in self.spans),
            optimizer=sum(slots.values()),
            dense_optimizer=sum(slots[name] for name in self.spans),
        )

    def check(self) -> None:
        if self.root is not self.network:
            names = [name for name, _ in self.network.named_modules()] + list(
                self.network.named_parameters()
            )
            if any(f"{name}.".startswith("loss.") for name in names):
                raise ConfigurationError(
                    "The loss's own parameters are named 'loss', and so is a part of the network. "
                    "Give that part another name."
                )
        for optimizer in self.distinct_optimizers:
            if not optimizer.is_foreign:
                check_optimizer(optimizer)
        for name in self.tables:
            if isinstance(optimizer := self.optimizers[name], LayerwiseOptimizer):
                raise ConfigurationError(
                    f"{optimizer!r} can't update the sparse parameter {name!r} row by row: it "
                    "needs the norm of the whole. Give it its own optimizer, or use sparse=False."
                )

    def check_mapping(self) -> None:
        """Raise if an entry of a mapping of optimizers has no effect, or one is missing.

        Only a fit asks, so that a stored estimator opens whatever its mapping.
        """
        idle = (x for x in self.untrained if x in self._loss_names - self._named_as_frozen)
        if left_out := [name for name in idle if self.parameters[name].trainable]:
            raise ConfigurationError(
                f"No optimizer covers the loss's own {listed(left_out)}. Add 'loss' to the "
                "mapping, or to frozen=."
            )
        for key in self.optimizer if isinstance(self.optimizer, Mapping) else ():
            if key not in ("*", *self._optimizer_keys.values()):
                raise ConfigurationError(
                    f"The optimizer for {key!r} gets no parameter, since the first match wins and "
                    "earlier keys match them all. Put it before those."
                )
        for name, one in self._optimizers_by_name.items():
            used = self.optimizers.get(self.owners[name], one)
            if used is not one and (used.is_foreign or repr(used) != repr(one)):
                raise ConfigurationError(
                    f"{name!r} is tied to {self.owners[name]!r}, but one has {one!r} and the other "
                    f"{used!r}. Give both the same optimizer."
                )

    def views(self, flat: Array) -> dict[str, Array]:
        """The dense, trained parameters as they lie in a flat buffer."""
        return {
            name: flat[start:stop].reshape(self.parameters[name].shape)
            for name, (start, stop) in self.spans.items()
        }

    def first_value(self, name: str) -> AnyArray:
        """Of a parameter or a buffer. That of a large parameter is drawn where it is needed."""
        if name in self.buffers:
            return self.buffers[name].first_value(self.dtype)
        first = DrawnArray(FirstValue.of(self.parameters[name], name, self.seed, self.dtype))
        return first if first.nbytes > _DRAWN_AT_ONCE_BYTES else first.first.whole()

    def first_snapshot(self, initial: Mapping[str, AnyArray] | None = None) -> Snapshot:
        """`initial` has a value for each parameter and buffer, as `carry_over` gives them."""
        names = [*self.parameters, *self.buffers]
        weights = dict(initial) if initial else {name: self.first_value(name) for name in names}
        given = (
            x for x in self.optimizers if initial or not callable(self.parameters[x].initializer)
        )
        slots = {name: _slots_for(self.optimizers[name], weights[name]) for name in given}
        state = TrainingState(weights, {name: some for name, some in slots.items() if some})
        return Snapshot(FitProgress(), self.split_frozen(state))

    def split_frozen(self, state: TrainingState) -> TrainingState:
        """`state`, with any frozen parameters among its weights moved to their own section."""
        moved = (name for name in self.untrained if name not in state.frozen)
        frozen = {name: state.weights[name] for name in moved if name in state.weights}
        return replace(
            state,
            weights={name: array for name, array in state.weights.items() if name not in frozen},
            best={name: array for name, array in state.best.items() if name not in frozen},
            frozen=state.frozen | frozen,
        )

    @functools.cached_property
    def _loss_names(self) -> set[str]:
        return self.owners.keys() - ties.owners(self.network).keys()

    @functools.cached_property
    def later_names(self) -> set[str]:
        """The state that a stored model or checkpoint may lack, and which then starts anew."""
        names = set(self._loss_names)
        for prefix, module in self.network.named_modules():
            names |= {_full_name(prefix, name) for name in module.later_names()}
        return names

    @functools.cached_property
    def _other_names(self) -> dict[str, str]:
        """The further names of parameters that a torch module ties by itself."""
        return {
            _full_name(prefix, alias): _full_name(prefix, name)
            for prefix, module in self.root.named_modules()
            for alias, name in module.tied_names().items()
            if _full_name(prefix, name) in self.parameters
        }

    @functools.cached_property
    def _optimizers_by_name(self) -> dict[str, Optimizer]:
        """The optimizer of each name that has one, tied or not, in the network's order."""
        names = list(self.root.named_parameters())
        if not isinstance(self.optimizer, Mapping):
            return dict.fromkeys(names, self.optimizer)
        keys = self._optimizer_keys
        return {name: self.optimizer[keys[name]] for name in names if name in keys}

    @functools.cached_property
    def _optimizer_keys(self) -> dict[str, str]:
        assert isinstance(self.optimizer, Mapping)
        names = list(self.root.named_parameters())
        return optimizer_keys(list(self.optimizer), names, self._other_names)

    @functools.cached_property
    def _named_as_frozen(self) -> set[str]:
        names = [*self.root.named_parameters(), *self._other_names]
        return {name for key in self.frozen for name in match_names(key, names, "frozen")}


def check_optimizer_type(optimizer: object) -> None:
    if hasattr(optimizer, "param_groups"):
        raise ConfigurationError(
            "Each worker makes a torch optimizer of its own, so pass a function that makes one: "
            "st.TorchOptimizer(lambda module: torch.optim.AdamW(module.parameters()))."
        )
    instance("optimizer", optimizer, Optimizer, "optim.Adam(1e-3)")


def _slots_for(optimizer: Optimizer, weights: AnyArray) -> dict[str, Any]:
    if not isinstance(weights, Reference):
        return optimizer.slots_for_weights(weights)

    def derive(slot: str) -> AnyArray:
        return DerivedArray(weights, lambda some: optimizer.slots_for_weights(some)[slot])

    return {slot: derive(slot) for slot in optimizer.slots_for_weights(np.zeros(1, weights.dtype))}


def _full_name(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
