"""The task slots and the memory that Spark's settings give executors, by Spark's own rules."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from sparktrain.runtime.settings import parse_bytes

_MIB = 2**20
_TASK_RESOURCE = re.compile(r"spark\.task\.resource\.([^.]+)\.amount")
_OWN_PARALLELISM = "spark.default.parallelism", "spark.sql.leafNodeDefaultParallelism"
_LEAST_PARALLELISM = 2  # Spark's default for fewer cores than that, and for none
_CONTAINERS = 2  # that YARN and Kubernetes start by default, with one core each


class Count(NamedTuple):
    """Slots, or the most that there can be. None means that not even that is known."""

    slots: int | None
    is_exact: bool


class Capacity:
    """It serves where the scheduler can't be asked, and for executors that have yet to start."""

    def __init__(self, conf: Mapping[str, str]) -> None:
        self._conf, self._master = conf, conf.get("spark.master", "")
        self._task_cpus = Fraction(conf.get("spark.task.cpus", "1"))

    def of_local_master(self) -> int | None:
        local = re.match(r"local(?:$|\[(\d+))", self._master)
        return int(local[1] or 1) // self._task_cpus if local else None

    def of_executors(self, setting: str) -> int | None:
        """Count the slots of as many executors as a setting says, if their size is known too."""
        if setting not in self._conf or (cores := self._executor_cores) is None:
            return None
        return int(self._conf[setting]) * self._of_executor(cores)

    def of_parallelism(self, parallelism: int) -> Count:
        """Count the slots behind Spark's default parallelism, which is mostly the cores."""
        if any(name in self._conf for name in _OWN_PARALLELISM):
            return Count(self.at_start() or None, is_exact=False)
        if self._master.startswith("local["):
            return Count(parallelism // self._task_cpus, is_exact=True)
        is_cores = parallelism > _LEAST_PARALLELISM
        if self._executor_cores:
            return Count(self.of_cores(parallelism), is_exact=is_cores)
        # With executors of any size, only one core for each task leaves nothing over.
        is_plain = self._task_cpus == 1 and not any(map(_TASK_RESOURCE.fullmatch, self._conf))
        return Count(parallelism // self._task_cpus, is_exact=is_cores and is_plain)

    def at_start(self) -> int:
        """Count the slots that Spark asks for where it has no dynamic allocation, or 0."""
        if (slots := self.of_executors("spark.executor.instances")) is not None:
            return slots
        if self._has_containers:
            return _CONTAINERS * self._of_executor(self._executor_cores or 1)
        return self.of_cores(int(self._conf.get("spark.cores.max", 0)))

    def of_cores(self, cores: int) -> int:
        """Where an executor's size isn't known, they are taken for one executor's."""
        each = self._executor_cores or cores
        return cores // each * self._of_executor(each) if cores else 0

    def allocation_ratio(self, *, is_recovering: bool) -> float:
        """The slots that dynamic allocation brings for each task.

        Once a pod has been killed for memory, Kubernetes' back end `is_recovering` for good: each
        new pod takes one task, while dynamic allocation still counts on all of its slots.
        """
        ratio = float(self._conf.get("spark.dynamicAllocation.executorAllocationRatio", 1))
        return ratio / self._of_executor(self._executor_cores or 1) if is_recovering else ratio

    def _of_executor(self, cores: int) -> int:
        """The scarcest resource decides. A task that takes part of a GPU takes it of one GPU."""
        counts = [cores // self._task_cpus]
        for name, value in self._conf.items():
            if (resource := _TASK_RESOURCE.fullmatch(name)) and (need := Fraction(value)):
                has = int(self._conf.get(f"spark.executor.resource.{resource[1]}.amount", 0))
                counts.append(has * (1 // need) if need < 1 else has // need)
        return min(counts)

    @property
    def _executor_cores(self) -> int | None:
        """A standalone cluster's executor takes all of its machine's by default."""
        default = 1 if self._has_containers else 0
        return int(self._conf.get("spark.executor.cores", default)) or None

    @property
    def _has_containers(self) -> bool:
        return self._master.startswith(("yarn", "k8s:"))


def heap_bytes(conf: Mapping[str, str]) -> int:
    return parse_bytes(conf.get("spark.executor.memory", "1g"), _MIB)


def overhead_bytes(conf: Mapping[str, str]) -> int:
    """What an executor's container has beside its heap, by Spark's own sum."""
    share = "0.1"
    if conf.get("spark.master", "").startswith("k8s:"):  # deploy mode cluster sets it for Python
        share = conf.get("spark.kubernetes.memoryOverheadFactor", share)
    factor = float(conf.get("spark.executor.memoryOverheadFactor", share))
    least = parse_bytes(conf.get("spark.executor.minMemoryOverhead", "384m"), _MIB)
    given = parse_bytes(conf.get("spark.executor.memoryOverhead", "0"), _MIB)
    return given or max(int(factor * heap_bytes(conf)), least)
