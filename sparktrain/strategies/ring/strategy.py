"""`RingAllReduce`: synchronous training, by workers that run together."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

from sparktrain._util.checks import instance, one_of, optional_whole, whole
from sparktrain.collective import AllReduceOptions
from sparktrain.collective.bfloat16 import check_compression
from sparktrain.collective.cross_tower.ops import check_packer
from sparktrain.collective.cross_tower.packers import Packer
from sparktrain.collective.options import check_algorithm
from sparktrain.errors import ConfigurationError
from sparktrain.strategies.base import FitContext, Strategy
from sparktrain.strategies.ring.driver import RingDriver
from sparktrain.strategies.ring.membership import Membership
from sparktrain.strategies.stragglers import DropStragglers
from sparktrain.worker.reducer import CommConfig


@dataclass(frozen=True, kw_only=True)
class RingAllReduce(Strategy):
    """Every step sums the workers' gradients over their own sockets.

    Args:
        workers: How many to grow toward. By default the task slots, or fewer for little data.
        min_workers: The fewest to start or go on with when executors don't come in time.
        replicas: Copies of the network in a worker, each on its own thread.
        steps_per_round: Return to the driver, which broadcasts the weights again, this often. By
            default one round is the whole fit.
        algorithm: "auto", "ring", "halving_doubling" or "hierarchical".
        packer: Which gradients travel together. The default is `BucketByBytes()`.
        compression: "bfloat16" halves the traffic.
        options: A hint and a time-out for all collective operations of the fit.
        overlap: Whether to send packs while backward is running. By default, on slow links.
        stragglers: A `DropStragglers`. It needs two or more replicas.
    """

    workers: int | None = None
    min_workers: int = 1
    replicas: int = 1
    steps_per_round: int | None = None
    algorithm: str = "auto"
    packer: Packer | None = None
    compression: str | None = None
    options: AllReduceOptions = field(default_factory=AllReduceOptions)
    overlap: bool | None = None
    stragglers: DropStragglers | None = None

    def __post_init__(self) -> None:
        optional_whole("workers", self.workers, whole("min_workers", self.min_workers))
        optional_whole("steps_per_round", self.steps_per_round)
        whole("replicas", self.replicas)
        check_algorithm(self.algorithm)
        check_packer(self.packer)
        check_compression(self.compression)
        one_of("overlap", self.overlap, (None, True, False))
        if instance("options", self.options, AllReduceOptions, "st.AllReduceOptions()").wait_for:
            raise ConfigurationError("wait_for is for a loop of your own. Leave it out in a fit.")
        if self.stragglers:
            instance("stragglers", self.stragglers, DropStragglers, "st.DropStragglers()")
            if self.replicas == 1:
                raise ConfigurationError(
                    "The ring drops replicas, never ranks, so stragglers= needs replicas of 2 or "
                    "more, not 1. Set replicas=, or use DistBelief."
                )

    def driver(self, context: FitContext) -> RingDriver:
        comm = CommConfig(
            replicas=self.replicas,
            algorithm=self.algorithm,
            packer=self.packer,
            compression=self.compression,
            options=self.options,
            overlap=self.overlap,
        )
        if self.overlap and (obstacle := comm.obstacle_to_overlap(context.spec)):
            warnings.warn(f"overlap=True has no effect on this fit: {obstacle}.", stacklevel=4)
        membership = Membership(context.runtime, self.workers, self.min_workers)
        return RingDriver(context, comm, membership, self.steps_per_round, self.stragglers)
