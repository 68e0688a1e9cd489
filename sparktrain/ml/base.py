"""What the Spark ML stages share: from Params to a fit, and from its model to columns."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml import Model as SparkModel

from sparktrain._util.arrays import Array
from sparktrain.ml import trials
from sparktrain.ml.options import Options
from sparktrain.ml.persistence import Persistent
from sparktrain.ml.predictions import with_predictions, without_gaps
from sparktrain.ml.summary import Summary
from sparktrain.ml.trials import EstimatorRun, SharedRows, Tuning
from sparktrain.model import Model, load
from sparktrain.pyfunc import MLflow
from sparktrain.report.progress import in_notebook
from sparktrain.storage.locations import Location

# Unless they are set, they don't name a trial's folder, so that a tuner resumes in those it has.
_LATER_PARAMS = {
    *("loss", "quantiles", "quantilesCol", "epsilon", "variancePower", "offsetCol", "timeCol"),
}
_UNSET_LAYERS = [128, 64]  # what names the folders that release 59c6341 made, in the place of None


class BaseEstimator(Estimator, Persistent):
    """An estimator whose `fit` takes a Spark DataFrame, a pandas frame or an Arrow table."""

    tuning = Tuning()

    def copy(self, extra: Any = None) -> Any:
        other = super().copy(extra)
        if self.checkpoint in (extra or {}):
            other.tuning = other.tuning._replace(has_own_folder=True)
        if trials.is_being_handed_out():
            run_id = trials.active_run_id(self.getCallbacks() or ())
            other.tuning = other.tuning._replace(run_id=run_id)
        return other

    def fitMultiple(self, dataset: Any, paramMaps: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Fit each setting, as Spark's tuners ask. The fits read `dataset` once between them."""
        sharing = self.copy()
        sharing.tuning = sharing.tuning._replace(rows=SharedRows(dataset, len(paramMaps)))
        return Estimator.fitMultiple(sharing, dataset, paramMaps)

    def _fit(self, dataset: Any) -> Any:
        shared = self.tuning.rows
        with (
            shared if shared and shared.data is dataset else SharedRows(dataset)
        ).in_use() as rows:
            stage = self._fit_stage(rows, self._options())
        self._copyValues(stage._resetUid(self.uid))
        stage.clear(stage.callbacks)
        stage.clear(stage.initial)  # or each day's model would hold all before it
        return stage

    def _fit_stage(self, rows: SharedRows, options: Options) -> BaseModel:
        raise NotImplementedError

    def _options(self) -> Options:
        values = {param.name: value for param, value in self.extractParamMap().items()}
        verbose, callbacks = values.pop("verbose"), values.pop("callbacks") or ()
        chosen = {name: value for name, value in values.items() if value is not None}
        logged = {name: value for name, value in chosen.items() if name != "initial"}
        logged["estimator"] = type(self).__name__
        unset = (name for name in _LATER_PARAMS & values.keys() if not self.isSet(name))
        left_out = {"checkpoint", "contributionsCol", *unset}
        if "hiddenLayers" in values and not self.isSet("hiddenLayers"):
            values["hiddenLayers"] = _UNSET_LAYERS
        needs_folder = trials.is_trial() and not self.tuning.has_own_folder
        return Options(
            **{name: value for name, value in chosen.items() if hasattr(Options, name)},
            given=frozenset(filter(self.isSet, chosen)),
            trial={x: values[x] for x in values if x not in left_out} if needs_folder else None,
            verbose=_is_watched() if verbose is None else verbose,
            callbacks=[
                EstimatorRun(one, logged, self.tuning.run_id) if isinstance(one, MLflow) else one
                for one in callbacks
            ],
        )


class BaseModel(SparkModel, Persistent):
    """What the fitted Spark ML stages share. Each wraps a `Model`."""

    model: Model
    """The same model without Spark ML, as `st.load` would open it."""

    @property
    def history(self) -> Any:
        return self.model.history

    @property
    def summary(self) -> Summary:
        """Each column's role, the curves, and the score beside a constant baseline."""
        return Summary(self.model)

    def predict(self, x: Any) -> Array:
        """`Model.predict`: records, columns, a pandas frame or an Arrow table, with no Spark."""
        return self.model.predict(x)

    def to_onnx(self, path: Location, **options: Any) -> None:
        """`Model.to_onnx`."""
        self.model.to_onnx(path, **options)

    def _repr_html_(self) -> str:
        return self.summary._repr_html_()

    def _transform(self, dataset: Any) -> Any:
        fitted, encoding = self.model.fitted, self.model.fitted.columns.encoding
        if self.isSet("featuresCol") and self.getFeaturesCol() and not self.getFeaturesCols():
            encoding = encoding.reading(self.getFeaturesCol())
        if self.getHandleInvalid() == "skip":
            dataset = without_gaps(dataset, encoding.columns)
        names, logits = self._output_names(), self._has_logits()
        why = self.getOrDefault("contributionsCol") if self.hasParam("contributionsCol") else None
        return with_predictions(dataset, fitted, encoding, names, logits=logits, contributions=why)

    def _output_names(self) -> dict[str, str]:
        """The column for each field of `StageOutputs`."""
        return {
            "raw": self.getRawPredictionCol(),
            "probability": self.getProbabilityCol(),
            "prediction": self.getPredictionCol(),
        }

    def _has_logits(self) -> bool:
        return False

    def _save_files(self, folder: Path) -> None:
        self.model.save(f"file://{folder}")  # the scheme says that the driver's own disk is meant

    def _load_files(self, folder: Path, *, trust: bool) -> None:
        self.model = load(f"file://{folder}", trust=trust)


def _is_watched() -> bool:
    """Spark's tuners fit on other threads, whose charts or bars would fill a screen."""
    by_hand = threading.current_thread() is threading.main_thread()
    return by_hand or not (in_notebook() or sys.stderr.isatty())
