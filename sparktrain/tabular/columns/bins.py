"""Quantile bins: choosing their edges, adding more, and placing many numbers among them at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.tabular.columns.base import Graph

_MANY_BINS = 128  # a column that has so many gains only one at each end
_CROWDED = 3  # a bin is split if a fresh fit would put so many edges into it
_HEADROOM = 1 / 32  # of the old range, so that a date doesn't need a new bin every day


class Bins:
    """The bins of all of a table's numbers, for one record and for ONNX.

    A value's place among its edges is the sum of the shares of its bins that lie below it.
    A number with fewer bins than others is filled up with infinitely wide ones.
    """

    def __init__(self, edges: Sequence[Sequence[float]], gap_places: Sequence[float]) -> None:
        self._lows = np.zeros((len(edges), max([2, *map(len, edges)]) - 1))
        self._widths = np.full(self._lows.shape, np.inf)
        for at, own in enumerate(edges):
            self._lows[at, : len(own) - 1] = own[:-1]
            self._widths[at, : len(own) - 1] = np.diff(own)
        self._least, self._most = (np.array([x[at] for x in edges], float) for at in (0, -1))
        self._gap_places = np.array(gap_places)

    def places(self, numbers: Array) -> Array:
        within = np.minimum(np.maximum(numbers, self._least), self._most)
        shares = np.minimum(np.maximum((within[:, None] - self._lows) / self._widths, 0), 1)
        return np.where(np.isnan(numbers), self._gap_places, shares.sum(axis=1))

    def to_onnx(self, graph: Graph, numbers: str) -> str:
        op = graph.op
        within = op("Min", op("Max", numbers, self._least), self._most)
        shares = op("Div", op("Sub", graph.with_axis(within, 2), self._lows), self._widths)
        places = graph.summed(op("Clip", shares, 0.0, 1.0), 2)
        return graph.cast(op("Where", op("IsNaN", numbers), self._gap_places, places), np.float32)


def quantile_edges(sample: Array, least: float, most: float, bins: int) -> list[float]:
    """Rising edges. A value that fills several bins, such as a common zero, gives them up."""
    values = np.sort(sample[np.isfinite(sample)])
    if not len(values) or least == most:
        return sorted({least, most}) if least <= most else [0.0]
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > bins + 1:
        shares = np.cumsum(np.minimum(counts, max(len(values) // bins, 1)))
        cuts = np.linspace(0, shares[-1], bins + 1)
        # The outer bins are narrow, so that an outlier stretches only those.
        cuts[[0, -1]] = shares[-1] * np.array([0.005, 0.995])
        distinct = distinct[np.searchsorted(shares, cuts)]
        if bins < 4 and distinct[0] < distinct[-1]:
            return np.unique(distinct).tolist()
    return np.unique([least, *distinct, most]).tolist()


def with_edges(old: list[float], wanted: list[float]) -> list[float]:
    """Every old edge stays one, so the new bins can say all that the old ones did."""
    new = np.setdiff1d(wanted, old)
    bins = np.searchsorted(old, new)
    below, above = new[bins == 0], new[bins == len(old)]
    is_crowded = np.bincount(bins)[bins] >= _CROWDED
    inside = new[is_crowded & (bins > 0) & (bins < len(old))]
    headroom = _HEADROOM * (old[-1] - old[0])
    below[:1] = np.minimum(below[:1], old[0] - headroom)
    above[-1:] = np.maximum(above[-1:], old[-1] + headroom)
    room = max((_MANY_BINS - len(old)) // 3, 0)
    added = _thin(below, room or 1), _thin(inside, room), _thin(above[::-1], room or 1)
    return np.unique(np.concatenate([old, *added])).tolist()


def _thin(edges: Array, most: int) -> Array:
    """Evenly spread edges, among which is the first."""
    return edges[np.linspace(0, len(edges) - 1, min(len(edges), most)).astype(int)]
