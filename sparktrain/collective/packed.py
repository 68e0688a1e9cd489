"""An all-reduce of one flat buffer, pack by pack, whole or in its two halves."""

from __future__ import annotations

from concurrent.futures import Future
from functools import partial

from sparktrain._arrays import Array
from sparktrain.collective.algorithms import Span
from sparktrain.collective.engine import Engine, How


class PackedAllReduce:
    """Between `reduce_scatter` and `all_gather`, the `owned` spans of the buffer hold sums.

    The trainer updates the weights of those spans there, and gathers weights instead of sums.
    """

    def __init__(self, engine: Engine, flat: Array, packs: list[Span], how: How) -> None:
        self.packs, self.how = packs, how
        self.owned: list[Span] = []
        for start, stop in packs:
            own = engine.own_slice(stop - start)
            self.owned.append((start + own.start, start + own.stop))
        self._engine, self._flat = engine, flat
        self._started: list[Future[None]] = []

    def all_reduce(self) -> None:
        for start, stop in self.packs:
            self._engine.all_reduce(self._flat[start:stop], self.how)

    def start_from(self, final_from: int) -> None:
        """Begin, in the background, the next packs that lie wholly at or after `final_from`."""
        for start, stop in self.packs[len(self._started) :]:
            if start < final_from:
                return
            work = partial(self._engine.reduce_scatter, self._flat[start:stop], self.how)
            self._started.append(self._engine.in_background(work))

    def reduce_scatter(self) -> None:
        started, self._started = self._started, []
        for future in started:
            future.result()
        for start, stop in self.packs[len(started) :]:
            self._engine.reduce_scatter(self._flat[start:stop], self.how)

    def all_gather(self, flat: Array) -> None:
        """Give every rank the `owned` spans of `flat`, which is laid out like the buffer."""
        for start, stop in self.packs:
            self._engine.all_gather(flat[start:stop], self.how)
