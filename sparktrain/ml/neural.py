"""`NeuralClassifier` and `NeuralRegressor`: what each makes of its label."""

from __future__ import annotations

import warnings
from typing import Any

from sparktrain.errors import DataError
from sparktrain.ml.neural_models import NeuralClassificationModel, NeuralRegressionModel
from sparktrain.ml.params import ClassParams
from sparktrain.ml.table_estimator import TableEstimator
from sparktrain.tabular.columns import AmountLabel, ClassLabel
from sparktrain.tabular.summaries import MOST_CLASSES


class NeuralClassifier(TableEstimator, ClassParams):
    """Learns labels of any type from raw columns. `explainParams()` lists the keywords."""

    _model = NeuralClassificationModel
    _metrics = ClassLabel.METRICS

    def _class_weight(self) -> Any:
        return self.getClassWeight()

    def _completed(self, label: Any) -> Any:
        name, classes = label.name, label.values
        if len(classes) < 2:
            raise DataError(f"Column {name!r} has only the label {classes[0]!r}. Add other rows.")
        are_numbers = label.kind == "number"
        are_amounts = are_numbers and len(classes) > 50 and "." in "".join(classes)
        if are_amounts or len(classes) > MOST_CLASSES:
            raise DataError(
                f"Column {name!r} has {len(classes):,} or more different labels, such as "
                f"{classes[0]!r}. For an amount, use regression (NeuralRegressor)."
            )
        if are_numbers and classes != list(map(str, range(len(classes)))):
            warnings.warn(
                f"Column {name!r} has the labels {', '.join(classes[:10])}, but Spark's evaluators "
                "of probabilities take labels that count from 0, and score others wrongly. Use "
                "the fitted stage's model.evaluate, or number the labels from 0.",
                stacklevel=6,
            )
        return label.with_thresholds(self.getThresholds())


class NeuralRegressor(TableEstimator):
    """Learns a number from raw columns. `explainParams()` lists the keywords."""

    _model = NeuralRegressionModel
    _metrics = AmountLabel.METRICS
