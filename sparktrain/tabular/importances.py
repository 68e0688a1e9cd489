"""How much a model of a table relies on each column: permutation importance (Breiman 2001)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain.data.columns import Batch, Table, row_weights
from sparktrain.errors import DataError
from sparktrain.inference.dataframes import Totals, scores_of
from sparktrain.runtime.spark.frames.dataframes import plain_struct, schema_of
from sparktrain.runtime.spark.frames.summaries import is_spark, summaries
from sparktrain.tabular.columns import ClassLabel
from sparktrain.tabular.columns.base import Parts
from sparktrain.tabular.encoding import TableEncoding

MOST_ROWS = 5000


def importances(rows: Any, totals: Totals) -> dict[str, float]:
    """`rows` are a DataFrame, or a table in memory."""
    encoding, names = totals.columns.encoding, totals.columns.names
    assert isinstance(encoding, TableEncoding)
    label = totals.columns.label_columns[None]
    if is_spark(rows):
        from pyspark.sql import functions as F

        encoding = encoding.for_schema(schema_of(rows), label)
        rows = rows.orderBy(F.xxhash64(plain_struct(rows, names))).limit(MOST_ROWS).coalesce(1)
    found = dict.fromkeys((feature.name for feature in encoding.features), 0.0)
    rises = summaries(rows, names, _Shuffling(totals, encoding, label), "measuring importances")
    if not any(rises):
        raise DataError(
            "Importances need rows with labels that the model knows, but there are none."
        )
    found |= next(filter(None, rises))
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


@dataclass(frozen=True)
class _Shuffling:
    """Gives the loss's rise for each column whose values are shuffled among the rows."""

    totals: Totals
    encoding: TableEncoding
    label: str

    def __call__(self, tables: Iterator[Table], tick: Callable[[], None]) -> dict[str, float]:
        rng = np.random.default_rng(0)
        if not (table := self._sample(list(tables), rng)):
            return {}
        dtype, weight = self.totals.predictor.dtype, self.totals.columns.weight
        parts = self.encoding.parts(table, dtype)
        labels = self.encoding.labels(table[self.label], self.label, dtype)
        weights = row_weights(table[weight], weight) if weight else None

        def loss(given: list[Parts]) -> float:
            batch = Batch(self.encoding.joined(given, dtype), labels, weights)
            totals = self.totals.of_batches(iter([batch]), tick)
            return scores_of(self.totals.objective, [totals])["loss"]

        unshuffled, order, rises = loss(parts), rng.permutation(len(labels)), {}
        for at, name in enumerate(self.encoding.columns):
            shuffled = {key: part[order] for key, part in parts[at].items()}
            rises[name] = loss([*parts[:at], shuffled, *parts[at + 1 :]]) - unshuffled
        return rises

    def _sample(self, tables: list[Table], rng: np.random.Generator) -> Table:
        if not tables:
            return {}
        whole = {name: pa.concat_arrays([x[name] for x in tables]) for name in tables[0]}
        kept = rng.permutation(len(whole[self.label]))
        if isinstance(label := self.encoding.label, ClassLabel):
            kept = kept[label.class_numbers(whole[self.label], self.label)[kept] >= 0]
        return {name: x.take(kept[:MOST_ROWS]) for name, x in whole.items() if len(kept)}
