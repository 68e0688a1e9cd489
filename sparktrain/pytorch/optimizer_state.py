"""What the steps of a torch optimizer have written, apart from its settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sparktrain.errors import ConfigurationError
from sparktrain.pytorch.variables import Variables


class OptimizerState:
    """Takes the state out by the parameters' names, and puts it back on any device.

    torch's `state_dict` also has the settings, so loading it would undo a change of the rate.

    Attributes:
        is_new: Whether it has neither stepped nor been restored.
    """

    def __init__(self, optimizer: Any, parameters: Mapping[str, Any], module: Any) -> None:
        taken = {id(one) for group in optimizer.param_groups for one in group["params"]}
        self.optimizer = optimizer
        self._parameters = {name: one for name, one in parameters.items() if id(one) in taken}
        self.is_new = True
        # Some optimizers keep state in their groups, such as a count or an estimated rate.
        self._written: list[set[str]] = [set() for _ in optimizer.param_groups]
        inner = _wrapped_by(optimizer)
        self._variables = Variables(optimizer, module, inner)
        # One with a `state_dict` of its own puts theirs into that.
        apart = [
            x for x in inner if _has_torchs_state(optimizer) and x.state is not optimizer.state
        ]
        self._inner = [OptimizerState(one, parameters, module) for one in apart]

    def step(self) -> None:
        self.is_new = False
        before = [dict(group) for group in self.optimizer.param_groups]
        self.optimizer.step()
        for written, old, new in zip(self._written, before, self._groups, strict=True):
            written.update(key for key, value in new.items() if value is not old.get(key))

    def tree(self) -> dict[str, Any]:
        import torch

        whole = dict(self.optimizer.state_dict())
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
            "type": type(self.optimizer).__name__,
            "state": {name: by_number[at] for name, at in numbers.items() if at in by_number},
            "groups": groups if any(groups) else [],
            "others": whole,
            "variables": self._variables.tree(),
            "inner": [one.tree() for one in self._inner],
        }

    def restore(self, tree: Mapping[str, Any]) -> None:
        kind = type(self.optimizer)
        if tree["type"] != kind.__name__ or len(tree["groups"]) not in (0, len(self._groups)):
            raise ConfigurationError(
                f"The checkpoint holds the state of {tree['type']}, but this fit has "
                f"{kind.__name__} with {len(self._groups)} groups. Use an empty folder; to start "
                "from an earlier model's weights, pass that model as initial=."
            )
        self.is_new = False
        self._variables.restore(tree.get("variables", {}))
        for one, own in zip(self._inner, tree.get("inner", ()), strict=False):
            one.restore(own)
        state = {name: own for name, own in tree["state"].items() if name in self._parameters}
        if _has_torchs_state(self.optimizer):
            self._put(state)
        else:
            groups = self.optimizer.state_dict()["param_groups"]
            numbers = self._numbers(groups)
            by_number = {numbers[name]: own for name, own in state.items()}
            whole = {"state": by_number, "param_groups": groups} | tree["others"]
            self.optimizer.load_state_dict(whole)
        for group, written, stored in zip(
            self._groups, self._written, tree["groups"], strict=False
        ):
            group.update(_moved(stored, group["params"][0].device) if stored else {})
            written.update(stored)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return list(self.optimizer.param_groups)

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
            self.optimizer.state.pop(parameter, None)
            if name not in state:
                continue
            own = self.optimizer.state[parameter] = _moved(state[name], parameter.device)
            group = group_of[id(parameter)]
            if "step" in own and not (group.get("fused") or group.get("capturable")):
                own["step"] = state[name]["step"]  # on the host, where reading it costs no wait


def _wrapped_by(optimizer: Any) -> list[Any]:
    """The optimizers among its attributes, as Lookahead has one."""
    import torch

    held = (x if isinstance(x, list | tuple) else [x] for x in vars(optimizer).values())
    return [one for some in held for one in some if isinstance(one, torch.optim.Optimizer)]


def _has_torchs_state(optimizer: Any) -> bool:
    import torch

    return type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict


def _moved(value: Any, device: Any) -> Any:
    import torch

    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    return value.to(device) if torch.is_tensor(value) else value
