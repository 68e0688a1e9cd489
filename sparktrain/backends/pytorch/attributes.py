"""What a torch module keeps beside its parameters and persistent buffers."""

from __future__ import annotations

from typing import Any

_NUMBERS = bool | int | float | str


class Attributes:
    """The plain attributes of a module's layers, compared with what they were at first."""

    def __init__(self, module: Any) -> None:
        import torch

        self._layers = {
            prefix: layer
            for prefix, layer in module.named_modules()
            if not isinstance(layer, torch.jit.ScriptModule)
        }
        self._first = {
            prefix: {name: _noted(value) for name, value in _attributes_of(layer).items()}
            for prefix, layer in self._layers.items()
        }

    def changed_names(self) -> list[str]:
        return [
            f"{prefix}.{name}".lstrip(".")
            for prefix in self._layers
            for name in self._changed(prefix)
        ]

    def _changed(self, prefix: str) -> dict[str, Any]:
        first, now = self._first[prefix], _attributes_of(self._layers[prefix])
        return {name: x for name, x in now.items() if name not in first or _differs(first[name], x)}


def _attributes_of(layer: Any) -> dict[str, Any]:
    transient = {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}
    return {name: x for name, x in vars(layer).items() if name != "training"} | transient


def _noted(value: Any) -> Any:
    """What a later value is compared with."""
    import torch

    if torch.is_tensor(value) and value.layout == torch.strided:
        return value.detach().clone()
    if isinstance(value, dict | list | set):
        return len(value)
    return value


def _differs(noted: Any, value: Any) -> bool:
    import torch

    if torch.is_tensor(value) and value.layout == torch.strided:
        if not (torch.is_tensor(noted) and noted.shape == value.shape):
            return True
        noted = noted.to(value.device)
        return not bool(((noted == value) | (noted.isnan() & value.isnan())).all())
    value = _noted(value)
    return value is not noted and not (isinstance(value, _NUMBERS) and repr(value) == repr(noted))
