"""How named inputs reach the arguments of a torch module's `forward`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sparktrain._util.user_code import instructions
from sparktrain.errors import DataError

_Parameter = inspect.Parameter


class Routing(NamedTuple):
    """Which inputs go by position, and which under each keyword."""

    positional: list[str]
    keywords: dict[str, str]

    def call(self, function: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        keywords = {keyword: inputs[name] for keyword, name in self.keywords.items()}
        return function(*(inputs[name] for name in self.positional), **keywords)


def routing(function: Any, names: Sequence[str], method: str | None = None) -> Routing:
    """An input that has the name of an argument goes there. The others go in order.

    A `method` of the module, such as one tower, is spared the others if it needs none. If it takes
    one argument, and an input has the method's own name, it gets that one.
    """
    parameters = _parameters(function)
    kinds = {one.kind for one in parameters}
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    given = {one.name: one.name for one in named if one.name in names}
    others = [name for name in names if name not in given]
    free = [one for one in named if one.name not in given and one.kind is not one.KEYWORD_ONLY]
    is_complete = all(one.default is not one.empty for one in free)
    if method is not None and given and is_complete:
        others = []
    elif method in others and not given and sum(one.default is one.empty for one in free) == 1:
        others = [method]

    if _Parameter.VAR_KEYWORD in kinds and is_complete:
        if others and free and not _reads_kwargs(function):
            raise DataError(
                f"The input {others[0]!r} is no argument of the module's forward, which ignores "
                f"its **kwargs. Give it the name of one of {[one.name for one in free]}, or leave "
                "it out."
            )
        if others and free:
            warnings.warn(
                f"The input {others[0]!r} is no argument of the module's forward, whose **kwargs "
                f"may ignore it. Its arguments are {[one.name for one in named]}. If it is meant "
                "for one of those, give it that name.",
                stacklevel=1,
            )
        return Routing([], given | {name: name for name in others})

    given |= {one.name: name for one, name in zip(free, others, strict=False)}
    others = others[len(free) :]
    if others and _Parameter.VAR_KEYWORD in kinds and _Parameter.VAR_POSITIONAL not in kinds:
        given, others = given | {name: name for name in others}, []
    if others and _Parameter.VAR_POSITIONAL not in kinds:
        raise DataError(
            f"The module takes {[one.name for one in named]}, and has no argument left for the "
            f"input {others[0]!r}. Leave it out of features=, or of what collate returns."
        )
    positional = []
    for one in named:
        if one.kind is one.KEYWORD_ONLY or one.name not in given:
            break
        positional.append(given.pop(one.name))
    return Routing(positional + others, given)


def _forward(function: Any) -> Any:
    function = getattr(function, "_orig_mod", function)  # from torch.compile
    return getattr(function, "forward", function)


def _reads_kwargs(function: Any) -> bool:
    """True if that can't be told, as behind a decorator."""
    forward = _forward(function)
    if not hasattr(forward, "__code__") or hasattr(forward, "__wrapped__"):
        return True
    name = inspect.getfullargspec(forward).varkw
    operands = (one.argval for one in instructions(forward.__code__))
    return any(name in (one if isinstance(one, tuple) else (one,)) for one in operands)


def _parameters(function: Any) -> list[inspect.Parameter]:
    function = _forward(function)
    if not (schema := getattr(function, "schema", None)):
        return list(inspect.signature(function).parameters.values())
    return [
        _Parameter(
            one.name,
            _Parameter.POSITIONAL_OR_KEYWORD,
            default=one.default_value if one.has_default_value() else _Parameter.empty,
        )
        for one in schema.arguments[1:]
    ]
