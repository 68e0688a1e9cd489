"""Piecewise-linear encoding of numbers (Gorishniy, Rubachev and Babenko 2022)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array
from sparktrain.kernels.rows import fill_bins
from sparktrain.nn.plans import BuiltIn
from sparktrain.nn.recorder import Backward, Recorder


class PiecewiseLinear(BuiltIn):
    """Turns each column's place among its `bins` into how full each bin is, around zero.

    A column's outputs are scaled so that it weighs about the same with any number of bins.

    A column with `gaps` gets one more output, which tells a missing value, at place -1.
    """

    def __init__(self, bins: Sequence[int], gaps: Sequence[bool], gain: float = 1.0) -> None:
        starts = [range(-gap, count) for count, gap in zip(bins, gaps, strict=True)]
        self._columns = np.repeat(np.arange(len(bins)), list(map(len, starts)))
        self._middles = np.concatenate([np.array(one, np.float32) + 0.5 for one in starts])
        self._gains = gain_of(bins, gain)[self._columns]
        self.width = len(self._columns)

    def _record(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        dtype = self._context.dtype
        last_bins = np.cumsum(np.bincount(self._columns), dtype=np.int64) - 1
        middles, gains = self._middles.astype(dtype), self._gains.astype(dtype)
        outputs = recorder.array((len(x), self.width), dtype)
        recorder.call(fill_bins, recorder.packed(x, dtype), last_bins, middles, gains, outputs)
        return outputs, lambda grad: None


def gain_of(bins: ArrayLike, gain: float) -> Array:
    """The factor of the outputs of a column with so many bins."""
    return np.asarray(gain * np.minimum(5 / np.sqrt(np.array(bins, np.float32)), 3))


def fullness(places: Array, bins: int, *, gap: bool) -> Array:
    """One column's outputs before their gain, with a row for each of the places."""
    return np.clip(places[:, None] - (np.arange(-gap, bins) + 0.5), -0.5, 0.5)
