"""Spark ML estimators: from a raw table to a model in one line."""

from sparktrain.ml.network import NetworkEstimator, NetworkModel
from sparktrain.ml.neural import (
    NeuralClassificationModel,
    NeuralClassifier,
    NeuralRegressionModel,
    NeuralRegressor,
)
from sparktrain.ml.summary import Summary

__all__ = [
    "NetworkEstimator",
    "NetworkModel",
    "NeuralClassificationModel",
    "NeuralClassifier",
    "NeuralRegressionModel",
    "NeuralRegressor",
    "Summary",
]
