"""The fitted stages of `NeuralClassifier` and `NeuralRegressor`."""

from __future__ import annotations

from typing import Any

from sparktrain._util.arrays import Array
from sparktrain.ml.base import BaseModel
from sparktrain.ml.params import ClassParams, TableParams
from sparktrain.model import Model, with_fitted


class _TableModel(BaseModel, TableParams):
    """A stage whose model encodes raw columns."""

    def importances(self, df: Any) -> dict[str, float]:
        """`Model.importances`: how much the loss on `df` rises when each column is shuffled."""
        return self.model.importances(df)


class NeuralClassificationModel(_TableModel, ClassParams):
    """Adds `rawPrediction`, `probability` and `prediction`, which has the label's type."""

    @property
    def model(self) -> Model:
        """The same model without Spark ML, as `st.load` would open it."""
        own = vars(self)
        own["model"] = model = with_fitted(
            own["model"], own["model"].fitted.with_thresholds(self.getThresholds())
        )
        return model

    @model.setter
    def model(self, model: Model) -> None:
        vars(self)["model"] = model

    @property
    def classes(self) -> list[Any]:
        """The labels, in the order of `probability`."""
        return self.model.classes or []

    @property
    def numClasses(self) -> int:
        return len(self.classes)

    def predictProbability(self, x: Any) -> Array:
        """Like `predict`, with a column for each of `classes`."""
        return self.model.predict_proba(x)


class NeuralRegressionModel(_TableModel):
    """Adds `prediction`, in the label's units."""
