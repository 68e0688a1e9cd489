"""Metrics, computed over all workers' rows."""

from sparktrain.metrics.classification import F1, Accuracy, Precision, Recall
from sparktrain.metrics.curves import PRAUC, ROCAUC
from sparktrain.metrics.metric import Metric
from sparktrain.metrics.ranking import NDCG, HitRatio, TopKAccuracy
from sparktrain.metrics.regression import (
    MAE,
    R2,
    RMSE,
    Coverage,
    Pinball,
    PoissonDeviance,
    TweedieDeviance,
)

__all__ = [
    "F1",
    "MAE",
    "NDCG",
    "PRAUC",
    "R2",
    "RMSE",
    "ROCAUC",
    "Accuracy",
    "Coverage",
    "HitRatio",
    "Metric",
    "Pinball",
    "PoissonDeviance",
    "Precision",
    "Recall",
    "TopKAccuracy",
    "TweedieDeviance",
]
