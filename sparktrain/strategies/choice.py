"""The strategy of a fit that was given none."""

from __future__ import annotations

from dataclasses import fields, replace

from sparktrain.runtime.base import Runtime
from sparktrain.strategies.base import Strategy
from sparktrain.strategies.distbelief.strategy import DistBelief
from sparktrain.strategies.ring.strategy import RingAllReduce


class RingOrDistBelief(RingAllReduce):
    """The ring as our own choice, which DistBelief replaces if its ranks can't link up."""

    name = "RingAllReduce"

    def fallback(self) -> Strategy:
        shared = {one.name for one in fields(self)} & {one.name for one in fields(DistBelief)}
        return DistBelief(**{name: getattr(self, name) for name in shared})


class RingOrOneWorker(RingAllReduce):
    """The same where DistBelief can't run."""

    name = "RingAllReduce"

    def fallback(self) -> Strategy | None:
        if self.min_workers > 1 or self.workers == 1:
            return None
        return replace(self, workers=1)


def choose_strategy(runtime: Runtime) -> tuple[Strategy, str]:
    """The ring where it can run, and a sentence on why."""
    platform = runtime.platform
    ring = (RingOrDistBelief if platform.has_broadcasts else RingOrOneWorker)()
    if not platform.is_spark:
        return ring, "Using RingAllReduce on this machine, without Spark."
    if platform.has_barrier:
        return ring, "Using RingAllReduce: barrier jobs can run here."
    if platform.can_link:
        why = "under dynamic allocation its ranks are ordinary tasks, which meet at the driver"
        return ring, f"Using RingAllReduce: {why}."
    why = "under dynamic allocation the ring needs spark.sparktrain.driverLink, which is off"
    if platform.has_broadcasts:
        return DistBelief(), f"Using DistBelief: {why}."
    why += "" if platform.has_relay else " under Spark Connect before Spark 4"
    return RingAllReduce(workers=1), f"Using one worker: {why}."
