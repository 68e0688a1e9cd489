"""Whether the workers have the memory that a fit's state needs.

It counts only what a worker is sure to hold, and only limits that can't be passed. So a fit that is
refused could have run only by swapping.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import socket
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sparktrain._util.logging import swallowed
from sparktrain.collective import Group
from sparktrain.collective.group import all_gather_trees
from sparktrain.errors import ConfigurationError
from sparktrain.fit.spec import TrainingSpec
from sparktrain.runtime.base import Places, Runtime
from sparktrain.runtime.task import Task

logger = logging.getLogger(__name__)

_LEAST_PLANNED_BYTES = 256 * 2**20
_NODE_SECONDS = 5.0
# With these, a NodeManager kills a container that passes its size. Otherwise it leaves that to a
# control group, or lets the container be.
_YARN_KILLS = {
    "yarn.nodemanager.pmem-check-enabled": "true",
    "yarn.nodemanager.container-monitor.enabled": "true",
    "yarn.nodemanager.resource.memory.enforced": "false",
    "yarn.nodemanager.elastic-memory-control.enabled": "false",
}
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Demand(NamedTuple):
    """The bytes that a worker holds.

    Attributes:
        weights: The trained and the frozen ones.
        optimizer: The state that every worker has.
        divided: The optimizer's state that the workers divide among themselves.
        sharded: The sharded tables with their optimizer's state, which they divide too.
    """

    weights: int
    gradients: int
    optimizer: int
    divided: int
    sharded: int = 0

    def of_one(self, workers: int) -> int:
        divided = self.divided // workers + self.sharded // workers
        return self.weights + self.gradients + self.optimizer + divided


class Limit(NamedTuple):
    """The bytes that some processes may use together.

    Attributes:
        holder: Those that share it give the same name. It is empty for one process's own.
        source: What sets it, as the subject of a sentence.
    """

    nbytes: int
    holder: str
    source: str
    is_of_container: bool = False


def own_limits() -> list[Limit]:
    """The limits of this process: its machine's, its container's, and its own."""
    import resource  # which Windows lacks, though it can load a model

    host = socket.gethostname()
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [Limit(machine, host, f"the machine {host}"), *_container_limits(host)]
    if yarn := _yarn_limit():
        limits.append(yarn)
    if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        source = "its limit on addresses (on Spark, spark.executor.pyspark.memory for each core)"
        limits.append(Limit(most, "", source))
    return limits


def memory_demand(spec: TrainingSpec, replicas: int, sharded: Sequence[str] = ()) -> Demand:
    whole, size = spec.state_size(), spec.state_size(without=sharded)
    dealt = sum(whole) - sum(size)
    gradients = size.dense * replicas * (2 if spec.micro_batch_size else 1)
    of_tables = size.optimizer - size.dense_optimizer
    return Demand(size.weights + size.frozen, gradients, of_tables, size.dense_optimizer, dealt)


class MemoryPlan:
    """The driver's view, from one worker's limits. A small fit is spared the job that asks."""

    def __init__(self, runtime: Runtime, demand: Demand) -> None:
        self._runtime = runtime
        self.demand = demand if demand.of_one(1) > _LEAST_PLANNED_BYTES else None

    def require(self, workers: int) -> None:
        if self.demand:
            places = self._runtime.places()
            for limit in self._limits:
                _require(self.demand, workers, limit, _sharers(limit, workers, places))

    def most_workers(self, wanted: int) -> int:
        """The most that fit, up to `wanted`. If no number does, it is `wanted`."""
        return max((x for x, load in self._loads(wanted).items() if load <= 1), default=wanted)

    def fewest_workers(self, most: int, headroom: float = 1.0) -> int:
        """The fewest that have room for `headroom` times their need, or else the least crowded.

        Only sharded tables call for more than one.
        """
        if not (self.demand and self.demand.sharded):
            return 1
        loads = self._loads(most)
        roomy = (workers for workers, load in loads.items() if load * headroom <= 1)
        return min(roomy, default=min(loads, key=lambda workers: round(loads[workers], 3)))

    def holds_tables(self, most: int) -> bool:
        """Whether up to `most` workers have room for the sharded tables."""
        return not (self.demand and self.demand.sharded) or min(self._loads(most).values()) <= 1

    def _loads(self, most: int) -> dict[int, float]:
        """The share of the tightest limit that each worker count takes, on the present machines."""
        if not (demand := self.demand):
            return {}
        places = self._runtime.places()

        def load(workers: int) -> float:
            need = demand.of_one(workers)
            return max(need * _sharers(x, workers, places) / x.nbytes for x in self._limits)

        return {workers: load(workers) for workers in range(1, most + 1)}

    @functools.cached_property
    def _limits(self) -> list[Limit]:
        runtime, what = self._runtime, "asking a worker for its memory"
        return runtime.map(runtime.empty_partitions(1), _limits_in_task, what)[0]


def require_on_driver(demand: Demand) -> None:
    for limit in own_limits() if demand.of_one(1) > _LEAST_PLANNED_BYTES else ():
        _require(demand, 1, limit, who="As DistBelief's parameter server, the driver")


def _sharers(limit: Limit, workers: int, places: Places | None) -> int:
    """The fewest workers that the busiest machine, or container, is sure to get."""
    if places is None or not limit.holder:
        return 1
    return -(-workers // (places.executors if limit.is_of_container else places.machines))


def _limits_in_task(task: Task) -> list[Limit]:
    return own_limits()


def _require(
    demand: Demand, workers: int, limit: Limit, sharers: int = 1, who: str = "Each worker"
) -> None:
    """Raise unless `sharers` of a fit's workers fit within the limit."""
    need = demand.of_one(workers)
    if need * sharers <= limit.nbytes:
        return
    state = demand.optimizer + demand.divided // workers
    parts = {"weights": demand.weights, "gradients": demand.gradients, "optimizer's state": state}
    parts["sharded tables, which the workers divide"] = demand.sharded // workers
    listed = ", ".join(f"{_size(x)} of {name}" for name, x in parts.items() if x > need / 100)
    has, way_out = f"{limit.source} allows {_size(limit.nbytes)}", "Use"
    if sharers > 1:
        has += f" for {sharers} workers"
    if demand.sharded:
        way_out = "Use more workers on more machines,"
    elif need <= limit.nbytes:
        way_out = (
            f"Put at most {limit.nbytes // need} there, by workers= or spark.task.cpus. Or use"
        )
    raise ConfigurationError(
        f"{who} needs {_size(need)} of memory ({listed}), but has "
        f"{_size(limit.nbytes // sharers)}: {has}. {way_out} more memory, a smaller network, or an "
        "optimizer with less state."
    )


def check_ranks(demand: Demand, group: Group) -> None:
    """Only ranks that run know which of them share a machine. All call it, and all raise alike."""
    ranks: list[Sequence[Limit]]
    ranks = [[Limit(*one) for one in own] for own in all_gather_trees(group, own_limits())]
    for limit in (limit for own in ranks for limit in own):
        sharers = sum(limit in own for own in ranks) if limit.holder else 1
        _require(demand, group.size, limit, sharers)


def _container_limits(host: str) -> Iterator[Limit]:
    """Those of this process's control group and the groups above it, in either version."""
    lines = []
    with contextlib.suppress(OSError):  # only Linux has them
        lines = _OWN_CGROUPS.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # it is absent, or "max"
                path = _CGROUPS / controllers / folder
                nbytes = int((path / name).read_text())
                source = f"its container on {host} (on Spark, see spark.executor.memoryOverhead)"
                # Each container may see its own group as the root.
                yield Limit(nbytes, f"{host}/{path.stat().st_ino}", source, is_of_container=True)


@functools.cache
def _yarn_limit() -> Limit | None:
    """Only the NodeManager knows how YARN has rounded a container's size, and whether it is held.

    One that doesn't tell, as behind Kerberos or TLS, sets no limit that we are sure of.
    """
    if not (container := os.environ.get("CONTAINER_ID")) or "NM_HTTP_PORT" not in os.environ:
        return None
    with swallowed(logger, "asking the NodeManager for a container's size", Exception):
        conf = {one["key"]: one["value"] for one in _ask_node("conf")["properties"]}
        # A release that lacks one of the settings always kills.
        if all(
            conf.get(name, value).strip().lower() == value for name, value in _YARN_KILLS.items()
        ):
            about = _ask_node(f"ws/v1/node/containers/{container}")["container"]
            source = "its container of YARN (see spark.executor.memoryOverhead)"
            nbytes = int(about["totalMemoryNeededMB"]) * 2**20
            return Limit(nbytes, container, source, is_of_container=True)
    return None


def _ask_node(path: str) -> Any:
    url = f"http://{os.environ['NM_HOST']}:{os.environ['NM_HTTP_PORT']}/{path}"
    request = urllib.request.Request(url, headers={"Accept": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=_NODE_SECONDS) as answer:
        return json.load(answer)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"
