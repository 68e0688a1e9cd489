"""A fitted model as an MLflow pyfunc. Logged models name this module, so it must not move."""

from __future__ import annotations

import os

from sparktrain.export.mlflow import log_model
from sparktrain.export.served import ServedModel
from sparktrain.model import load

__all__ = ["log_model"]


def _load_pyfunc(path: str) -> ServedModel:
    """An MLflow model can name any code to run, so whoever loads one has chosen to trust it."""
    return ServedModel(load(f"file://{os.path.abspath(path)}", trust=True))  # not Spark's path
