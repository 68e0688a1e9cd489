"""`NeuralClassifier` and `NeuralRegressor`, and their fitted stages."""

from __future__ import annotations

from typing import Any

from sparktrain._util.arrays import Array
from sparktrain.ml.base import BaseEstimator, BaseModel
from sparktrain.ml.options import Options
from sparktrain.ml.params import ClassParams, TableParams
from sparktrain.ml.table_fit import fit_table
from sparktrain.ml.trials import SharedRows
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
        model = vars(self)["model"]
        self.model = model = with_fitted(model, model.fitted.with_thresholds(self.getThresholds()))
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


class _TableEstimator(BaseEstimator, TableParams):
    """An estimator that encodes raw columns, and builds its own network."""

    _has_files = False

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self.setParams(**params)

    def _fit_stage(self, rows: SharedRows, options: Options) -> BaseModel:
        classifies = isinstance(self, ClassParams)
        stage = NeuralClassificationModel() if classifies else NeuralRegressionModel()
        stage.model = fit_table(rows, options, classifies=classifies)
        if options.initial is not None:  # it has said which columns these are
            table = stage.model.fitted.table
            stage.setLabelCol(table.label.name)
            if not (options.featuresCols or "featuresCol" in options.given):
                stage.setFeaturesCols([one.name for one in table.features])
        return stage


class NeuralClassifier(_TableEstimator, ClassParams):
    """Learns labels of any type from raw columns. `explainParams()` lists the keywords."""


class NeuralRegressor(_TableEstimator):
    """Learns a number from raw columns. `explainParams()` lists the keywords."""
