"""Where each rank computes, and the choices that follow, which all ranks must make alike."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from sparktrain.collective import Group
from sparktrain.collective.group import Endpoint, all_gather_trees
from sparktrain.collective.options import TORCH_HINTS
from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.pytorch import devices
from sparktrain.pytorch.module import TorchModule, gpu_for, torch_modules
from sparktrain.pytorch.update import has_torch_update
from sparktrain.worker.reducer import CommConfig
from sparktrain.worker.resources import Resources

_BACKEND_NAMES = {"nccl": "NCCL", "gloo": "gloo", None: "the ring"}


class Placement(NamedTuple):
    """Where one rank computes, and how its gradient travels."""

    gpus: list[Any]  # each replica's, or None
    device: Any = None  # the GPU that holds the weights, the gradient and the optimizer's state
    shards_optimizer: bool = True
    backend: str | None = None  # of `torch.distributed`, if that carries the gradient
    description: str | None = None


class RankDevices(NamedTuple):
    """What a rank tells the others."""

    description: str
    holds_weights: bool
    identity: str | None  # of the GPU that holds its weights
    backends: Sequence[str]  # those that its torch has


def find_placement(
    spec: TrainingSpec, comm: CommConfig, group: Group, resources: Resources
) -> Placement:
    gpus = replica_gpus(spec, resources, comm.replicas)
    modules = torch_modules(spec.root)
    if not modules:
        if (hint := comm.options.communication_hint) in TORCH_HINTS:
            _warn_of_fallback(hint, "the network is not a torch module")
        return Placement(gpus)
    if gpus[0] is None and any(module.device == "cuda" for module in modules):
        raise ConfigurationError(
            'The module has device="cuda", but this task has no GPU. On a cluster, set '
            "spark.executor.resource.gpu.amount and spark.task.resource.gpu.amount. Elsewhere, "
            'install a CUDA build of torch. Or pass device="auto".'
        )

    device = _weights_device(spec, gpus)
    own = RankDevices(
        description=" and ".join(dict.fromkeys(map(devices.describe, gpus))),
        holds_weights=device is not None,
        identity=None if device is None else devices.identity(device),
        backends=_backends(),
    )
    ranks = [RankDevices(*one) for one in all_gather_trees(group, own)]
    backend = choose_backend(comm, group.endpoint, ranks)
    replicates = backend or has_torch_update(spec) or any(one.holds_weights for one in ranks)
    return Placement(gpus, device, not replicates, backend, _describe(ranks, backend))


def replica_gpus(spec: TrainingSpec, resources: Resources, replicas: int) -> list[Any]:
    """Each replica's device, or None."""
    return [gpu_for(spec.root, resources.gpu(replica)) for replica in range(replicas)]


def choose_backend(
    comm: CommConfig, endpoint: Endpoint, ranks: Sequence[RankDevices]
) -> str | None:
    """The default is NCCL, wherever nothing stands in its way. None stands for our own ring."""
    hint = comm.options.communication_hint
    if len(ranks) == 1 or hint not in ("auto", *TORCH_HINTS):
        return None
    wanted = "nccl" if hint == "auto" else hint
    identities = {one.identity for one in ranks} - {None}
    obstacles = {
        "spark.sparktrain.encryption is on, and its sockets have none": endpoint.is_encrypted,
        "it can't keep to spark.sparktrain.portRange": endpoint.has_port_range,
        "compression= and algorithm= are for the ring": comm.compression
        or comm.algorithm != "auto",
        "not every worker has a whole GPU of its own": wanted == "nccl"
        and len(identities) < len(ranks),
        "the workers' torch is built without it": any(wanted not in one.backends for one in ranks),
    }
    obstacle = next((why for why, stands in obstacles.items() if stands), None)
    if obstacle and hint != "auto":
        _warn_of_fallback(hint, obstacle)
    return None if obstacle else wanted


def _weights_device(spec: TrainingSpec, gpus: Sequence[Any]) -> Any:
    if gpus[0] is None:
        return None
    if isinstance(spec.network, TorchModule) and len(set(gpus)) == 1:
        return gpus[0]
    warnings.warn(
        "The weights and the optimizer stay on the host, and are copied to the GPU for every pass. "
        "To avoid that, make the whole network one TorchModule, and give each task one GPU.",
        stacklevel=1,
    )
    return None


def _backends() -> list[str]:
    import torch.distributed as dist

    if not dist.is_available():
        return []
    return [name for name in TORCH_HINTS if getattr(dist, f"is_{name}_available")()]


def _describe(ranks: Sequence[RankDevices], backend: str | None) -> str:
    if len(ranks) == 1:
        return f"Computing on {ranks[0].description}."
    counts = collections.Counter(one.description for one in ranks)
    places = ", ".join(
        f"{count} {'worker' if count == 1 else 'workers'} on {place}"
        for place, count in counts.items()
    )
    return f"Computing with {places}. Gradients travel by {_BACKEND_NAMES[backend]}."


def _warn_of_fallback(hint: str, why: str) -> None:
    warnings.warn(f"{_BACKEND_NAMES[hint]} is not used: {why}. Using 'auto'.", stacklevel=1)
