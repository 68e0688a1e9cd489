"""Several outputs or labels: arrays or tensors in mappings and tuples, to any depth.

A *tree* is one such array, which is a *leaf*, or a mapping or a tuple of trees.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array

_HEADER = struct.Struct("<q")  # the length of the description


class Named(dict[Any, Any]):
    """A mapping whose members are attributes too, as those of the object that it stands for."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no {name!r} among {list(self)}.")
        return self[name]


def is_leaf(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def members(value: Any) -> dict[Any, Any] | None:
    """By name, or in a plain sequence by number. None if `value` is no container."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A tree with `function` of each leaf. Anything else in `value`, but a number, becomes None."""
    if is_leaf(value):
        return function(value)
    if (found := members(value)) is None:
        return value if isinstance(value, int | float) else None
    return _rebuild(_kind(value), {name: mapped(function, one) for name, one in found.items()})


def named_leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, after the names on its path joined by dots."""
    if is_leaf(value):
        yield prefix, value
        return
    for name, member in (members(value) or {}).items():
        yield from named_leaves(member, f"{prefix}.{name}" if prefix else str(name))


def leaves(value: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(value)]


def with_leaves(tree: Any, new: list[Any]) -> Any:
    """`tree` with other leaves, in the order of `leaves`."""
    remaining = iter(new)
    return mapped(lambda _: next(remaining), tree)


def to_bytes(tree: Any) -> bytes:
    """A tree of numpy arrays, for a socket or a pipe."""
    arrays: list[Array] = []

    def describe(value: Any) -> Any:
        if is_leaf(value):
            arrays.append(value)
            return {"dtype": value.dtype.name, "shape": value.shape}
        if (found := members(value)) is None:
            return value
        return {"kind": _kind(value), "members": [(x, describe(found[x])) for x in found]}

    description = json.dumps(describe(tree)).encode()
    return b"".join([_HEADER.pack(len(description)), description, *(x.tobytes() for x in arrays)])


def from_bytes(data: Any) -> Any:
    (length,) = _HEADER.unpack_from(data)
    offset = _HEADER.size + length

    def build(description: Any) -> Any:
        nonlocal offset
        if not isinstance(description, dict):
            return description
        if "members" in description:
            found = {name: build(member) for name, member in description["members"]}
            return _rebuild(description["kind"], found)
        array = np.empty(description["shape"], description["dtype"])
        array.reshape(-1)[:] = np.frombuffer(data, array.dtype, array.size, offset)
        offset += array.nbytes
        return array

    return build(json.loads(bytes(data[_HEADER.size : offset])))


def _kind(container: Any) -> str:
    if not isinstance(container, tuple | list):
        return "mapping"
    return "record" if hasattr(container, "_fields") else "sequence"


def _rebuild(kind: str, found: dict[Any, Any]) -> Any:
    if kind == "record":
        return _record_type(tuple(found))(**found)
    return Named(found) if kind == "mapping" else tuple(found.values())


@functools.cache
def _record_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Outputs", fields)
