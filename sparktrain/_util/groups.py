"""Groups of named inputs, such as those of one table, and how they reach a network's branches.

A batch's inputs are one flat mapping, so a member of a group is named "group::member".
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

_SEPARATOR = "::"


def grouped(group: str | None, members: Mapping[Any, Any]) -> dict[Any, Any]:
    """The members of a lone group, which has no name, keep their own."""
    prefix = "" if group is None else group + _SEPARATOR
    return {f"{prefix}{name}": one for name, one in members.items()}


def group_of(name: str | None) -> str | None:
    group, separator, _ = (name or "").rpartition(_SEPARATOR)
    return group if separator else None


def input_of_branch(x: Any, branch: str, siblings: Collection[str] = ()) -> Any:
    """The input or the group that has the branch's name, or else all but its siblings' groups."""
    if not isinstance(x, dict):
        return x
    if branch in x:
        return x[branch]
    start = len(branch + _SEPARATOR)
    own = {name[start:]: one for name, one in x.items() if group_of(name) == branch}
    return own or {name: one for name, one in x.items() if group_of(name) not in siblings}


def input_of_part(x: Any, path: Iterable[str]) -> Any:
    """What the submodule at this path gets, if it is run by itself."""
    for name in path:
        x = input_of_branch(x, name)
    return x
