"""One class for each objective, which knows its label's range, scaling, loss and metrics."""

from typing import TypeAlias

from sparktrain.tabular.columns.labels.amounts import AmountLabel, LabelUnitsMAE, LabelUnitsRMSE
from sparktrain.tabular.columns.labels.classes import (
    ClassLabel,
    CommonestClassAccuracy,
    apply_thresholds,
    unknown_labels,
)

# The metrics are here because pickles of earlier releases name them so.
__all__ = [
    "AmountLabel",
    "ClassLabel",
    "CommonestClassAccuracy",
    "Label",
    "LabelUnitsMAE",
    "LabelUnitsRMSE",
    "apply_thresholds",
    "unknown_labels",
]

Label: TypeAlias = AmountLabel | ClassLabel
