"""The batch plan: which rows make up each step. It has no worker count in it.

All rows are put in the order of their keys, where a row's number is its *ordinal*. That order is
cut into one *stratum* for each place in a batch, and each step takes one row from every stratum.
A worker's *share* is a range of strata, so it has the same part of every batch.

So that rows on disk are read in bulk, each stratum is dealt like cards into *bands*, which also
spreads identical rows. Each epoch permutes the bands, and then each stratum's rows within a
*window* of a few bands. A worker's part of a band is a *block*.

Rows that don't fill a batch make some strata one row longer. Those rows are a band of their own,
which joins an epoch's last window.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from dataclasses import astuple, dataclass

import numpy as np

from sparktrain._util.arrays import Array, even_bounds
from sparktrain.data.shards.hashing import random_bits

# Bands grow once there would be many, since each costs DistBelief a partition for every worker.
LEAST_BAND_BYTES = 4 * 2**20
_MOST_BAND_BYTES = 32 * 2**20
_MANY_BANDS = 1024
_LEAST_ROW_BYTES = 128  # a row's share of the arrays that index it
WINDOW_BANDS = 4
_BAND_STREAM, _WINDOW_STREAM = 1, 2


@dataclass(frozen=True)
class BatchPlan:
    """The steps of an epoch.

    Attributes:
        row_bytes: The mean size of a row, at four bytes a number whatever its type.
        drop_last: Whether to leave out a last batch that isn't full.
    """

    rows: int
    row_bytes: int
    batch_size: int
    seed: int
    drop_last: bool = False

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return BatchPlan, astuple(self)  # without its arrays: executors may have another numpy

    @functools.cached_property
    def strata(self) -> int:
        return min(self.batch_size, self.rows)

    @functools.cached_property
    def full_steps(self) -> int:
        """The steps that take a row from every stratum."""
        return self.rows // self.strata

    @functools.cached_property
    def steps(self) -> int:
        return self.full_steps if self.drop_last else -(-self.rows // self.strata)

    def rows_before(self, step: int) -> int:
        """The rows that an epoch has used before this step."""
        return min(step * self.strata, self.rows)

    @functools.cached_property
    def bands(self) -> int:
        """The number of bands. The long strata's last rows make one more, which has this number."""
        turns = max(1, self._band_bytes // self._batch_bytes)
        return -(-self.full_steps // turns)

    @functools.cached_property
    def window_bands(self) -> int:
        """The bands of a window, which are fewer if a batch is larger than a band should be."""
        fitting = WINDOW_BANDS * self._band_bytes // self._batch_bytes
        return max(2, min(WINDOW_BANDS, fitting))

    def turns(self, band: int) -> int:
        """The rows that each stratum has in a band."""
        return -(-(self.full_steps - band) // self.bands)

    @functools.cached_property
    def long_strata(self) -> Array:
        """The strata with one more row. They lie evenly, in pairs, so that a worker gets two."""
        count = self.rows % self.strata
        pairs = max(count // 2, 1)
        pair = np.minimum(np.arange(count) // 2, pairs - 1)  # an odd one joins the last
        strata: Array = np.arange(count) + pair * (self.strata - count) // pairs
        return strata

    def long_before(self, strata: Array | int) -> Array:
        """How many long strata come before each of these."""
        return np.asarray(np.searchsorted(self.long_strata, strata))

    def first_ordinals(self, strata: Array) -> Array:
        ordinals: Array = strata * self.full_steps + self.long_before(strata)
        return ordinals

    def busy_workers(self, workers: int) -> int:
        """Batch statistics need two rows, so only `drop_last` allows a worker a single one."""
        return min(workers, self.strata if self.drop_last else max(self.strata // 2, 1))

    def shares(self, workers: int) -> list[Share]:
        busy = self.busy_workers(workers)
        edges = [*even_bounds(self.strata, busy), *[self.strata] * (workers - busy)]
        last_edges = self.long_before(np.array(edges))
        count = len(self.long_strata)
        if (np.diff(last_edges) == 1).any() and not self.drop_last:
            pair_starts = 2 * np.minimum(last_edges // 2, max(count // 2 - 1, 0))
            last_edges = np.where(last_edges == count, count, pair_starts)
        spans = zip(itertools.pairwise(edges), itertools.pairwise(last_edges.tolist()), strict=True)
        return [Share(self, range(*own), range(*last)) for own, last in spans]

    @property
    def _batch_bytes(self) -> int:
        return self.strata * max(self.row_bytes, _LEAST_ROW_BYTES)

    @property
    def _band_bytes(self) -> int:
        even = self.full_steps * self._batch_bytes // _MANY_BANDS
        return min(max(even, LEAST_BAND_BYTES), _MOST_BAND_BYTES)


@dataclass(frozen=True)
class Share:
    """One worker's part of the training rows.

    Attributes:
        strata: Its places in a full batch.
        last: Its places in a last batch that isn't full, which has a row of each long stratum.
    """

    plan: BatchPlan
    strata: range
    last: range

    def places(self, step: int) -> range:
        return self.strata if step < self.plan.full_steps else self.last

    @functools.cached_property
    def held(self) -> range:
        """Its own strata, and a neighbour's one or two where the last batch needs them."""
        if not self.last:
            return self.strata
        first = int(self.plan.long_strata[self.last.start])
        return range(min(first, self.strata.start), self.strata.stop)

    @functools.cached_property
    def ordinals(self) -> range:
        return range(*self.plan.first_ordinals(np.array([self.held.start, self.held.stop])))

    @property
    def blocks(self) -> int:
        return self.plan.bands + 1 if self.held else 0

    def block_rows(self, block: int) -> int:
        if block < self.plan.bands:
            return len(self.held) * self.plan.turns(block)
        return len(self.ordinals) - len(self.held) * self.plan.full_steps

    def block_of(self, ordinals: Array) -> Array:
        """Within a block, rows lie in the order of their ordinals."""
        plan = self.plan
        firsts = plan.first_ordinals(np.arange(self.held.start, self.held.stop))
        within = ordinals - firsts[np.searchsorted(firsts, ordinals, "right") - 1]
        return np.where(within < plan.full_steps, within % plan.bands, plan.bands)


@dataclass(frozen=True)
class ValidationShare:
    """One worker's part of the validation rows, which are read in order."""

    ordinals: range
    rows_per_block: int

    @classmethod
    def shares(cls, rows: int, row_bytes: int, workers: int) -> list[ValidationShare]:
        rows_per_block = max(1, LEAST_BAND_BYTES // max(row_bytes, _LEAST_ROW_BYTES))
        spans = itertools.pairwise(even_bounds(rows, workers))
        return [cls(range(*span), rows_per_block) for span in spans]

    @property
    def blocks(self) -> int:
        return -(-len(self.ordinals) // self.rows_per_block)

    def block_rows(self, block: int) -> int:
        return min(self.rows_per_block, len(self.ordinals) - block * self.rows_per_block)

    def block_of(self, ordinals: Array) -> Array:
        blocks: Array = (ordinals - self.ordinals.start) // self.rows_per_block
        return blocks


class EpochOrder:
    """The order in which one epoch uses the rows, a window at a time."""

    def __init__(self, plan: BatchPlan, epoch: int) -> None:
        self.epoch = epoch
        self._plan = plan
        bits = random_bits((plan.seed, _BAND_STREAM, epoch), np.arange(plan.bands))
        bands = _ranking(bits).tolist()
        # The short window comes first, so the long strata's last rows get a whole one to mix in.
        stops = range(plan.bands, 0, -plan.window_bands)[::-1]
        self._windows = [bands[max(stop - plan.window_bands, 0) : stop] for stop in stops]
        lengths = (sum(map(plan.turns, window)) for window in self._windows[:-1])
        self._first_steps = list(itertools.accumulate(lengths, initial=0))

    def window_of(self, step: int) -> int:
        return bisect.bisect_right(self._first_steps, step) - 1

    def first_step(self, window: int) -> int:
        return self._first_steps[window]

    def blocks(self, window: int) -> list[int]:
        return self._windows[window] + [self._plan.bands] * self._has_last_rows(window)

    def blocks_of_steps(self, steps: range) -> list[int]:
        windows = range(self.window_of(steps[0]), self.window_of(steps[-1]) + 1)
        return sorted(block for window in windows for block in self.blocks(window))

    def positions(self, window: int, share: Share) -> Array:
        """For each step of a window and each held stratum: the row's position in `blocks`."""
        plan, held = self._plan, share.held
        columns, start = [], 0
        for band in self._windows[window]:
            stop = start + share.block_rows(band)
            columns.append(np.arange(start, stop).reshape(len(held), plan.turns(band)))
            start = stop
        if self._has_last_rows(window):
            long_before = plan.long_before(np.arange(held.start, held.stop + 1))
            columns.append((start + long_before[:-1] - long_before[0])[:, None])
        unshuffled = np.concatenate(columns, axis=1)

        width = unshuffled.shape[1]
        cells = np.arange(held.start * width, held.stop * width).reshape(unshuffled.shape)
        bits = random_bits((plan.seed, _WINDOW_STREAM, self.epoch, window), cells)
        if self._has_last_rows(window):
            is_short = np.diff(long_before) == 0
            bits[is_short, -1] = np.iinfo(np.uint64).max  # it has no row there, so that stays last
        return np.ascontiguousarray(np.take_along_axis(unshuffled, _ranking(bits), axis=1).T)

    def _has_last_rows(self, window: int) -> bool:
        return window == len(self._windows) - 1 and len(self._plan.long_strata) > 0


def _ranking(bits: Array) -> Array:
    """`argsort` along the last axis. With the index in the low bits, there are no ties."""
    width = bits.shape[-1]
    low = np.uint64((1 << width.bit_length()) - 1)
    tagged = (bits & ~low) | np.arange(width, dtype=np.uint64)
    tagged.sort()
    return (tagged & low).astype(np.intp)
