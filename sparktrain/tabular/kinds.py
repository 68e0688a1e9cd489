"""Which types of column a feature can be read from."""

from __future__ import annotations

from typing import Any, TypeAlias

from sparktrain.data.kinds import MOMENTS, NUMBERS, changed_kind
from sparktrain.errors import DataError

Spec: TypeAlias = dict[str, Any]  # what a fit learned of one column, as plain JSON

_READABLE = {
    "number": (*NUMBERS, "boolean", "string"),
    "date": (*MOMENTS, "string"),
    "timestamp": (*MOMENTS, "string"),
    "category": (*NUMBERS, *MOMENTS, "boolean", "string", "binary"),
    "text": ("string",),
    "tags": ("array",),
}


def require_readable(feature: Spec, kind: str) -> None:
    """A vector's own reading checks its type."""
    if kind not in ("null", *_READABLE.get(feature["role"], [kind])):
        raise changed_type(feature, kind, "which has no exact reading as that")


def changed_type(spec: Spec, kind: str, problem: str) -> DataError:
    return changed_kind(spec["name"], spec.get("type") or spec["role"], kind, problem)
