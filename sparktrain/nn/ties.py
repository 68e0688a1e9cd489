"""Tied weights: one parameter or buffer that a network holds under several names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from sparktrain.nn.module import Module


class Use(NamedTuple):
    """A module that holds a parameter, and its own name for it."""

    holder: Module
    member: str


def owners(network: Module) -> dict[str, str]:
    """For each name of a parameter or buffer, the name that its values are kept under.

    That is the last of its names, which is where stored models have the trained values.
    """
    named: dict[str, Any] = network.named_parameters() | network.named_buffers()
    last = {id(one): name for name, one in named.items()}
    return {name: last[id(one)] for name, one in named.items()}


def aliases(network: Module) -> dict[str, str]:
    """`owners`, without the names that own their values."""
    return {name: owner for name, owner in owners(network).items() if name != owner}


def shared_parameters(network: Module) -> dict[str, list[Use]]:
    """The parameters that several layers hold, each of which has a term of the gradient."""
    if not (tied := set(aliases(network).values()) & network.named_parameters().keys()):
        return {}
    owner_of = owners(network)
    found: dict[str, dict[tuple[int, str], Use]] = {}
    for name, use in _uses(network).items():
        if owner_of.get(name) in tied:
            # A module that is reached by two paths is still one use.
            found.setdefault(owner_of[name], {})[id(use.holder), use.member] = use
    return {owner: list(uses.values()) for owner, uses in found.items() if len(uses) > 1}


def sparse_parameters(network: Module) -> set[str]:
    """The names whose gradient is `SparseRows`. A table tied to a dense layer is dense."""
    dense = {
        owner
        for owner, uses in shared_parameters(network).items()
        if not all(use.holder.looks_up_rows for use in uses)
    }
    owner_of = owners(network)
    parameters = network.named_parameters().items()
    return {name for name, one in parameters if one.sparse and owner_of[name] not in dense}


def tie(network: Module, names: Mapping[str, str]) -> None:
    """Make the `aliases` again, in a network that was built from its description."""
    named: dict[str, Any] = network.named_parameters() | network.named_buffers()
    uses = _uses(network)
    for alias, owner in names.items():
        holder, member = uses[alias]
        holder.replace_member(member, named[owner])


def _uses(network: Module) -> dict[str, Use]:
    return {
        f"{prefix}.{member}" if prefix else member: Use(module, member)
        for prefix, module in network.named_modules()
        for member, _ in module.direct_members()
    }
