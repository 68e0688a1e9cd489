"""One class for each objective, which knows its label's range, scaling, loss and metrics."""

from typing import TypeAlias

from sparktrain.tabular.columns.labels.amounts import (
    AmountLabel,
    LabelSample,
    LabelUnitsMAE,
    LabelUnitsRMSE,
)
from sparktrain.tabular.columns.labels.classes import (
    ClassLabel,
    CommonestClassAccuracy,
    apply_thresholds,
    unknown_labels,
)
from sparktrain.tabular.columns.labels.quantiles import QuantileLabel
from sparktrain.tabular.columns.labels.rates import PoissonLabel, TweedieLabel
from sparktrain.tabular.columns.labels.relevance import RelevanceLabel
from sparktrain.tabular.columns.labels.robust import AbsoluteLabel, HuberLabel

# The metrics are here because pickles of earlier releases name them so.
__all__ = [
    "OBJECTIVES",
    "AmountLabel",
    "ClassLabel",
    "CommonestClassAccuracy",
    "HuberLabel",
    "Label",
    "LabelSample",
    "LabelUnitsMAE",
    "LabelUnitsRMSE",
    "QuantileLabel",
    "RelevanceLabel",
    "TweedieLabel",
    "apply_thresholds",
    "unknown_labels",
]

Label: TypeAlias = AmountLabel | ClassLabel

# A regressor's, by what its Param `loss` calls them.
OBJECTIVES: dict[str, type[AmountLabel]] = {
    kind.objective: kind
    for kind in (AmountLabel, AbsoluteLabel, HuberLabel, QuantileLabel, PoissonLabel, TweedieLabel)
}
