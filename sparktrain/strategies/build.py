"""Putting a `Cache` together: where its arrays lie, how gradients travel, and who updates."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparktrain.collective import Group
from sparktrain.collective.group import alone
from sparktrain.fit.spec import TrainingSpec
from sparktrain.pytorch.device_array import device_zeros, pinned_zeros, upload
from sparktrain.pytorch.distributed import DistributedReducer
from sparktrain.pytorch.module import replica_attributes, torch_modules
from sparktrain.pytorch.placement import Placement, find_placement
from sparktrain.pytorch.update import TorchUpdate, has_torch_update
from sparktrain.state.training import TrainingState
from sparktrain.worker.buffers import Buffers
from sparktrain.worker.cache import Cache
from sparktrain.worker.device_buffers import DeviceBuffers
from sparktrain.worker.edits import ParameterEdits
from sparktrain.worker.layout import FlatParameters
from sparktrain.worker.lone_update import LoneUpdate
from sparktrain.worker.reducer import BaseReducer, CommConfig, GroupReducer, WholeGradientReducer
from sparktrain.worker.replicated_optimizer import ReplicatedOptimizer
from sparktrain.worker.resources import Resources
from sparktrain.worker.sharded_optimizer import BLOCK_BYTES, ShardedOptimizer
from sparktrain.worker.step import Reducer, StepBuffers, StepOptimizer
from sparktrain.worker.threads import ThreadedReplicas

_GPU_BLOCK_BYTES = 128 * 2**20  # launching a kernel costs as much as some megabytes do


def build_cache(
    spec: TrainingSpec,
    comm: CommConfig,
    group: Group,
    resources: Resources,
    label_columns: Mapping[Any, str] | None = None,
    *,
    in_rounds: bool = False,
) -> Cache:
    """All ranks call it. `label_columns` are for messages, and `in_rounds` is for DistBelief."""
    # Where Spark places ranks must not change the order of a sum, or a fit's bits would vary.
    group = group.with_defaults(comm.options, by_placement=False)
    placement = find_placement(spec, comm, group, resources)
    buffers: StepBuffers
    if (home := placement.home) is None:
        parameters = FlatParameters(spec, group.zeros)
        buffers = Buffers(spec, group, comm.replicas)
    else:
        parameters = FlatParameters(spec, functools.partial(device_zeros, home))
        buffers = DeviceBuffers(spec, group, comm.replicas, functools.partial(upload, home))
    edits = ParameterEdits(parameters.views)
    threads = resources.threads_per_replica(comm.replicas)
    replicas = ThreadedReplicas(
        spec,
        label_columns or {},
        group,
        parameters,
        buffers,
        edits,
        threads,
        placement.gpus,
        bool(torch_modules(spec.root)),
    )
    networks = [one.network for one in replicas._replicas]
    reducer: Reducer
    optimizer: StepOptimizer
    if placement.shards_optimizer:
        reducer = GroupReducer(spec, comm, group, parameters)
        optimizer = ShardedOptimizer(
            spec,
            parameters,
            reducer.owned,
            reducer.sum,
            leads=group.rank == 0,
            master=reducer.compressed,
        )
    else:
        replica = networks[0] if len(replicas) == 1 and not in_rounds else None
        update = TorchUpdate(
            spec,
            parameters,
            buffers.views[0],
            edits,
            group,
            replica=replica,
            gpu=home,
            in_rounds=in_rounds,
        )
        optimizer = _replicated_optimizer(spec, parameters, update, leads=group.rank == 0)
        reducer = _whole_gradient_reducer(spec, comm, group, parameters, placement)
    return Cache(
        spec=spec,
        group=group,
        parameters=parameters,
        buffers=buffers,
        edits=edits,
        replicas=replicas,
        reducer=reducer,
        optimizer=optimizer,
        attributes=replica_attributes(networks, group),
        devices=placement.description,
    )


def build_lone_update(spec: TrainingSpec, state: TrainingState) -> LoneUpdate:
    """For DistBelief's driver. `state` has the frozen weights."""
    parameters = FlatParameters(spec)
    if has_torch_update(spec):  # nothing else reads them
        state.fill(parameters.frozen_slices())
    buffers = {name: one.first_value(spec.dtype) for name, one in spec.buffers.items()}
    edits = ParameterEdits(parameters.views)
    update = TorchUpdate(spec, parameters, buffers, edits, alone(), in_rounds=True)
    optimizer = _replicated_optimizer(spec, parameters, update, leads=True)
    return LoneUpdate(spec, parameters, buffers, edits, optimizer)


def _replicated_optimizer(
    spec: TrainingSpec, parameters: FlatParameters, update: TorchUpdate, *, leads: bool
) -> ReplicatedOptimizer:
    foreign = update if has_torch_update(spec) else None
    block_bytes = BLOCK_BYTES if isinstance(parameters.weights, np.ndarray) else _GPU_BLOCK_BYTES
    return ReplicatedOptimizer(spec, parameters, foreign, leads=leads, block_bytes=block_bytes)


def _whole_gradient_reducer(
    spec: TrainingSpec,
    comm: CommConfig,
    group: Group,
    parameters: FlatParameters,
    placement: Placement,
) -> Reducer:
    if group.size == 1 or not spec.spans:
        return BaseReducer(spec, comm, group)
    if placement.backend:
        return DistributedReducer(spec, comm, group, parameters.gradient, placement.backend)
    allocate = group.zeros if placement.home is None else pinned_zeros
    return WholeGradientReducer(spec, comm, group, parameters.gradient, allocate)
