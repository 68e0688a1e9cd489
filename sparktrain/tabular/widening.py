"""Going on from a table's model: its encoding grows by what the new rows have beyond it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain.errors import DataError
from sparktrain.tabular.encoding import MOST_DEVIATIONS, QUANTILE_ROLES, TableEncoding
from sparktrain.tabular.kinds import Spec, changed_type
from sparktrain.tabular.spelling import Spelling
from sparktrain.tabular.summaries import Summarizer

COUNTED_ROLES = "category", "tags", "class"
_NUMBERS = "number", "integer", "decimal"  # the types of labels, by the longest that they hold
_WIDER = ("integer", "number"), ("decimal", "number"), ("decimal", "integer")
_OF_KEYS = {"integer": pa.int64(), "float": pa.float32(), "double": pa.float64()}
_ENDS = "least", "most"
_MANY_BINS = 128  # a column that has so many gains only one at each end
_CROWDED = 3  # a bin is split if a fresh fit would put so many edges into it
_HEADROOM = 1 / 32  # of the old range, so that a date doesn't need a new bin every day
_USUAL_DEVIATIONS = 3
_MOST_STRETCH = 100


@dataclass(frozen=True, kw_only=True)
class NewRowsSummarizer(Summarizer):
    """It reads columns by their specs' spellings, and keeps the ends even of a constant one."""

    def ranges(self, columns: Sequence[pa.Array]) -> list[Spec]:
        return super().ranges(list(map(self._read, self.specs, columns)))

    def sampled(self, specs: list[Spec], columns: Sequence[pa.Array]) -> list[Spec]:
        fitted = super().sampled(specs, list(map(self._read, specs, columns)))
        ends = ({end: spec[end] for end in _ENDS if end in spec} for spec in specs)
        return [one | more for one, more in zip(fitted, ends, strict=True)]

    def _read(self, spec: Spec, column: pa.Array) -> pa.Array:
        if "spelling" not in spec:
            return column
        return Spelling(**spec["spelling"]).read(column, spec["name"], self.time_zone)


def widened(old: TableEncoding, counted: Mapping[str, Spec], most: int) -> list[Spec]:
    """The old features, with room for those that were `counted` in the new rows.

    A column gets no more values once it has `most`.
    """
    return [
        _widened(old, one, counted[one["name"]], most) if one["name"] in counted else one
        for one in old.features
    ]


def widened_label(old: TableEncoding, counted: Spec) -> Spec:
    if old.classes is not None:
        return _with_classes(old, counted)
    # Both the old answers and the new labels must stay within a few units of the center.
    shift = abs(counted["center"] - old.label["center"])
    scale = max(old.label["scale"], counted["scale"], shift / 2)
    return _without_params(old.label) | {"center": counted["center"], "scale": scale}


def lacks_values(old: TableEncoding, counted: Mapping[str, Spec]) -> bool:
    """Whether some known value of a category is rare in the new rows, or not there at all."""
    for feature in old.with_role("category"):
        found = _known_places(old, feature, counted[feature["name"]])
        if len(np.unique(found[found >= 0])) < len(feature["values"]):
            return True
    return False


def _widened(old: TableEncoding, feature: Spec, counted: Spec, most: int) -> Spec:
    role = feature["role"]
    if role in COUNTED_ROLES:
        return _with_values(old, feature, counted, most)
    if role in QUANTILE_ROLES:
        return _with_bins(feature, counted)
    if role == "vector" and len(counted.get("center", ())) == len(feature["center"]):
        return _with_scale(feature, counted)
    if role == "ignored" and counted["role"] != "ignored":
        own = {key: x for key, x in counted.items() if key not in _ENDS}
        return own | {"name": feature["name"]}
    return feature


def _with_bins(feature: Spec, counted: Spec) -> Spec:
    """Every old edge stays one, so the new bins can say all that the old ones did."""
    inner = counted.get("edges") or [[] for _ in feature["edges"]]
    ends = zip(counted["least"], counted["most"], strict=True)
    wanted = [
        [*x, *pair] if pair[0] <= pair[1] else [] for x, pair in zip(inner, ends, strict=True)
    ]
    changes = {
        "edges": list(map(_with_edges, feature["edges"], wanted)),
        "missing": feature["missing"] or counted["missing"],
    }
    if "distinct" in feature:
        changes["distinct"] = max(feature["distinct"], counted.get("distinct", 1))
    return feature | changes


def _with_edges(old: list[float], wanted: list[float]) -> list[float]:
    new = np.setdiff1d(wanted, old)
    bins = np.searchsorted(old, new)
    below, above = new[bins == 0], new[bins == len(old)]
    is_crowded = np.bincount(bins)[bins] >= _CROWDED
    inside = new[is_crowded & (bins > 0) & (bins < len(old))]
    headroom = _HEADROOM * (old[-1] - old[0])
    below[:1] = np.minimum(below[:1], old[0] - headroom)
    above[-1:] = np.maximum(above[-1:], old[-1] + headroom)
    room = max((_MANY_BINS - len(old)) // 3, 0)
    added = _thinned(below, room or 1), _thinned(inside, room), _thinned(above[::-1], room or 1)
    return list(np.unique(np.concatenate([old, *added])).tolist())


def _thinned(edges: Array, most: int) -> Array:
    """Evenly spread ones, among which is the first."""
    return edges[np.linspace(0, len(edges) - 1, min(len(edges), most)).astype(int)]


def _with_scale(feature: Spec, counted: Spec) -> Spec:
    """A vector's element gets a larger scale where usual values would be clipped."""
    scale, shift = np.array(feature["scale"]), np.subtract(counted["center"], feature["center"])
    spread = np.where(np.equal(counted["scale"], 1), 0, counted["scale"])  # 1 stands for constant
    reach = np.abs(shift) + _USUAL_DEVIATIONS * spread
    wider = np.where(reach > MOST_DEVIATIONS * scale, reach / _USUAL_DEVIATIONS, scale)
    stretch = np.where(scale == 1, 1, wider / scale)
    if stretch.max() > _MOST_STRETCH:
        raise DataError(
            f"Element {stretch.argmax()} of column {feature['name']!r} is {stretch.max():,.0f} "
            "times as large as for the initial model. Give it in the units that it had, or fit "
            "without initial."
        )
    return feature | {"scale": wider.tolist()}


def _with_values(old: TableEncoding, feature: Spec, counted: Spec, most: int) -> Spec:
    is_new = _known_places(old, feature, counted) < 0
    values = [*feature["values"], *itertools.compress(counted.get("values", []), is_new)]
    changes = {
        "values": values[: max(most, len(feature["values"]))],
        "missing": feature["missing"] or counted["missing"],
    }
    return feature | changes


def _with_classes(old: TableEncoding, counted: Spec) -> Spec:
    """They stay in sorted order, so that labels which count from 0 are their own numbers."""
    label = old.label
    keys = pa.array(counted["classes"], pa.string())
    if counted["type"] == "number" and label["type"] not in _NUMBERS:
        keys = keys.cast(pa.float64())
    places = old.known(label).numbers(keys)
    can_hold_new = label["type"] == counted["type"] or (label["type"], counted["type"]) in _WIDER
    if (places < 0).any() and not can_hold_new:
        raise changed_type(label, counted["type"], "and labels that training didn't have")
    counts = dict.fromkeys(label["classes"], 0)
    for place, name, rows in zip(places, counted["classes"], counted["counts"], strict=True):
        own = label["classes"][place] if place >= 0 else name
        counts[own] = counts.get(own, 0) + rows
    classes = label["classes"]
    if len(counts) > len(classes):
        classes = sorted(counts, key=lambda x: Decimal(x) if label["type"] in _NUMBERS else x)
    rows = [counts[name] for name in classes]
    changes = {"classes": classes, "counts": rows, "commonest": int(np.argmax(rows))}
    return _without_params(label) | changes


def _without_params(label: Spec) -> Spec:
    """Each fit has its own."""
    return {key: x for key, x in label.items() if key not in ("thresholds", "metric")}


def _known_places(old: TableEncoding, feature: Spec, counted: Spec) -> Array:
    """Numbers are looked up as numbers, so that 7 finds the "007" that it once was."""
    keys = pa.array(counted.get("values", []), pa.string())
    return old.known(feature).numbers(keys.cast(_OF_KEYS.get(counted["type"], pa.string())))
