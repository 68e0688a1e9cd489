"""Settings that Spark accepts, but that do not do what they say or will end a fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sparktrain.cli.doctor.findings import Findings
from sparktrain.runtime.settings import Settings, is_on, parse_bytes
from sparktrain.runtime.spark.capacity import Capacity, heap_bytes, overhead_bytes
from sparktrain.runtime.spark.conf import RECOVERY_MODE, is_recovering
from sparktrain.runtime.spark.runtime import SparkRuntime
from sparktrain.storage.systems.sessions import spark_of

_MIB, _GIB = 2**20, 2**30
_WORKER_BYTES = 200 * _MIB  # a Python worker with no rows and no weights
# Address space, as measured with Java 17 and pyarrow 27: the JVM's beyond its heap, and a worker's.
_JVM_VIRTUAL_BYTES, _WORKER_VIRTUAL_BYTES = 2.6 * _GIB, 1.7 * _GIB
_NODE = "yarn.nodemanager."
# The core settings that bear on a fit, with Spark's defaults. None of them holds a secret.
_CORE_SETTINGS = {
    "spark.master": None,
    "spark.dynamicAllocation.enabled": "false",
    "spark.dynamicAllocation.minExecutors": "0",
    "spark.dynamicAllocation.maxExecutors": None,
    "spark.decommission.enabled": "false",
    "spark.cores.max": None,
    "spark.executor.instances": None,
    "spark.executor.cores": None,
    "spark.executor.memory": "1g",
    "spark.executor.memoryOverhead": None,
    "spark.executor.resource.gpu.amount": None,
    "spark.task.cpus": "1",
    "spark.task.resource.gpu.amount": None,
    "spark.driver.memory": "1g",
    "spark.driver.maxResultSize": "1g",
    "spark.local.dir": None,
    "spark.pyspark.python": None,
    "spark.io.encryption.enabled": "false",
    "spark.network.crypto.enabled": "false",
}


@dataclass(frozen=True)
class Setup:
    """Spark's settings, and Hadoop's as the driver has them. Sizes are an executor's, in bytes."""

    conf: Mapping[str, str]
    hadoop: Callable[[str, str], str]  # takes a name and its default

    @property
    def is_yarn(self) -> bool:
        return self.conf.get("spark.master") == "yarn"

    @property
    def has_containers(self) -> bool:
        return self.is_yarn or self.conf.get("spark.master", "").startswith("k8s:")

    @property
    def slots(self) -> int:
        return Capacity(self.conf).of_cores(int(self.conf.get("spark.executor.cores", 1)))

    @property
    def heap(self) -> int:
        return heap_bytes(self.conf)

    @property
    def outside_heap(self) -> int:
        """What its container has for Python."""
        of_pyspark = parse_bytes(self.conf.get("spark.executor.pyspark.memory", "0"), _MIB)
        return overhead_bytes(self.conf) + of_pyspark

    @property
    def with_full_rows(self) -> int:
        """What its workers hold once their rows begin to spill."""
        return self.slots * (_WORKER_BYTES + Settings.read(self.conf).memory)


def _no_room_for_workers(setup: Setup) -> str | None:
    if setup.has_containers and setup.outside_heap < setup.slots * _WORKER_BYTES:
        return _little_room(setup, "and each slot's Python worker needs 200 MiB before any row")
    return None


def _no_room_for_rows(setup: Setup) -> str | None:
    least = setup.slots * _WORKER_BYTES
    if setup.has_containers and least <= setup.outside_heap < setup.with_full_rows:
        why = "which suits a small fit, but not workers that fill spark.sparktrain.memory with rows"
        return _little_room(setup, why)
    return None


def _little_room(setup: Setup, why: str) -> str:
    return (
        f"An executor's container has {setup.outside_heap // _MIB} MiB outside its heap for "
        f"{setup.slots} task slot{'s' * (setup.slots > 1)}, {why}. One that outgrows its size may "
        f"be killed. Set spark.executor.memoryOverhead={math.ceil(setup.with_full_rows / _GIB)}g, "
        "plus five times the weights for each slot, or lower spark.executor.cores."
    )


def _virtual_memory_is_checked(setup: Setup) -> str | None:
    # Where its memory is "enforced", a node leaves that to control groups, and polls nothing.
    kills = {"vmem-check-enabled": "true", "resource.memory.enforced": "false"}
    if not setup.is_yarn or any(setup.hadoop(_NODE + x, y).lower() != y for x, y in kills.items()):
        return None
    ratio = float(setup.hadoop(f"{_NODE}vmem-pmem-ratio", "2.1"))
    allowed = ratio * (setup.heap + setup.outside_heap)
    needed = setup.heap + _JVM_VIRTUAL_BYTES + setup.slots * _WORKER_VIRTUAL_BYTES
    if needed <= allowed:
        return None
    return (
        f"YARN kills an executor at {allowed / _GIB:.1f} GiB of virtual memory, and its JVM and "
        f"Python workers reserve about {needed / _GIB:.1f} GiB. Have {_NODE}vmem-check-enabled set "
        "to false on the nodes, or set "
        f"spark.executor.memoryOverhead={math.ceil((needed / ratio - setup.heap) / _GIB)}g or more."
    )


def _decommissioning_is_ignored(setup: Setup) -> str | None:
    both = "spark.decommission.enabled", "spark.shuffle.service.enabled"
    if setup.is_yarn and all(is_on(setup.conf, name) for name in both):
        return (
            "spark.decommission.enabled does nothing on YARN while the shuffle service is on, so "
            "a ring loses steps when a node leaves. Set spark.shuffle.service.enabled=false and "
            "spark.dynamicAllocation.shuffleTracking.enabled=true."
        )
    return None


def _pods_have_shrunk(setup: Setup) -> str | None:
    if is_on(setup.conf, RECOVERY_MODE):
        return (
            f"{RECOVERY_MODE} is true, as Spark sets it once a pod has been killed for memory. "
            "Each new pod now has one task slot. Raise spark.executor.memoryOverhead, and start "
            "Spark again."
        )
    return None


# Each gives what it has found, or None.
_PROBLEMS = _no_room_for_workers, _virtual_memory_is_checked
_NOTES = _no_room_for_rows, _decommissioning_is_ignored, _pods_have_shrunk


def setup_of(runtime: SparkRuntime) -> Setup:
    if (hadoop := spark_of(runtime.spark).hadoop) is not None:
        live = {RECOVERY_MODE: "true"} if is_recovering(runtime.spark, runtime.conf) else {}
        return Setup(runtime.conf | live, lambda name, default: hadoop.getTrimmed(name, default))
    # The site's files are out of sight, and today's Hadoop polls no container unless it is told to.
    known = {f"spark.hadoop.{_NODE}resource.memory.enforced": "true"} | runtime.conf
    return Setup(runtime.conf, lambda name, default: known.get(f"spark.hadoop.{name}", default))


def check_setup(findings: Findings, setup: Setup) -> None:
    findings.problems += filter(None, (check(setup) for check in _PROBLEMS))
    findings.notes += filter(None, (check(setup) for check in _NOTES))


def check_core_settings(findings: Findings, runtime: SparkRuntime) -> None:
    """A running session accepts new values for them, which Spark's scheduler never reads."""
    if runtime.is_connect:  # it shows only the session's values
        return
    ignored = findings.facts["ignored_settings"] = {}
    for name, default in _CORE_SETTINGS.items():
        asked = runtime.spark.conf.get(name, None)
        in_force = runtime.conf.get(name, default)
        if asked is None or asked.strip().lower() == (in_force or "").strip().lower():
            continue
        ignored[name] = {"session": asked, "context": in_force}
        findings.notes.append(
            f"{name} is {asked} in the session, but Spark keeps what it started with, which is "
            f"{in_force or 'no value'}. Set it with --conf or in the cluster's own settings, and "
            "start Spark again."
        )
