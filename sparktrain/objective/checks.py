"""Checking an objective, and its labels' columns, before any job starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sparktrain._util.checks import instance, number
from sparktrain.data.columns import Columns, Encoding, RawEncoding, by_name
from sparktrain.data.schema import Schema
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.metrics import Metric
from sparktrain.metrics.metric import ClassMetric
from sparktrain.metrics.unknown_labels import UnknownIsMiss
from sparktrain.nn import InBatchSoftmaxLoss, Loss
from sparktrain.objective.objective import Losses, Metrics, Objective
from sparktrain.objective.outputs import column_named
from sparktrain.objective.terms import unwrap

HISTORY_KEYS = ("epoch", "step", "rows", "loss", "seconds", "rows_per_second")
_STANDARD = (Loss.__module__, "torch.nn.modules.loss")  # whose losses all take a label
LOSSES_OF_AMOUNTS = (
    *("MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss"),
    *("PinballLoss", "PoissonNLLLoss", "TweedieLoss"),
)


def checked_loss_weights(weights: Any, loss: Losses) -> dict[str, float] | None:
    if weights is None:
        return None
    names = list(loss) if isinstance(loss, Mapping) else []
    for name in instance("loss_weights", weights, Mapping, '{"spend": 5}'):
        if name not in names:
            raise ConfigurationError(
                f"loss_weights names {name!r}, but the named losses are {names}. Pass "
                "loss={name: ...} with the same names."
            )
    return {name: number(f"The weight of {name!r}", one) for name, one in weights.items()}


def checked_metrics(metrics: Any, loss: Losses) -> Metrics:
    def checked(group: Any) -> tuple[Metric, ...]:
        instance("metrics", group, (list, tuple), "[metrics.Accuracy()]")
        return tuple(instance("A metric", one, Metric, "metrics.Accuracy()") for one in group)

    is_named = isinstance(metrics, Mapping)
    found: Metrics = {x: checked(metrics[x]) for x in metrics} if is_named else checked(metrics)
    objective, taken = Objective(loss, found), [*HISTORY_KEYS, *Objective(loss).names]
    for name, metric in zip(objective.metric_names, objective.all_metrics, strict=True):
        if name in taken:
            raise ConfigurationError(
                f"The history already has a {name!r}. Give {metric!r} another name."
            )
        taken.append(name)
    return found


def check_labels(objective: Objective, schema: Schema, columns: Columns) -> None:
    """Check that each loss and metric which needs a label has one of the right kind."""
    for name, metrics in objective.metrics.items():
        _column_for(name, metrics[0], columns)
    for name, loss in objective.losses.items():
        loss = unwrap(loss)
        if isinstance(loss, InBatchSoftmaxLoss) and len(loss.label_names) > 1:
            if name or not by_name(columns.label).keys() >= {*loss.label_names}:
                raise ConfigurationError(
                    f"{loss!r} takes two labels, but label= is {columns.label!r}. Make it the only "
                    "loss, and pass label={'popularity': ..., 'matches': ...}."
                )
        elif isinstance(loss, InBatchSoftmaxLoss) and loss.label_names:
            _column_for(name, loss, columns)
        elif isinstance(loss, InBatchSoftmaxLoss):
            if columns.label is not None and not (objective.has_terms or objective.metrics):
                raise ConfigurationError(
                    f"{loss!r} takes every row for a match, and reads no label. Keep only the rows "
                    "that match, and pass label=None."
                )
        elif type(loss).__module__ in _STANDARD:
            if type(loss).__name__ in LOSSES_OF_AMOUNTS and _has_ids(name, columns):
                raise ConfigurationError(
                    f"A vocabulary's numbers are classes, but {loss!r} takes amounts. Use a "
                    "cross-entropy, or name the column itself in label=."
                )
            _check_kind(loss, _column_for(name, loss, columns), schema, columns)


def with_unknown_labels_missed(metrics: Metrics, columns: Columns) -> Metrics:
    """Have the metrics of labels that are ids give no credit for predicting "unknown"."""

    def strict(name: str, group: Sequence[Metric]) -> Sequence[Metric]:
        if not _has_ids(name, columns):
            return group
        return tuple(UnknownIsMiss(x) if isinstance(x, ClassMetric) else x for x in group)

    if isinstance(metrics, Mapping):
        return {name: strict(name, group) for name, group in metrics.items()}
    return strict("", metrics)


def _has_ids(name: str, columns: Columns) -> bool:
    """Whether this output's label has a vocabulary. A lone label serves every output."""
    return bool(columns.label_vocabularies.keys() & {None, name})


def _check_kind(loss: object, column: str, schema: Schema, columns: Columns) -> None:
    # A table's encoding reads its label in its own way, and `collate` may make one.
    is_as_given = type(columns.encoding) in (Encoding, RawEncoding) and column not in columns.made
    if type(loss).__name__ in LOSSES_OF_AMOUNTS and is_as_given and schema[column].kind == "string":
        raise DataError(
            f"Column {column!r} has strings, which are classes, but {loss!r} takes numbers. Cast "
            "the column, or use a cross-entropy."
        )


def _column_for(name: str, user: object, columns: Columns) -> str:
    labels = by_name(columns.label)
    if found := column_named(labels, name):
        return found
    if not labels:
        raise ConfigurationError(
            f"{user!r} needs a label, but label=None. Name a column, or use st.ModelLoss."
        )
    if not name:
        raise ConfigurationError(
            f"{user!r} takes one label, but there are {list(labels)}. Say which is meant, as in "
            "loss={name: ...} and metrics={name: [...]}."
        )
    raise ConfigurationError(f"{user!r} is for {name!r}, but label= has only {list(labels)}.")
