"""Telling the user's code from a library's, and finding what a function or an object refers to."""

from __future__ import annotations

import dis
import functools
import gc
import importlib.util
import logging
import os
import re
import sys
import types
import weakref
from collections.abc import Container, Iterator, Mapping
from typing import Any

_LIBRARY_FOLDERS = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,  # our own
    "<frozen",
)
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"sparktrain", "pyspark", "py4j"}
_OPAQUE = types.ModuleType | types.FrameType | logging.Logger  # these lead to everything


def is_users_file(path: str) -> bool:
    """All code is the user's but Python's, ours, Spark's, and that of installed packages."""
    return not (path.startswith(_LIBRARY_FOLDERS) or re.search(r"-packages|pyspark\.zip", path))


def is_users_module(name: str | None) -> bool:
    package = (name or "__main__").partition(".")[0]
    if package in _LIBRARY_PACKAGES:
        return False
    return package == "__main__" or is_users_file(package_path(package))


def package_path(module: str) -> str:
    """Where the module's package is or would be imported from, or "" if nowhere."""
    package = module.partition(".")[0]
    loaded = sys.modules.get(package)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(package)
    return str(spec.origin or spec.submodule_search_locations) if spec else ""


def users_methods(kind: type) -> dict[str, types.FunctionType]:
    """The methods that the user wrote, and that may be called on a finished object."""
    members = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    return {name: x for name, x in members.items() if name != "__init__" and _is_users_function(x)}


def blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of all the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from blocks(constant)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (one for block in blocks(code) for one in dis.get_instructions(block))


def cells(function: types.FunctionType) -> dict[str, types.CellType]:
    """The variables of its closure that have a value."""
    named = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in named if gc.get_referents(cell)}


def defaults(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def used_globals(function: types.FunctionType) -> dict[str, Any]:
    known = function.__globals__
    return {name: known[name] for name in _global_names(function.__code__) if name in known}


def parts(value: Any) -> Mapping[Any, Any]:
    """What a value holds, by name or number: its items, its attributes or its closure."""
    match value:
        case types.FunctionType():
            return {name: cell.cell_contents for name, cell in cells(value).items()}
        case types.MethodType():
            return {"self": value.__self__}
        case functools.partial():
            return {"parts": (value.func, value.args, value.keywords)}
        case list() | tuple():
            return dict(enumerate(value))
        case dict():
            return value
    return {} if isinstance(value, _OPAQUE) else getattr(value, "__dict__", {})


def references(value: Any) -> Mapping[Any, Any]:
    """Its parts, and the code and the globals that travel with it when it is pickled."""
    if isinstance(value, types.MethodType):
        return {**parts(value), "function": value.__func__}
    if not isinstance(value, types.FunctionType):
        return {**parts(value), "class": type(value)}
    known = used_globals(value) if _is_users_function(value) else {}
    return {**known, **parts(value), "(defaults)": defaults(value), "(attributes)": vars(value)}


def reaches(start: Any, targets: Container[int]) -> bool:
    """Whether any chain of references leads from `start` to an object with one of these ids."""
    seen, waiting = {}, [start]
    while targets and waiting:
        if id(one := waiting.pop()) in targets:
            return True
        if id(one) in seen or isinstance(one, _OPAQUE):
            continue
        seen[id(one)] = one  # or the id of a temporary list might be used again
        if isinstance(one, types.FunctionType):
            waiting += references(one).values()
        elif isinstance(one, type):
            waiting += users_methods(one).values()
        else:  # the collector also sees what has no name, such as slots and the keys of a dict
            waiting += [one()] if type(one) is weakref.ref else gc.get_referents(one)
    return False


def _is_users_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and is_users_file(value.__code__.co_filename)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    return [one.argval for one in instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
