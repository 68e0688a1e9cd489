"""Making a network run: a copy of its description gets values, gradients and a context."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array, SparseRows
from sparktrain.errors import ConfigurationError
from sparktrain.kernels.rows import merge_rows
from sparktrain.nn import ties
from sparktrain.nn.module import Context, Module, Parameter
from sparktrain.nn.plans import BuiltIn, can_plan

_BLOCK = 2**22  # elements


@dataclass(frozen=True, eq=False)
class FirstValue:
    """How a parameter starts. Its random numbers depend only on the seed and its name.

    The built-in rules draw each block from a stream of its own, so that nobody need hold the whole.
    A user's function is given the whole shape.
    """

    init: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    stream: tuple[int, ...]
    has_blocks: bool

    @classmethod
    def of(cls, parameter: Parameter, name: str, seed: int, dtype: np.dtype) -> FirstValue:
        if (init := parameter.initializer) is None:
            raise ConfigurationError(
                "This network's weights are in its model. Wrap model.to_torch()."
            )
        has_blocks = "draw_block" in vars(type(init)) or isinstance(init, int | float)
        dtype = dtype if parameter.dtype is None else np.dtype(parameter.dtype)
        return cls(init, parameter.shape, dtype, (seed, *name.encode()), has_blocks)

    def whole(self) -> Array:
        size = math.prod(self.shape)
        if self.has_blocks and size:
            return np.concatenate(list(self.blocks(0, size))).reshape(self.shape)
        rng = np.random.default_rng(self.stream)
        drawn = self.init(rng, self.shape) if callable(self.init) else self.init
        return np.broadcast_to(drawn, self.shape).astype(self.dtype, order="C")

    def blocks(self, start: int, stop: int) -> Iterator[Array]:
        """Give these elements of the flattened array, in order."""
        if start >= stop:
            return
        if not self.has_blocks:
            yield self.whole().reshape(-1)[start:stop]
            return
        for first in range(start - start % _BLOCK, stop, _BLOCK):
            yield self._block(first)[max(start - first, 0) : stop - first]

    def _block(self, first: int) -> Array:
        block = range(first, min(first + _BLOCK, math.prod(self.shape)))
        if not callable(self.init):
            return np.full(len(block), self.init).astype(self.dtype, copy=False)
        # No byte of a name is as large as this number, so the stream is no other parameter's.
        stream = (*self.stream, 256 + first // _BLOCK) if first else self.stream
        drawn: Array = self.init.draw_block(np.random.default_rng(stream), self.shape, block)
        return drawn.astype(self.dtype, copy=False)


def first_values(network: Module, seed: int, dtype: np.dtype) -> dict[str, Array]:
    """Parameters and buffers by name, a tied one once."""
    aliases = ties.aliases(network)
    values = {}
    for name, parameter in network.named_parameters().items():
        if name not in aliases:
            values[name] = FirstValue.of(parameter, name, seed, dtype).whole()
    for name, buffer in network.named_buffers().items():
        if name not in aliases:
            values[name] = buffer.first_value(dtype)
    return values


def bind(network: Module, context: Context, values: Mapping[str, Any]) -> Module:
    """A copy of `network` that predicts with `values`."""
    module = _copy_with_values(network, values)
    for parameter in module.named_parameters().values():
        parameter.trainable = False
    is_built_in = can_plan(module)  # a user's module may go backward even to predict
    for _, layer in module.named_modules():
        if is_built_in and isinstance(layer, BuiltIn):
            layer.goes_backward = False
    _start(module, context)
    if context.serves:
        module.plan_steps()
    return module


class TrainableNetwork:
    """A copy of a network that computes on `values`, and writes into `gradients`.

    Only what is in `gradients` is trained. A sparse parameter has None there, and after `backward`
    its `grad` holds the rows that were touched, if any.

    Attributes:
        module: The copy.
        parameters: The trained parameters, a tied one once.
    """

    def __init__(
        self,
        network: Module,
        context: Context,
        values: Mapping[str, Any],
        gradients: Mapping[str, Array | None],
    ) -> None:
        self.module = _copy_with_values(network, values)
        everything = self.module.named_parameters()
        aliases = ties.aliases(self.module)
        sparse = ties.sparse_parameters(self.module)
        for name, parameter in everything.items():
            if name in gradients:
                parameter.trainable = True
                parameter.grad = gradients[name]
                parameter.sparse = gradients[name] is None
            elif name not in aliases:
                # With room for a gradient, a layer need not know that it is frozen.
                parameter.trainable = False
                parameter.sparse = name in sparse
                parameter.grad = (
                    None if name in sparse else np.zeros(parameter.shape, context.dtype)
                )
        self.parameters = {name: everything[name] for name in gradients}
        self._dense = [(one, one.grad) for one in self.parameters.values() if not one.sparse]
        self._shared = [
            _SharedGradient(self.parameters[name], uses)
            for name, uses in ties.shared_parameters(self.module).items()
            if name in gradients
        ]
        _start(self.module, context)
        self.module.plan_steps()

    def backward(self, grad: Any) -> Any:
        for shared in self._shared:
            shared.clear()
        below = self.module.backward(grad)
        for shared in self._shared:
            shared.add_up()
        for parameter, view in self._dense:
            if parameter.grad is not view:  # the layer assigned, where it might have written
                view[...] = parameter.grad
                parameter.grad = view
        return below


class _SharedGradient:
    """Layers overwrite their gradient, so each use of a tied parameter gets one of its own."""

    def __init__(self, parameter: Parameter, uses: list[ties.Use]) -> None:
        self._parameter = parameter
        self._stand_ins = [copy.copy(parameter) for _ in uses]
        self._terms = [None if parameter.sparse else np.zeros_like(parameter.grad) for _ in uses]
        for (holder, member), stand_in in zip(uses, self._stand_ins, strict=True):
            holder.replace_member(member, stand_in)
        self.clear()  # a plan binds the gradients before the first backward pass

    def clear(self) -> None:
        """A holder may write nothing, as one that keeps the parameter only for reading."""
        for stand_in, term in zip(self._stand_ins, self._terms, strict=True):
            stand_in.grad = term
            if term is not None:
                term.fill(0)

    def add_up(self) -> None:
        terms = [one.grad for one in self._stand_ins if one.grad is not None]
        if self._parameter.sparse:
            self._parameter.grad = merge_rows(terms) if terms else None
            return
        total = self._parameter.grad
        total.fill(0)
        for term in terms:
            if isinstance(term, SparseRows):
                np.add.at(total, term.indices, term.rows)
            else:
                total += term


def _copy_with_values(network: Module, values: Mapping[str, Any]) -> Module:
    module = copy.deepcopy(network)
    owners = ties.owners(module)
    for name, parameter in module.named_parameters().items():
        parameter.value = values[owners[name]]
    for name, buffer in module.named_buffers().items():
        buffer.value = values[owners[name]]
    return module


def _start(network: Module, context: Context) -> None:
    network.mark_as_first()
    for _, module in network.named_modules():
        module.replica_context = context
        module.on_bound()
