"""What a function's compiled code does, reads and changes."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_FILLING_METHODS = ("add", "append", "extend", "setdefault", "update")


class Step(NamedTuple):
    """`.key`, or `[key]`."""

    key: Any
    is_attribute: bool


class Uses(NamedTuple):
    """What a function does with names, also in the functions inside it.

    Attributes:
        reads: Each global or closure variable, with the steps by which the code goes into it.
        assigned: The global and closure variables that it assigns to.
        assigned_attributes: The same, of any object's attributes.
        read_attributes: The attributes that it reads, of any object.
        filled: The variables and attributes to which it adds items.
        imports: The modules that it imports, each with the names that it may take of them.
    """

    reads: list[tuple[str, list[Step]]]
    assigned: set[str]
    assigned_attributes: set[str]
    read_attributes: set[str]
    filled: set[str]
    imports: list[tuple[str, tuple[str, ...]]]


def as_text(value: Any) -> str:
    """Of code or a constant. Comments, line numbers and the names of locals don't count."""
    if isinstance(value, CodeType):
        # The docstring is a constant too, but no instruction uses it.
        used = (_operand(value, one) for one in _instructions(value))
        return as_text((value.co_argcount, value.co_kwonlyargcount, *used))
    if isinstance(value, frozenset):
        value = tuple(sorted(map(as_text, value)))
    return f"({', '.join(map(as_text, value))})" if isinstance(value, tuple) else repr(value)


@functools.lru_cache(maxsize=1024)
def uses(code: CodeType) -> Uses:
    found = Uses([], set(), set(), set(), set(), [])
    for block in _blocks(code):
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


def _blocks(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of all the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _blocks(constant)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]


def _operand(code: CodeType, one: dis.Instruction) -> tuple[str, Any]:
    if one.opcode in dis.hasconst:
        constant = code.co_consts[one.arg or 0]
        return one.opname, constant
    return one.opname, one.argval if one.opcode in dis.hasname else one.arg


def _steps(following: Sequence[dis.Instruction]) -> Iterator[Step]:
    match following:
        case [first, *rest] if first.opname in _ATTRIBUTES:
            yield Step(first.argval, is_attribute=True)
            yield from _steps(rest)
        case [key, lookup, *rest] if key.opname == "LOAD_CONST" and _is_subscript(lookup):
            yield Step(key.argval, is_attribute=False)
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
