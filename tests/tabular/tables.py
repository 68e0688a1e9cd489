"""Encodings and models of tables in memory, made by the estimators' own parts, with no Spark."""

import numpy as np
import pyarrow as pa

import sparktrain as st
from sparktrain import optim
from sparktrain.data import kinds
from sparktrain.data.columns import Columns
from sparktrain.report.history import History
from sparktrain.tabular import networks, objectives
from sparktrain.tabular.defaults import Defaults
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.summaries import Summarizer
from tests.offline import fit_offline

ROLES = {"string": "category", "boolean": "category", "array": "tags", "timestamp": "timestamp"}


def arrow(table):
    return {name: x if isinstance(x, pa.Array) else pa.array(x) for name, x in table.items()}


def fitted_specs(table, *, fold=False, **roles):
    """The last column is the label. `roles` take the place of those that the types give."""

    def spec(name, column):
        kind = kinds.of_arrow(column.type)
        role = roles.get(name, "class" if name == list(table)[-1] else ROLES.get(kind, "number"))
        is_label = role in ("class", "target")
        kind = "number" if is_label and kind in kinds.NUMBERS else kind
        return {"name": name, "role": role, "type": "string" if role == "tags" else kind}

    columns = arrow(table)
    summarizer = Summarizer(
        specs=[spec(*pair) for pair in columns.items()],
        defaults=Defaults(len(next(iter(columns.values())))),
        time_zone="UTC",
        fold=fold,
        most_categories=1000,
    )
    return summarizer.of_whole(list(columns.values()))


def encoding_of(table, **roles):
    *features, label = fitted_specs(table, **roles)
    return TableEncoding(features, label, exact=True)


def model_of(table, *, class_weight=None, epochs=40, changes=None, **roles):
    encoding = encoding_of(table, **roles).changed(changes or {})
    parts = {
        "network": networks.network(encoding, Defaults(100).shape()._replace(hidden=[8])),
        "loss": objectives.loss_for(encoding, 1, class_weight),
        "metrics": objectives.metrics_for(encoding, 2),
    }
    spec, label = st.Trainer(**parts, optimizer=optim.Adam(0.02))._spec, encoding.label["name"]
    options = {"features": encoding, "label": label, "batch_size": 200, "epochs": epochs}
    weights = fit_offline(spec, arrow(table), **options).state.weights
    return st.Model(parts, weights, np.dtype("f4"), Columns(encoding, label, None), History([]))
