"""Fitting a table's columns from Arrow batches, in steps that tasks can share out.

`totals` and `counts` summarize each batch, and add up in any order. `finish` takes their sums and a
sample of the rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from sparktrain.data.arrow import uneven_rows
from sparktrain.tabular.columns.base import (
    Column,
    ColumnTotals,
    Count,
    Feature,
    Observed,
    Rules,
    Summary,
    least_count,
)
from sparktrain.tabular.columns.categories import SAMPLED_CHARACTERS, CategoryColumn
from sparktrain.tabular.columns.keys import KeyedColumn
from sparktrain.tabular.defaults import Defaults

MOST_CLASSES = 10_000


class Summarizer:
    """Fits `columns`, which are features or labels. Its methods take an array for each."""

    def __init__(
        self, columns: Sequence[Column], rules: Rules, defaults: Defaults, most_categories: int
    ) -> None:
        self.columns = [replace(column, rules=rules) for column in columns]
        self.rules, self.defaults, self.most_categories = rules, defaults, most_categories

    def of_whole(
        self, arrays: Sequence[pa.Array], sample: Sequence[pa.Array] | None = None
    ) -> list[Summary]:
        """Take all steps, for a table that one process holds. By default the sample is all rows."""
        counts = [count for spelled in self.counts(arrays) for count in self._frequent(*spelled)]
        return self.finish(self.totals(arrays), counts, sample or arrays)

    def totals(self, arrays: Sequence[pa.Array]) -> list[ColumnTotals]:
        return [column.measure(x) for column, x in zip(self.columns, arrays, strict=True)]

    def merge(
        self, totals: Sequence[ColumnTotals], others: Sequence[ColumnTotals]
    ) -> list[ColumnTotals]:
        return list(map(_merge, self.columns, totals, others))

    def counts(
        self, arrays: Sequence[pa.Array]
    ) -> Iterator[tuple[int, pa.Array, pa.Array, pa.Array]]:
        """The fields of `Count`, for a column at a time. A key may have several spellings."""
        for at, (column, values) in enumerate(zip(self.columns, arrays, strict=True)):
            if isinstance(column, KeyedColumn):
                yield at, *column.count(values)

    @property
    def label_places(self) -> list[int]:
        return [at for at, one in enumerate(self.columns) if not isinstance(one, Feature)]

    def limits(self, *, label: bool) -> tuple[int, int]:
        """The fewest rows that a value must have, and the most values that a column keeps."""
        if label:
            return 1, MOST_CLASSES + 1
        return least_count(self.defaults.rows), self.most_categories

    def sample_width(self, totals: Sequence[ColumnTotals]) -> int:
        """How many values a row of the sample has."""
        return sum(one.width for one in totals if not one.sparse)

    def sampled_characters(self, totals: Sequence[ColumnTotals]) -> list[int | None]:
        """How much of each string the sample needs. None means whole values, and 0 none at all."""
        return list(map(_sampled_characters, self.columns, totals))

    def finish(
        self, totals: Sequence[ColumnTotals], counts: Sequence[Count], sample: Sequence[pa.Array]
    ) -> list[Summary]:
        """`counts` are those of all rows, within the `limits`."""
        by_column: list[list[Count]] = [[] for _ in self.columns]
        for count in sorted(counts, key=_by_frequency):
            by_column[count.at].append(count)
        defaults = self.defaults
        bins = defaults.bins(max(sum(len(one.least) for one in totals), 1))
        shared = defaults.rows, bins, defaults.scales_numbers, defaults.embeds_levels
        own = zip(totals, by_column, sample, strict=True)
        observed = (Observed._make((*one, *shared)) for one in own)
        return list(map(_summary, self.columns, observed))

    def _frequent(self, at: int, *fields: pa.Array) -> list[Count]:
        spelled: Counter[tuple[str, str]] = Counter()
        for key, spelling, rows in zip(*(field.to_pylist() for field in fields), strict=True):
            spelled[spelling or "", key] += rows
        totals: Counter[str] = Counter()
        usual = {}
        for rows, (spelling, key) in sorted(zip(spelled.values(), spelled, strict=True)):
            totals[key] += rows
            usual[key] = spelling
        least, most = self.limits(label=at in self.label_places)
        counts = (Count(at, key, usual[key], rows) for key, rows in totals.items() if rows >= least)
        return sorted(counts, key=_by_frequency)[:most]


def _merge(column: Column, one: ColumnTotals, other: ColumnTotals) -> ColumnTotals:
    if one.width != other.width:
        raise uneven_rows(column.name, *sorted([one.width, other.width]))
    return one._replace(
        gaps=one.gaps + other.gaps,
        tags=one.tags + other.tags,
        least=list(map(min, one.least, other.least)),
        most=list(map(max, one.most, other.most)),
    )


def _sampled_characters(column: Column, totals: ColumnTotals) -> int | None:
    if totals.sparse or not column.needs_sample:
        return 0
    is_cut = isinstance(column, CategoryColumn) and column.kind == "string"
    return SAMPLED_CHARACTERS if is_cut else None


def _summary(column: Column, observed: Observed) -> Summary:
    fitted = column.fit(observed)
    warning = None if column.chosen else fitted.warning(observed)
    return Summary(fitted, observed.totals, warning and f"Column {column.name!r} {warning}")


def _by_frequency(count: Count) -> tuple[int, str]:
    return -count.rows, count.key
