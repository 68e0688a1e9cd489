"""Argument checks whose errors give the rule and the value."""

from __future__ import annotations

import importlib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeVar

from sparktrain.errors import ConfigurationError

T = TypeVar("T")


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigurationError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def optional_whole(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least)


def number(
    name: str, value: Any, least: float = 0.0, *, below: float = math.inf, most: float = math.inf
) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not (real and least <= value < below and value <= most):
        upper = f" and below {below:g}" if below < math.inf else ""
        upper += f" and at most {most:g}" if most < math.inf else ""
        raise ConfigurationError(
            f"{name} must be a number of at least {least:g}{upper}, not {value!r}."
        )
    return float(value)


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    if value not in list(choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise ConfigurationError(f"{name} must be one of {listed}, not {value!r}.")
    return value


def instance(name: str, value: T, kind: type | tuple[type, ...], example: str) -> T:
    if not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be something like {example}, not {value!r}.")
    return value


def extra(module: str, name: str) -> Any:
    """Import a library that comes with one of our extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigurationError(
            f"This needs {module.partition('.')[0]}: {error}. Install it, or sparktrain's extra "
            f"{name!r}."
        ) from None
