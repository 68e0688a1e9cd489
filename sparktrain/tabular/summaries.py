"""From a table's values to the specs of its `TableEncoding`, in steps that tasks can share out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain._util.arrays import SparseBatch
from sparktrain.data.arrow import to_numpy, uneven_rows
from sparktrain.data.keys import as_text
from sparktrain.tabular import doubts, raw, statistics, words
from sparktrain.tabular.defaults import Defaults
from sparktrain.tabular.encoding import QUANTILE_ROLES, missing_label
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.known import key_rule

MOST_CLASSES = 10_000
_JOINS = {"least": np.minimum, "most": np.maximum, "gaps": np.add, "tags": np.add}


class Count(NamedTuple):
    """How often one value of the column with the number `at` occurs."""

    at: int
    key: str
    spelling: str | None  # the commonest that has this key, where the key is not fit to be shown
    rows: int


@dataclass(frozen=True, kw_only=True)
class Summarizer:
    """`specs` have a "name", a "role" and a "type". The last is the label's."""

    specs: list[Spec]
    defaults: Defaults
    time_zone: str
    fold: bool
    most_categories: int

    def of_whole(self, columns: Sequence[pa.Array]) -> list[Spec]:
        """All steps, for a table that one task can hold."""
        counts = [count for spelled in self.counts(columns) for count in self._frequent(*spelled)]
        return self.sampled(self.counted(self.ranges(columns), counts), columns)

    def ranges(self, columns: Sequence[pa.Array]) -> list[Spec]:
        return [self._range(*pair) for pair in zip(self.specs, columns, strict=True)]

    def joined(self, ranges: list[Spec], others: list[Spec]) -> list[Spec]:
        return list(map(_joined, self.specs, ranges, others))

    def counts(
        self, columns: Sequence[pa.Array]
    ) -> Iterator[tuple[int, pa.Array, pa.Array, pa.Array]]:
        """The fields of `Count`, for a column at a time. A key may have several spellings."""
        for at, (spec, column) in enumerate(zip(self.specs, columns, strict=True)):
            if spec["role"] in ("category", "class", "tags"):
                values = raw.tags(column)[1] if spec["role"] == "tags" else column
                given = as_text(values, exact=self.defaults.exact_keys)
                spellings, rows = given.drop_null().value_counts().flatten()
                keys = key_rule(spec, fold=self.fold).keys(spellings)
                if spec["role"] != "class" and "collation" not in spec:
                    spellings = pa.nulls(len(keys), pa.string())
                yield at, keys, spellings, rows

    def limits(self, *, label: bool) -> tuple[int, int]:
        """The fewest rows that a value must have, and the most values that a column keeps."""
        if label:
            return 1, MOST_CLASSES + 1
        return statistics.least_count(self.defaults.rows), self.most_categories

    def counted(self, ranges: list[Spec], counts: Sequence[Count]) -> list[Spec]:
        by_column: list[list[Count]] = [[] for _ in self.specs]
        for count in sorted(counts, key=_by_frequency):
            by_column[count.at].append(count)
        return list(map(self._counted, self.specs, ranges, by_column))

    def sampled(self, specs: list[Spec], columns: Sequence[pa.Array]) -> list[Spec]:
        """The `counted` specs, completed from some or all of the rows."""
        bins = self.defaults.bins(max(sum(len(spec.get("least", ())) for spec in specs), 1))
        pairs = list(zip(specs, columns, strict=True))
        found = [doubts.of_column(*pair, self.defaults.rows) for pair in pairs]
        return [
            self._sampled(*pair, bins) | doubt for pair, doubt in zip(pairs, found, strict=True)
        ]

    def _frequent(self, at: int, *fields: pa.Array) -> list[Count]:
        totals: Counter[str] = Counter()
        usual: dict[str, str | None] = {}
        spelled = zip(*(field.to_pylist() for field in reversed(fields)), strict=True)
        for rows, spelling, key in sorted(spelled):
            totals[key] += rows
            usual[key] = spelling
        least, most = self.limits(label=at == len(self.specs) - 1)
        counts = (Count(at, key, usual[key], rows) for key, rows in totals.items() if rows >= least)
        return sorted(counts, key=_by_frequency)[:most]

    def _range(self, spec: Spec, column: pa.Array) -> Spec:
        name, role = spec["name"], spec["role"]
        gaps = pc.sum(column.is_null(nan_is_null=True)).as_py()
        if gaps and role in ("class", "target"):
            raise missing_label(name)
        if role == "vector":
            values = to_numpy(column, name, np.dtype(np.float64), keep_integers=False)
            sparse = isinstance(values, SparseBatch)
            return {"width": int(np.prod(values.shape[1:])), "sparse": sparse}
        if role == "tags":
            return {"gaps": gaps, "tags": len(raw.tags(column)[0])}
        if role not in QUANTILE_ROLES:
            return {"gaps": gaps}
        numbers = raw.numbers(column, name, role, self.time_zone)
        finite = np.isfinite(numbers)
        return {
            "gaps": gaps,
            "least": numbers.min(axis=0, where=finite, initial=np.inf).tolist(),
            "most": numbers.max(axis=0, where=finite, initial=-np.inf).tolist(),
        }

    def _counted(self, spec: Spec, ranges: Spec, counts: list[Count]) -> Spec:
        spec = spec | ranges | ({"missing": ranges["gaps"] > 0} if "gaps" in ranges else {})
        values = spec.pop("tags", self.defaults.rows - spec.pop("gaps", 0))
        if spec.pop("sparse", False):
            return spec | {"role": "sparse"}
        if spec["role"] == "class":
            return spec | _classes(spec, counts, exact=self.defaults.exact_keys)
        if spec["role"] == "text":
            return spec | {"buckets": words.buckets_for(self.defaults.rows)}
        if spec["role"] not in ("category", "tags"):
            return spec
        if not counts:
            return spec | {"role": "ignored", "why": "no value is frequent enough to learn from"}
        rare_share = 1 - sum(count.rows for count in counts) / values
        spelled = [count.spelling or count.key for count in counts]
        return spec | {"values": spelled, "rare_share": rare_share}

    def _sampled(self, spec: Spec, column: pa.Array, bins: int) -> Spec:
        name, role = spec["name"], spec["role"]
        if role == "vector":
            return spec | statistics.scaling(raw.numbers(column, name, role))
        if role == "target":
            values = np.sort(raw.numbers(column, name, "vector")[:, 0])
            return spec | {"center": values.mean(), "scale": values.std() or 1.0}
        if role not in QUANTILE_ROLES:
            return spec
        spec, sample = dict(spec), raw.numbers(column, name, role, self.time_zone).T
        least, most = spec.pop("least"), spec.pop("most")
        edges = [statistics.quantile_edges(*x, bins) for x in zip(sample, least, most, strict=True)]
        if len(edges[0]) == 1 and not spec["missing"]:
            return spec | {"role": "ignored", "why": "it is the same in every row"}
        spec |= {"edges": edges, "distinct": len(np.unique(sample[0]))}
        if role == "number" and len(edges[0]) > 2:
            spec |= self.defaults.other_views(sample[0], least[0], most[0], bins)
        return spec


def _by_frequency(count: Count) -> tuple[int, str]:
    return -count.rows, count.key


def _classes(label: Spec, counts: list[Count], *, exact: bool) -> Spec:
    kind = label["type"]
    ordered = sorted(counts, key=lambda x: Decimal(x.key) if kind == "number" else x.key)
    are_whole = kind == "number" and all(x.key.lstrip("-").isdigit() for x in counts)
    largest = max(abs(int(x.key)) for x in counts) if are_whole else 0
    if exact and largest > 2**53:  # a double would round it
        kind = "integer" if largest < 2**63 else "decimal"
    return {
        "type": kind,
        "classes": [count.spelling for count in ordered],
        "counts": [count.rows for count in ordered],
        "commonest": ordered.index(counts[0]),
    }


def _joined(spec: Spec, one: Spec, other: Spec) -> Spec:
    if one.get("width") != other.get("width"):
        raise uneven_rows(spec["name"], *sorted([one["width"], other["width"]]))
    return one | {key: _JOINS[key](one[key], other[key]).tolist() for key in one if key in _JOINS}
