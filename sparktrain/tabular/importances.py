"""How much a model of a table relies on each column: permutation importance (Breiman 2001)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sparktrain.data.columns import Batch, Table, row_weights
from sparktrain.errors import DataError
from sparktrain.inference.evaluation import Evaluation
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.columns.base import Parts
from sparktrain.tabular.encoding import TableEncoding

MOST_ROWS = 5000


def importances(frame: Frame, evaluation: Evaluation, encoding: TableEncoding) -> dict[str, float]:
    names, label = evaluation.columns.names, evaluation.columns.label_columns[None]
    found = dict.fromkeys((feature.name for feature in encoding.all_features), 0.0)
    rises = frame.sample(names, MOST_ROWS).map(
        names, _Shuffling(evaluation, encoding, label), "measuring importances"
    )
    if not any(rises):
        raise DataError(
            "Importances need rows with labels that the model knows, but there are none."
        )
    found |= next(filter(None, rises))
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


@dataclass(frozen=True)
class _Shuffling:
    """Gives the loss's rise for each column whose values are shuffled among the rows."""

    evaluation: Evaluation
    encoding: TableEncoding
    label: str

    def __call__(self, tables: Iterator[Table], tick: Callable[[], None]) -> dict[str, float]:
        rng = np.random.default_rng(0)
        if not (table := self._sample(list(tables), rng)):
            return {}
        dtype, weight = self.evaluation.predictor.dtype, self.evaluation.columns.weight
        parts = self.encoding.parts(table, dtype)
        labels = self.encoding.labels(table[self.label], self.label, dtype)
        weights = row_weights(table[weight], weight) if weight else None

        def loss(given: list[Parts]) -> float:
            batch = Batch(self.encoding.join(given, dtype), labels, weights)
            totals = self.evaluation.totals(iter([batch]), tick)
            return self.evaluation.scores([totals])["loss"]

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
        kept = kept[~self.encoding.label.is_new(whole[self.label], self.label)[kept]]
        return {name: x.take(kept[:MOST_ROWS]) for name, x in whole.items() if len(kept)}
