"""The cores and GPUs that a task may use."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

# The address that Spark gave a task or, in local mode, its turn among the machine's own GPUs.
GpuOffer: TypeAlias = str | int | None


class Resources(NamedTuple):
    """What a task was given."""

    cpus: int = 1
    gpus: tuple[str, ...] = ()
    local_task: int | None = None  # its number, in local mode, where Spark hands out no GPU

    def gpu(self, replica: int = 0) -> GpuOffer:
        return self.gpus[replica % len(self.gpus)] if self.gpus else self.local_task

    def threads_per_replica(self, replicas: int) -> int:
        return max(1, self.cpus // replicas)
