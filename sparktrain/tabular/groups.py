"""A table whose rows come in groups: the schedule that suits it, and how it is measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sparktrain._util.arrays import Array, even_spans, ragged_positions
from sparktrain.data.columns import Columns, Table
from sparktrain.data.ragged import MOST_GROUP_ROWS, Groups, groups_at_once
from sparktrain.data.shards.groups import as_groups, group_sizes, whole_groups
from sparktrain.data.shards.hashing import row_keys
from sparktrain.tabular.columns.base import Parts
from sparktrain.tabular.columns.labels.relevance import GroupNDCG, RelevanceLabel
from sparktrain.tabular.defaults import Defaults

SAMPLED_ROWS = 2 * MOST_GROUP_ROWS  # so that half of them at least are in whole groups
_LEAST_BATCH, _MOST_BATCH = 8, 4096
_LEAST_GROUPS_TO_VALIDATE = 10
_ENOUGH_HELD_OUT, _MOST_HELD_SHARE = 50, 0.2
_ROWS_AT_ONCE, _GROUPS_AT_ONCE = 16_384, 512
_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class GroupDefaults(Defaults):
    """What suits so many `groups`, of which only the `useful` ones can be learned from."""

    groups: int
    useful: int
    largest: int  # in rows

    @property
    def group_rows(self) -> float:
        return self.rows / self.groups

    def batch_size(self) -> int:
        """In groups. The useful ones have the rows of any table's batch, and are at least a few."""
        wanted = max(super().batch_size() / self.group_rows, _LEAST_BATCH)
        return min(round(wanted * self.groups / self.useful), _MOST_BATCH)

    def micro_batch_size(self) -> int | None:
        """Large groups are computed on a few at a time. Validation takes 512 unless it is told."""
        groups = min(math.ceil(_ROWS_AT_ONCE / self.group_rows), groups_at_once(self.largest))
        return groups if groups < max(_GROUPS_AT_ONCE, self.batch_size()) else None

    def held_out_fraction(self) -> float:
        usual = super().held_out_fraction()
        if not usual or self.useful < _LEAST_GROUPS_TO_VALIDATE:
            return 0.0
        return max(usual, self._share_of_enough)

    def fold_share(self, members: int) -> float:
        return max(super().fold_share(members), self._share_of_enough / members)

    @property
    def _share_of_enough(self) -> float:
        """A group gives one score however many rows it has."""
        return min(_ENOUGH_HELD_OUT / self.useful, _MOST_HELD_SHARE)


def sample_of_groups(table: Table, group: str, most_rows: int, rng: np.random.Generator) -> Table:
    """Draw whole groups until they have so many rows, from `Frame.sample` of `SAMPLED_ROWS`."""
    ids = table[group]
    by_group = pc.sort_indices(ids).to_numpy()
    sizes = group_sizes(ids.take(by_group), group)
    starts, drawn = np.cumsum(sizes) - sizes, rng.permutation(len(sizes))
    if len(ids) == SAMPLED_ROWS:  # the sort is stable, and the last row's group may have been cut
        drawn = drawn[by_group[starts + sizes - 1][drawn] != len(ids) - 1]
    drawn = drawn[: np.searchsorted(np.cumsum(sizes[drawn]), most_rows) + 1]
    kept = by_group[ragged_positions(starts[drawn], sizes[drawn])]
    return {name: x.take(kept) for name, x in table.items()}


def shuffled_order(column: Parts, sizes: Array, rng: np.random.Generator) -> Array:
    """The rows from which to take a column's values, so that it says nothing but is plausible.

    One that varies in a group is shuffled in each group. One that describes the group itself, such
    as a user's age, goes to another group as a whole.
    """
    starts, owners = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    keys = row_keys(column.values(), len(owners), 0)
    if (keys == keys[starts][owners]).all():
        return np.asarray(rng.permutation(starts)[owners])
    return np.lexsort((rng.random(len(owners)), owners))


def ndcg_totals(
    columns: Columns, metric: GroupNDCG, tables: Iterator[Table], tick: Callable[[], None]
) -> list[float]:
    """The task of `NDCGEvaluator`, whose one feature is a row's score."""
    label, totals = RelevanceLabel(name=columns.labels[None]), np.zeros(2)
    for table in whole_groups(tables, columns.group):
        relevances = label.encode(table[label.name], label.name, _FLOAT64)
        batch = as_groups(columns.read(table, _FLOAT64)._replace(labels=relevances), table, columns)
        for start, stop in even_spans(0, batch.size, groups_at_once(batch.labels.sizes.max())):
            some: Any = batch.rows(slice(start, stop))
            scores = Groups(some.inputs.sizes, some.inputs.rows.reshape(-1)).padded()
            weights = np.ones(len(scores)) if some.weights is None else some.weights
            totals += np.asarray(metric.totals(scores, some.labels.padded(), weights), float)
    return list(totals.tolist())
