"""Objects that remember their constructor's arguments, to be shown and saved without pickle.

An object is saved as those arguments, and as the *changes* that set it apart from a new one that is
made of them. So it comes back as it was, whatever its user has assigned to it in between.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparktrain.errors import StorageError

_MISSING = object()
_FIRST_VALUES = "_init"  # of a parameter

built_in_classes: dict[str, type[Described]] = {}


class Described:
    """The base of networks, losses, optimizers and options. Built-in ones can be saved as JSON."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("sparktrain."):
            built_in_classes[cls.__name__] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        if cls.__module__.startswith("sparktrain."):
            args, kwargs = tuple(map(_own, args)), {name: _own(x) for name, x in kwargs.items()}
        vars(self)["_arguments"] = args, kwargs  # some are frozen
        return self

    def __repr__(self) -> str:
        args, kwargs = self._arguments
        shown = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"{type(self).__name__}({', '.join(shown)})"


class NotBuiltInError(Exception):
    """The object holds code that isn't ours, which JSON can't describe."""


def as_it_is(value: Any, *, first_values: bool = False) -> Any:
    """`to_json` with the changes. Only a network that is yet to be fitted needs `first_values`."""
    return to_json(value, functools.partial(_changes, first_values=first_values))


def to_json(value: Any, changes: Any = None) -> Any:
    inner = functools.partial(to_json, changes=changes)
    if isinstance(value, Described):
        if built_in_classes.get(type(value).__name__) is not type(value):
            raise NotBuiltInError(type(value).__name__)
        args, kwargs = value._arguments
        described = {
            "type": type(value).__name__,
            "args": inner(args),
            "kwargs": {name: inner(item) for name, item in kwargs.items()},
        }
        found = list(changes(type(value)(*args, **kwargs), value, ())) if changes else []
        listed = [[path, _typed(item, inner)] for path, item in found]
        return described | ({"changes": listed} if listed else {})
    if isinstance(value, dict):
        return {"items": [inner(pair) for pair in value.items()]}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # numpy's and torch's arrays
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise NotBuiltInError(type(value).__name__)


def from_json(description: Any) -> Any:
    if isinstance(description, list):
        return [from_json(item) for item in description]
    if not isinstance(description, dict):
        return description
    if "items" in description:
        return dict(from_json(description["items"]))
    if "tuple" in description:
        return tuple(from_json(description["tuple"]))
    if "array" in description:
        return np.array(description["array"], description["dtype"])
    if description["type"] not in built_in_classes:
        raise StorageError(
            f"The model uses {description['type']!r}, which this sparktrain lacks. Upgrade it."
        )
    kwargs = {name: from_json(item) for name, item in description["kwargs"].items()}
    made = built_in_classes[description["type"]](*from_json(description["args"]), **kwargs)
    for (*steps, last), item in description.get("changes", ()):
        holder = functools.reduce(lambda outer, step: _members(outer)[step], steps, made)
        _members(holder)[last] = from_json(item)
    return made


def _own(argument: Any) -> Any:
    return copy.copy(argument) if isinstance(argument, dict | list | np.ndarray) else argument


def _members(value: Any) -> Any:
    """What a change's path leads through. A file that isn't trusted must reach nothing else."""
    if isinstance(value, dict):
        return value
    if _is_changeable(value):
        return vars(value)
    raise StorageError(f"The model changes a {type(value).__name__}, which is no part of it.")


def _is_changeable(value: Any) -> bool:
    is_constant = isinstance(value, enum.Enum | type) or dataclasses.is_dataclass(value)
    is_ours = type(value).__module__.startswith("sparktrain.")
    return is_ours and hasattr(value, "__dict__") and not is_constant


def _changes(new: Any, ours: Any, path: tuple[str, ...], *, first_values: bool) -> Iterator[Any]:
    """Each path at which `ours` differs from `new`, with what it has there."""
    if new is ours or (path[-1:] == (_FIRST_VALUES,) and not first_values):
        return
    if type(new) is not type(ours):
        yield path, ours
    elif isinstance(ours, dict) and list(new) == list(ours):
        for key, item in ours.items():
            yield from _changes(new[key], item, (*path, key), first_values=first_values)
    elif _is_changeable(ours):
        for name, item in vars(ours).items():
            if name != "_arguments" and (name in vars(new) or name[0] != "_"):
                theirs = getattr(new, name, _MISSING)
                yield from _changes(theirs, item, (*path, name), first_values=first_values)
    elif not (np.array_equal(new, ours) if isinstance(ours, np.ndarray) else new == ours):
        yield path, ours


def _typed(value: Any, inner: Any) -> Any:
    """No constructor will turn it into what it was."""
    if isinstance(value, np.ndarray):
        return {"array": value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, tuple):
        return {"tuple": [_typed(item, inner) for item in value]}
    return inner(value)
