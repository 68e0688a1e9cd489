"""The all-reduce of a training step, pack by pack, in its two halves."""

from __future__ import annotations

from concurrent.futures import Future

from sparktrain._util.arrays import Array, even_bounds
from sparktrain.collective.algorithms import Span
from sparktrain.collective.engine import Engine, OpConfig


class ShardedAllReduce:
    """Reduce-scatters a gradient, and all-gathers the weights, as in BigDL and ZeRO.

    After `reduce_scatter`, this rank's `owned` spans of the gradient hold the sums. It updates
    the same spans of the weights, and `all_gather` gives them to all ranks.

    Peers may still be reading a buffer when a half returns. It may be written again once any
    later operation of the group has finished.
    """

    def __init__(
        self, engine: Engine, gradient: Array, weights: Array, packs: list[Span], config: OpConfig
    ) -> None:
        self.packs = packs
        self.compressed = config.compressed
        self._engine = engine
        self.owned = self.owned_by(engine.rank)
        self._scatters = [engine.scatterer(gradient[slice(*pack)], config) for pack in packs]
        self._gathers = [engine.gatherer(weights[slice(*pack)], config) for pack in packs]
        self._started: list[Future[object]] = []

    def owned_by(self, rank: int) -> list[Span]:
        """The rank's slice of each pack."""
        spans = []
        for start, stop in self.packs:
            edges = even_bounds(stop - start, self._engine.size)
            spans.append((start + edges[rank], start + edges[rank + 1]))
        return spans

    def start_from(self, final_from: int) -> None:
        """Begin, in the background, the next packs that lie wholly at or after `final_from`."""
        for at in range(len(self._started), len(self.packs)):
            if self.packs[at][0] < final_from:
                return
            self._started.append(self._engine.in_background(self._scatters[at]))

    def reduce_scatter(self) -> None:
        started, self._started = self._started, []
        for future in started:
            future.result()
        for scatter in self._scatters[len(started) :]:
            scatter()

    def all_gather(self) -> None:
        for gather in self._gathers:
            gather()
