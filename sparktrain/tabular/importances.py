"""How much a model of a table relies on each column: permutation importance (Breiman 2001)."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain._util.arrays import Array
from sparktrain._util.groups import grouped
from sparktrain.data.columns import Columns, Encoding, Named, Table, by_name, row_count
from sparktrain.data.shards.groups import as_groups, check_group_column, group_sizes
from sparktrain.errors import DataError
from sparktrain.inference.evaluation import Evaluation
from sparktrain.runtime.frame import Frame
from sparktrain.tabular.columns.base import Parts
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.groups import SAMPLED_ROWS, sample_of_groups, shuffled_order

MOST_ROWS = 5000


def importances(frame: Frame, evaluation: Evaluation) -> dict[str, float]:
    names, tables = evaluation.columns.names, evaluation.columns.encoding.tables.values()
    found = dict.fromkeys((x.name for table in tables for x in table.all_features), 0.0)
    work = partial(_rises, evaluation)
    if group := evaluation.columns.group:
        check_group_column(frame.schema[group])
    sample = frame.sample([group], SAMPLED_ROWS) if group else frame.sample(names, MOST_ROWS)
    rises = sample.map(names, work, "measuring importances")
    if not any(rises):
        raise DataError(
            "Importances need rows with labels that the model knows, but there are none."
        )
    found |= next(filter(None, rises))
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))


def _rises(
    evaluation: Evaluation, tables: Iterator[Table], tick: Callable[[], None]
) -> dict[str, float]:
    """Return the loss's rise for each column whose values are shuffled among the rows."""
    rng, columns, dtype = np.random.default_rng(0), evaluation.columns, evaluation.predictor.dtype
    if not (table := _sample(list(tables), columns, rng)):
        return {}
    batch, encoding = columns.read(table, dtype), columns.encoding
    parts = {name: one.parts(table, dtype) for name, one in encoding.tables.items()}
    order = rng.permutation(batch.size)

    def order_of(column: str) -> Array:
        if not columns.group:
            return order
        sizes = group_sizes(table[columns.group], columns.group)
        return shuffled_order(parts[None][encoding.columns.index(column)], sizes, rng)

    def loss(changed: Named) -> float:
        rows = as_groups(batch._replace(inputs=by_name(batch.inputs) | changed), table, columns)
        return evaluation.scores([evaluation.totals(iter([rows]), tick)])["loss"]

    unshuffled = loss({})
    return {
        column: loss(_shuffled(encoding, table, parts, column, order_of(column), dtype))
        - unshuffled
        for column in encoding.columns
    }


def _shuffled(
    encoding: Encoding,
    table: Table,
    parts: Mapping[Any, list[Parts]],
    column: str,
    order: Array,
    dtype: np.dtype,
) -> Named:
    """The inputs that change if `column` has this order. No table is encoded a second time."""
    changed: Named = {}
    for name, features in encoding.tables.items():
        if column in features.columns:
            at, own = features.columns.index(column), list(parts[name])
            own[at] = {key: part[order] for key, part in own[at].items()}
            changed |= grouped(name, features.join(own, dtype))
    if (others := encoding.without_tables()) and column in others.columns:
        changed |= by_name(others.inputs({**table, column: table[column].take(order)}, dtype))
    return changed


def _sample(tables: list[Table], columns: Columns, rng: np.random.Generator) -> Table:
    if not tables:
        return {}
    whole = {name: pa.concat_arrays([x[name] for x in tables]) for name in tables[0]}
    if columns.group:
        return sample_of_groups(whole, columns.group, MOST_ROWS, rng)
    kept = rng.permutation(row_count(whole))
    if isinstance(encoding := columns.encoding, TableEncoding):
        label = columns.label_columns[None]
        kept = kept[~encoding.label.is_new(whole[label], label)[kept]]
    return {name: x.take(kept[:MOST_ROWS]) for name, x in whole.items() if len(kept)}
