"""A forward pass whose backward is still to come. Any kind of loss can join any kind of network."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.nn import Sequential, Sigmoid
from sparktrain.nn.containers import Branches
from sparktrain.nn.module import Module, run_forward
from sparktrain.objective.objective import NetworkAndLosses
from sparktrain.pytorch.bound import weighted_sum
from sparktrain.pytorch.module import TorchModule

_RESHAPING = ("Squeeze", "Unsqueeze", "View", "UnsafeView", "Reshape", "Select", "ToCopy", "Clamp")


class ForwardPass:
    """Outputs in numpy. Losses add to their gradient, and then `backward` passes it on.

    Attributes:
        outputs: A tree, of whose leaves the methods take one.
        returned: The same, before any axis that `squeeze()` took was put back.
    """

    def __init__(self, outputs: Any, network: Module | None = None, device: Any = "cpu") -> None:
        self.outputs = self.returned = outputs
        self.device = device
        self._network = network
        self._gradients: dict[int, Array] = {}
        self._tensors: dict[int, Any] = {}
        self.scalars: list[Any] = []  # of torch, whose gradients are to be added

    def array(self, leaf: Any) -> Array:
        array: Array = leaf
        return array

    def tensor(self, leaf: Any) -> Any:
        """A loss may change it in place."""
        import torch

        if id(leaf) not in self._tensors:
            floats = leaf.dtype.kind == "f"
            self._tensors[id(leaf)] = torch.tensor(leaf, device=self.device, requires_grad=floats)
        return self._tensors[id(leaf)].clone()

    def add_gradient(self, leaf: Any, gradient: Array) -> None:
        before = self._gradients.get(id(leaf))
        self._gradients[id(leaf)] = gradient if before is None else before + gradient

    def add(self, scalar: Any) -> None:
        if scalar.requires_grad:
            self.scalars.append(scalar)

    def gradients(self, *, of_parameters: bool = False) -> Any:
        """Those of the outputs. `of_parameters` also leaves those of a torch loss's own."""
        wanted = {key: x for key, x in self._tensors.items() if x.requires_grad}
        if self.scalars and (wanted or of_parameters):
            total = sum(self.scalars[1:], self.scalars[0])
            # A loss may have used a tensor of a pass that is still to go backward.
            only = {} if of_parameters else {"inputs": list(wanted.values()), "retain_graph": True}
            total.backward(**only)

        def gradient(leaf: Array) -> Array:
            # An array may be among the outputs twice, and only one of them may get its gradient.
            found = self._gradients.pop(id(leaf), None)
            if (tensor := wanted.pop(id(leaf), None)) is not None and tensor.grad is not None:
                found = tensor.grad.numpy(force=True) + (0 if found is None else found)
            return np.zeros_like(leaf) if found is None else found

        if isinstance(self.outputs, np.ndarray):
            return gradient(self.outputs)
        return trees.mapped(gradient, self.outputs)

    def backward(self, through: Callable[[Any], object]) -> None:
        through(self.gradients(of_parameters=True))

    def squashed_by(self, name: str, leaf: Any) -> str | None:
        """ "sigmoid" or "softmax", if that is what made this output."""
        layer, path = self._network, name.split(".")
        while isinstance(layer, Sequential | Branches):
            if isinstance(layer, Sequential):
                layer = list(layer._children.values())[-1]
            elif layer.join is None and path:
                layer = layer._children.get(path.pop(0))
            else:
                return None
        if isinstance(layer, TorchModule):
            return _squashed_by(layer.bound.outputs)
        return "sigmoid" if isinstance(layer, Sigmoid) else None


class TorchPass(ForwardPass):
    """Outputs in torch, whose graph goes on into the loss."""

    def __init__(self, outputs: Any, network: TorchModule) -> None:
        super().__init__(outputs, network, network.bound.device)
        self._dtype = network.bound.dtype

    def array(self, leaf: Any) -> Array:
        return np.array(self.tensor(leaf).numpy(force=True))

    def tensor(self, leaf: Any) -> Any:
        return leaf.to(self._dtype) if leaf.is_floating_point() else leaf

    def add_gradient(self, leaf: Any, gradient: Array) -> None:
        if leaf.requires_grad:
            self.scalars.append(weighted_sum(self.tensor(leaf), gradient))

    def backward(self, through: Callable[[Any], object]) -> None:
        through(sum(self.scalars[1:], self.scalars[0]) if self.scalars else None)

    def squashed_by(self, name: str, leaf: Any) -> str | None:
        return _squashed_by(leaf)


def forward_pass(root: Module, inputs: Any) -> ForwardPass:
    """Run a bound network, or a `NetworkAndLosses`."""
    network, device = root, "cpu"
    if isinstance(root, NetworkAndLosses):
        network = root.network
        for state in root.states.values():
            device = state.bound.prepare()
    if type(network).forward is TorchModule.forward and isinstance(network, TorchModule):
        return TorchPass(run_forward(network, inputs, network.bound.run), network)
    return ForwardPass(run_forward(network, inputs), network, device)


def _squashed_by(tensor: Any) -> str | None:
    node = getattr(tensor, "grad_fn", None)
    while node and type(node).__name__.startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return {"SigmoidBackward0": "sigmoid", "SoftmaxBackward0": "softmax"}.get(type(node).__name__)
