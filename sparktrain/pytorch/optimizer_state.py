"""What the steps of a torch optimizer have written, apart from its settings."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from sparktrain._util import user_code
from sparktrain.errors import ConfigurationError
from sparktrain.pytorch import torch
from sparktrain.pytorch.tensors import storages

_NUMBERS = bool, int, float
_HOLDERS = dict, list, tuple, types.FunctionType, types.MethodType, functools.partial


class OptimizerState:
    """Takes the state out by the parameters' names, and puts it back on any device.

    torch's `state_dict` also has the settings, so loading it would undo a change of the rate.

    Attributes:
        is_new: Whether it has neither stepped nor been restored.
    """

    def __init__(self, optimizer: Any, parameters: Mapping[str, Any], module: Any) -> None:
        taken = parameter_ids(optimizer)
        self._optimizer = optimizer
        self._parameters = {name: one for name, one in parameters.items() if id(one) in taken}
        self.is_new = True
        # Some optimizers keep state in their groups, such as a count or an estimated rate.
        self._written: list[set[str]] = [set() for _ in optimizer.param_groups]
        held = (x if isinstance(x, list | tuple) else [x] for x in vars(optimizer).values())
        wrapped = [one for some in held for one in some if isinstance(one, torch.optim.Optimizer)]
        self._variables = _Variables(optimizer, module, wrapped)
        # One with a `state_dict` of its own has the state of those that it wraps in that.
        self._loads_itself = (
            type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict
        )
        apart = [x for x in wrapped if not self._loads_itself and x.state is not optimizer.state]
        self._inner = [OptimizerState(one, parameters, module) for one in apart]

    def step(self) -> None:
        self.is_new = False
        before = [dict(group) for group in self._groups]
        self._optimizer.step()
        for written, old, new in zip(self._written, before, self._groups, strict=True):
            written.update(key for key, value in new.items() if value is not old.get(key))

    def tree(self) -> dict[str, Any]:
        whole = dict(self._optimizer.state_dict())
        by_number, numbers = whole.pop("state"), self._numbers(whole.pop("param_groups"))
        groups = [
            {
                key: value
                for key, value in group.items()
                # A tensor may have been changed in place.
                if key in written or (torch.is_tensor(value) and not key.endswith("lr"))
            }
            for group, written in zip(self._groups, self._written, strict=True)
        ]
        return {
            "type": type(self._optimizer).__name__,
            "state": {name: by_number[at] for name, at in numbers.items() if at in by_number},
            "groups": groups if any(groups) else [],
            "others": whole,
            "variables": self._variables.tree(),
            "inner": [one.tree() for one in self._inner],
        }

    def restore(self, tree: Mapping[str, Any]) -> None:
        kind = type(self._optimizer).__name__
        if tree["type"] != kind or len(tree["groups"]) not in (0, len(self._groups)):
            raise ConfigurationError(
                f"The checkpoint holds the state of {tree['type']}, but this fit has "
                f"{kind} with {len(self._groups)} groups. Use an empty folder; to start "
                "from an earlier model's weights, pass that model as initial=."
            )
        self.is_new = False
        self._variables.restore(tree.get("variables", {}))
        for one, own in zip(self._inner, tree.get("inner", ()), strict=False):
            one.restore(own)
        state = {name: own for name, own in tree["state"].items() if name in self._parameters}
        if self._loads_itself:
            groups = self._optimizer.state_dict()["param_groups"]
            numbers = self._numbers(groups)
            whole = {"state": {numbers[x]: own for x, own in state.items()}, "param_groups": groups}
            self._optimizer.load_state_dict(whole | tree["others"])
        else:
            self._put(state)
        for at, stored in enumerate(tree["groups"]):
            group = self._groups[at]
            group.update(_to_device(stored, group["params"][0].device) if stored else {})
            self._written[at].update(stored)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    def _numbers(self, numbered_groups: list[dict[str, Any]]) -> dict[str, int]:
        """What `state_dict` calls each parameter."""
        by_id = {
            id(parameter): number
            for group, numbered in zip(self._groups, numbered_groups, strict=True)
            for parameter, number in zip(group["params"], numbered["params"], strict=True)
        }
        return {name: by_id[id(parameter)] for name, parameter in self._parameters.items()}

    def _put(self, state: Mapping[str, Any]) -> None:
        """torch's own loading would cast every tensor to its parameter's dtype."""
        group_of = {id(one): group for group in self._groups for one in group["params"]}
        for name, parameter in self._parameters.items():
            self._optimizer.state.pop(parameter, None)
            if name in state:
                own = self._optimizer.state[parameter] = _to_device(state[name], parameter.device)
                group = group_of[id(parameter)]
                if "step" in own and not (group.get("fused") or group.get("capturable")):
                    own["step"] = state[name]["step"]  # on the host, where reading costs no wait


class _Variables:
    """The numbers and tensors that an optimizer and its step hooks hold once they are made.

    Such are a count or slow weights, which no `state_dict` has. They are found in containers, in
    closures, in torch's modules and in objects of the user's own classes.
    """

    def __init__(self, optimizer: Any, module: Any, wrapped: Iterable[Any]) -> None:
        self._optimizer = optimizer
        # Snapshots already have what belongs to the module, and to the optimizers' `state_dict`.
        self._fit_storages = storages([*module.parameters(), *module.buffers()])
        known = [*module.modules()]
        for one in (optimizer, *wrapped):
            known += [one, *(getattr(one, x, None) for x in ("defaults", "param_groups", "state"))]
            known += one.param_groups
        seen = {id(one): one for one in known}
        self._places: dict[str, tuple[Any, Any]] = {}  # by its path: each one's holder and key
        for path, hook in step_hooks(optimizer).items():
            self._search(hook, path, seen)
        for name, value in vars(optimizer).items():
            if not self._is_variable(value):
                self._search(value, name, seen)
            elif type(value) not in _NUMBERS:
                self._places[name] = optimizer, name
        self._first = {path: x for path, x in self._values().items() if type(x) in _NUMBERS}

    def tree(self) -> dict[str, Any]:
        """Numbers that haven't changed are settings, and are left out."""
        values, first = self._values().items(), self._first
        return {x: one for x, one in values if type(one) not in _NUMBERS or first.get(x) != one}

    def restore(self, tree: Mapping[str, Any]) -> None:
        now = self._values()
        for path, value in tree.items():
            holder, key = self._places.get(path, (self._optimizer, path))
            old: Any = now.get(path)
            if torch.is_tensor(value) and torch.is_tensor(old) and old.shape == value.shape:
                old.data.copy_(value)
            elif isinstance(holder, types.FunctionType):
                user_code.cells(holder)[key].cell_contents = value
            else:
                items: Any = holder if isinstance(holder, dict | list) else vars(holder)
                items[key] = value

    def _values(self) -> dict[str, Any]:
        holders = {id(holder): holder for holder, _ in self._places.values()}
        parts = {number: user_code.parts(holder) for number, holder in holders.items()}
        found = {x: one for x, one in vars(self._optimizer).items() if type(one) in (int, float)}
        for path, (holder, key) in self._places.items():
            if self._is_variable(value := parts[id(holder)].get(key)):
                found[path] = value
        return found

    def _is_variable(self, value: Any) -> bool:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            return not storages([value]) <= self._fit_storages
        return type(value) in _NUMBERS

    def _search(self, value: Any, path: str, seen: dict[int, Any]) -> None:
        holds = isinstance(value, (*_HOLDERS, torch.nn.Module))
        if id(value) in seen or not (holds or user_code.users_methods(type(value))):
            return
        seen[id(value)] = value
        for at, (key, part) in enumerate(user_code.parts(value).items()):
            inner = f"{path}.{key if isinstance(key, str) else at}"
            if self._is_variable(part):
                self._places[inner] = value, key
            else:
                self._search(part, inner, seen)


def parameter_ids(optimizer: Any) -> set[int]:
    return {id(one) for group in optimizer.param_groups for one in group["params"]}


def step_hooks(optimizer: Any) -> dict[str, Any]:
    return {
        f"{when} hook {at}": hook
        for when in ("pre", "post")
        for at, hook in enumerate(getattr(optimizer, f"_optimizer_step_{when}_hooks", {}).values())
    }


def _to_device(value: Any, device: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_to_device(item, device) for item in value)
    return value.to(device) if torch.is_tensor(value) else value
