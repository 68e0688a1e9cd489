"""Copies of a user's objects that no later change can reach.

`copy.deepcopy` shares functions and classes, and with them their closures and globals. These copies
are pickled as for the workers, so a model holds just what its fit ran.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import io
import pickle
import types
import weakref
from typing import Any, TypeVar

T = TypeVar("T")

_ORIGINALS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

# Before Python 3.12 it holds a lock, and no class that has one could travel by value.
copyreg.pickle(
    functools.cached_property, lambda one: (type(one), (one.func,), {"attrname": one.attrname})
)


def own_copy(value: T) -> T:
    """What can be imported is shared. Parts that shared an object share its copy."""
    import cloudpickle

    shared: list[Any] = []
    code: list[Any] = []  # the classes and functions that are copied
    buffers: list[bytearray] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Writes a class that travels by value as a new class."""

        def persistent_id(self, obj: Any) -> int | None:
            # Spark's broadcasts and accumulators unpickle only on an executor.
            is_sparks = type(obj).__name__ in ("Accumulator", "Broadcast")
            # Compiled code never changes, and its copy would lose the file name that errors show.
            is_constant = isinstance(obj, enum.EnumMeta | types.CodeType)
            if is_constant or (is_sparks and "pyspark" in type(obj).__module__):
                shared.append(obj)
                return len(shared) - 1
            return None

        def reducer_override(self, obj: Any) -> Any:
            reduced = super().reducer_override(obj)
            if isinstance(obj, type | types.FunctionType) and _is_by_value(reduced):
                code.append(obj)
            return _as_new_class(obj, reduced)

    class Unpickler(pickle.Unpickler):
        """Gives back what is shared."""

        def persistent_load(self, pid: int) -> Any:
            return shared[pid]

    with io.BytesIO() as file:
        pickler = Pickler(file, buffer_callback=lambda one: buffers.append(bytearray(one.raw())))
        pickler.dump(value)
        pickler.dump(code.copy())  # by the memo, these come back as their copies
        file.seek(0)
        unpickler = Unpickler(file, buffers=buffers)
        copied: T = unpickler.load()
        _ORIGINALS.update(zip(unpickler.load(), map(original, code), strict=True))
    return copied


def original(code: T) -> T:
    """The user's own class or function that this one is a copy of, or else this one."""
    is_copy = isinstance(code, type | types.FunctionType) and code in _ORIGINALS
    found: T = _ORIGINALS[code] if is_copy else code
    return found


def _as_new_class(obj: Any, reduced: Any) -> Any:
    """What cloudpickle has `reduced` an object to, but that a class loses its tracking id.

    With the id, unpickling in this process would write copied methods into the user's own class.
    """
    if not (isinstance(obj, type) and _is_by_value(reduced)):
        return reduced
    make, (*arguments, _tracking_id, extra), *rest = reduced
    return make, (*arguments, None, extra), *rest


def _is_by_value(reduced: Any) -> bool:
    return reduced is not NotImplemented and len(reduced) > 2
