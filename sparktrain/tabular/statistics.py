"""From counts and a sample of rows to a `TableEncoding`'s numbers. No result depends on order."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparktrain._util.arrays import Array


def least_count(rows: int) -> int:
    """Rarer values share a slot, which so learns what to make of values never seen."""
    return 2 if rows < 2000 else 5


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


def scaling(sample: Array) -> dict[str, Any]:
    """Each column's "center" and "scale"."""
    ordered = np.sort(sample, axis=0)
    deviation = ordered.std(axis=0)
    reach = ordered[-1] - ordered[0]
    # A column that is seldom set would otherwise be huge whenever it is.
    scale = np.maximum(deviation, reach / 6)
    return {"center": ordered.mean(axis=0).tolist(), "scale": np.where(reach, scale, 1).tolist()}


def robust_scaling(sample: Array, least: float, most: float) -> dict[str, Any]:
    """One number's "center" and "scale", which outliers don't move, and its "range"."""
    low, middle, high = np.percentile(sample[np.isfinite(sample)], [25, 50, 75])
    return {"center": [middle], "scale": [high - low or (most - least) / 2], "range": [least, most]}


def levels(sample: Array, fewest: int, most: int) -> dict[str, Any]:
    """The "levels" of a number that takes the same few values again and again, as a tariff does."""
    with np.errstate(over="ignore"):
        values = sample.astype(np.float32)
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    frequent = distinct[counts >= least_count(len(sample))]
    return {"levels": frequent.tolist()} if fewest <= len(frequent) <= len(distinct) <= most else {}
