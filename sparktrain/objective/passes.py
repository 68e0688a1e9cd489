"""A forward pass whose backward is still to come. Any kind of loss can join any kind of network."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sparktrain._util import trees
from sparktrain._util.arrays import Array
from sparktrain.data.ragged import real_places


class ForwardPass:
    """Outputs in numpy. Losses add to their gradient, and then `backward` passes it on.

    Attributes:
        outputs: A tree, of whose leaves the methods take one.
        returned: The same, before any axis that `squeeze()` took was put back.
        device: Where a loss of torch computes.
        scalars: Tensors of torch, whose gradients are to be added.
    """

    def __init__(self, outputs: Any, device: Any = "cpu") -> None:
        self.outputs = self.returned = outputs
        self.device = device
        self.scalars: list[Any] = []
        self._gradients: dict[int, Array] = {}
        self._tensors: dict[int, Any] = {}

    def array(self, leaf: Any) -> Array:
        array: Array = leaf
        return array

    def tensor(self, leaf: Any) -> Any:
        """Return an output as a tensor, which a loss may change in place."""
        import torch

        if id(leaf) not in self._tensors:
            floats = leaf.dtype.kind == "f"
            self._tensors[id(leaf)] = torch.tensor(leaf, device=self.device, requires_grad=floats)
        return self._tensors[id(leaf)].clone()

    def add_gradient(self, leaf: Any, gradient: Array) -> None:
        before = self._gradients.get(id(leaf))
        self._gradients[id(leaf)] = gradient if before is None else before + gradient

    def gradients(self, *, of_parameters: bool = False) -> Any:
        """Return the outputs' gradients. `of_parameters` also sets those of a loss's own."""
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

    def may_be_of_the_batch(self, number: Any) -> bool:
        """Whether an output with no axis, from a single row, may be a mean or a sum over rows."""
        return False


class GroupedPass(ForwardPass):
    """A pass over the rows of some groups, whose outputs have a row for each group.

    That row has the first output of each of the group's rows, padded with zeros to the longest
    group, then the second output of each, and so on. Rows beyond the groups' are left out.
    """

    def __init__(self, of_rows: ForwardPass, sizes: Array) -> None:
        self._of_rows, self._is_real = of_rows, real_places(sizes)
        self._flat = of_rows.array(of_rows.outputs)
        shape = len(sizes), self._flat.shape[1], self._is_real.shape[1]
        super().__init__(np.zeros(shape, self._flat.dtype).reshape(len(sizes), -1), of_rows.device)
        self._by_row(self.outputs)[self._is_real] = self._flat[: sizes.sum()]

    def backward(self, through: Callable[[Any], object]) -> None:
        real = self._by_row(self.gradients(of_parameters=True))[self._is_real]
        gradient = np.zeros_like(self._flat)
        gradient[: len(real)] = real
        self._of_rows.add_gradient(self._of_rows.outputs, gradient)
        self._of_rows.backward(through)

    def _by_row(self, by_group: Array) -> Array:
        groups, longest = self._is_real.shape
        return by_group.reshape(groups, -1, longest).transpose(0, 2, 1)
