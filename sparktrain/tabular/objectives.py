"""The loss and the metrics of a fit on a table, from its label's spec."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparktrain import metrics, nn
from sparktrain._util.checks import number
from sparktrain.errors import ConfigurationError
from sparktrain.tabular.encoding import TableEncoding
from sparktrain.tabular.kinds import Spec
from sparktrain.tabular.members import AsPredicted, EachMember
from sparktrain.tabular.metrics import CommonestClassAccuracy, LabelUnitsMAE, LabelUnitsRMSE
from sparktrain.tabular.networks import output_count

CLASS_METRICS = "loss", "accuracy", "roc_auc", "pr_auc", "f1"
AMOUNT_METRICS = "loss", "rmse", "mae", "r2"
_IMBALANCED_SHARE = 0.75
_OF_PREDICTED_CLASSES = "accuracy", "f1"


def loss_for(encoding: TableEncoding, members: int, class_weight: Any = None) -> nn.Loss:
    loss: nn.Loss = nn.MSELoss()
    if encoding.classes is not None:
        loss = nn.CrossEntropyLoss(_class_weights(encoding, class_weight) if class_weight else None)
    return loss if members == 1 else EachMember(loss, output_count(encoding))


def metrics_for(encoding: TableEncoding, most_auc_classes: int) -> list[metrics.Metric]:
    label = encoding.label
    scores = (
        _of_amounts(label) if encoding.classes is None else _of_classes(label, most_auc_classes)
    )
    return as_predicted(scores, encoding)


def as_predicted(scores: Sequence[metrics.Metric], encoding: TableEncoding) -> list[metrics.Metric]:
    """The same metrics, for any number of members and for the label's present thresholds."""

    def wrapped(score: metrics.Metric) -> metrics.Metric:
        score = score.metric if isinstance(score, AsPredicted) else score
        thresholds = (
            encoding.label.get("thresholds") if score.name in _OF_PREDICTED_CLASSES else None
        )
        return AsPredicted(score, output_count(encoding), thresholds)

    return list(map(wrapped, scores))


def is_imbalanced(label: Spec) -> bool:
    """Whether always giving the same answer is so often right that accuracy says little."""
    counts = label.get("counts")
    return counts is not None and max(counts) >= _IMBALANCED_SHARE * sum(counts)


def checked_thresholds(thresholds: Sequence[float], label: Spec) -> list[float]:
    classes = label["classes"]
    checked = [number("Each of thresholds", one) for one in thresholds]
    if len(checked) != len(classes) or checked.count(0) > 1:
        raise ConfigurationError(
            f"thresholds must have a number for each of the {len(classes)} classes {classes[:20]}, "
            f"and at most one zero, but it is {checked}."
        )
    return checked


def _of_amounts(label: Spec) -> list[metrics.Metric]:
    errors = [LabelUnitsRMSE, *[LabelUnitsMAE] * (label.get("metric") == "mae")]
    pairs = (
        kind(label["scale"], baseline=is_baseline)
        for kind in errors
        for is_baseline in (False, True)
    )
    return [*pairs, metrics.R2()]


def _of_classes(label: Spec, most_auc_classes: int) -> list[metrics.Metric]:
    scores = [metrics.Accuracy(), CommonestClassAccuracy(label["commonest"])]
    classes, chosen = len(label["classes"]), label.get("metric")
    if (
        classes == 2
        or chosen == "roc_auc"
        or (is_imbalanced(label) and classes <= most_auc_classes)
    ):
        scores.append(metrics.ROCAUC())
    return scores + [one for one in (metrics.PRAUC(), metrics.F1()) if one.name == chosen]


def _class_weights(encoding: TableEncoding, given: str | Mapping[Any, float]) -> list[float]:
    counts = np.maximum(encoding.label["counts"], 1)  # a class of `initial` may have no rows now
    if isinstance(given, str):
        return list(counts.mean() / counts)
    weights = [1.0] * len(counts)
    for label, weight in given.items():
        (at,) = encoding.known(encoding.label).numbers(pa.array([label]))
        if at < 0:
            raise ConfigurationError(
                f"classWeight has the label {label!r}, but the classes are "
                f"{encoding.label['classes'][:20]}. Spell it as one of those."
            )
        weights[at] = number(f"The classWeight of {label!r}", weight)
    return weights
