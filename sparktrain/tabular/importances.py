"""How much a model of a table relies on each column: permutation importance (Breiman 2001)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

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
    names = evaluation.columns.names
    found = dict.fromkeys((feature.name for feature in encoding.all_features), 0.0)
    work = partial(_rises, evaluation, encoding)
    rises = frame.sample(names, MOST_ROWS).map(names, work, "measuring importances")
    if not any(rises):
        raise DataError(
            "Importances need rows with labels that the model knows, but there are none."
        )
    found |= next(filter(None, rises))
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


def _rises(
    evaluation: Evaluation,
    encoding: TableEncoding,
    tables: Iterator[Table],
    tick: Callable[[], None],
) -> dict[str, float]:
    """Return the loss's rise for each column whose values are shuffled among the rows."""
    rng, label = np.random.default_rng(0), evaluation.columns.label_columns[None]
    if not (table := _sample(list(tables), encoding, label, rng)):
        return {}
    dtype, weight = evaluation.predictor.dtype, evaluation.columns.weight
    parts, labels = encoding.parts(table, dtype), encoding.labels(table[label], label, dtype)
    weights = row_weights(table[weight], weight) if weight else None

    def loss(given: list[Parts]) -> float:
        batch = Batch(encoding.join(given, dtype), labels, weights)
        return evaluation.scores([evaluation.totals(iter([batch]), tick)])["loss"]

    unshuffled, order, rises = loss(parts), rng.permutation(len(labels)), {}
    for at, name in enumerate(encoding.columns):
        shuffled = {key: part[order] for key, part in parts[at].items()}
        rises[name] = loss([*parts[:at], shuffled, *parts[at + 1 :]]) - unshuffled
    return rises


def _sample(
    tables: list[Table], encoding: TableEncoding, label: str, rng: np.random.Generator
) -> Table:
    if not tables:
        return {}
    whole = {name: pa.concat_arrays([x[name] for x in tables]) for name in tables[0]}
    kept = rng.permutation(len(whole[label]))
    kept = kept[~encoding.label.is_new(whole[label], label)[kept]]
    return {name: x.take(kept[:MOST_ROWS]) for name, x in whole.items() if len(kept)}
