"""Layers that hold the same layer of several members, and compute all of them at once.

A row has the first member's values, then the second's, and so on. So activations and dropout need
not know of members, and a step makes as many calls for five members as for one.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparktrain._util.arrays import Array
from sparktrain.kernels import products
from sparktrain.kernels.activations import Activation
from sparktrain.nn.activations import TakesActivation, record_activation
from sparktrain.nn.containers import Container
from sparktrain.nn.linear import FanInUniform
from sparktrain.nn.module import Module, Parameter
from sparktrain.nn.recorder import AT_ONCE, Backward, Recorder


class StackedLinear(TakesActivation):
    """A `Linear` for each member, which reads only that member's values."""

    def __init__(self, members: int, in_features: int, out_features: int) -> None:
        self.members, self.out_features = members, out_features
        self.weight = Parameter((members, out_features, in_features), FanInUniform(in_features))
        self.bias = Parameter(members * out_features, FanInUniform(in_features))

    def record_passes(
        self, recorder: Recorder, x: Array, kind: Activation = Activation.IDENTITY
    ) -> tuple[Array, Backward]:
        dtype, weight = self.replica_context.dtype, self.weight.value
        x, y = recorder.packed(x, dtype), recorder.array((len(x), self.bias.size), dtype)
        recorder.call(np.matmul, self._apart(x), weight.swapaxes(1, 2), self._apart(y))
        through_activation = record_activation(recorder, kind, y, self.bias, y)

        def backward(grad: Array) -> Array:
            rows = self._apart(through_activation(recorder.packed(grad, dtype)))
            below = recorder.array(x.shape, dtype)
            recorder.call(np.matmul, rows.swapaxes(1, 2), self._apart(x), self.weight.grad)
            # Over an axis of one, matmul doesn't use BLAS, and is far slower than this.
            product = np.multiply if self.out_features == 1 else np.matmul
            recorder.call(product, rows, weight, self._apart(below))
            return below

        return y, backward

    def _apart(self, packed: Array) -> Array:
        """A view with a matrix for each member."""
        width = packed.shape[1] // self.members
        return packed.reshape(len(packed), self.members, width).swapaxes(0, 1)


@dataclass(frozen=True)
class LastRowsZero(FanInUniform):
    """First weights of which each member's last so many `rows` are zero."""

    rows: int

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        weights = super().__call__(rng, shape)
        weights[:, shape[1] - self.rows :] = 0
        return weights


class GatedLinear(StackedLinear):
    """The members' first layer. Each learns a factor for each run of inputs, as `Gates` does.

    A row begins with runs of the `shared` widths, which all members read. In each of the `own` runs
    that follow, every member has that many values of its own, such as an embedding.

    The factors scale the weights and not the inputs. So the shared inputs take one product for all
    members, and need no gradient. A factor is `gain * gate`, which a penalty can draw to zero.
    A member's last `silent` outputs start with no weights, as those of a shortcut should.
    """

    def __init__(
        self,
        members: int,
        shared: Sequence[int],
        own: Sequence[int],
        out_features: int,
        gain: float,
        silent: int = 0,
    ) -> None:
        widths = [*shared, *own]
        super().__init__(members, sum(widths), out_features)
        self.weight = Parameter(self.weight.shape, LastRowsZero(sum(widths), silent))
        self.gates = Parameter((members, len(widths)), 1 / gain)
        self.gain, self.shared_width = gain, sum(shared)
        self._owners = np.repeat(np.arange(len(widths)), widths)
        self._starts = np.cumsum([0, *widths[:-1]])
        ends = itertools.pairwise(self.shared_width + members * np.cumsum([0, *own], dtype=int))
        runs = [np.arange(start, stop).reshape(members, -1) for start, stop in ends]
        self._own_places = np.hstack([np.zeros((members, 0), int), *runs]).ravel()

    @property
    def own_places(self) -> Array:
        """Where a row has the first member's own inputs, then the second's, and so on."""
        return self._own_places

    def gated_weights(self) -> tuple[Array, Array]:
        """Those of the shared inputs and those of the own, with their factors applied."""
        return self._record_gating(AT_ONCE)[1:]

    def record_passes(
        self, recorder: Recorder, x: Array, kind: Activation = Activation.IDENTITY
    ) -> tuple[Array, Backward]:
        dtype, rows, split = self.replica_context.dtype, len(x), self.shared_width
        # A plan that only predicts has constant weights, and need not gate them for each record.
        gating = recorder if self.goes_backward else AT_ONCE
        factors, of_shared, of_own = self._record_gating(gating)
        of_all = of_shared.reshape(self.bias.size, split)
        shared, y = recorder.packed(x[:, :split], dtype), recorder.array((rows, len(of_all)), dtype)
        recorder.multiply(products.linear_outputs, of_all, shared, of_all, y)
        own = recorder.array((rows, len(self._own_places)), dtype)
        if own.size:
            part = recorder.array(y.shape, dtype)
            recorder.call(np.take, x, self._own_places, 1, own, "clip")
            recorder.call(np.matmul, self._apart(own), of_own.swapaxes(1, 2), self._apart(part))
            recorder.call(np.add, y, part, y)
        through_activation = record_activation(recorder, kind, y, self.bias, y)

        def backward(grad: Array) -> Array:
            grad = through_activation(recorder.packed(grad, dtype))
            below, slopes = recorder.array(x.shape, dtype), self.weight.grad
            joined = recorder.array(of_all.shape, dtype) if own.size else slopes.reshape(-1, split)
            recorder.multiply(products.linear_weight_gradient, of_all, grad, shared, joined)
            if own.size:
                by_member, of_inputs = self._apart(grad), recorder.array(own.shape, dtype)
                recorder.call(np.copyto, slopes[..., :split], joined.reshape(of_shared.shape))
                recorder.call(
                    np.matmul, by_member.swapaxes(1, 2), self._apart(own), slopes[..., split:]
                )
                recorder.call(np.matmul, by_member, of_own, self._apart(of_inputs))
                recorder.call(below.__setitem__, (slice(None), self._own_places), of_inputs)
            recorder.call(self._through_gates, factors)
            return below  # whose shared columns nothing reads

        return y, backward

    def _record_gating(self, recorder: Recorder) -> tuple[Array, Array, Array]:
        weight, split = self.weight.value, self.shared_width
        factors = recorder.array((self.members, 1, weight.shape[2]), weight.dtype)
        recorder.call(self._spread, factors[:, 0])
        gated = []
        for part in (np.s_[..., :split], np.s_[..., split:]):
            gated.append(recorder.array(weight[part].shape, weight.dtype))
            recorder.call(np.multiply, weight[part], factors[part], gated[-1])
        return factors, gated[0], gated[1]

    def _spread(self, factors: Array) -> None:
        (self.gain * self.gates.value).take(self._owners, 1, factors, "clip")

    def _through_gates(self, factors: Array) -> None:
        """Turn the gradient of the gated weights into those of the gates and the weights."""
        by_input = np.einsum("mij,mij->mj", self.weight.grad, self.weight.value)
        self.gates.grad[...] = self.gain * np.add.reduceat(by_input, self._starts, axis=1)
        self.weight.grad *= factors


class Bypass(Container):
    """Gives each member's first `width` values to the `body`, and adds its others to the result.

    So a layer before it computes a linear shortcut to the outputs in the same product.
    """

    def __init__(self, body: Module, members: int, width: int) -> None:
        super().__init__({"body": body})
        self.members, self.width = members, width

    def record_passes(self, recorder: Recorder, x: Array) -> tuple[Array, Backward]:
        rows, members, width = len(x), self.members, self.width
        apart = recorder.packed(x).reshape(rows, members, x.shape[1] // members)
        hidden = recorder.packed(apart[..., :width]).reshape(rows, members * width)
        y, through = recorder.layer(self.named_layers["body"], hidden)
        passed = apart[..., width:]

        def backward(grad: Array) -> Array:
            grad, below = recorder.packed(grad), recorder.array(apart.shape, x.dtype)
            recorder.call(np.copyto, below[..., width:], grad.reshape(passed.shape))
            recorder.call(
                np.copyto, below[..., :width], through(grad).reshape(rows, members, width)
            )
            return below.reshape(x.shape)

        total = recorder.array(y.shape, y.dtype)
        recorder.call(np.add, y.reshape(passed.shape), passed, total.reshape(passed.shape))
        return total, backward


def outputs_of_each_member(stack: Container, inputs: Any, rows: Sequence[Array]) -> list[Array]:
    """What a stack predicts for each member's `rows`, without the other members' work on them."""
    stages: Mapping[str, Any] = stack.named_layers
    x, first, bypass = stages["inputs"].forward(inputs), stages["first"], stages.get("head")
    of_shared, of_own = first.gated_weights()
    places, biases = (np.split(one, len(rows)) for one in (first.own_places, first.bias.value))

    def of_member(at: int, x: Array) -> Array:
        y = (
            x[:, : first.shared_width] @ of_shared[at].T
            + x[:, places[at]] @ of_own[at].T
            + biases[at]
        )
        if bypass is None:
            return np.asarray(y)
        hidden, passed = y[:, : bypass.width], y[:, bypass.width :]
        for layer in bypass.named_layers["body"].named_layers.values():
            if isinstance(layer, StackedLinear):
                bias = layer.bias.value.reshape(len(rows), -1)[at]
                hidden = hidden @ layer.weight.value[at].T + bias
            else:
                hidden = layer.forward(hidden)
        return np.asarray(hidden + passed)

    return [of_member(at, x[own]) for at, own in enumerate(rows)]
