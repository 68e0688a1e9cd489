"""The strategy of a fit that was given none."""

from __future__ import annotations

from dataclasses import fields

from sparktrain.errors import ConfigurationError
from sparktrain.runtime.base import Runtime
from sparktrain.strategies.base import Strategy
from sparktrain.strategies.distbelief.strategy import DistBelief
from sparktrain.strategies.ring.strategy import RingAllReduce


class RingIfReachable(RingAllReduce):
    """The ring as our own choice, which DistBelief replaces if its ranks can't link up."""

    name = "RingAllReduce"

    def fallback(self) -> Strategy:
        shared = {one.name for one in fields(self)} & {one.name for one in fields(DistBelief)}
        return DistBelief(**{name: getattr(self, name) for name in shared})


def choose_strategy(runtime: Runtime, workers: int | None = None) -> tuple[Strategy, str]:
    """The ring where it can run, and a sentence on why."""
    platform = runtime.platform
    ring = RingIfReachable if platform.has_broadcasts else RingAllReduce
    if not platform.is_spark:
        return ring(workers=workers), "Using RingAllReduce on this machine, without Spark."
    if platform.has_barrier:
        return ring(workers=workers), "Using RingAllReduce: barrier jobs can run here."
    if platform.can_link:
        why = "under dynamic allocation its ranks are ordinary tasks, which meet at the driver"
        return ring(workers=workers), f"Using RingAllReduce: {why}."
    if not platform.has_broadcasts:
        raise ConfigurationError(
            "No strategy can run here: under Spark Connect, spark.dynamicAllocation.enabled rules "
            "out RingAllReduce, and DistBelief never runs. Start the server with it off, or use a "
            "classic session."
        )
    why = "under dynamic allocation the ring needs spark.sparktrain.driverLink, which is off"
    return DistBelief(workers=workers), f"Using DistBelief: {why}."
