"""The signature that describes a model to MLflow, and the hooks that it takes to serve one.

The hooks rely on MLflow's private code. If that changes, MLflow's own behaviour applies.
"""

from __future__ import annotations

import functools
import io
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from sparktrain.export.requests import RequestColumn, request_columns
from sparktrain.inference.fitted import FittedNetwork

LOADER, PROBABILITIES = "sparktrain.pyfunc", "probabilities"
_OF_LABELS = {"number": "double", "integer": "long", "boolean": "boolean", "date": "datetime"}

# By the columns of each of our models that has been loaded, those whose text must stay as it is.
_verbatim: dict[tuple[str, ...], list[str]] = {}


def signature_of(fitted: FittedNetwork) -> Any:
    """All inputs but text have any type, or MLflow would cast them. The model checks types."""
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

    columns = request_columns(fitted.columns).items()
    inputs = [ColSpec("string" if one.is_text else AnyType(), name) for name, one in columns]
    outputs = [ColSpec(kind, name) for name, kind in _output_types(fitted).items()]
    params = ParamSchema([ParamSpec(PROBABILITIES, "boolean", False)])
    return ModelSignature(Schema(inputs), Schema(outputs), params)


def _output_types(fitted: FittedNetwork) -> dict[str, Any]:
    """These are one row's, since `spark_udf` would take an axis of rows for a part of each."""
    from mlflow.types.schema import Array, DataType

    if table := fitted.table:
        if pa.types.is_list(table.label.arrow_type):
            return {"prediction": Array(DataType.double)}
        return {"prediction": _OF_LABELS.get(table.label.kind or "number", "string")}
    shapes = fitted.signature.shapes if fitted.signature else {}
    if names := fitted.predictor.output_names:
        return {name: _row_type(fitted, shapes[name]) for name in names}
    lone = next((shapes[x] for x in ("logits", *shapes) if shapes.get(x)), (-1, -1))
    return {"prediction": _row_type(fitted, lone)}


def _row_type(fitted: FittedNetwork, shape: Sequence[int]) -> Any:
    from mlflow.types.schema import Array, DataType

    kind = DataType.float if fitted.dtype.itemsize == 4 else DataType.double
    for _ in shape[1:]:
        kind = Array(kind)
    return kind


def pass_requests_unchanged(columns: Mapping[str, RequestColumn]) -> None:
    """Have MLflow hand requests with these columns on as they are. No signature can ask that."""
    _verbatim[tuple(columns)] = [name for name, column in columns.items() if column.is_verbatim]
    _install()


def udf_result_type() -> Any:
    """The Spark type that `spark_udf` will cast this call's result to, if that is the caller."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_predict_row_batch":
            return frame.f_locals.get("result_type")
    return None


@functools.cache
def _install() -> None:
    from mlflow import pyfunc
    from mlflow.pyfunc import scoring_server

    wrappers = (
        (pyfunc, "_enforce_schema", _enforce_schema),
        (scoring_server, "parse_csv_input", _parse_csv),
    )
    for module, name, wrapper in wrappers:
        if original := getattr(module, name, None):
            setattr(module, name, functools.partial(wrapper, original))


def _is_ours(schema: Any) -> bool:
    """A signature that the user gave has stricter types, and is MLflow's business."""
    from mlflow.types.schema import AnyType, DataType

    are_loose = (x.type is DataType.string or isinstance(x.type, AnyType) for x in schema.inputs)
    return tuple(schema.input_names()) in _verbatim and all(are_loose)


def _enforce_schema(
    enforce: Callable[..., Any], data: Any, schema: Any, *more: Any, **named: Any
) -> Any:
    """If inputs are listed, as Unity Catalog requires, MLflow refuses arrays and Arrow tables."""
    is_ours = LOADER in (*more, *named.values()) and _is_ours(schema)
    return data if is_ours else enforce(data, schema, *more, **named)


def _parse_csv(parse: Callable[..., Any], csv_input: Any, schema: Any = None) -> Any:
    """Even in a column of strings, MLflow would take NA, None and the like for gaps."""
    import pandas as pd

    if schema is None or not _is_ours(schema):
        return parse(csv_input, schema)
    text = csv_input.read() if hasattr(csv_input, "read") else Path(csv_input).read_text("utf-8")
    frame = parse(io.StringIO(text), schema)
    cells = pd.read_csv(io.StringIO(text), dtype=object, na_filter=False)
    for name in filter(frame.__contains__, _verbatim[tuple(schema.input_names())]):
        frame[name] = cells[name].where(cells[name] != "", None)
    return frame
