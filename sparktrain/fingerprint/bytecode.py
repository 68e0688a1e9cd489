"""What a function's compiled code does, reads and changes. Checkpoints hold digests of these."""

from __future__ import annotations

import dis
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from sparktrain._util.user_code import blocks, is_users_module, package_path

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_FILLING_METHODS = ("add", "append", "extend", "setdefault", "update")
# The methods that a fit calls. What they write is state, and no setting.
_RUN_METHODS = ("__call__", "backward", "fires", "forward", "rate", "totals", "update")


class _Step(NamedTuple):
    """`.key`, or `[key]`."""

    key: Any
    is_attribute: bool


class _Uses(NamedTuple):
    """What a function does with names, also in the functions inside it.

    Attributes:
        reads: Each global or closure variable, with the steps by which the code goes into it.
        assigned: The global and closure variables that it assigns to.
        assigned_attributes: The same, of any object's attributes.
        read_attributes: The attributes that it reads, of any object.
        filled: The variables and attributes to which it adds items.
        imports: The modules that it imports, each with the names that it may take of them.
    """

    reads: list[tuple[str, list[_Step]]]
    assigned: set[str]
    assigned_attributes: set[str]
    read_attributes: set[str]
    filled: set[str]
    imports: list[tuple[str, tuple[str, ...]]]


def as_text(value: Any) -> str:
    """Write out code or a constant. Comments, line numbers and the names of locals don't count."""
    if isinstance(value, CodeType):
        # The docstring is a constant too, but no instruction uses it.
        used = (_operand(value, one) for one in _instructions(value))
        return as_text((value.co_argcount, value.co_kwonlyargcount, *used))
    if isinstance(value, frozenset):
        value = tuple(sorted(map(as_text, value)))
    return f"({', '.join(map(as_text, value))})" if isinstance(value, tuple) else repr(value)


def values_read(code: CodeType, scope: Mapping[str, Any]) -> dict[str, Any]:
    """What the code reads of `scope`, and of the user's own modules that it imports as it runs.

    Of `args.width` that is the width, and not all the other arguments.
    """
    uses, found = _uses(code), {}
    for name, steps in uses.reads:
        if name not in scope or name in uses.assigned or name.startswith("__"):
            continue
        if name in uses.filled and _is_collection(scope[name]):
            continue
        value = scope[name]
        for key, is_attribute in steps:
            if isinstance(value, ModuleType) and not is_users_module(value.__name__):
                break
            inside = getattr(value, "__dict__", None) if is_attribute else value
            if type(inside) is not dict or key not in inside:
                break
            name, value = f"{name}.{key}", inside[key]
        found[name] = value
    for path, names in uses.imports:
        if path and package_path(path) and is_users_module(path):
            members = vars(importlib.import_module(path))
            found |= {f"{path}.{name}": members[name] for name in names if name in members}
    return found


@functools.lru_cache(maxsize=256)
def state_test(kind: type) -> Callable[[str, Any], bool]:
    """A function that tells, by an attribute's name and value, whether a fit's calls write it."""
    own = [vars(base) for base in kind.__mro__ if is_users_module(base.__module__)]
    methods = [inspect.unwrap(x[name]) for x in own for name in _RUN_METHODS if name in x]
    uses = [_uses(one.__code__) for one in methods if inspect.isfunction(one)]

    def is_state(name: str, value: Any) -> bool:
        is_filled = "cache" in name or any(name in one.filled for one in uses)
        writers = [one for one in uses if name in one.assigned_attributes]
        if type(value) is float and any(name in one.read_attributes for one in writers):
            return False  # where it starts matters, as for a temperature that is annealed
        return bool(writers) or (is_filled and _is_collection(value))

    return is_state


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> _Uses:
    found = _Uses([], set(), set(), set(), set(), [])
    for block in blocks(code):
        instructions = _instructions(block)
        for at, one in enumerate(instructions):
            following = instructions[at + 1 : at + 9]
            is_local = one.opcode in dis.hasfree and one.argval not in code.co_freevars
            if one.opname in _LOADS and not is_local:
                found.reads.append((one.argval, list(_steps(following))))
            if one.opname in ("STORE_GLOBAL", "STORE_DEREF") and not is_local:
                found.assigned.add(one.argval)
            if one.opname == "IMPORT_NAME":
                found.imports.append((one.argval, block.co_names))
            if one.opname in _ATTRIBUTES:
                found.read_attributes.add(one.argval)
            if one.opname == "STORE_ATTR":
                found.assigned_attributes.add(one.argval)
            if one.opname in (*_LOADS, *_ATTRIBUTES) and _fills(following):
                found.filled.add(one.argval)
    return found


def _is_collection(value: Any) -> bool:
    return isinstance(value, dict | list | set)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]


def _operand(code: CodeType, one: dis.Instruction) -> tuple[str, Any]:
    if one.opcode in dis.hasconst:
        constant = code.co_consts[one.arg or 0]
        return one.opname, constant
    return one.opname, one.argval if one.opcode in dis.hasname else one.arg


def _steps(following: Sequence[dis.Instruction]) -> Iterator[_Step]:
    match following:
        case [first, *rest] if first.opname in _ATTRIBUTES:
            yield _Step(first.argval, is_attribute=True)
            yield from _steps(rest)
        case [key, lookup, *rest] if key.opname == "LOAD_CONST" and _is_subscript(lookup):
            yield _Step(key.argval, is_attribute=False)
            yield from _steps(rest)


def _is_subscript(one: dis.Instruction) -> bool:
    return one.opname == "BINARY_SUBSCR" or (one.opname, one.argrepr) == ("BINARY_OP", "[]")


def _fills(following: Sequence[dis.Instruction]) -> bool:
    """Whether they are `.append` or the like, `[key] = ...` or `[key] += ...`."""
    match following:
        case [method, *_] if method.opname in _ATTRIBUTES:
            return method.argval in _FILLING_METHODS
        case [key, one, *_] if key.opname.count("LOAD") == 1:
            copies_both = one.opname == "DUP_TOP_TWO" or (one.opname, one.arg) == ("COPY", 2)
            return one.opname == "STORE_SUBSCR" or copies_both
    return False
