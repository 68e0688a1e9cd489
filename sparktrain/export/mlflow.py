"""Logging a fit and its model to MLflow."""

from __future__ import annotations

import copy
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sparktrain._util.checks import extra, instance
from sparktrain.export.mlflow_internals import LOADER
from sparktrain.export.requirements import needs_of
from sparktrain.export.served import signature_of
from sparktrain.model import Model
from sparktrain.report.callbacks import Callback
from sparktrain.report.history import measured
from sparktrain.storage.locations import redacted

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
        options["pip_requirements"] = needs.beside(options.pop("extra_pip_requirements", ()))
    if "signature" not in options:
        options["signature"] = signature_of(model)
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
        new = {key: redacted(str(value)) for key, value in settings.items() if key not in logged}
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


def active_run_id(callbacks: Iterable[Any]) -> str | None:
    """Of this thread, if one of the callbacks logs to MLflow."""
    if not any(isinstance(one, MLflow) for one in callbacks):
        return None
    import mlflow

    run = mlflow.active_run()
    return str(run.info.run_id) if run else None


class EstimatorRun(Callback):
    """An `MLflow` in an estimator's fit, which also logs the Params and the model's own scores.

    A tuner's trial gets a run of its own, within `parent` or else this thread's active run.
    """

    def __init__(
        self,
        tracker: MLflow,
        params: Mapping[str, Any],
        scores_of: Callable[[Model], Mapping[str, float]],
        *,
        is_trial: bool,
        parent: str | None,
    ) -> None:
        self._given = tracker
        self._tracker = copy.copy(tracker) if is_trial else tracker  # trials may run at once
        self._params, self._scores_of, self._is_trial = params, scores_of, is_trial
        self._parent, self._has_started = parent, False

    def on_start(self, settings: Mapping[str, Any]) -> None:
        import mlflow

        if self._is_trial:
            parent = mlflow.active_run() or (self._parent and mlflow.get_run(self._parent))
            within = (
                {"parent_run_id": parent.info.run_id, "experiment_id": parent.info.experiment_id}
                if parent
                else {}
            )
            mlflow.start_run(nested=True, **within)
        self._has_started = True
        both = settings.keys() & self._params.keys()  # such as a strategy that was "auto"
        chosen = {f"chosen_{name}": settings[name] for name in both}
        self._tracker.on_start({**settings, **chosen, **self._params})

    def on_epoch(self, entry: Mapping[str, float]) -> None:
        self._tracker.on_epoch(entry)

    def on_end(self, model: Model | None) -> None:
        import mlflow

        try:
            if model is not None:
                mlflow.log_metrics(dict(self._scores_of(model)), run_id=self._tracker.run_id)
        finally:
            self._tracker.on_end(model)
            if self._is_trial and self._has_started:
                mlflow.end_run("FAILED" if model is None else "FINISHED")
                vars(self._given).update(vars(self._tracker))
