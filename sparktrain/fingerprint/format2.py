"""The details that a checkpoint of format 2 has: the layers and the code of torch.

Each aspect is compared only with a checkpoint that has it, so compiled code is named with its
version of Python.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import re
import sys
import types
from typing import Any

from sparktrain.fit.spec import TrainingSpec
from sparktrain.pytorch.loss import ModelLoss, TorchLoss
from sparktrain.pytorch.module import is_torch_module, torch_modules
from sparktrain.storage.checkpoint_format import Tree

_CODE = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PLAIN = bool | int | float | str


def details_of(spec: TrainingSpec) -> dict[str, Tree]:
    """A role is left out if any part of it can't be described today as it was then."""
    roles = {
        "network": [_of_module(one._module) for one in torch_modules(spec.network)],
        "loss": [_of_loss(one) for one in spec.objective.losses.values()],
    }
    return {
        f"{role}'s {aspect}": "; ".join(one[aspect] for one in parts if one)
        for role, parts in roles.items()
        for aspect in ("layers", _CODE)
        if None not in parts
    }


def _of_loss(loss: object) -> dict[str, str] | None:
    if isinstance(loss, ModelLoss):
        return _of_code(loss.count)
    if not isinstance(loss, TorchLoss):
        return {}
    if is_torch_module(function := loss._function):
        return _of_module(function, constants=True)
    return None if function is None else _of_code(function)


def _of_module(module: Any, *, constants: bool = False) -> dict[str, str] | None:
    """`constants` adds each layer's plain attributes and buffers, as a loss has its settings."""
    titles, code = [], {}
    for layer in module.modules():
        kind = type(layer)
        if hasattr(layer, "original_name") or hasattr(layer, "parametrizations"):
            return None
        # The rate of dropout may change, as the rate of learning may.
        arguments = "" if "Dropout" in kind.__name__ else _ADDRESS.sub("", layer.extra_repr())
        if constants:
            plain = {x: v for x, v in vars(layer).items() if isinstance(v, _PLAIN) and x[0] != "_"}
            plain |= {x: v.flatten()[:64].tolist() for x, v in layer.named_buffers(recurse=False)}
            plain.pop("training", None)
            arguments += ", ".join(f"{name}={value!r}" for name, value in plain.items())
        titles.append(f"{kind.__name__}({arguments})")
        if _is_users(forward := getattr(kind, "forward", None)):
            code[kind.__name__] = _digest(forward)
    return {"layers": " ".join(titles), _CODE: str(code)}


def _of_code(function: Any) -> dict[str, str]:
    settings = []
    while isinstance(function, functools.partial):
        given = [*enumerate(function.args), *function.keywords.items()]
        settings += [f"{name}={x!r}" for name, x in given if isinstance(x, _PLAIN)]
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    function = function if hasattr(function, "__code__") else type(function).__call__
    code = _digest(function) if _is_users(function) else ""
    return {"layers": f"{name}({', '.join(settings)})", _CODE: code}


def _is_users(function: Any) -> bool:
    """A library's code changes with its version, and is still the same layer."""
    code = getattr(function, "__code__", None) if isinstance(function, types.FunctionType) else None
    return code is not None and "-packages" not in code.co_filename


def _digest(function: Any) -> str:
    """Of what it does. Comments, line numbers and the names of variables don't count."""
    defaults = (function.__defaults__ or ()) + tuple((function.__kwdefaults__ or {}).values())
    text = _stable_text((function.__code__, defaults))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _stable_text(value: Any) -> str:
    """It is the same in every process, which the `repr` of a set or an object is not."""
    if isinstance(value, types.CodeType):
        # The docstring is a constant too, but no instruction uses it.
        instructions = (one for one in dis.get_instructions(value) if one.opcode in dis.hasconst)
        constants = tuple(value.co_consts[one.arg or 0] for one in instructions)
        return _stable_text((value.co_code, value.co_names, constants))
    if isinstance(value, tuple):
        return f"({', '.join(map(_stable_text, value))})"
    if isinstance(value, frozenset):
        return _stable_text(tuple(sorted(map(_stable_text, value))))
    if isinstance(value, _PLAIN | bytes | complex | slice):
        return repr(value)
    return type(value).__name__
