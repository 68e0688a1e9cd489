"""Metrics, computed over all workers' rows."""

from sparktrain.metrics.classification import Accuracy
from sparktrain.metrics.metric import Metric

__all__ = ["Accuracy", "Metric"]
