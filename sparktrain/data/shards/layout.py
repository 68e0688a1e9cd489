"""Which worker holds which rows, and how it comes by them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparktrain.data.shards.plan import BatchPlan, Share, ValidationShare
from sparktrain.data.shards.rows import Rows
from sparktrain.data.shards.shard import Shard
from sparktrain.data.shards.sorting import ShardBuilder
from sparktrain.data.shards.spill import Space
from sparktrain.data.shards.stats import DatasetStats

TRAINING, VALIDATION = range(2)  # the parts of a fit's data


class Piece(NamedTuple):
    """Some rows of one bucket, as `Rows.to_bytes` gives them."""

    slot: int  # part * buckets + bucket
    data: memoryview


@dataclass(frozen=True)
class DataLayout:
    """A batch plan, applied to a worker count.

    Attributes:
        stats: Of each part: the training rows, and the validation rows if there are any.
    """

    stats: Sequence[DatasetStats]
    plan: BatchPlan
    workers: int

    @property
    def has_validation_rows(self) -> bool:
        return len(self.stats) > VALIDATION

    @functools.cached_property
    def training_shares(self) -> list[Share]:
        return self.plan.shares(self.workers)

    def shares(self, part: int) -> Sequence[Share | ValidationShare]:
        """Each rank's share of one part."""
        if part == TRAINING:
            return self.training_shares
        stats = self.stats[part]
        return ValidationShare.shares(stats.rows, stats.row_bytes, self.workers)

    def readers(self) -> list[list[int]]:
        """For each slot, the ranks that need its pieces."""
        ranks: list[list[int]] = [[] for _ in range(len(self.stats) * self._buckets)]
        for part, stats in enumerate(self.stats):
            for rank, share in enumerate(self.shares(part)):
                for bucket in stats.buckets.holding(share.ordinals):
                    ranks[part * self._buckets + bucket].append(rank)
        return ranks

    def load(
        self, rank: int, pieces: Iterable[Piece], space: Space, on_progress: Callable[[], None]
    ) -> list[Shard]:
        """A rank's shard of each part, from its pieces in any order."""
        builders = [
            ShardBuilder(stats, self.shares(part)[rank], space)
            for part, stats in enumerate(self.stats)
        ]
        for slot, data in pieces:
            part, bucket = divmod(slot, self._buckets)
            builders[part].add(bucket, Rows.from_bytes(self.stats[part].row_format, data))
            on_progress()
        return [builder.finish(on_progress) for builder in builders]

    @property
    def _buckets(self) -> int:
        return len(self.stats[TRAINING].buckets)
