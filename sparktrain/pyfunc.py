"""A fitted model as an MLflow pyfunc. Logged models name this module, so it must not move."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from sparktrain._checks import extra, instance
from sparktrain._version import __version__
from sparktrain.model import Model, load
from sparktrain.nn.torch_module import TorchModule

__all__ = ["log_model"]


def log_model(model: Model, name: str = "model", **options: Any) -> Any:
    """Log `model`, or a fitted Spark ML stage's, to the active MLflow run.

    `options`, such as `registered_model_name` or `signature`, go to `mlflow.pyfunc.log_model`,
    whose `ModelInfo` is returned. The pyfunc's `predict` is `Model.predict`.
    """
    pyfunc = extra("mlflow.pyfunc", "mlflow")
    model = instance("model", getattr(model, "model", model), Model, "trainer.fit(df)")
    if not options.keys() & {"pip_requirements", "extra_pip_requirements", "conda_env"}:
        extras = "[torch]" * isinstance(model.network, TorchModule)
        options["pip_requirements"] = [f"sparktrain{extras}>={__version__}"]
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "sparktrain"))
        return pyfunc.log_model(name=name, loader_module=__name__, data_path=str(path), **options)


def _load_pyfunc(path: str) -> Model:
    """An MLflow model can name any code to run, so whoever loads one has chosen to trust it."""
    return load(path, trust=True)
