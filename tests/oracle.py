"""Whole-batch steps in float64, ours in any number of parts and PyTorch's in one."""

import copy

import numpy as np
import torch

import sparktrain as st
from sparktrain import optim
from sparktrain.worker.reducer import CommConfig
from tests.offline import dist_belief_offline, fit_offline

RATE, STEPS = 0.1, 3
RING_WAYS = {
    "one worker": {},
    "workers": {"workers": 3},
    "micro-batches": {"workers": 2, "micro_batch_size": 2},
    "single rows": {"micro_batch_size": 1},
    "replicas": {"workers": 2, "replicas": 2},
    "replicas and micro-batches": {"replicas": 2, "micro_batch_size": 5},
}
WAYS = RING_WAYS | {"DistBelief": {"workers": 3, "micro_batch_size": 3, "local_steps": 1}}
_OF_THE_TRAINER = "micro_batch_size", "metrics", "loss_weights", "frozen"


def spec_of(network, loss, **options):
    options = {"optimizer": optim.SGD(RATE), "dtype": "float64"} | options
    return st.Trainer(network, loss=loss, **options).spec


def ours(network, loss, table, *, epochs=STEPS, batch_size=10_000, replicas=1, **options):
    """The last snapshot. With `local_steps`, the strategy is DistBelief."""
    spec = spec_of(network, loss, **{x: options.pop(x) for x in _OF_THE_TRAINER if x in options})
    options |= {"epochs": epochs, "batch_size": batch_size}
    options.setdefault("features", "x")
    if "local_steps" in options:
        return dist_belief_offline(spec, table, replicas=replicas, **options)
    return fit_offline(spec, table, comm=CommConfig(replicas=replicas), **options)


def tensors(table):
    return {name: torch.tensor(np.asarray(values)) for name, values in table.items()}


def theirs(module, loss_of, *, steps=STEPS, copied=True):
    """A trained copy of `module`, and each step's loss, which is `loss_of(module)`."""
    module = copy.deepcopy(module) if copied else module
    optimizer, losses = torch.optim.SGD(module.parameters(), RATE), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(module)).backward()
        optimizer.step()
        losses.append(loss.item())
    return module, losses


def assert_same_weights(snapshot, module, tolerance=1e-10):
    wanted = module.state_dict()
    assert snapshot.final_weights
    for name, array in snapshot.final_weights.items():
        np.testing.assert_allclose(array, wanted[name].numpy(), 0, tolerance, err_msg=name)


def history_of(snapshot, key="loss"):
    return [entry[key] for entry in snapshot.progress.history]
