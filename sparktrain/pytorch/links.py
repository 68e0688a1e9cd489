"""A function that uses the network itself: a penalty on its weights, or a hook of an optimizer.

It must then use the replica that it works with. Pickled as it is, it would get a copy that never
learns. So it is pickled with the names of the network's parts in their place.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, TypeAlias

from sparktrain.nn.module import Module
from sparktrain.pytorch.module import TorchModule
from sparktrain.pytorch.template import Template, reaches, tensor_at

# A `Template` as a plain tuple. In models of format 2 it is an ordinary pickle.
Linked: TypeAlias = tuple[bytes, list[Any]] | bytes


def dumps(function: Any, network: Module) -> Linked | None:
    """None if `function` holds no part of the network."""
    if not reaches(function, names := _names(network)):
        return None
    data, shared = Template.of(function, {}, outside=names)
    return data, shared


def loads(linked: Linked, network: Module) -> Any:
    """The function, on this copy of the network."""
    modules: dict[str, Any] = dict(network.named_modules())

    def part(name: tuple[str, str]) -> Any:
        module = modules[name[0]]._module
        return tensor_at(module, name[1]) if name[1] else module

    if not isinstance(linked, bytes):
        return Template(*linked).build({}, outside=part)

    class Unpickler(pickle.Unpickler):
        """Finds the network's parts by name."""

        persistent_load = staticmethod(part)

    return Unpickler(io.BytesIO(linked)).load()


def own_parameters(loss: Any, network: Module) -> bool:
    """Whether a module has parameters to train that are not the network's."""
    names = _names(network)
    return any(one.requires_grad and id(one) not in names for one in loss.parameters())


def _names(network: Module) -> dict[int, tuple[str, str]]:
    names: dict[int, tuple[str, str]] = {}
    for prefix, module in network.named_modules():
        if isinstance(module, TorchModule) and (given := module.original()) is not None:
            # One without state, such as an activation, may be shared by chance.
            layers = [(name, x) for name, x in given.named_modules() if x.state_dict()]
            parts = [*layers, *given.named_parameters(), *given.named_buffers()]
            names |= {id(part): (prefix, name) for name, part in parts}
    return names
