"""Encodings and models of tables in memory, made by the estimators' own parts, with no Spark."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

import sparktrain as st
from sparktrain import optim
from sparktrain.data import kinds
from sparktrain.data.columns import Columns
from sparktrain.report.history import History
from sparktrain.tabular import members
from sparktrain.tabular.columns import Column, Rules
from sparktrain.tabular.defaults import Defaults, Sizes
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.fitting.summaries import Summarizer
from tests.offline import fit_offline

ROLES = {"string": "category", "boolean": "category", "array": "tags", "timestamp": "timestamp"}


def arrow(table):
    return {name: x if isinstance(x, pa.Array) else pa.array(x) for name, x in table.items()}


def summaries_of(table, *, fold=False, **roles):
    """The last column is the label. `roles` take the place of those that the types give."""

    def unfitted(name, column):
        kind = kinds.of_arrow(column.type)
        role = roles.get(name, "class" if name == list(table)[-1] else ROLES.get(kind, "number"))
        is_label = role in ("class", "target")
        kind = "number" if is_label and kind in kinds.NUMBERS else kind
        stored = {"name": name, "role": role, "type": "string" if role == "tags" else kind}
        return replace(Column.from_json(stored, Rules()), stored_keys=())

    columns = arrow(table)
    defaults = Defaults(len(next(iter(columns.values()))))
    fresh = [unfitted(*pair) for pair in columns.items()]
    return Summarizer(fresh, Rules(fold=fold), defaults, 1000).of_whole(list(columns.values()))


def encoding_of(table, *, fold=False, **roles):
    *features, label = (one.column for one in summaries_of(table, fold=fold, **roles))
    return TableEncoding.of(features, label, Rules(fold=fold))


def edited(encoding, changes=None, **rules):
    """A copy with other rules, in which the named columns' JSON has these entries."""
    columns = [*encoding.all_features, encoding.label]
    *features, label = (one.to_json() | (changes or {}).get(one.name, {}) for one in columns)
    return TableEncoding(features, label, **{"fold": encoding.fold, "exact": True} | rules)


def model_of(table, *, class_weight=None, epochs=40, changes=None, **roles):
    encoding = edited(encoding_of(table, **roles), changes)
    network = Defaults(100).network(encoding, Sizes([8], members=2))
    parts = {
        "network": network,
        "loss": members.loss_for(encoding.label, members.network_count(network), class_weight),
        "metrics": members.metrics_for(encoding.label, 2),
    }
    spec, label = st.Trainer(**parts, optimizer=optim.Adam(0.02)).spec, encoding.label.name
    options = {"features": encoding, "label": label, "batch_size": 200, "epochs": epochs}
    weights = fit_offline(spec, arrow(table), **options).state.weights
    return st.Model(parts, weights, np.dtype("f4"), Columns(encoding, label, None), History([]))
