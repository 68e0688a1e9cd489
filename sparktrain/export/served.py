"""A model as MLflow serves it, and the signature that describes that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sparktrain._util import trees
from sparktrain.errors import ConfigurationError
from sparktrain.export.mlflow_internals import pass_requests_unchanged, udf_result_type
from sparktrain.export.requests import request_columns, restored
from sparktrain.model import Model

_PROBABILITIES = "probabilities"
_OF_LABELS = {"number": "double", "integer": "long", "boolean": "boolean", "date": "datetime"}


class ServedModel:
    """What `mlflow.pyfunc.load_model` wraps."""

    def __init__(self, model: Model) -> None:
        self._model, self._columns = model, request_columns(model.fitted.columns)
        verbatim = [name for name, column in self._columns.items() if column.is_verbatim]
        pass_requests_unchanged(self._columns, verbatim)

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        data = restored(data, self._columns)
        if not (params or {}).get(_PROBABILITIES):
            outputs = self._model.predict(data)
            is_tree = isinstance(outputs, dict | tuple)  # of which Spark makes a flat struct
            return dict(trees.named_leaves(outputs)) if is_tree and udf_result_type() else outputs
        _require_room_for_probabilities()
        shares, classes = self._model.predict_proba(data), self._model.classes
        if not (isinstance(classes, list) and shares.shape[1:] == (len(classes),)):
            return shares
        import pandas as pd

        return pd.DataFrame(shares, columns=list(map(str, classes)))


def signature_of(model: Model) -> Any:
    """All inputs but text have any type, or MLflow would cast them. The model checks types."""
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

    columns = request_columns(model.fitted.columns).items()
    inputs = [ColSpec("string" if one.is_text else AnyType(), name) for name, one in columns]
    outputs = [ColSpec(kind, name) for name, kind in _output_types(model).items()]
    params = ParamSchema([ParamSpec(_PROBABILITIES, "boolean", False)])
    return ModelSignature(Schema(inputs), Schema(outputs), params)


def _output_types(model: Model) -> dict[str, Any]:
    """Of one row. `spark_udf` would take a tensor's axis of rows for a part of each row."""
    if table := model.fitted.table:
        return {"prediction": _OF_LABELS.get(table.label.get("type", "number"), "string")}
    shapes = model.fitted.signature.shapes if model.fitted.signature else {}
    if names := model.fitted.predictor.output_names:
        return {name: _row_type(model, shapes[name]) for name in names}
    lone = next((shapes[x] for x in ("logits", *shapes) if shapes.get(x)), (-1, -1))
    return {"prediction": _row_type(model, lone)}


def _row_type(model: Model, shape: Sequence[int]) -> Any:
    from mlflow.types.schema import Array, DataType

    kind = DataType.float if model.fitted.dtype.itemsize == 4 else DataType.double
    for _ in shape[1:]:
        kind = Array(kind)
    return kind


def _require_room_for_probabilities() -> None:
    """`spark_udf` takes the label's type by default, and would keep only the first class."""
    if (kind := udf_result_type()) is not None and kind.typeName() not in ("array", "struct"):
        raise ConfigurationError(
            f"Probabilities don't fit in a column of type {kind.simpleString()}. Give spark_udf "
            'result_type="array<double>".'
        )
