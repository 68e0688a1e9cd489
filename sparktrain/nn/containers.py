"""Modules made of other modules."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from sparktrain._checks import instance
from sparktrain.errors import ConfigurationError
from sparktrain.nn.module import Module


class Container(Module):
    """A module whose children have names. Each child is a copy of the module that was given."""

    def __init__(self, children: Mapping[str, Module]) -> None:
        owners: dict[int, str] = {}
        for name, child in children.items():
            instance(f"Layer {name} of {type(self).__name__}", child, Module, "nn.Linear(4, 2)")
            if child.named_parameters() and owners.setdefault(id(child), name) != name:
                raise ConfigurationError(
                    f"Layers {owners[id(child)]} and {name} are the same {child!r}, but built-in "
                    "layers can't share weights. Create it twice, or use st.TorchModule."
                )
        if not children:
            raise ConfigurationError(f"{type(self).__name__} needs at least one layer.")
        self._children = {name: copy.deepcopy(child) for name, child in children.items()}

    def _members(self) -> Iterator[tuple[str, Any]]:
        return iter(self._children.items())


class Sequential(Container):
    """Layers applied in order. They are named "0", "1" and so on, or by keyword or a mapping."""

    def __init__(self, *layers: Module | Mapping[str, Module], **named: Module) -> None:
        children: dict[str, Any] = {}
        for at, layer in enumerate(layers):
            children.update(layer if isinstance(layer, Mapping) else {str(at): layer})
        super().__init__(children | named)

    def forward(self, x: Any) -> Any:
        between_layers = self._context.between_layers
        for layer in self._children.values():
            x = layer.forward(x)
            if between_layers:
                between_layers(None)
        return x

    def backward(self, grad: Any) -> Any:
        between_layers = self._context.between_layers
        for layer in reversed(self._children.values()):
            grad = layer.backward(grad)
            if between_layers:
                between_layers(layer)
            if not layer.needs_input_gradient:
                return None
        return grad

    def _mark_first(self) -> None:
        """Backward can stop at the first layer that is trained."""
        super()._mark_first()
        for layer in self._children.values():
            if any(parameter.trainable for parameter in layer.named_parameters().values()):
                layer._mark_first()
                return

    def _takes_sparse(self, name: str | None) -> bool:
        return next(iter(self._children.values()))._takes_sparse(name)
