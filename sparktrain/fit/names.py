"""Choosing parameters by name: that of a submodule or a parameter, or a pattern."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from sparktrain.errors import ConfigurationError


def match_names(key: str, names: Sequence[str], argument: str) -> list[str]:
    """The names that `key` stands for, and those of all that lies inside them."""
    if _is_pattern(key, names):
        # With the dot before it, the network's own "bias" matches "*.bias" too.
        found = [name for name in names if _matches(name, key) or _matches(f".{name}", key)]
    else:
        found = _under(key, names)
    if not found:
        raise ConfigurationError(
            f"{argument}= names {key!r}, which holds no parameter. The network has {listed(names)}."
        )
    return found


def optimizer_keys(
    keys: Sequence[str], names: Sequence[str], aliases: Mapping[str, str]
) -> dict[str, str]:
    """For each name that is covered, its key. `aliases` are further names of some of them.

    If any key is a pattern, the first match wins. Otherwise no two keys may overlap.
    """
    everything = [*names, *aliases]
    has_patterns = any(_is_pattern(key, everything) for key in keys)
    found: dict[str, str] = {}
    for key in keys:
        for name in match_names(key, everything, "optimizer"):
            if has_patterns:
                found.setdefault(aliases.get(name, name), key)
            elif found.setdefault(name, key) != key:
                raise ConfigurationError(
                    f"The optimizers for {found[name]!r} and {key!r} both cover {name!r}. Each "
                    "parameter needs exactly one."
                )
    for alias, name in aliases.items():
        if alias in found:
            found.setdefault(name, found[alias])
    return found


def listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(map(repr, every[:8])) + (f" and {len(every) - 8} more" if every[8:] else "")


def _is_pattern(key: str, names: Sequence[str]) -> bool:
    return any(sign in key for sign in "*?[") and not _under(key, names)


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def _under(prefix: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if f"{name}.".startswith(f"{prefix}.")]
