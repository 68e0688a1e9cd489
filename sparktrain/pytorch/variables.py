"""What a torch optimizer keeps outside its `state_dict`: in attributes, and in its step hooks."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sparktrain.pytorch.template import methods_of

_NUMBERS = bool, int, float
_TORCHS_OWN = "defaults", "param_groups", "state"


class _Place(NamedTuple):
    """An item of a dict or a list, or the contents of a closure's cell."""

    holder: Any
    key: Any = None

    def get(self) -> Any:
        if isinstance(self.holder, types.CellType):
            return self.holder.cell_contents
        return self.holder[self.key]

    def set(self, value: Any) -> None:
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


class Variables:
    """The numbers and tensors that these hold once it is made, such as a count or slow weights.

    A fit that lost a worker must go on with them as they were.
    """

    def __init__(self, optimizer: Any, module: Any, inner: Sequence[Any]) -> None:
        """Snapshots already have what belongs to `module`, and to the `inner` optimizers."""
        tensors = (x for x in (*module.parameters(), *module.buffers()) if not x.is_sparse)
        self._memory = {one.untyped_storage().data_ptr() for one in tensors}
        self._optimizer = optimizer
        known = [*module.modules()]
        for one in (optimizer, *inner):
            known += [one, *(getattr(one, x, None) for x in _TORCHS_OWN), *one.param_groups]
        self._seen = {id(one): one for one in known}
        self._places: dict[str, _Place] = {}
        for when in ("pre", "post"):
            hooks = getattr(optimizer, f"_optimizer_step_{when}_hooks", {})
            for at, hook in enumerate(hooks.values()):
                self._search(hook, f"{when} hook {at}")
        for name, value in vars(optimizer).items():
            if not self._is_variable(value):
                self._search(value, name)
            elif type(value) not in _NUMBERS:
                self._places[name] = _Place(vars(optimizer), name)
        self._seen.clear()
        self._first = {name: x for name, x in self._values().items() if type(x) in _NUMBERS}

    def tree(self) -> dict[str, Any]:
        """Without the numbers that haven't changed, which are settings."""
        values = self._values().items()
        return {
            x: one for x, one in values if type(one) not in _NUMBERS or self._first.get(x) != one
        }

    def restore(self, tree: Mapping[str, Any]) -> None:
        import torch

        now = self._values()
        for name, value in tree.items():
            place = self._places.get(name) or _Place(vars(self._optimizer), name)
            old: Any = now.get(name)
            if torch.is_tensor(value) and torch.is_tensor(old) and old.shape == value.shape:
                old.data.copy_(value)
            else:
                place.set(value)

    def _values(self) -> dict[str, Any]:
        own = {x: one for x, one in vars(self._optimizer).items() if type(one) in (int, float)}
        found = {}
        for name, place in self._places.items():
            try:
                found[name] = place.get()
            except (LookupError, ValueError):  # the hook has removed it
                continue
        return own | {name: one for name, one in found.items() if self._is_variable(one)}

    def _is_variable(self, value: Any) -> bool:
        import torch

        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            return value.untyped_storage().data_ptr() not in self._memory
        return type(value) in _NUMBERS

    def _search(self, value: Any, path: str) -> None:
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            for name, place in _places_in(value):
                if self._is_variable(part := place.get()):
                    if not isinstance(place.holder, tuple) or type(part) not in _NUMBERS:
                        self._places[f"{path}.{name}"] = place
                else:
                    self._search(part, f"{path}.{name}")


def _places_in(value: Any) -> Iterator[tuple[Any, _Place]]:
    """Of objects, only the modules of torch and those of the user's own classes are opened."""
    import torch

    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((name, _Place(cell)) for name, cell in cells if gc.get_referents(cell))
    elif isinstance(value, types.MethodType):
        yield "self", _Place([value.__self__], 0)
    elif isinstance(value, functools.partial):
        yield "parts", _Place([(value.func, value.args, value.keywords)], 0)
    elif isinstance(value, list | tuple):
        yield from ((at, _Place(value, at)) for at in range(len(value)))
    elif isinstance(value, dict):
        yield from (
            (x if isinstance(x, str) else at, _Place(value, x)) for at, x in enumerate(value)
        )
    elif isinstance(value, torch.nn.Module) or (
        hasattr(value, "__dict__") and methods_of(type(value))
    ):
        yield from _places_in(vars(value))
