"""The layers that only a network for a table has."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sparktrain._util.arrays import Array, SparseBatch, SparseRows, sum_runs
from sparktrain.kernels.rows import fill_bins
from sparktrain.nn.dropout import Dropout
from sparktrain.nn.module import Parameter
from sparktrain.nn.plans import BuiltIn
from sparktrain.nn.recorder import Backward, Recorder, unchanged


class PiecewiseLinear(BuiltIn):
    """Turns each column's place among its `bins` into how full each bin is, around zero.

    This is the piecewise-linear encoding of Gorishniy, Rubachev and Babenko (2022).
    A column's outputs are scaled so that it weighs about the same with any number of bins.

    A column with `gaps` gets one more output, which tells a missing value, at place -1.
    """

    def __init__(self, bins: Sequence[int], gaps: Sequence[bool], gain: float = 1.0) -> None:
        starts = [range(-gap, count) for count, gap in zip(bins, gaps, strict=True)]
        self._columns = np.repeat(np.arange(len(bins)), list(map(len, starts)))
        self._middles = np.concatenate([np.array(one, np.float32) + 0.5 for one in starts])
        self._gains = gain_of(bins, gain)[self._columns]
        self.width, self._gain = len(self._columns), gain

    @property
    def bin_table(self) -> tuple[Array, Array, Array]:
        """The column, the middle and the gain of each bin."""
        return self._columns, self._middles, self._gains

    @property
    def gain(self) -> float:
        return self._gain

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        dtype = self.replica_context.dtype
        last_bins = np.cumsum(np.bincount(self._columns), dtype=np.int64) - 1
        middles, gains = self._middles.astype(dtype), self._gains.astype(dtype)
        outputs = recorder.array((len(x), self.width), dtype)
        recorder.call(fill_bins, recorder.packed(x, dtype), last_bins, middles, gains, outputs)
        return outputs, lambda grad: None


class CoarseBins(PiecewiseLinear):
    """As `PiecewiseLinear`, where each bin spans `strides` of those that the places count."""

    def __init__(
        self, bins: Sequence[int], gaps: Sequence[bool], gain: float, strides: Sequence[int]
    ) -> None:
        super().__init__(bins, gaps, gain)
        self.strides = list(strides)

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        places = recorder.array(x.shape, dtype := self.replica_context.dtype)
        recorder.call(coarse_places, x, np.array(self.strides, dtype), places)
        return super().record_passes(recorder, places)


def coarse_places(places: Array, strides: ArrayLike, out: Array | None = None) -> Array:
    """A gap's place, -1, stays what it is."""
    return np.asarray(np.minimum(places, np.divide(places, strides, out=out), out=out))


def gain_of(bins: ArrayLike, gain: float) -> Array:
    """The factor of the outputs of a column with so many bins."""
    return np.asarray(gain * np.minimum(5 / np.sqrt(np.array(bins, np.float32)), 3))


def fullness(places: Array, bins: int, *, gap: bool) -> Array:
    """One column's outputs before their gain, with a row for each of the places."""
    return np.clip(places[:, None] - (np.arange(-gap, bins) + 0.5), -0.5, 0.5)


class Pick(BuiltIn):
    """Some `columns` of its input."""

    def __init__(self, columns: Sequence[int]) -> None:
        self._columns = np.array(columns, np.int64)

    @property
    def columns(self) -> Array:
        return self._columns

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        y = recorder.array((len(x), len(self._columns)), x.dtype)
        recorder.call(np.take, x, self._columns, 1, y, "clip")
        return y, lambda grad: None


class OneHot(BuiltIn):
    """Of some `columns` of the input "categories", each with so many `slots` from its `first`."""

    def __init__(self, columns: Sequence[int], first: Sequence[int], slots: Sequence[int]) -> None:
        self.pick = Pick(np.repeat(columns, slots).tolist())
        self._slots = np.concatenate([x + np.arange(n) for x, n in zip(first, slots, strict=True)])

    @property
    def slots(self) -> Array:
        return self._slots

    def record_passes(self, recorder: Recorder, x: dict[str, Array]) -> tuple[Array, Backward]:
        found, _ = recorder.layer(self.pick, x["categories"])
        y = recorder.array(found.shape, self.replica_context.dtype)
        recorder.call(np.equal, found, self._slots, y)
        return y, lambda grad: None

    def takes_sparse(self, name: str | None) -> bool:
        return True  # it gets all inputs, and must not have the others made dense


class ColumnDropout(BuiltIn):
    """`Dropout` of whole runs of inputs, which have these `widths`."""

    def __init__(self, widths: Sequence[int], p: float) -> None:
        self.dropout = Dropout(p)
        self.spread = Pick(np.repeat(np.arange(len(widths)), widths).tolist())
        self._runs = len(widths)

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        if not self.training:
            return x, unchanged
        by_run, _ = recorder.layer(self.dropout, np.ones((len(x), self._runs), x.dtype))
        mask, _ = recorder.layer(self.spread, by_run)

        def backward(grad: Array) -> Array:
            return recorder.combined(np.multiply, [grad, mask])

        return recorder.combined(np.multiply, [x, mask]), backward


class Gates(BuiltIn):
    """Learns a factor for each run of inputs, so that a whole column can be turned down at once.

    A factor is `1 + gain * weight`. Adam's steps are all about as long, so the gain speeds it up.
    """

    def __init__(self, widths: Sequence[int], gain: float) -> None:
        self.weight = Parameter(len(widths))
        self._gain = gain
        self._owners = np.repeat(np.arange(len(widths)), widths)
        self._starts = np.cumsum([0, *widths[:-1]])

    @property
    def gain(self) -> float:
        return self._gain

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        dtype = self.replica_context.dtype
        factors, y = recorder.array(x.shape[1:], dtype), recorder.array(x.shape, dtype)
        recorder.call(self._spread, factors)
        recorder.call(np.multiply, x, factors, y)

        def backward(grad: Array) -> Array:
            grad = recorder.overwritable(grad, dtype)
            recorder.call(self._gather, grad, x)
            recorder.call(np.multiply, grad, factors, grad)
            return grad

        return y, backward

    def _spread(self, factors: Array) -> None:
        (1 + self._gain * self.weight.value).take(self._owners, out=factors)

    def _gather(self, grad: Array, x: Array) -> None:
        by_input = np.einsum("ij,ij->j", grad, x)
        self.weight.grad[...] = self._gain * np.add.reduceat(by_input, self._starts)


class WordBag(BuiltIn):
    """`gain` times the weighted sum of a row's words' vectors. Only those are sent and updated.

    They start at zero, so that a word which training never saw says nothing.
    """

    looks_up_rows = True

    def __init__(self, words: int, width: int, gain: float) -> None:
        self.weight = Parameter((words, width), sparse=True)
        self.gain = gain

    def record_passes(self, recorder: Recorder, x: SparseBatch) -> tuple[Array, Backward]:
        y = recorder.array((len(x), self.weight.shape[1]), self.replica_context.dtype)
        recorder.call(self._add_up, x, y)

        def backward(grad: Array) -> None:
            rows = grad.repeat(x.counts, axis=0) * (self.gain * x.values[:, None])
            self.weight.grad = SparseRows(x.columns.astype(np.int64), rows)

        return y, backward

    def _add_up(self, x: SparseBatch, y: Array) -> None:
        factors, rows = self.gain * x.values, self.weight.value.take(x.columns, axis=0)
        if len(x) == 1:
            y[0] = factors @ rows
            return
        y.fill(0)
        if (some := x.counts > 0).any():
            starts = np.cumsum(x.counts) - x.counts
            y[some] = sum_runs(rows * factors[:, None], starts[some])

    def takes_sparse(self, name: str | None) -> bool:
        return True
