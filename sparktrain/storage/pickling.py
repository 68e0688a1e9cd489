"""Pickles of a user's own code that a later release can open.

A pickle names each class by the module that defines it, and our modules move. These name a class
of ours as users import it, which is a promise that holds.
"""

from __future__ import annotations

import functools
import importlib
import io
import pkgutil
import types
from typing import Any

_PUBLIC_MODULES = (
    "sparktrain",
    "sparktrain.metrics",
    "sparktrain.nn",
    "sparktrain.optim",
    "sparktrain.triggers",
)


def dumps(value: Any) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Writes our public classes and functions by their public names."""

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, type | types.FunctionType) and public_object(obj.__name__) is obj:
                return pkgutil.resolve_name, (_public_paths()[obj.__name__],)
            return super().reducer_override(obj)

    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def public_object(name: str) -> Any:
    """Return the class or function that users import by this name, or None."""
    path = _public_paths().get(name)
    return path and pkgutil.resolve_name(path)


@functools.cache
def _public_paths() -> dict[str, str]:
    """Read only the names, since looking up `WeightAccumulator` imports pyspark."""
    modules = map(importlib.import_module, _PUBLIC_MODULES)
    return {name: f"{one.__name__}:{name}" for one in modules for name in one.__all__}
