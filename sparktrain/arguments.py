"""Checking a trainer's objective, and the columns of its fit, before any job starts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sparktrain import nn
from sparktrain._util.checks import instance, number
from sparktrain.data.columns import Columns, Encoding, RawEncoding, by_name
from sparktrain.data.schema import Schema
from sparktrain.errors import ConfigurationError, DataError
from sparktrain.metrics import Metric
from sparktrain.nn import Loss, Module
from sparktrain.objective.objective import Losses, Metrics, Objective
from sparktrain.optim import Optimizer
from sparktrain.pytorch.losses.loss import TorchLoss, is_torchs_own
from sparktrain.pytorch.module import TorchModule, is_torch_module

HISTORY_KEYS = ("epoch", "step", "rows", "loss", "seconds", "rows_per_second")
_OF_NUMBERS = ("MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss", "PoissonNLLLoss")
_PLAIN = Encoding, RawEncoding  # a table's encoding reads its label in its own way


def checked_loss(loss: Any, network: Module) -> Losses:
    if not isinstance(loss, Mapping):
        return _one_loss(loss, network)
    if not (loss and all(isinstance(name, str) for name in loss)):
        raise ConfigurationError(f"loss must map outputs' names to losses, not {loss!r}.")
    return {name: _one_loss(one, network) for name, one in loss.items()}


def check_optimizer_type(optimizer: Any) -> None:
    if hasattr(optimizer, "param_groups"):
        raise ConfigurationError(
            "Each worker makes a torch optimizer of its own, so pass a function that makes one: "
            "st.TorchOptimizer(lambda module: torch.optim.AdamW(module.parameters()))."
        )
    instance("optimizer", optimizer, Optimizer, "optim.Adam(1e-3)")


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
    groups: dict[Any, Any] = {}
    for name, group in metrics.items() if isinstance(metrics, Mapping) else [(None, metrics)]:
        instance("metrics", group, (list, tuple), "[metrics.Accuracy()]")
        groups[name] = tuple(instance("A metric", x, Metric, "metrics.Accuracy()") for x in group)
    checked: Metrics = groups.get(None, groups)
    objective = Objective(loss, checked)
    taken = [*HISTORY_KEYS, *(f"{name}_loss" for name in objective.losses)]
    for name, metric in zip(objective.metric_names, sum(groups.values(), ()), strict=True):
        if name in taken:
            raise ConfigurationError(
                f"The history already has a {name!r}. Give {metric!r} another name."
            )
        taken.append(name)
    return checked


def check_labels(objective: Objective, schema: Schema, columns: Columns) -> None:
    """That each loss and metric which needs a label has one of the right kind."""
    for name, metrics in objective.metrics.items():
        _column_for(name, metrics[0], columns)
    for name, loss in objective.losses.items():
        inner = getattr(loss, "_function", loss)
        if isinstance(loss, nn.InBatchSoftmaxLoss):
            _check_in_batch_label(name, loss, objective, columns)
        if not (is_torchs_own(inner) or type(inner).__module__ == nn.Loss.__module__):
            continue
        column = _column_for(name, inner, columns)
        if type(inner).__name__ not in _OF_NUMBERS or type(columns.encoding) not in _PLAIN:
            continue
        if column not in columns.made and schema[column].kind == "string":
            raise DataError(
                f"Column {column!r} has strings, which are classes, but {inner!r} takes numbers. "
                "Cast the column, or use a cross-entropy."
            )


def _check_in_batch_label(
    name: str | None, loss: nn.InBatchSoftmaxLoss, objective: Objective, columns: Columns
) -> None:
    if loss.correct_popularity:
        _column_for(name, loss, columns)
    elif columns.label is not None and not (objective.has_terms or objective.metrics):
        raise ConfigurationError(
            f"{loss!r} takes every row for a match, and reads no label. Keep only the rows that "
            "match, and pass label=None."
        )


def _one_loss(loss: Any, network: Module) -> Loss:
    plain_function = callable(loss) and not isinstance(loss, Loss | type)
    of_torch = getattr(loss, "__module__", "") == "torch.nn.functional"
    if is_torch_module(loss) or of_torch or (plain_function and isinstance(network, TorchModule)):
        loss = TorchLoss(loss)
    example = "st.TorchLoss(function)" if plain_function else "nn.CrossEntropyLoss()"
    checked: Loss = instance("loss", loss, Loss, example)
    return checked._for_network(network)


def _column_for(name: str | None, user: object, columns: Columns) -> str:
    labels = by_name(columns.label)
    if found := labels.get(name) or labels.get(None):
        return str(found)
    if not labels:
        raise ConfigurationError(
            f"{user!r} needs a label, but label=None. Name a column, or use st.ModelLoss."
        )
    if name is None:
        raise ConfigurationError(
            f"{user!r} takes one label, but there are {list(labels)}. Say which is meant, as in "
            "loss={name: ...} and metrics={name: [...]}."
        )
    raise ConfigurationError(f"{user!r} is for {name!r}, but label= has only {list(labels)}.")
