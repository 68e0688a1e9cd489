"""Pickles of a user's own code that a later release can open.

A pickle names each class by the module that defines it, and our modules move. These name a class
of ours as users import it, which is a promise that holds.
"""

from __future__ import annotations

import functools
import importlib
import io
import pkgutil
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
            if name := _public_names().get(id(obj)):
                return pkgutil.resolve_name, (name,)
            return super().reducer_override(obj)

    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def public_objects() -> dict[str, Any]:
    return {name.partition(":")[2]: pkgutil.resolve_name(name) for name in _public_names().values()}


@functools.cache
def _public_names() -> dict[int, str]:
    names = {}
    for path in _PUBLIC_MODULES:
        module = importlib.import_module(path)
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                names[id(member)] = f"{path}:{name}"
    return names
