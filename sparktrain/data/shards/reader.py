"""From a worker's blocks to the rows of a step. Both strategies read this way."""

from __future__ import annotations

import numpy as np

from sparktrain.data.shards.plan import EpochOrder, Share
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import Shard


class BatchReader:
    """Gives one share's rows of any step. It holds the window of the latest."""

    def __init__(self, share: Share, shard: Shard) -> None:
        self.share, self._shard = share, shard
        self._order = EpochOrder(share.plan, 0)
        self._window: int | None = None
        self._rows = Rows.empty(shard.format)
        self._positions = np.empty((0, 0), np.intp)
        first = share.held.start
        self._own = slice(share.strata.start - first, None)
        self._own_last = share.plan.long_strata[share.last.start : share.last.stop] - first

    def rows(self, epoch: int, step: int) -> Rows:
        if self._order.epoch != epoch:
            self._order = EpochOrder(self.share.plan, epoch)
            self._window = None
        if (window := self._order.window_of(step)) != self._window:
            self._open(window)
        positions = self._positions[step - self._order.first_step(window)]
        is_full = step < self.share.plan.full_steps
        return self._rows.take(positions[self._own if is_full else self._own_last])

    def _open(self, window: int) -> None:
        self._rows = Rows.empty(self._shard.format)  # so that two windows are never in memory
        self._rows = self._shard.rows(self._order.blocks(window))
        self._positions = self._order.positions(window, self.share)
        self._window = window
