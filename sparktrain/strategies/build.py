"""Putting a `Cache` together: where its arrays lie, how gradients travel, and who updates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from sparktrain.collective import Group
from sparktrain.collective.group import alone
from sparktrain.errors import DivergenceError
from sparktrain.fit.spec import Rates, TrainingSpec
from sparktrain.pytorch.device_array import device_zeros, pinned_zeros, upload
from sparktrain.pytorch.devices import borrowing_torch
from sparktrain.pytorch.distributed import DistributedReducer
from sparktrain.pytorch.module import replica_attributes, torch_modules
from sparktrain.pytorch.placement import Placement, find_placement
from sparktrain.pytorch.update import TorchGroup, has_torch_update
from sparktrain.state.training import TrainingState
from sparktrain.worker.buffers import Buffers
from sparktrain.worker.cache import Cache
from sparktrain.worker.dense import ReplicatedDense, ShardedDense
from sparktrain.worker.edits import ParameterEdits
from sparktrain.worker.groups import FlatParameters, ParameterGroup, check_finite, update_groups
from sparktrain.worker.reducer import CommConfig, Reducer, RingReducer, WholeGradientReducer
from sparktrain.worker.replicas import Replicas
from sparktrain.worker.resources import Resources
from sparktrain.worker.step import StepSums
from sparktrain.worker.tables.replicated import ReplicatedTables
from sparktrain.worker.tables.sharded import ShardedTables
from sparktrain.worker.untrained import Untrained


def build_cache(
    spec: TrainingSpec,
    comm: CommConfig,
    group: Group,
    resources: Resources,
    label_columns: Mapping[Any, str] | None = None,
    *,
    in_rounds: bool = False,
    sharded: ShardedTables | None = None,
) -> Cache:
    """All ranks call it. `label_columns` are for messages, and `in_rounds` is for DistBelief."""
    group.engine.set_up_for_fit(comm.options)
    placement = find_placement(spec, comm, group, resources)
    gpu = placement.device
    sources = sharded.sources if sharded else {}
    allocate = group.zeros if gpu is None else partial(device_zeros, gpu)
    parameters = FlatParameters(spec, allocate, sources)
    buffers = Buffers(spec, group, comm.replicas, None if gpu is None else partial(upload, gpu))
    edits = ParameterEdits(parameters.views)
    replicas = Replicas(
        spec,
        label_columns or {},
        group,
        parameters,
        buffers,
        edits,
        sources=sources,
        threads=resources.threads_per_replica(comm.replicas),
        gpus=placement.gpus,
        may_edit=bool(torch_modules(spec.root)),
    )
    attributes = replica_attributes(replicas.networks, group)
    untrained = Untrained(spec, parameters, group, buffers, edits, attributes)
    reducer: Reducer
    dense: ParameterGroup
    if placement.shards_optimizer:
        reducer = RingReducer(spec, comm, group, parameters.gradient, parameters.weights)
        dense = ShardedDense(spec, parameters, group, reducer)
    else:
        reducer = _whole_gradient_reducer(spec, comm, group, parameters, placement)
        dense = ReplicatedDense(spec, parameters, group, reducer)
    replica = replicas.networks[0] if len(replicas) == 1 and not in_rounds else None
    torch_options = {"replica": replica, "gpu": gpu, "in_rounds": in_rounds}
    groups = _groups(spec, parameters, group, dense, untrained, sharded, **torch_options)
    return Cache(
        spec,
        group,
        parameters=parameters,
        parameter_groups=groups,
        untrained=untrained,
        replicas=replicas,
        reducer=reducer,
        devices=placement.description,
    )


class LoneUpdate:
    """The ring's update where no replica is: on DistBelief's driver, which owns everything.

    Write the summed gradient into `parameters`. The first `state` gives the frozen weights.
    """

    def __init__(self, spec: TrainingSpec, state: TrainingState) -> None:
        self._spec, self.parameters, group = spec, FlatParameters(spec), alone()
        self._edits = ParameterEdits(self.parameters.views)
        untrained = Untrained(spec, self.parameters, group, Buffers(spec, group), self._edits)
        if has_torch_update(spec):  # nothing else reads them
            untrained.load_frozen(state.fill)
        dense = ReplicatedDense(spec, self.parameters, group, Reducer())
        self._groups = _groups(spec, self.parameters, group, dense, untrained, in_rounds=True)

    def squared_norm(self) -> float:
        return sum(group.squared_norm() for group in self._groups)

    @borrowing_torch()
    def step(self, state: TrainingState, sums: StepSums, rates: Rates) -> TrainingState:
        self._edits.lasting.update(state.weights.keys() & self._spec.untrained)
        for group in self._groups:
            group.load(state.fill)
        check_finite(self._groups, sums)
        if not update_groups(self._spec, self._groups, sums, rates, list):
            raise DivergenceError.at("update", sums.step + 1)
        self._edits.accept(trained=self._spec.optimizers)
        slices = (one for group in self._groups for one in (*group.weights(), *group.state()))
        new = TrainingState.from_slices(slices)
        weights = state.weights | new.weights
        return replace(state, weights=weights, optimizer=new.optimizer, foreign=new.foreign)


def _groups(
    spec: TrainingSpec,
    parameters: FlatParameters,
    group: Group,
    dense: ParameterGroup,
    untrained: Untrained,
    sharded: ShardedTables | None = None,
    **torch_options: Any,
) -> list[ParameterGroup]:
    """All of a worker's groups. torch's comes last, since it needs the weights in order to load."""
    tables = [ReplicatedTables(spec, parameters, group)] if parameters.whole_tables else []
    holders = [dense, *tables, untrained]
    # The dense gradient is reduced first: ranks may differ in how much of that backward has begun.
    groups = [*holders, sharded] if sharded else holders
    if not has_torch_update(spec):
        return groups
    of_torch = TorchGroup(
        spec, parameters, group, holders, untrained, sharded=sharded, **torch_options
    )
    return [*groups, of_torch]


def _whole_gradient_reducer(
    spec: TrainingSpec,
    comm: CommConfig,
    group: Group,
    parameters: FlatParameters,
    placement: Placement,
) -> Reducer:
    if group.size == 1 or not spec.spans:
        return Reducer()
    gradient = parameters.gradient
    if placement.backend:
        return DistributedReducer(spec, comm, group, gradient, placement.backend)
    on_host = gradient if placement.device is None else pinned_zeros(len(gradient), spec.dtype)
    return WholeGradientReducer(spec, comm, group, gradient, on_host)
