"""The tables whose ids are known before the forward pass, since they are an input as it is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sparktrain._util.arrays import Array, SparseBatch
from sparktrain._util.groups import input_of_part
from sparktrain.nn import Branches, Embedding, EmbeddingBag, Module, Sequential, ties
from sparktrain.nn.containers import Container
from sparktrain.nn.plans import BuiltIn, is_as_built
from sparktrain.objective.objective import NetworkAndLosses


class Route(NamedTuple):
    """The way from the network's input to a layer: the names of the branches that it lies in."""

    branches: tuple[str, ...]

    def ids(self, inputs: Any) -> Array:
        """The layer's ids, flat. There are none if it is going to refuse its input."""
        inputs = input_of_part(inputs, self.branches)
        if isinstance(inputs, SparseBatch):
            inputs = inputs.to_dense()
        if not isinstance(inputs, np.ndarray):
            return np.empty(0, np.int64)
        return np.ascontiguousarray(inputs, np.int64).reshape(-1)


def table_routes(network: Module) -> dict[str, list[Route]]:
    """For each table that only such layers hold, the route to each of them."""
    reached, owners = dict(_first_tables(network, "", ())), ties.owners(network)
    routes: dict[str, list[Route]] = {}
    for name, route in reached.items():
        routes.setdefault(owners[name], []).append(route)
    held_elsewhere = {owner for name, owner in owners.items() if name not in reached}
    return {name: some for name, some in routes.items() if name not in held_elsewhere}


def _first_tables(
    module: Module, prefix: str, branches: tuple[str, ...]
) -> Iterator[tuple[str, Route]]:
    if isinstance(module, NetworkAndLosses):
        yield from _first_tables(module.network, prefix, branches)
    elif _runs_as(module, Embedding) or _runs_as(module, EmbeddingBag):
        yield f"{prefix}weight", Route(branches)
    elif _runs_as(module, Sequential):
        name, first = next(module.direct_members())
        yield from _first_tables(first, f"{prefix}{name}.", branches)
    elif _runs_as(module, Branches):
        for name, branch in module.direct_members():
            yield from _first_tables(branch, f"{prefix}{name}.", (*branches, name))
    elif isinstance(module, Container) and module.shares_input and is_as_built(module):
        for name, child in module.named_layers.items():
            yield from _first_tables(child, f"{prefix}{name}.", branches)


def _runs_as(module: Module, kind: type[BuiltIn]) -> bool:
    """A subclass with passes of its own may do anything to the ids, or to the table."""
    return is_as_built(module) and getattr(type(module), "record_passes", 0) is kind.record_passes
