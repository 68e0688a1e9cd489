"""Running a torch module so that its graph goes on into the loss, with no numpy in between."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.nn.losses import Loss
from sparktrain.nn.module import run_forward
from sparktrain.objective.passes import ForwardPass
from sparktrain.objective.runner import Runner
from sparktrain.objective.terms import Term
from sparktrain.pytorch.bound import BoundModule, weighted_sum
from sparktrain.pytorch.losses import graphs
from sparktrain.pytorch.losses.terms import BuiltInTerm
from sparktrain.pytorch.module import TorchModule


class TorchPass(ForwardPass):
    """Outputs in torch."""

    def __init__(self, outputs: Any, bound: BoundModule) -> None:
        super().__init__(outputs, bound.device)
        self._dtype = bound.dtype

    def array(self, leaf: Any) -> Array:
        return np.array(self.tensor(leaf).numpy(force=True))

    def tensor(self, leaf: Any) -> Any:
        return leaf.to(self._dtype) if leaf.is_floating_point() else leaf

    def add_gradient(self, leaf: Any, gradient: Array) -> None:
        if leaf.requires_grad:
            self.scalars.append(weighted_sum(self.tensor(leaf), gradient))

    def backward(self, through: Callable[[Any], object]) -> None:
        through(sum(self.scalars[1:], self.scalars[0]) if self.scalars else None)

    def may_be_of_the_batch(self, number: Any) -> bool:
        return number.requires_grad and not graphs.was_squeezed(number)


class TorchRunner(Runner):
    """A subclass of `TorchModule` that has a `forward` of its own is run like any other layer."""

    def __init__(self, network: TorchModule) -> None:
        super().__init__(network)
        self._run = network.run
        self._bound, self._is_plain = network.bound, type(network).forward is TorchModule.forward

    def forward(self, inputs: Any, device: Any = "cpu") -> ForwardPass:
        if not self._is_plain:
            return super().forward(inputs, device)
        return TorchPass(run_forward(self.network, inputs, self._run), self._bound)

    def call(self, method: str, inputs: Any) -> ForwardPass:
        outputs = run_forward(self.network, inputs, lambda x: self._run(x, method))
        return TorchPass(outputs, self._bound)

    def term(self, loss: Loss) -> Term:
        is_in_torch = self._is_plain and type(loss) in BuiltInTerm.LOSSES
        return BuiltInTerm(loss) if is_in_torch else super().term(loss)

    def squashed_by(self, path: list[str], leaf: Any) -> str | None:
        return graphs.squashed_by(self._bound.outputs if isinstance(leaf, np.ndarray) else leaf)
