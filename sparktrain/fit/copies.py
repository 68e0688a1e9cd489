"""Copies of a user's objects that no later change can reach.

`copy.deepcopy` shares functions and classes, and with them their closures and globals. These copies
are pickled as for the workers, so a model holds just what its fit ran.
"""

from __future__ import annotations

import enum
import io
import pickle
import weakref
from typing import Any, TypeVar

T = TypeVar("T")

_ORIGINALS: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


def own_copy(value: T) -> T:
    """What can be imported is shared. Parts that shared an object share its copy."""
    import cloudpickle

    shared: list[Any] = []
    classes: list[type] = []
    buffers: list[bytearray] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Writes a class that travels by value as a new class."""

        def persistent_id(self, obj: Any) -> int | None:
            # Spark's broadcasts and accumulators unpickle only on an executor.
            is_sparks = type(obj).__name__ in ("Accumulator", "Broadcast")
            if isinstance(obj, enum.EnumMeta) or (is_sparks and "pyspark" in type(obj).__module__):
                shared.append(obj)
                return len(shared) - 1
            return None

        def reducer_override(self, obj: Any) -> Any:
            reduced = super().reducer_override(obj)
            if not isinstance(obj, type) or reduced is NotImplemented or len(reduced) < 3:
                return reduced
            # With its tracking id, unpickling would write the copied methods into the original.
            make, (*arguments, _tracking_id, extra), *rest = reduced
            classes.append(obj)
            return make, (*arguments, None, extra), *rest

    class Unpickler(pickle.Unpickler):
        """Gives back what is shared."""

        def persistent_load(self, pid: int) -> Any:
            return shared[pid]

    with io.BytesIO() as file:
        pickler = Pickler(file, buffer_callback=lambda one: buffers.append(bytearray(one.raw())))
        pickler.dump(value)
        pickler.dump(classes.copy())  # by the memo, these come back as their copies
        file.seek(0)
        unpickler = Unpickler(file, buffers=buffers)
        copied: T = unpickler.load()
        _ORIGINALS.update(zip(unpickler.load(), map(original_class, classes), strict=True))
    return copied


def original_class(kind: type) -> type:
    """The user's own class that this one is a copy of, or else this one."""
    return _ORIGINALS.get(kind, kind)
