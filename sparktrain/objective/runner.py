"""How a bound network is run. `pytorch/` registers a runner of its own for torch modules."""

from __future__ import annotations

import functools
from typing import Any

from sparktrain._util.groups import input_of_part
from sparktrain.nn import Sequential, Sigmoid
from sparktrain.nn.containers import Branches
from sparktrain.nn.losses import Loss
from sparktrain.nn.module import Module, run_forward
from sparktrain.objective.passes import ForwardPass
from sparktrain.objective.terms import ArrayTerm, Term


class Runner:
    """Runs a network whose outputs are numpy's arrays."""

    def __init__(self, network: Module) -> None:
        self.network = network

    def forward(self, inputs: Any, device: Any = "cpu") -> ForwardPass:
        """Run the network. `device` is where a loss with tensors of its own computes."""
        return ForwardPass(run_forward(self.network, inputs), device)

    def call(self, method: str, inputs: Any) -> ForwardPass:
        """Run another method of the network, or a submodule."""
        if (part := dict(self.network.named_modules()).get(method)) is None:
            return ForwardPass(run_forward(self.network, inputs, getattr(self.network, method)))
        return ForwardPass(run_forward(part, input_of_part(inputs, method.split("."))))

    def term(self, loss: Loss) -> Term:
        """Make the term of a loss that is no `TermLoss`."""
        return ArrayTerm(loss)

    def squashed_by(self, path: list[str], leaf: Any) -> str | None:
        """The function that made probabilities of an output of the last pass, if one did."""
        layer = self.network
        if isinstance(layer, Sequential):
            return runner_for(list(layer.named_layers.values())[-1]).squashed_by(path, leaf)
        if isinstance(layer, Branches) and layer.join is None and path:
            return runner_for(layer.named_layers.get(path[0])).squashed_by(path[1:], leaf)
        return "sigmoid" if isinstance(layer, Sigmoid) else None


@functools.singledispatch
def runner_for(network: Any) -> Runner:
    return Runner(network)
