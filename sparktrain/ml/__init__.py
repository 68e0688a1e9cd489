"""Spark ML estimators: from a raw table to a model in one line.

The classes are imported on first use. Their bases are pyspark's, which takes seconds to import,
and `table_fit` needs none of them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sparktrain.ml.summary import Summary
from sparktrain.runtime.spark.installation import require_pyspark

if TYPE_CHECKING:
    from sparktrain.ml.estimators import (
        NetworkEstimator,
        NetworkModel,
        NeuralClassificationModel,
        NeuralClassifier,
        NeuralRanker,
        NeuralRankingModel,
        NeuralRegressionModel,
        NeuralRegressor,
    )
    from sparktrain.ml.evaluator import NDCGEvaluator

__all__ = [
    "NDCGEvaluator",
    "NetworkEstimator",
    "NetworkModel",
    "NeuralClassificationModel",
    "NeuralClassifier",
    "NeuralRanker",
    "NeuralRankingModel",
    "NeuralRegressionModel",
    "NeuralRegressor",
    "Summary",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require_pyspark(f"{name}, as a stage of Spark ML,")
        module = "evaluator" if name == "NDCGEvaluator" else "estimators"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return __all__
