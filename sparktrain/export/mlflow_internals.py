"""All that relies on MLflow's private code. If that changes, MLflow's own behaviour applies."""

from __future__ import annotations

import functools
import traceback
from typing import Any

LOADER = "sparktrain.pyfunc"


def leave_checks_to_our_models() -> None:
    """MLflow makes a pandas frame of whatever a model with listed inputs is given, or refuses it.

    That rules out arrays, Arrow tables and a record with an array in it, and no signature admits
    them all. Yet Unity Catalog requires the list. Other flavors, and a signature of the user's
    with stricter types than ours, are still enforced.
    """
    from mlflow import pyfunc
    from mlflow.types.schema import AnyType, DataType

    enforce = getattr(pyfunc, "_enforce_schema", None)
    if enforce is None or hasattr(enforce, "spares_sparktrain"):
        return

    @functools.wraps(enforce)
    def unless_ours(data: Any, schema: Any, *more: Any, **options: Any) -> Any:
        kinds = () if schema.is_tensor_spec() else schema.input_types()
        is_loose = kinds and all(isinstance(x, AnyType) or x is DataType.string for x in kinds)
        if is_loose and schema.has_input_names() and LOADER in (*more, *options.values()):
            return data
        return enforce(data, schema, *more, **options)

    unless_ours.spares_sparktrain = True  # type: ignore[attr-defined]
    pyfunc._enforce_schema = unless_ours


def udf_result_type() -> Any:
    """The Spark type that `spark_udf` will cast this call's result to, if that is the caller."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_predict_row_batch":
            return frame.f_locals.get("result_type")
    return None
