"""A function that uses the network itself: a penalty on its weights, or a hook of an optimizer.

It must then use the replica that it works with. Pickled as it is, it would get a copy that never
learns. So it is pickled with the names of the network's parts in their place.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from sparktrain._util.user_code import reaches
from sparktrain.nn.module import Module
from sparktrain.pytorch.module import named_torch_modules
from sparktrain.pytorch.template import Template
from sparktrain.pytorch.tensors import tensor_at

Linked: TypeAlias = tuple[bytes, list[Any]]  # a `Template`, as a plain tuple


def dumps(function: Any, network: Module) -> Linked | None:
    """Pickle the function, or return None if it holds no part of the network."""
    if not reaches(function, names := _names(network)):
        return None
    data, shared = Template.of(function, {}, outside=names)
    return data, shared


def loads(linked: Linked, network: Module) -> Any:
    """Build the function on this copy of the network, whose weights are empty until it is bound."""
    modules = {
        name: getattr(one, "bound", one.blueprint).module
        for name, one in named_torch_modules(network).items()
    }
    return Template(*linked).build({}, outside=lambda name: tensor_at(modules[name[0]], name[1]))


def own_parameters(loss: Any, network: Module) -> bool:
    """Whether a module has parameters to train that are not the network's."""
    names = _names(network)
    return any(one.requires_grad and id(one) not in names for one in loss.parameters())


def _names(network: Module) -> dict[int, tuple[str, str]]:
    names: dict[int, tuple[str, str]] = {}
    for prefix, module in named_torch_modules(network).items():
        if (given := module.original()) is not None:
            # One without state, such as an activation, may be shared by chance.
            layers = [(name, x) for name, x in given.named_modules() if x.state_dict()]
            parts = [*layers, *given.named_parameters(), *given.named_buffers()]
            names |= {id(part): (prefix, name) for name, part in parts}
    return names
