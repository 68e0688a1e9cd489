"""Logging a fit and its model to MLflow, and what MLflow loads.

Logged models name this module, so it must not move.
"""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparktrain._util import trees
from sparktrain._util.checks import extra, instance
from sparktrain.errors import ConfigurationError
from sparktrain.export.mlflow import (
    LOADER,
    PROBABILITIES,
    pass_requests_unchanged,
    signature_of,
    udf_result_type,
)
from sparktrain.export.requests import request_columns, restore_values
from sparktrain.export.requirements import needs_of
from sparktrain.model import Model, load
from sparktrain.report.callbacks import Callback
from sparktrain.report.history import measured
from sparktrain.storage.locations import redact

__all__ = ["log_model"]

_MOST_PARAM_CHARACTERS = 6000  # MLflow's limit


def log_model(model: Model, name: str = "model", **options: Any) -> Any:
    """Log `model`, or a fitted Spark ML stage's, to the active MLflow run.

    `options`, such as `registered_model_name` or `signature`, go to `mlflow.pyfunc.log_model`,
    whose `ModelInfo` is returned. The pyfunc's `predict` is `Model.predict` or, with
    `params={"probabilities": True}`, `Model.predict_proba`.
    """
    pyfunc = extra("mlflow.pyfunc", "mlflow")
    model = instance("model", getattr(model, "model", model), Model, "trainer.fit(df)")
    needs = needs_of(list(model.fitted.all_parts().values()))
    if not options.keys() & {"pip_requirements", "conda_env"}:
        options["pip_requirements"] = needs.pip_requirements(
            options.pop("extra_pip_requirements", ())
        )
    if "signature" not in options:
        options["signature"] = signature_of(model.fitted)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        code = (*needs.write_sources(Path(folder, "code")), *(options.get("code_paths") or ()))
        options["code_paths"] = list({Path(one).name: str(one) for one in code}.values())
        path = Path(folder, "sparktrain")
        model.save(f"file://{path}")  # the scheme says that the driver's own disk is meant
        return pyfunc.log_model(name=name, loader_module=LOADER, data_path=str(path), **options)


class MLflow(Callback):
    """Logs the settings, the history and the model to the active run, or else to a new one.

    Args:
        log_model: Whether to log the fitted model as a pyfunc.

    Attributes:
        run_id: Of the latest fit's run.
        model_uri: Of the latest fit's model, for `mlflow.pyfunc.load_model`.
    """

    def __init__(self, *, log_model: bool = True) -> None:
        extra("mlflow", "mlflow")
        self.log_model = log_model
        self.run_id: str | None = None
        self.model_uri: str | None = None
        self._owns_run = False

    def on_start(self, settings: Mapping[str, Any]) -> None:
        import mlflow

        active, self.model_uri = mlflow.active_run(), None
        self.run_id = (active or mlflow.start_run()).info.run_id
        self._owns_run = active is None
        # MLflow refuses to change a parameter, and a run may hold several fits.
        logged = mlflow.get_run(self.run_id).data.params
        new = {key: redact(str(value)) for key, value in settings.items() if key not in logged}
        mlflow.log_params({key: text[:_MOST_PARAM_CHARACTERS] for key, text in new.items()})

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        import mlflow

        mlflow.log_metrics(measured(entry), step=int(entry["step"]), run_id=self.run_id)

    def on_end(self, model: Model | None) -> None:
        import mlflow

        owned, self._owns_run = self._owns_run, False
        try:
            if model is not None and self.log_model:
                self.model_uri = log_model(model).model_uri
        finally:
            if owned:
                mlflow.end_run("FAILED" if model is None else "FINISHED")


class ServedModel:
    """What `mlflow.pyfunc.load_model` wraps."""

    def __init__(self, model: Model) -> None:
        self._model, self._columns = model, request_columns(model.fitted.columns)
        pass_requests_unchanged(self._columns)

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        data = restore_values(data, self._columns)
        if not (params or {}).get(PROBABILITIES):
            outputs = self._model.predict(data)
            is_tree = isinstance(outputs, dict | tuple)  # of which Spark makes a flat struct
            return dict(trees.named_leaves(outputs)) if is_tree and udf_result_type() else outputs
        _require_room_for_probabilities()
        shares, classes = self._model.predict_proba(data), self._model.classes
        if not (isinstance(classes, list) and shares.shape[1:] == (len(classes),)):
            return shares
        import pandas as pd

        names = list(map(str, classes))
        if classes[0] is None:  # a vocabulary's first numbers are no ids, and JSON needs two names
            names[:2] = "(padding)", "(unknown)"
        return pd.DataFrame(shares, columns=names)


def _require_room_for_probabilities() -> None:
    """`spark_udf` takes the label's type by default, and would keep only the first class."""
    if (kind := udf_result_type()) is not None and kind.typeName() not in ("array", "struct"):
        raise ConfigurationError(
            f"Probabilities don't fit in a column of type {kind.simpleString()}. Give spark_udf "
            'result_type="array<double>".'
        )


def _load_pyfunc(path: str) -> ServedModel:
    """An MLflow model can name any code to run, so whoever loads one has chosen to trust it."""
    return ServedModel(load(f"file://{os.path.abspath(path)}", trust=True))  # not Spark's path
